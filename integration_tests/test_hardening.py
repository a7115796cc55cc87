"""Starting from a user's weights: before and after, the defaults, rare classes, and the way out to production."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import cli, cli_json, convnet, mlp, refusal, same_state, trained, wrap

from art_flat import Caveat, RobustnessWarning, evaluate, load, runs
from art_flat.data import load_data
from art_flat.runs.hardening import fine_tuning_rate, fit_new_head
from art_flat.runs.losses import class_weights


@pytest.fixture(scope="module")
def splits(digits):
    return {"train": (digits[0][:1200], digits[1][:1200]), "test": (digits[0][1200:1400], digits[1][1200:1400])}


@pytest.fixture(scope="module")
def production(splits):
    trained(classifier := wrap(convnet()), *splits["train"], "standard", epochs=6)
    return classifier.model.eval()


@pytest.fixture(scope="module")
def hardened(production, splits, tmp_path_factory):
    return runs.fit(model=production, data=splits, eps=0.1, out=tmp_path_factory.mktemp("hardened"), verbose=False)


def page_text(path):
    return re.sub(r'src="[^"]+"', "", Path(path).read_text("utf-8"))


def test_before_and_after_are_the_same_test_of_two_models(hardened, production, splits):
    result, again = hardened.to_dict(), evaluate(production, *splits["test"], eps=0.1, attacks=["fgsm"], verbose=False)
    before = result["before"]
    assert (before["clean"], before["fgsm"]) == (again.clean, again.robust)
    assert before["evaluation"]["data_sha256"] == result["evaluation"]["data_sha256"]
    assert result["robust"] > before["robust"] + 0.1 and result["clean"] > before["clean"] - 0.03
    for text in (str(hardened), page_text(hardened.folder.path / "report.html")):
        assert all(f"{figures[key]:.1%}" in text for figures in (before, result) for key in ("clean", "robust"))
    curves = hardened.folder.curves()
    assert curves.before[0] == before["clean"] and curves.after == sorted(curves.after, reverse=True)


def test_the_page_speaks_plainly_first(hardened):
    page = page_text(hardened.folder.path / "report.html")
    order = [
        "25.5 of its 255 levels",
        "What was gained",
        "What was paid",
        "not tested",
        "against eps",
        "By class",
        "FOSC",
    ]
    assert [page.index(words) for words in order] == sorted(page.index(words) for words in order)


def test_the_weights_load_strictly_into_the_users_class(hardened, splits):
    served, x = convnet(seed=5), splits["test"][0]
    served.load_state_dict(torch.load(hardened.folder.path / "weights.pt"))
    expected = load(hardened.folder.path).predict(x)
    np.testing.assert_allclose(served.eval()(torch.tensor(x)).detach(), expected, atol=1e-4)


def test_a_worse_model_is_never_returned(production, splits):
    with pytest.warns(RobustnessWarning, match="starting model is returned"):
        run = runs.fit(model=production, data=splits, eps=0.02, lr=3.0, epochs=1, guard=None, extras=False)
    same_state(torch.load(run.folder.path / "weights.pt"), production.state_dict())
    assert [warning.kind for warning in run.folder.caveats()] == ["kept-start"]


def test_a_test_split_that_the_weights_may_have_seen_is_named(production, splits, hardened):
    run = runs.fit(model=production, data=splits["train"], eps=0.1, epochs=1, extras=False, verbose=False)
    assert "unknown-training-data" in [warning.kind for warning in run.warnings] and not hardened.warnings


def test_the_rate_follows_the_size_of_the_weights():
    train, config = load_data("digits").train, runs.Config(lr=1.0, momentum=0.9, weight_decay=0)
    small, large = (torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)) for _ in range(2))
    large.load_state_dict({name: 100 * value for name, value in small.state_dict().items()})
    ratio = fine_tuning_rate(large, train, config) / fine_tuning_rate(small, train, config)
    assert ratio == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize(("classes", "outputs"), [(10, 10), (2, 2), (2, 1)])
def test_a_new_head_is_fitted_to_the_features(classes, outputs):
    train, model = load_data("digits").train, mlp(outputs, width=64)
    x, y = train = train.subset(train.y < classes)
    assert fit_new_head(model, train, outputs, balanced=False)
    scores = model(torch.tensor(x[:])).detach().numpy()
    assert ((scores.argmax(1) if outputs > 1 else scores[:, 0] > 0) == y).mean() > 0.85


def payments(rows=12_000):
    """2% fraud, with text columns and gaps."""
    rng = np.random.default_rng(0)
    fraud = rng.random(rows) < 0.02
    table = pd.DataFrame(rng.normal(0.75 * fraud[:, None], 1, (rows, 6))).add_prefix("v")
    table["amount"] = rng.lognormal(4 + 0.6 * fraud, 0.8).round(2)
    table["channel"] = np.where(rng.random(rows) < 0.3 + 0.4 * fraud, "web", rng.choice(["shop", "phone"], rows))
    return table.mask(rng.random(table.shape) < 0.04).assign(kind=np.where(fraud, "fraud", "fine"))


@pytest.mark.pictures
def test_the_defaults_keep_a_rare_class():
    payments().to_csv("payments.csv", index=False)
    result = cli_json("fit", "--data", "payments.csv", "--label", "kind", "--out", "run", "--show-examples")
    assert min(row["robust"] for row in result["by_class"]) > 0.65
    page = page_text("run/report.html")
    assert page.index("Balanced accuracy") < page.index("<td>Accuracy")
    assert re.search(r"<td>amount</td>.*→", page) and re.search(r"<td>channel</td>(<td>[^→<]+</td>)+</tr>", page)


def test_only_the_attacking_classes_lose_recall():
    payments(2000).to_csv("payments.csv", index=False)
    settings = {"label": "kind", "eps": "amount=-50%:0,v0=1,*=0", "attacking_classes": ["Fraud"], "epochs": 3}
    run = runs.fit(data="payments.csv", class_weights="fraud=30", attacks=["pgd"], verbose=False, **settings)
    fine, fraud = run.report.by_class
    assert fine["robust"] == fine["clean"] and fraud["robust"] < fraud["clean"]
    page = page_text(run.folder.path / "report.html")
    assert "“v0” by up to 1 and “amount” downwards by up to 50%" in page and "Only examples of “fraud”" in page


def test_class_weights_average_one():
    labels = np.repeat([0, 1], [90, 10])
    assert class_weights("balanced", ["a", "b"], labels).tolist() == pytest.approx([50 / 90, 5])
    assert class_weights({"B": 11}, ["a", "b"], labels).tolist() == pytest.approx([0.5, 5.5])


def test_the_gate(hardened, splits):
    np.savez("test.npz", x=splits["test"][0], y=splits["test"][1])
    command = ["evaluate", hardened.folder.path / "model.pt2", "--data", "test.npz", "--attacks", "pgd"]
    robust = cli_json(*command, "--out", "audit")["robust"]
    assert f"{robust:.1%}" in page_text("audit/report.html") and Path("audit/evaluation.json").exists()
    cli(*command, "--fail-under", robust)
    assert "below" in cli(*command, "--fail-under", robust + 0.001, status=3).stderr
    assert "share from 0 to 1" in refusal(*command, "--fail-under", 60)
    doubted = replace(hardened.report, warnings=[Caveat("masked-gradients", "Masked.")])
    assert "unreliable" in next(runs.shortfalls([doubted], 0.01))
