"""Agreement with RobustBench, its model zoo, and submissions, on generated images."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import blobs, cli, cli_json, refusal, saved_weights

from art_flat import Caveat, evaluate, load
from art_flat.data import load_data
from art_flat.data.examples import data_digest
from art_flat.evaluation.robustbench import tracks
from art_flat.evaluation.zoo import import_robustbench
from art_flat.runs import RunFolder

NETWORK = """
from torch import nn

class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.base_model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 1000))

    def forward(self, x):
        return self.base_model(x)
"""
PAPER = ["--title", "robust in minutes", "--authors", "The art-flat Authors", "--link", "https://example.org/paper"]


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """A tiny model under the whole of standard AutoAttack. Its layer names are ones that ``load_model`` mangles."""
    folder = tmp_path_factory.mktemp("robustbench")
    coarse, y = blobs(312, (3, 4, 4), classes=10)
    faint = 128 + (coarse.astype(float) - 128) * np.random.default_rng(0).uniform(0.05, 0.4, (312, 1, 1, 1))
    x = faint.repeat(8, 2).repeat(8, 3).astype(np.uint8)
    np.savez(folder / "data.npz", x_train=x[12:], y_train=y[12:], x_test=x[:12], y_test=y[:12])
    (folder / "network.py").write_text(NETWORK)
    run = folder / "run"
    cli(
        "fit",
        "--data",
        folder / "data.npz",
        "--model",
        f"{folder}/network.py:Tiny",
        "--lr",
        0.03,
        "--epochs",
        6,
        "--out",
        run,
    )
    cli("evaluate", run, "--attacks", "autoattack")
    return run


@pytest.fixture
def run(evaluated, monkeypatch):
    """A copy of it, with its test set taken as the official one."""
    test = load_data(evaluated.parent / "data.npz").test
    monkeypatch.setitem(tracks.TEST_SETS, "cifar10", data_digest(test.x, torch.from_numpy(test.y)))
    return RunFolder(Path(shutil.copytree(evaluated, "run")))


def rewrite(run, **changes):
    standard = run.evaluations()[-1]
    (run.path / "evaluation.json").unlink()
    run.add_evaluation(replace(standard, **{key: change(standard) for key, change in changes.items()}))


def test_autoattack_agrees_with_robustbench(evaluated, monkeypatch):
    robustbench, test = import_robustbench(), load_data(evaluated.parent / "data.npz").test
    assert "autoattack" not in sys.modules
    monkeypatch.setattr(
        robustbench.eval, "load_clean_dataset", lambda *_: (torch.from_numpy(test.x[:]), torch.from_numpy(test.y))
    )
    ours = RunFolder(evaluated).evaluations()[-1]
    assert ours.standard and 0 < ours.robust < ours.clean
    assert robustbench.benchmark(load(evaluated).model, 12, eps=8 / 255) == pytest.approx((ours.clean, ours.robust))


def test_a_zoo_model_by_name(evaluated):
    zoo = import_robustbench().model_zoo
    model = zoo.model_dicts[zoo.enums.BenchmarkDataset.cifar_10][zoo.enums.ThreatModel.Linf]["Wong2020Fast"]["model"]()
    (folder := Path("cache/robustbench/cifar10/Linf")).mkdir(parents=True)
    torch.save(model.state_dict(), folder / "Wong2020Fast.pt")
    data = evaluated.parent / "data.npz"
    result = cli_json("evaluate", "Wong2020Fast", "--data", data, "--attacks", "fgsm")
    test = load_data(data).test
    assert result["clean"] == (model.eval()(torch.from_numpy(test.x[:])).argmax(1).numpy() == test.y).mean()
    assert result["threat"]["eps"] == pytest.approx(8 / 255)
    assert "not a run folder" in refusal("evaluate", "Nobody2020Nothing")


def test_a_full_submission(run):
    (records := Path("model_info/cifar10/Linf")).mkdir(parents=True)
    for name, architecture, accuracy in [
        ("Above", "tiny", "99.0"),
        ("Below", "Tiny", "0.1"),
        ("Other", "ResNet-18", "99.9"),
    ]:
        (records / f"{name}.json").write_text(json.dumps({"architecture": architecture, "autoattack_acc": accuracy}))
    result, report = cli_json("submit", run.path, *PAPER), run.evaluations()[-1]
    folder, name = Path(result["folder"]), result["name"]
    assert name.startswith("Authors20") and name.endswith("Robust")
    assert result["clean"] == pytest.approx(report.clean) and "rank 2 of 3" in result["ranking"]
    assert json.loads((folder / f"model_info/cifar10/Linf/{name}.json").read_text()) == {
        "link": "https://example.org/paper",
        "name": "robust in minutes",
        "authors": "The art-flat Authors",
        "additional_data": False,
        "number_forward_passes": 1,
        "dataset": "cifar10",
        "venue": "arXiv",
        "architecture": "Tiny",
        "eps": "8/255",
        "clean_acc": f"{100 * report.clean:.2f}",
        "reported": f"{100 * report.robust:.2f}",
        "autoattack_acc": f"{100 * report.robust:.2f}",
        "unreliable": False,
    }
    assert f"[New Model] {name}" in (folder / "issue.md").read_text()
    assert "standard AutoAttack" in (folder / "evaluation.log").read_text()
    assert not any("art_flat" in path.read_text() for path in folder.glob("*.py"))
    assert "already exists" in refusal("submit", run.path)


def test_a_draft_makes_no_claim(evaluated):
    cli("fit", "--data", evaluated.parent / "data.npz", "--model", "mlp", "--epochs", 1, "--out", "quick")
    message = refusal("submit", "quick")
    assert "not from standard AutoAttack" in message and "not the whole official" in message
    assert "DRAFT" in cli("submit", "quick", "--draft", "--name", "Trial").stdout
    entry = json.loads(Path("quick/submission-draft/model_info/cifar10/Linf/Trial.json").read_text())
    assert entry["autoattack_acc"] == entry["reported"] == ""
    assert Path("quick/submission-draft/issue.md").read_text().startswith("DRAFT")


CAUSES = {
    "not from standard AutoAttack": {"standard": lambda _: False},
    "not the whole official cifar10 test set": {"data_sha256": lambda _: "0"},
    "track's is 8/255": {"threat": lambda report: report.threat | {"eps": 4 / 255}},
    "track's is 0.5": {"threat": lambda report: report.threat | {"norm": "2"}},
    "not bounded by 0 and 1": {"threat": lambda report: report.threat | {"bounds": None}},
    "only deterministic models": {"warnings": lambda _: [Caveat("randomised", "In any words.")]},
    "not the evaluated": {"clean": lambda report: report.clean - 0.2},
}


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_of_refusal(run, cause):
    rewrite(run, **CAUSES[cause])
    assert cause in refusal("submit", run.path)
    assert not list(run.path.glob("*submission*")) and not list(run.path.glob(".partial*"))


def test_changed_weights_are_refused_even_for_a_draft(run):
    torch.save({key: value + 1e-3 for key, value in saved_weights(run.path).items()}, run.path / "model.pt")
    assert "other weights" in refusal("submit", run.path, "--draft")


def test_runs_that_cannot_be_submitted_at_all(run, digits_run):
    assert "fits none" in refusal("submit", digits_run)
    assert "no name for a model" in refusal("submit", run.path, "--name", "../x")
    (run.path / "evaluation.json").unlink()
    assert "no evaluation" in refusal("submit", run.path)


def test_part_of_the_test_set_is_refused(run):
    (run.path / "evaluation.json").unlink()
    report = evaluate(load(run.path), *load_data(run.config().data).test.subset(slice(5)), eps=8 / 255, attacks="fgsm")
    run.add_evaluation(replace(report, standard=True))
    assert "The 5 examples evaluated are not the whole" in refusal("submit", run.path)


def test_a_submission_shares_only_what_was_meant(run, evaluated):
    caveats = [
        Caveat("skipped-files", f"Two files in {Path.cwd()}/my images/cats were skipped."),
        Caveat("black-box", ""),
    ]
    rewrite(run, warnings=lambda _: caveats)
    result = cli_json("submit", run.path, "--title", "*Bold* [claims](https://example.org) <img src=x>", "--name", "A")
    folder = Path(result["folder"])
    assert result["copied"] == [str(evaluated.parent / "network.py")]
    for path in filter(Path.is_file, folder.rglob("*")):
        assert not any(str(local).encode() in path.read_bytes() for local in (Path.cwd().parent, evaluated.parent))
    assert "Two files in cats were skipped." in (folder / "evaluation.log").read_text()
    assert r"\*Bold\* \[claims\](https\://example.org) \<img src=x\>" in (folder / "issue.md").read_text()
    assert json.loads((folder / "model_info/cifar10/Linf/A.json").read_text())["unreliable"]
