"""What can be asked of an evaluation: targets, limits, classes, adversarial examples, and its report."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluation_support import Around, hardened, kinds, linear_problem, quiet
from support import ROOT, convnet, same_state
from torch import nn

from art_flat import Caveat, InputError, Limits, sweep
from art_flat.evaluation.attacks import ATTACKS, Stage, Suite
from art_flat.evaluation.result import Report
from art_flat.models.export import export, load_exported


def test_a_module_and_its_export_score_as_the_classifier_does():
    classifier, x, y = hardened()
    export(classifier.model, (1, 8, 8), Path("model.pt2"))
    expected = quiet(classifier, x, y, attacks="triage")
    for target in (classifier.model, "model.pt2"):
        report = quiet(target, x, y, attacks="triage")
        assert (report.by_class, report.threat) == (expected.by_class, expected.threat)
    assert quiet(classifier.model, x, y, attacks="fgsm", clip_values=(-1, 2)).threat["bounds"] == [-1, 2]


def test_an_export_that_makes_tensors_runs_on_another_device():
    model = Around(convnet(), after=lambda logits: logits + torch.arange(10, device=logits.device))
    export(model, (1, 8, 8), Path("model.pt2"))
    assert load_exported("model.pt2", "meta")(torch.zeros(3, 1, 8, 8, device="meta")).shape == (3, 10)


def test_a_module_in_training_is_left_as_it_was():
    model, (_, x, y) = convnet(dropout=0.3), hardened()
    report = quiet(model, x, y, attacks="fgsm")
    same_state(model.state_dict(), convnet().state_dict())
    assert model.training and report.clean == (model.eval()(torch.tensor(x)).argmax(1).numpy() == y).mean()


def test_a_module_that_ends_in_a_sigmoid():
    classifier, x, y, exact = linear_problem(1)
    report = quiet(nn.Sequential(classifier.model, nn.Sigmoid()), x, y, eps=0.015, attacks="triage")
    assert report.robust == pytest.approx(exact(0.015, "inf"))


def test_two_attacks_that_break_disjoint_examples(monkeypatch):
    def pushing(direction):
        return lambda name, task: Suite(name, [Stage(name, name, 1, lambda net, x, y: x + direction * task.threat.eps)])

    monkeypatch.setitem(ATTACKS, "up", pushing(1))
    monkeypatch.setitem(ATTACKS, "down", pushing(-1))
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    x = np.array([-9, -0.3, -0.2, -0.1, 0.1, 0.2, 7, 8, 9, 10], dtype=np.float32)[:, None]
    report = quiet(model, x, (x[:, 0] > 0).astype(int), eps=0.5, attacks=["up", "down"])
    assert (report.clean, report.by_attack, report.robust) == (1.0, {"up": 0.7, "down": 0.8}, 0.5)


@pytest.mark.parametrize("attack", ["triage", "pgd", "apgd", "fab-t", "square"])
def test_every_attack_keeps_to_limits(attack):
    """The columns: falls only; rises only; a share of its value; whole numbers; fixed."""
    rng, weight = np.random.default_rng(0), np.array([1, 1, 0.5, -1, 1])
    x = np.column_stack([*rng.normal(0, 2, (2, 60)), rng.uniform(0, 20, 60), rng.integers(0, 10, 60), np.ones(60)])
    model = nn.Linear(5, 1, bias=False)
    model.weight.data = torch.tensor(weight[None], dtype=torch.float32)
    limits = Limits(
        down=[1, 0, 0.1, 1.7, 0],
        up=[0, 0.5, 0.1, 1.7, 0],
        relative=[False, False, True, False, False],
        whole=[False, False, False, True, False],
    )
    scores, y = x @ weight, (x @ weight > 0).astype(int)
    exact = (np.abs(scores) > np.where(y, 1, 0.5) + 0.05 * x[:, 2] + 1).mean()
    report = quiet(model, x, y, eps=limits, attacks=attack, adversarial=True, checks=attack != "fab-t")
    assert exact <= report.robust <= exact + (0.15 if attack == "fab-t" else 0) < 0.9 and not report.warnings
    before = x[report.adversarial.rows].astype(np.float32)
    change = report.adversarial.x - before
    assert (change[:, 0] <= 0).all() and (change[:, 1] >= 0).all() and not change[:, 4].any()
    assert (np.abs(change[:, 2]) <= 0.10001 * before[:, 2]).all() and np.isin(change[:, 3], [-1, 0, 1]).all()


def test_only_some_classes_attack():
    classifier, x, y, _ = linear_problem(3)
    options = {"eps": 0.015, "attacks": "triage", "class_names": ["normal", "fraud", "2nd"]}
    everyone, fraud = quiet(classifier, x, y, **options), quiet(classifier, x, y, attacking_classes="fraud", **options)
    assert [row["robust"] for row in fraud.by_class] == [
        row["robust" if row["name"] == "fraud" else "clean"] for row in everyone.by_class
    ]
    assert fraud.balanced_robust == pytest.approx(np.mean([row["robust"] for row in fraud.by_class]))
    assert everyone.robust < fraud.robust < fraud.clean
    assert "only fraud" in fraud.threat_label and fraud.threat_family != everyone.threat_family
    assert quiet(classifier, x, y, attacking_classes=np.arange(3), **options).threat == everyone.threat
    with pytest.raises(InputError, match="Did you mean 'fraud'"):
        quiet(classifier, x, y, attacking_classes=["frod"], **options)


def test_balanced_accuracy_leads_where_classes_are_imbalanced():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    x = np.array([-5.0] * 96 + [-1, 0.2, 0.3, 5], dtype=np.float32)[:, None]
    report = quiet(model, x, np.array([0] * 96 + [1] * 4), eps=0.5, attacks="fgsm")
    assert (report.robust, report.balanced_clean, report.balanced_robust) == (0.97, 0.875, 0.625)
    assert "balanced" in str(report).splitlines()[1]


@pytest.mark.parametrize("attacks", ["triage", ["fgsm", "pgd"]])
def test_adversarial_examples_are_returned_and_saved(attacks):
    classifier, x, y = hardened()
    reports = sweep(classifier, x, y, eps=[0.15, 0.05], attacks=attacks, adversarial="found.npz", verbose=False)
    for index, report in enumerate(reports):
        rows, points, labels, predicted = report.adversarial
        assert len(rows) == round(120 * (report.clean - report.robust)) > 0 and np.array_equal(labels, y[rows])
        assert np.array_equal(classifier.predict(points).argmax(1), predicted) and (predicted != labels).all()
        assert np.abs(points - x[rows]).max() <= report.eps + 1e-6 and 0 <= points.min() <= points.max() <= 1
        assert np.array_equal(np.load(f"found-{index}.npz")["x"], points)
    assert not len(quiet(classifier, x, y, eps=0, adversarial="found-0.npz").adversarial.x)


def test_progress_without_adversarial_examples_does_not_stand_in_for_them():
    first = quiet(*hardened(), attacks="fgsm", checkpoint="saved.npz")
    second = quiet(*hardened(), attacks="fgsm", checkpoint="saved.npz", adversarial=True)
    assert first.adversarial is None and len(second.adversarial.x) == round(120 * (first.clean - first.robust))


@pytest.mark.parametrize("setting", ["checkpoint", "adversarial"])
@pytest.mark.parametrize("write", [lambda p: np.savez(p, x=[1], y=[2], notes="{}"), lambda p: p.write_text("mine")])
def test_a_users_file_is_never_overwritten(setting, write):
    write(path := Path("mine.npz"))
    before = path.read_bytes()
    with pytest.raises(InputError, match="mine.npz"):
        quiet(*hardened(), attacks="fgsm", **{setting: path})
    assert path.read_bytes() == before


def test_caveats_and_labels_survive_json_and_stay_text_in_a_notebook():
    caveat = Caveat("trained-on", "<script>alert(1)</script>")
    report = quiet(*hardened(), attacks="fgsm", eps_label="0.4std", caveats=[caveat], left_out=7)
    again = Report.from_dict(json.loads(json.dumps(report.to_dict())))
    assert again == report and kinds(again) == ["trained-on"] and again.radius == (0.4, "std")
    assert "7 training examples left out" in str(again) and "0.4std" in repr(again) and "\n" not in repr(again)
    assert "&lt;script&gt;" in again._repr_html_() and "<script>" not in again._repr_html_()


def test_each_threat_model_has_its_own_label():
    report = quiet(*hardened(), attacks="fgsm", eps="8/255")
    assert report.threat_label == "Linf eps 8/255"
    changes = [{}, {"norm": "2"}, {"bounds": None}, {"bounds": [0, 2]}, {"eps": [0.1, 0]}, {"eps": [0, 0.1]}]
    others = [replace(report, threat=report.threat | change, eps_label=None) for change in changes]
    assert len({other.threat_label for other in others}) == len({other.threat_family for other in others}) == 6


@pytest.mark.parametrize(
    ("sentence", "kind"),
    [
        ("Gradients are zero or masked at 100% of examples, so gradient attacks fail there.", "zero-gradients"),
        ("A short black-box attack broke 9 of 32 examples that the white-box ones did not.", "black-box"),
        ("The outputs are randomised: one input gives different ones, which these attacks ignore.", "randomised"),
    ],
)
def test_format_1_warnings_keep_their_meaning(sentence, kind):
    saved = json.loads((ROOT / "integration_tests/format-1/evaluation.json").read_text())["results"][0]
    assert kinds(Report.from_dict(saved)) == ["constant"] and not Report.from_dict(saved).unreliable
    report = Report.from_dict(saved | {"warnings": [sentence]})
    assert kinds(report) == [kind] and report.unreliable


@pytest.mark.parametrize(("channels", "expected"), [(2, 2048), (1024, 64)])
def test_the_default_batch_on_a_cpu_shrinks_with_the_largest_feature_map(channels, expected):
    model = nn.Sequential(nn.Conv2d(1, channels, 1), nn.Conv2d(channels, 1, 1), nn.Flatten(), nn.Linear(64, 10))
    report = quiet(model, torch.rand(4, 1, 8, 8).numpy(), np.arange(4), attacks="fgsm")
    assert report.settings["batch_size"] == expected and not model[0]._forward_hooks
