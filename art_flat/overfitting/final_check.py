"""The guard's last look: which weights a run returns, and what must be said of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from art_flat.core.criterion import class_indices
from art_flat.engine.session import Session, Snapshot
from art_flat.errors import Caveat
from art_flat.overfitting.diagnosis import Diagnosis, Reading
from art_flat.overfitting.monitor import Monitor
from art_flat.overfitting.probe import over_batches
from art_flat.runtime.weights import swapped_in
from art_flat.settings.names import listed

_FIRST_LOOK = 256
"""Examples that are always attacked. The rest of the pool follows if they leave a doubt."""
_LOST = 0.05
"""A class is lost if no more than this share of its clean examples is recognised."""
_ENOUGH = 20
"""Examples on which a class is judged. One that has fewer is judged on all of them, if it has three."""


class Saved(NamedTuple):
    """A snapshot worth going back to."""

    step: int
    pgd: float
    snapshot: Snapshot


class Candidate(NamedTuple):
    name: str
    weights: list[Tensor] | None
    """None stands for those that the model holds."""
    verdict: Diagnosis


def select(
    session: Session, monitor: Monitor, saved: Sequence[Saved], *, may_replace: bool
) -> tuple[Candidate, Candidate]:
    """The last weights (averaged, if averaging is on), and those to return: others only if clearly better."""
    available = monitor.available

    def read(weights: list[Tensor] | None, first: int, end: int) -> Reading:
        with swapped_in(session.net.model, weights):
            return monitor.read(first, end - first)

    def may_be_bettered(reading: Reading) -> bool:
        behind = any(snapshot.pgd > reading.pgd_range()[1] for snapshot in saved)
        return behind or not _clearly_healthy(monitor.judge(reading), monitor.tolerance)

    (name, weights), *others = _versions("last", None if session.average is None else session.average.values, None)
    reading = read(weights, 0, min(available, _FIRST_LOOK))
    if reading.examples < available and (may_be_bettered(reading) or reading.pgd_range()[0] <= reading.majority):
        reading += read(weights, reading.examples, available)
    last = chosen = Candidate(name, weights, monitor.judge(reading))
    if may_replace and may_be_bettered(reading):
        # Weights that had learnt nothing yet can replace only diverged ones.
        least = 0.0 if last.verdict.kind == "diverged" else reading.guessing / 2
        for step, snapshot in {one.step: one.snapshot for one in saved if one.pgd >= least}.items():
            others += _versions(f"step {step}'s", snapshot["average"], snapshot["weights"])
        for name, weights in others:
            other = Candidate(name, weights, monitor.judge(read(weights, 0, available)))
            if _clearly_better(other.verdict, chosen.verdict, monitor.tolerance):
                chosen = other
    return last, chosen


def _versions(
    name: str, averaged: list[Tensor] | None, plain: list[Tensor] | None
) -> list[tuple[str, list[Tensor] | None]]:
    return [(name, plain)] if averaged is None else [(f"{name} averaged", averaged), (f"{name} unaveraged", plain)]


def _clearly_healthy(verdict: Diagnosis, tolerance: float) -> bool:
    return verdict.healthy and verdict.reading.gap <= tolerance


def _clearly_better(other: Diagnosis, chosen: Diagnosis, tolerance: float) -> bool:
    """Healthy accuracy wanders by several points, so healthy weights yield only to a wide lead."""
    useless = ("diverged", "constant")
    if other.kind in useless or chosen.kind in useless:
        return other.kind not in useless or (chosen.kind == "diverged" and other.kind == "constant")
    if _clearly_healthy(chosen, tolerance):
        return other.reading.pgd_range(1.64)[0] > chosen.reading.pgd_range(1.64)[1]
    return other.reading.pgd > chosen.reading.pgd_range(1.0)[1]


def shortcomings(verdict: Diagnosis, monitor: Monitor, class_names: Sequence[str] | None) -> Iterator[Caveat]:
    """What is wrong with the model, which holds the weights that ``verdict`` judged."""
    shares = monitor.pool.shares
    robust = verdict.reading.pgd_with(shares)
    if not verdict.healthy:
        yield Caveat("not-robust", f"The returned model is not robust. {verdict}")
    elif robust <= shares.max() + 1e-9:
        yield Caveat(
            "not-robust",
            f"The returned model is not robust: its PGD accuracy is {robust:.1%}, and always naming the largest class "
            f"would score {shares.max():.1%}. Train for longer, lower `eps`, or give rare classes more weight.",
        )
    if lost := _lost_classes(verdict.reading, monitor):
        names = [str(index) if class_names is None else repr(str(class_names[index])) for index in lost]
        yield Caveat(
            "lost-class",
            f"The returned model has lost {'class' if len(lost) == 1 else 'classes'} {listed(names, 10)}: even with no "
            "attack, it gets almost none of those training examples right. Give them more weight in the loss, or "
            "lower `eps`.",
        )


def _lost_classes(reading: Reading, monitor: Monitor) -> list[int]:
    net, pool = monitor.net, monitor.pool
    plainly_known = np.array(reading.correct) > np.maximum(2, 4 * _LOST * np.array(reading.labelled))
    doubtful = np.flatnonzero(~plainly_known & (pool.counts >= 3) & (pool.weights > 0)).tolist()
    if not doubtful:
        return []
    x, y = pool.of_classes(doubtful)
    parts = over_batches(
        lambda probe: net.correct(net(probe.x), probe.y), net, monitor.threat, x, y, batch_size=monitor.batch_size
    )
    right, labels = torch.cat(parts).cpu(), class_indices(y)
    outcomes = {index: right[labels == index].float() for index in doubtful}
    return [
        index
        for index, outcome in outcomes.items()
        if len(outcome) >= min(_ENOUGH, pool.counts[index]) and outcome.mean() <= _LOST
    ]
