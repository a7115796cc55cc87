"""Models built to mislead an evaluation, and arithmetic that could."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from evaluation_support import Around, hardened, kinds, linear_problem, quiet, rounded
from support import wrap
from torch import nn

from art_flat.evaluation.result import class_table, sweep_table

FLAWS = [
    ("zero-gradients", {"before": rounded}),
    ("zero-gradients", {"after": torch.Tensor.detach}),
    ("masked-gradients", {"before": lambda x: 2 * x.detach() - x}),
    ("huge-radius", {"before": lambda x: 2 * x.detach() - x}),
    ("randomised", {"before": lambda x: x + 0.02 * torch.randn_like(x)}),
    ("probabilities", {"after": lambda out: out.softmax(1)}),
    ("constant", {"after": lambda out: out + 99 * torch.eye(10)[3]}),
]


@pytest.mark.parametrize(("kind", "flaw"), FLAWS)
def test_flaws_are_stated(kind, flaw):
    classifier, x, y = hardened()
    report = quiet(wrap(Around(classifier.model, **flaw)), x[:40], y[:40], eps=0.2, attacks="pgd")
    assert kind in kinds(report) and report.warnings[kinds(report).index(kind)] in str(report)
    assert report.unreliable == (kind != "probabilities")


@pytest.mark.parametrize(
    "masking",
    [
        lambda x: torch.cat([(x[:, :8] * 255).round() / 255, x[:, 8:]], 1),
        lambda x: x + 0.001 * torch.sin(5000 * x),
        lambda x: torch.where(torch.arange(12) % 3 > 0, x.detach(), x),
    ],
)
def test_partly_masked_gradients_bring_in_a_black_box_attack(masking):
    classifier, x, y, exact = linear_problem(3)
    report = quiet(Around(classifier.model, before=masking), x, y, eps=0.015, attacks="triage", checks=False)
    assert kinds(report) == ["masked-gradients"] and "black-box" in report.by_attack
    assert report.robust <= exact(0.015, "inf") + 0.03
    shown = [str(report), repr(report), report._repr_html_(), sweep_table([report]), class_table(report)]
    assert report.to_dict()["unreliable"] and all("unreliable" in text for text in shown)


def test_square_beating_the_white_box_attacks_is_stated():
    classifier, x, y = hardened()
    report = quiet(wrap(Around(classifier.model, before=rounded)), x[:20], y[:20], eps=0.4, attacks=["pgd", "square"])
    assert "black-box" in kinds(report) and "black-box" not in report.by_attack


@pytest.mark.parametrize("attack", ["triage", "apgd", "fab-t"])
def test_half_precision_does_not_decide_close_calls(attack):
    """Each example lies within 1% of the radius from the boundary, where bfloat16 cannot tell the sides apart."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 2))
    weight = (model[1].weight[1] - model[1].weight[0]).detach() @ model[0].weight.detach()
    x, distance = torch.rand(40, 12), 0.05 * torch.linspace(0.99, 1.01, 40)
    lead = (model(x)[:, 1] - model(x)[:, 0]).detach()
    x -= weight.sign() * (lead / weight.abs().sum() + distance)[:, None]
    exact, half = (
        quiet(model, x, np.zeros(40, int), eps=0.05, attacks=attack, precision=precision, checks=False)
        for precision in ("float32", "bfloat16")
    )
    assert half.settings["precision"] == "bfloat16" and 0.5 <= half.robust <= exact.robust < 0.8


def test_auto_precision_is_dropped_where_it_would_blunt_attacks():
    """bfloat16 cannot tell 5,000 from 5,015."""
    classifier, x, y, exact = linear_problem(10, scale=1000.0, bounded=False)
    shifted = copy.deepcopy(classifier.model)
    shifted[1].bias.data -= 5000 * shifted[1].weight.data.sum(1)
    identity = nn.Linear(12, 12, bias=False)
    identity.weight.data = torch.eye(12)
    with patch("art_flat.evaluation.job.dtype_for", return_value=torch.bfloat16):
        kept = quiet(*hardened(), attacks="fgsm")
        dropped = quiet(nn.Sequential(identity, shifted), x + 5000, y, eps=15, attacks="triage")
    assert (kept.settings["precision"], dropped.settings["precision"]) == ("bfloat16", "float32")
    assert dropped.robust == pytest.approx(exact(15, "inf")) and not dropped.warnings


def test_fab_is_not_rerun_for_points_far_outside_the_ball():
    classifier, x, y, _ = linear_problem(2, count=60)
    precisions = []
    model = Around(classifier.model, before=lambda x: precisions.append(torch.is_autocast_enabled("cpu")) or x)
    report = quiet(model, x, y, eps=1e-5, attacks="fab-t", precision="bfloat16", checks=False)
    assert report.robust == report.clean and precisions.count(False) < 10 < precisions.count(True)
