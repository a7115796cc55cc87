"""The guard's state machine, on readings that the test dictates."""

import pytest
import torch
from support import events, mlp, trainer_for, wrap

from art_flat import Detector
from art_flat.methods import FGSM, PGD
from art_flat.overfitting import Reading
from art_flat.overfitting.monitor import Monitor

COUNTS = (50,) * 10


@pytest.fixture
def dictated(digits, monkeypatch):
    """Runs 600 steps, in which a probe finds the gap that a function gives for the steps trained so far."""
    steps = []

    def record(self, step):
        steps.append(type(self).__name__)
        return step.train_on(step.x)

    def run(gap_after, guard="pgd"):
        def read(self, first, count, strength=1.0):
            pgd = 0.8 * (1 - gap_after(steps))
            return Reading(500, 0.9, 0.8, pgd, 1.0, COUNTS, COUNTS, (45,) * 10, (round(50 * pgd),) * 10)

        monkeypatch.setattr(Monitor, "read", read)
        monkeypatch.setattr(Monitor, "available", 256)
        trainer = trainer_for(wrap(mlp(width=4)), "fgsm", guard=guard)
        trainer.fit(digits[0][:1200], digits[1][:1200], 2, 1)
        return trainer, steps

    for method in (FGSM, PGD):
        monkeypatch.setattr(method, "loss", record)
    return run


def test_a_gap_that_pgd_cannot_close_becomes_the_tolerance(dictated):
    trainer, steps = dictated(lambda steps: 0.25 if len(steps) < 400 else 0.24)
    assert events(trainer) == ["alarm", "tolerance", "recovered"] and steps[-1] == "FGSM" and not trainer.caveats


def test_a_gap_too_wide_is_never_accepted(dictated):
    with pytest.warns(UserWarning, match="not robust"):
        trainer, steps = dictated(lambda steps: 0.5)
    assert events(trainer) == ["alarm", "not-robust"] and set(steps[20:]) == {"PGD"}


def test_a_run_that_keeps_relapsing_is_finished_with_pgd(dictated):
    trainer, steps = dictated(lambda steps: 0.25 if steps[-1] == "FGSM" else 0.0)
    assert events(trainer)[:4] == ["alarm", "recovered"] * 2 and events(trainer)[-1] == "closing"
    assert set(steps[-36:]) == {"PGD"}


def test_one_collapse_does_not_change_the_ending(dictated):
    trainer, steps = dictated(lambda steps: 0.25 if len(steps) == 20 else 0.0)
    assert events(trainer) == ["alarm", "recovered"] and steps.count("PGD") == 40


def test_even_a_mild_collapse_at_the_end_warns(dictated):
    with pytest.warns(UserWarning, match="not robust. Catastrophic overfitting"):
        dictated(lambda steps: 0.2 if len(steps) == 600 else 0.0, guard="warn")


def test_the_detector_probes_early_when_attacks_begin_to_lower_the_loss(digits):
    def probed_at(lowering_from):
        detector, clean = Detector(mlp(), *digits, eps=0.0), torch.ones(8)
        verdicts = [detector.step(clean, clean + (-1 if step >= lowering_from else 1)) for step in range(140)]
        return [step for step, verdict in enumerate(verdicts, 1) if verdict]

    assert probed_at(999) == [20, 60, 140] and probed_at(80) == [20, 60, 100]
