"""Choosing the weights that a guarded run returns."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from art_flat.core.intervals import wilson
from art_flat.engine.session import Session, Snapshot
from art_flat.overfitting.detector import SHORTEST, Watch
from art_flat.overfitting.diagnosis import NOISE, Diagnosis, Reading, diagnose
from art_flat.runtime.weights import swapped_in


class Kept(NamedTuple):
    """A snapshot worth going back to."""

    step: int
    pgd: float
    snapshot: Snapshot


class Candidate(NamedTuple):
    name: str
    weights: list[Tensor] | None
    """None stands for those that the model holds."""
    verdict: Diagnosis
    attacked: bool
    """Whether PGD was run on them."""


def select(session: Session, watch: Watch, kept: Sequence[Kept], *, may_replace: bool) -> tuple[Candidate, Candidate]:
    """The last weights (averaged, if averaging is on), and those to return: others only if clearly better."""

    most, pgd = watch.allowance(session.step), session.step >= SHORTEST or _beats_guessing(session, watch)

    def judged(name: str, weights: list[Tensor] | None, rows: slice, so_far: Reading | None = None) -> Candidate:
        with swapped_in(session.net.model, weights):
            reading = watch.read(rows, pgd=pgd) if so_far is None else so_far + watch.read(rows, pgd=pgd)
        return Candidate(name, weights, diagnose(reading, watch.best, tolerance=watch.tolerance), pgd)

    def doubtful(verdict: Diagnosis) -> bool:
        if session.step < SHORTEST:  # There is no snapshot to compare with, and a near-constant model is usual.
            return verdict.kind != "constant" and not _calm(verdict, watch.tolerance)
        return not _calm(verdict, watch.tolerance) or any(k.pgd > verdict.reading.pgd_range()[1] for k in kept)

    usual, *others = _versions("last", None if session.average is None else session.average.values, None)
    # A short run gets a short look, and a longer one only if that leaves a doubt.
    seen = session.step * watch.batch_size
    glance = max(4, min(16, seen // 32), seen // 100)
    last = judged(*usual, slice(glance))
    if doubtful(last.verdict) and glance < most:
        last = judged(*usual, slice(glance, most), last.verdict.reading)
    chosen = last
    if may_replace and doubtful(last.verdict):
        # Weights that had learnt nothing yet can replace only diverged ones.
        least = 0.0 if last.verdict.kind == "diverged" else last.verdict.reading.feeble
        for step, snapshot in {k.step: k.snapshot for k in kept if k.pgd >= least}.items():
            others += _versions(f"step {step}'s", snapshot["average"], snapshot["weights"])
        for other in (judged(*version, slice(most)) for version in others):
            if _clearly_better(other.verdict, chosen.verdict, watch.tolerance):
                chosen = other
    return last, chosen


def _beats_guessing(session: Session, watch: Watch) -> bool:
    """From the last epoch's accuracy under its own attack. A model that does not has not overfitted to that attack."""
    accuracy, examples = session.history[-1].get("accuracy", 1.0), session.steps_per_epoch * watch.batch_size
    return wilson(accuracy, examples, NOISE)[0] > 1 / session.net.loss.classes


def _versions(
    name: str, averaged: list[Tensor] | None, plain: list[Tensor] | None
) -> list[tuple[str, list[Tensor] | None]]:
    return [(name, plain)] if averaged is None else [(f"{name} averaged", averaged), (f"{name} unaveraged", plain)]


def _calm(verdict: Diagnosis, tolerance: float) -> bool:
    return verdict.healthy and verdict.reading.gap <= tolerance


def _clearly_better(other: Diagnosis, chosen: Diagnosis, tolerance: float) -> bool:
    """Healthy accuracy wanders by several points, so healthy weights yield only to a wide lead."""
    useless = ("diverged", "constant")
    if other.kind in useless or chosen.kind in useless:
        return other.kind not in useless or (chosen.kind == "diverged" and other.kind == "constant")
    if _calm(chosen, tolerance):
        return other.reading.pgd_range(1.64)[0] > chosen.reading.pgd_range(1.64)[1]
    return other.reading.pgd > chosen.reading.pgd_range(1.0)[1]
