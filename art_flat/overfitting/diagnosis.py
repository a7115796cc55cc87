"""The rule that turns a probe's accuracies into a verdict."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from art_flat.core.intervals import wilson
from art_flat.settings.guard import TOLERANCE

Kind = Literal["healthy", "overfitting", "constant", "diverged"]

GRAVE = 0.17
"""This far beyond the tolerance, a gap is a full collapse."""
NOISE = 1.28
"""Standard deviations of sampling noise to allow for: one-sided 90%."""

REMEDIES: dict[Kind, str] = {
    "healthy": "",
    "overfitting": "Train with PGD steps until the gap closes, as the guard does, or lower `eps` or the learning rate.",
    "constant": "Raise `eps_ramp_epochs`, lower `eps` or the learning rate, or use a larger model.",
    "diverged": "Lower the learning rate, set `clip_norm`, or train in float32.",
}


@dataclass(frozen=True)
class Reading:
    """Accuracies, as fractions, on one set of examples. The tuples are counts by class."""

    examples: int
    clean: float
    fgsm: float
    pgd: float
    loss: float = 0.0
    predicted: tuple[int, ...] = ()
    labelled: tuple[int, ...] = ()
    correct: tuple[int, ...] = ()
    robust: tuple[int, ...] = ()
    exempt: float = 0.0
    """The part of each accuracy that comes from classes which are not attacked."""

    def __add__(self, other: "Reading") -> "Reading":
        total = self.examples + other.examples
        means = {
            name: (getattr(self, name) * self.examples + getattr(other, name) * other.examples) / total
            for name in ("clean", "fgsm", "pgd", "loss", "exempt")
        }
        counts: dict[str, Any] = {
            name: tuple(a + b for a, b in zip(getattr(self, name), getattr(other, name), strict=True))
            for name in ("predicted", "labelled", "correct", "robust")
        }
        return Reading(total, **means, **counts)

    @property
    def gap(self) -> float:
        """The share of the examples that survive FGSM which PGD breaks. Being relative, it suits any accuracy."""
        survivors = self.fgsm - self.exempt
        return min(1.0, max(0.0, (self.fgsm - self.pgd) / survivors)) if survivors > 0 else 0.0

    @property
    def guessing(self) -> float:
        """What naming a class at random scores; 0 if the classes were not counted."""
        return 1 / len(self.labelled) if self.labelled else 0.0

    @property
    def majority(self) -> float:
        """What always naming the largest class scores; 0 if the classes were not counted."""
        return max(self.labelled, default=0) / self.examples

    @property
    def chance(self) -> float:
        """What a model that has learnt nothing scores. A useful one may score under a dominant class's share."""
        return min(self.majority, 0.5)

    @property
    def has_learnt(self) -> bool:
        """Whether the model resists FGSM at all. One that does not cannot have overfitted to it."""
        resists = wilson(self.fgsm, self.examples, NOISE)[0] > self.chance
        return resists or (self.clean > (1 + self.chance) / 2 and self.fgsm >= self.guessing / 2)

    def pgd_with(self, shares: Iterable[float]) -> float:
        """PGD accuracy on data whose classes have these shares."""
        by_class = zip(shares, self.robust, self.labelled, strict=True)
        recalls = [(share, robust / labelled) for share, robust, labelled in by_class if labelled]
        return float(sum(share * recall for share, recall in recalls) / (sum(share for share, _ in recalls) or 1))

    def gap_range(self, z: float = NOISE) -> tuple[float, float]:
        return wilson(self.gap, max(0.0, self.fgsm - self.exempt) * self.examples, z)

    def pgd_range(self, z: float = NOISE) -> tuple[float, float]:
        return wilson(self.pgd, self.examples, z)


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    reading: Reading
    evidence: str
    grave: bool = False
    """Whether the model has lost much of its use, and is not merely beginning to."""

    @property
    def healthy(self) -> bool:
        return self.kind == "healthy"

    @property
    def remedy(self) -> str:
        return REMEDIES[self.kind]

    def __str__(self) -> str:
        return f"{self.evidence} {self.remedy}".strip()


def diagnose(reading: Reading, best: Reading | None = None, *, tolerance: float = TOLERANCE) -> Diagnosis:
    """Judge a reading. ``best`` is the run's most robust earlier one at the same radius, if there is one."""
    accuracies = f"FGSM accuracy is {reading.fgsm:.0%} and PGD accuracy {reading.pgd:.0%}"
    if not math.isfinite(reading.loss):
        return Diagnosis("diverged", reading, f"Training diverged: the loss is {reading.loss}.", True)
    if is_constant(reading.predicted, reading.labelled):
        return Diagnosis("constant", reading, "The model is a constant predictor: it gives one class to all.", True)
    least_gap = reading.gap_range()[0]
    # Healthy runs dip by a third at a high learning rate, so only a fall by half counts.
    reached = 0.0 if best is None else best.pgd_range()[0]
    fallen = best is not None and reached > best.chance and reading.pgd_range()[1] < 0.5 * reached
    if reading.has_learnt and least_gap > tolerance:
        grave = fallen or least_gap > tolerance + GRAVE
        return Diagnosis("overfitting", reading, f"Catastrophic overfitting: {accuracies}.", grave)
    if best is not None and fallen:
        return Diagnosis("overfitting", reading, f"Robustness is lost: {accuracies}, down from {best.pgd:.0%}.", True)
    return Diagnosis("healthy", reading, f"{accuracies}.")


def is_constant(predicted: Sequence[int], labelled: Sequence[int]) -> bool:
    """From counts by class: one class takes nearly all predictions, and the rest get under a tenth of their due."""
    if not predicted:
        return False
    top, examples = max(range(len(predicted)), key=predicted.__getitem__), sum(predicted)
    given, due = examples - predicted[top], examples - labelled[top]
    return due >= 5 and given <= min(0.1 * due, 0.02 * examples)
