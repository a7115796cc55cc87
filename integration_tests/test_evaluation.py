"""Evaluation against closed forms."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import torchattacks
from evaluation_support import hardened, kinds, linear_problem, quiet
from support import cli, cli_json, convnet, mlp, refusal, same_state, wrap

from art_flat import InputError, sweep
from art_flat.evaluation import judge
from art_flat.evaluation.result import Report
from art_flat.runs import RunFolder


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize("outputs", [1, 2, 3, 8, 10])
def test_apgd_matches_the_closed_form(outputs, norm):
    classifier, x, y, exact = linear_problem(outputs)
    eps = 0.015 if norm == "inf" else 0.04
    report = quiet(classifier, x, y, eps=eps, norm=norm)
    assert 0.2 < report.robust < report.clean - 0.1
    assert report.robust == pytest.approx(exact(eps, norm)) and not report.warnings
    assert ("apgd" in report.changes) == (outputs < 10)


def test_a_hundred_classes_and_another_range():
    classifier, x, y, exact = linear_problem(100, (3, 5, 5), scale=255.0)
    report = quiet(classifier, x, y, eps=0.7)
    assert 0.2 < report.robust == pytest.approx(exact(0.7, "inf"), abs=0.01) and not report.changes


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize("attack", ["apgd", "fab-t", "square", "pgd-50"])
def test_radii_by_feature_without_bounds(attack, norm, monkeypatch):
    classifier, x, y, exact = linear_problem(2, scale=1000.0, bounded=False, count=60)
    eps = np.array([0, 0, 0, 0, 5, 10, 20, 30, 40, 50, 60, 70.0]) * (1 if norm == "inf" else 2)
    report = quiet(classifier, x, y, eps=eps, norm=norm, attacks=attack, checks=False)
    assert (
        exact(eps, norm) - 1e-9
        <= report.robust
        <= exact(eps, norm) + (0.1 if attack == "square" else 0.05)
        < report.clean
        and not report.warnings
    )


def test_an_adapted_suite_is_never_called_standard():
    classifier, x, y, exact = linear_problem(3, (1, 5, 5), count=30)
    report = quiet(classifier, x, y, eps=0.02, attacks="autoattack")
    assert report.robust == pytest.approx(exact(0.02, "inf")) and not report.standard
    assert "standard AutoAttack" not in str(report) and "not standard here" in str(report)


@pytest.fixture
def robust():
    return hardened()[0]


@pytest.fixture
def some():
    return hardened()[1:]


def test_zero_eps_is_the_clean_accuracy(robust, some):
    report = quiet(robust, *some, eps=0, attacks=["fgsm", "pgd", "autoattack"])
    assert report.robust == report.clean == (robust.predict(some[0]).argmax(1) == some[1]).mean()


def test_the_result_is_the_worst_case_per_example(robust, some):
    x, y = torch.tensor(some[0]), torch.tensor(some[1])
    theirs = torchattacks.FGSM(robust.model.eval(), 0.1)
    report = quiet(robust, *some, attacks=["fgsm", "pgd-5-2", "apgd", theirs, "torchattacks:BIM"])
    assert (
        report.by_attack["fgsm"]
        == report.by_attack["FGSM"]
        == (robust.model(theirs(x, y)).argmax(1) == y).sum().item() / 120
    )
    assert report.robust <= min(report.by_attack.values()) < report.by_attack["fgsm"] and not report.warnings
    assert sum(row["robust"] * row["examples"] for row in report.by_class) == pytest.approx(report.robust * 120)
    assert report.interval[0] < report.robust < report.interval[1]
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_a_sweep_falls_with_the_radius(robust, some):
    accuracies = [report.robust for report in sweep(robust, *some, eps=[0.02, 0.1, 0.2], attacks="pgd", verbose=False)]
    assert accuracies[0] > accuracies[1] > accuracies[2]


def test_points_outside_the_threat_model_do_not_count(robust, some):
    report = quiet(robust, *some, eps=0.01, attacks=[torchattacks.FGSM(robust.model, 0.3)])
    assert report.robust == report.clean and kinds(report) == ["outside-threat"]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_claims_are_settled_in_float32(precision):
    classifier, x, y, exact = linear_problem(2, count=60)
    report = quiet(classifier, x, y, eps=0.015, attacks="fab-t", precision=precision, checks=False)
    assert report.settings["precision"] == precision and report.robust == pytest.approx(exact(0.015, "inf"), abs=0.02)


def test_the_model_and_the_random_state_are_left_alone(some):
    model = convnet(dropout=0.3)
    model(torch.tensor(some[0])).sum().backward()
    model[1].eval()
    state, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()
    streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    quiet(wrap(model), *some, eps=0.05, attacks=["autoattack", torchattacks.PGD(model, 0.05)])
    same_state(model.state_dict(), state)
    assert torch.equal(model[0].weight.grad, gradient) and model[0].weight.requires_grad
    assert model.training and not model[1].training
    assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()) == streams


def test_resuming_repeats_no_work_and_pools_survivors(robust, some, monkeypatch):
    options, batches, attack = {"batch_size": 40, "checks": False, "attacks": "pgd-3-6"}, [], judge.Judge.attack

    def counted(self, run, x, y):
        if len(batches) == stop_at:
            raise KeyboardInterrupt
        batches.append(len(x))
        return attack(self, run, x, y)

    monkeypatch.setattr(judge.Judge, "attack", counted)
    stop_at = None
    whole, all_batches = quiet(robust, *some, **options), batches.copy()
    assert batches[3:5] == [40, 40]
    batches.clear()
    stop_at = 7
    with pytest.raises(KeyboardInterrupt):
        quiet(robust, *some, checkpoint="saved.npz", **options)
    stop_at = None
    assert quiet(robust, *some, checkpoint="saved.npz", **options).by_class == whole.by_class
    assert batches == all_batches


def test_stale_progress_is_discarded(robust, some):
    (x, y), fresh = some, wrap(convnet())
    for classifier, labels, eps in [(fresh, y, 0.1), (robust, np.roll(y, 1), 0.1), (robust, y, 0.2)]:
        quiet(robust, x, y, attacks="fgsm", checkpoint="saved.npz")
        resumed = quiet(classifier, x, labels, eps=eps, attacks="fgsm", checkpoint="saved.npz")
        assert resumed.by_class == quiet(classifier, x, labels, eps=eps, attacks="fgsm").by_class


@pytest.mark.parametrize(
    ("options", "message"), [({"eps": 8}, "8/255"), ({"attacks": "apdg"}, "Did you mean"), ({"norm": 1}, "norm")]
)
def test_bad_requests(some, options, message):
    with pytest.raises(InputError, match=message):
        quiet(wrap(mlp()), *some, **options)


def test_the_command_on_a_run_folder(digits_run):
    run = shutil.copytree(digits_run, "run")
    result = cli_json("evaluate", run, "-n", 60)
    assert (
        list(result["by_attack"]) == ["triage"]
        and result["examples"] == 60
        and 0.5 < result["robust"] < result["clean"]
    )
    table = cli("evaluate", run, "--attacks", "pgd", "--eps", "0.05,16/255", "--eps", 0.2, "--plot", "sweep.png").stdout
    assert (
        "16/255" in table.split("95% interval")[1]
        and (folder := RunFolder.open(run)).path.with_name("sweep.png").exists()
    )
    assert len(folder.evaluations()) == 5
    page = (folder.path / "report.html").read_text()
    assert "triage" in page
    torch.save(folder.weights() | {"mean": torch.zeros(1, 1, 1)}, folder.path / "model.pt")
    assert "8/255" in refusal("evaluate", run, "--eps", 8)
    cli("evaluate", run, "-n", 60, "--attacks", "fgsm")
    assert "5 earlier evaluations are left out" in (folder.path / "report.html").read_text()


def test_the_command_on_a_factory_with_weights(robust, digits, digits_run):
    x, y = digits
    np.savez("data.npz", x_train=x[200:], y_train=y[200:], x_test=x[:200], y_test=y[:200])
    torch.save(robust.model.state_dict(), "weights.pt")
    arguments = ["--data", "data.npz", "--eps", 0.1, "--attacks", "fgsm"]
    result = cli_json("evaluate", "support:convnet", "--weights", "weights.pt", *arguments)
    assert result["robust"] == quiet(robust, x[:200], y[:200], attacks="fgsm").robust
    assert "do not fit the model" in refusal("evaluate", "support:mlp", "--weights", "weights.pt", *arguments)
    other = cli_json("evaluate", shutil.copytree(digits_run, "run"), *arguments)
    assert other["examples"] + other["left_out"] == 200 and 0 < other["examples"] < 100
