"""Triage and sweeps, against closed forms and against APGD."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from evaluation_support import Around, hardened, linear_problem, quiet
from support import wrap

from art_flat import sweep
from art_flat.evaluation.attacks.climb import Climbed
from art_flat.evaluation.attacks.lanes import AUDIT, Lanes
from art_flat.evaluation.bench import Bench
from art_flat.runtime.hardware import Hardware


def triage(classifier, x, y, **options):
    return quiet(classifier, x, y, **({"attacks": "triage", "checks": False} | options))


def counted(classifier):
    """The classifier, and a list that gets the size of each batch that it sees."""
    sizes = []
    return wrap(Around(classifier.model, before=lambda x: sizes.append(len(x)) or x)), sizes


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize("outputs", [1, 3, 10, 1000])
def test_triage_matches_the_closed_form(outputs, norm):
    classifier, x, y, exact = linear_problem(outputs)
    eps = (0.015 if norm == "inf" else 0.04) / (3 if outputs == 1000 else 1)
    report = triage(classifier, x, y, eps=eps, norm=norm, checks=True)
    assert 0.2 < report.robust < report.clean - 0.1
    assert report.robust == pytest.approx(exact(eps, norm)) and not report.warnings
    assert not report.standard and "AutoAttack" not in str(report)


@pytest.mark.parametrize("norm", ["inf", 2])
def test_triage_and_sweeps_with_radii_by_feature(norm):
    classifier, x, y, exact = linear_problem(3, scale=1000.0, bounded=False)
    radii = [np.array([0, 0, 0, 0, 5, 10, 20, 30, 40, 50, 60, 70.0]) * size for size in (1, 0.3, 0.6)]
    reports = sweep(classifier, x, y, eps=radii, norm=norm, verbose=False)
    assert [report.robust for report in reports] == pytest.approx([exact(eps, norm) for eps in radii])


def test_a_softmax_does_not_blunt_triage():
    classifier, x, y, exact = linear_problem(10)
    saturated = Around(classifier.model, after=lambda logits: (20 * logits).softmax(1))
    assert triage(saturated, x, y, eps=0.015).robust == pytest.approx(exact(0.015, "inf"))


def test_triage_agrees_with_apgd_in_a_fraction_of_its_passes():
    (classifier, sizes), (x, y) = counted(hardened()[0]), hardened()[1:]
    ours, spent = triage(classifier, x, y), sum(sizes)
    assert ours.robust <= quiet(classifier, x, y, checks=False).robust < ours.clean
    assert 10 * spent < sum(sizes) - spent


def test_the_audit_makes_up_for_a_search_that_fails():
    def stand_still(judge, x, y, targets, steps):
        logits = judge.outputs(x)
        return Climbed(x, (logits - logits.gather(1, y[:, None])).scatter(1, y[:, None], -torch.inf))

    classifier, x, y, exact = linear_problem(3)
    with patch("art_flat.evaluation.attacks.triage.climb", stand_still):
        assert triage(classifier, x, y, eps=0.015).robust == pytest.approx(exact(0.015, "inf"))


def test_a_break_in_the_audit_reopens_the_search():
    margins = -np.linspace(0.01, 2, 300, dtype=np.float32)[:, None]
    lanes, standing, rungs = Lanes.fresh(margins - 1), np.ones(300, dtype=bool), []
    lanes.resize(np.arange(300), np.ones(300), margins - 1)
    while lanes.plan(standing, 1):
        rows = lanes.queue[:, 0]
        broken = (rows == rows[-1]) & (lanes.rung == AUDIT and AUDIT not in rungs)
        rungs.append(lanes.rung)
        lanes.record(lanes.queue, margins[rows] + 0.004 * lanes.rung, margins[rows] - 1, broken, 1)
        standing[rows[broken]] = False
    assert rungs.count(AUDIT) == 2 and rungs[rungs.index(AUDIT) + 1] < AUDIT == rungs[-1]


@pytest.mark.parametrize("radii", [[0.1], [0.05, 0.15, 0.1]])
def test_a_resumed_triage_repeats_no_work(radii):
    rounds, shared, stop_at = [], Bench.shared, None

    def noted(self, stage, work, items, turn):
        if len(rounds) == stop_at:
            raise KeyboardInterrupt
        rounds.append(items.tolist())
        return shared(self, stage, work, items, turn)

    def run(**options):
        return sweep(*hardened(), eps=radii, batch_size=50, checks=False, adversarial=True, verbose=False, **options)

    with patch.object(Bench, "shared", noted):
        whole, all_rounds, stop_at = run(), rounds.copy(), len(rounds) // 2
        rounds.clear()
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint="saved.npz")
        stop_at = None
        for reports in (run(checkpoint="saved.npz"), run(checkpoint="saved.npz")):
            assert rounds == all_rounds
            assert all(np.array_equal(a.adversarial.x, b.adversarial.x) for a, b in zip(reports, whole, strict=True))


def test_where_shapes_are_dear_batches_have_few_sizes(monkeypatch):
    monkeypatch.setattr(Hardware, "takes_any_batch_size", False)
    classifier, x, y, exact = linear_problem(10, count=128)
    sizes = []
    model = Around(classifier.model, before=lambda x: sizes.append(len(x)) or x)
    assert triage(model, x, y, eps=0.015, batch_size=32).robust == pytest.approx(exact(0.015, "inf"))
    assert {32} < set(sizes[10:]) <= {8, 16, 24, 32}  # The model is first tried on a few inputs.


@pytest.mark.parametrize("attacks", ["triage", "pgd-10"])
def test_a_sweep_costs_little_and_keeps_the_order_given(attacks):
    (classifier, sizes), (x, y) = counted(hardened()[0]), hardened()[1:]
    radii = [0.02 * step for step in (5, 0, 1, 10, 2, 3, 4, 6, 7, 8, 9)]
    single, spent = triage(classifier, x, y, attacks=attacks, checks=True), sum(sizes)
    reports = sweep(classifier, x, y, eps=radii, attacks=attacks, verbose=False)
    assert sum(sizes) - spent < (3 if attacks == "triage" else 6) * spent
    assert [report.eps for report in reports] == pytest.approx(radii)
    assert reports[0].robust == pytest.approx(single.robust, abs=0.01) and reports[1].robust == single.clean
    curve = [report.robust for report in sorted(reports, key=lambda report: report.eps)]
    assert curve == sorted(curve, reverse=True)


def test_a_sweep_reuses_nothing_across_threat_models():
    classifier, x, y, exact = linear_problem(3)
    radii = [np.repeat([0.03, 0.0], 6), np.repeat([0.0, 0.04], 6), 0.01]
    reports = sweep(classifier, x, y, eps=radii, verbose=False)
    assert [report.robust for report in reports] == pytest.approx([exact(eps, "inf") for eps in radii])
    assert len({report.threat_family for report in reports}) == len({report.threat_label for report in reports}) == 3
