"""Checks for the usual ways in which a robust accuracy turns out to be false."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from art_flat.core.attacks import GradientAttack, slope
from art_flat.core.criterion import look_like_probabilities, margin
from art_flat.data.examples import Examples
from art_flat.evaluation.autoattack import AutoAttacks
from art_flat.evaluation.judge import Judge
from art_flat.evaluation.ledger import BROKEN
from art_flat.evaluation.suites import Stage
from art_flat.overfitting.diagnosis import is_constant

RANDOMISED, MASKED = "The outputs are randomised", "Gradients are zero or masked"
_OVERSTATED = "The robust accuracy is probably too high."


@dataclass
class Checks:
    judge: Judge
    auto: AutoAttacks
    x: Examples
    y: Tensor
    predicted: np.ndarray
    size: int
    """How many examples each check looks at."""

    def findings(self, survived: np.ndarray, *, square_ran: bool) -> Iterator[str]:
        yield from self._outputs()
        right = self.predicted == self.y.numpy()
        if right.any() and bool(self.judge.threat.eps.any()):
            yield from self._gradients(*self._some(right))
            yield from self._huge_radius(*self._some(right), clean=float(right.mean()))
            if min(self.size, survived.sum()) >= 3 and not square_ran:
                yield from self._black_box(*self._some(survived))

    def _some(self, eligible: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(eligible))[: self.size])
        device = self.judge.exact.device
        return torch.from_numpy(self.x[rows]).to(device), self.y[rows].to(device)

    def _outputs(self) -> Iterator[str]:
        x, _ = self._some(np.ones(len(self.y), dtype=bool))
        first, *again = (self.judge.outputs(x) for _ in range(3))
        if any((other - first).norm() > 1e-4 * first.norm() for other in again):
            yield f"{RANDOMISED}: one input gives different ones, which these attacks ignore. {_OVERSTATED}"
        if look_like_probabilities(first):
            yield "The model gives probabilities in place of logits, which weakens attacks. Remove its softmax."
        counts = [np.bincount(v.clip(0), minlength=self.auto.classes) for v in (self.predicted, self.y.numpy())]
        if is_constant(*(count.tolist() for count in counts)):
            yield (
                f"The model is a majority-class predictor: it gives class {counts[0].argmax()} for nearly every input, "
                "so its accuracy under attack shows no robustness."
            )

    def _margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        return margin(self.judge.exact.scores(outputs), y)

    def _gradients(self, x: Tensor, y: Tensor) -> Iterator[str]:
        gradient = slope(self.judge.exact, x, y, self._margin).gradient.flatten(1)
        useless = float(((gradient == 0).all(1) | gradient.isnan().any(1)).float().mean())
        if useless > 0.05:
            yield f"{MASKED} at {useless:.0%} of examples, so gradient attacks fail there. {_OVERSTATED}"

    def _huge_radius(self, x: Tensor, y: Tensor, clean: float) -> Iterator[str]:
        smallest, largest = (extreme.to(x.device) for extreme in self.x.extremes)
        net, threat = self.judge.exact, self.judge.threat
        span = (largest - smallest).max() if x.ndim > 2 else largest - smallest
        huge = replace(threat, eps=2 * torch.maximum(span, threat.eps), norm="inf")
        standing = torch.ones_like(y, dtype=torch.bool)
        for here, _ in GradientAttack(net, huge, steps=30, step_size=0.05, objective=self._margin).walk(x, y):
            standing &= net.correct(here.outputs, y)
            if (left := clean * float(standing.float().mean())) <= min(1 / self.auto.classes, 0.9 * clean):
                return
        yield f"Accuracy does not fall to chance at a huge eps: {left:.0%} remains. {_OVERSTATED}"

    def _black_box(self, x: Tensor, y: Tensor) -> Iterator[str]:
        stage = Stage("square", "square", 100, partial(self.auto.square, queries=100))
        broken = int((self.judge.attack(stage, x, y) == BROKEN).sum())
        if broken >= max(3, 0.08 * len(x)):
            yield (
                f"A short black-box attack broke {broken} of {len(x)} examples that the white-box ones did not. "
                f"Gradients may be masked. {_OVERSTATED} Run autoattack."
            )


def compare_attacks(by_attack: dict[str, float], stages: dict[str, dict[str, float]], examples: int) -> Iterator[str]:
    """What the attacks' results say about each other."""
    parts = stages.get("autoattack", {})
    white = [value for name, value in by_attack.items() if name not in ("square", "autoattack")]
    white += [parts["fab-t"]] if parts else []
    black = min(parts.get("square", 1.0), by_attack.get("square", 1.0))
    if white and (min(white) - black) * examples > max(1.5, 0.002 * examples):
        yield (
            f"The black-box Square attack beat the white-box ones by {100 * (min(white) - black):.1f} points. "
            "Gradients may be masked, and an adaptive attack may do better still."
        )
    several = [value for name, value in by_attack.items() if name.startswith("pgd")]
    if several and (min(several) - by_attack.get("fgsm", 1.0)) * examples > max(2.5, 0.03 * examples):
        yield f"One-step FGSM beat PGD, a sign of masked gradients. {_OVERSTATED}"
