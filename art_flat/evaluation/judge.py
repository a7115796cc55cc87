"""Counting only what the user's own model confirms, in float32 and within the threat model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from art_flat.core.attacks import slope
from art_flat.core.criterion import margin
from art_flat.core.network import Network
from art_flat.core.norms import per_example
from art_flat.core.threat import Threat
from art_flat.evaluation.progress import BROKEN, HELD, OUTSIDE

Run = Callable[[Network, Tensor, Tensor], Tensor]
"""From a network, raw inputs and class indices to one candidate an example."""

_TOLERABLE_LOSS = 0.03
"""The share of an attack step's effect that half precision may lose or blur."""
_ALMOST_INSIDE = 0.03
"""In radii. FAB's nearest point may lie this far out in half precision, and inside in float32."""


class Verdicts(NamedTuple):
    outcomes: Tensor
    points: Tensor
    margins: Tensor


@dataclass(frozen=True)
class Judge:
    exact: Network
    """The user's own model, which has the last word."""
    precise: Network
    """The same in float32, for attacks."""
    fast: Network
    threat: Threat
    probabilities: bool = False
    """Whether the model ends in a softmax."""
    noise: float = 0.0
    """How far ``fast`` may be wrong about a margin."""

    def outputs(self, x: Tensor) -> Tensor:
        """The user's own model in strict float32, which on a GPU means without TF32."""
        with torch.no_grad(), self.exact.hardware.strict_float32():
            return self.exact(x)

    def logits(self, outputs: Tensor) -> Tensor:
        """One logit a class, even from a model that gives probabilities."""
        return outputs.clamp_min(1e-38).log() if self.probabilities else self.exact.scores(outputs)

    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        return margin(self.logits(outputs), y)

    def calibrated(self, x: Tensor, y: Tensor, *, insist: bool) -> "Judge":
        """Measure the fast network's error. Unless told to ``insist``, drop it if that would blunt attacks."""
        if self.fast.dtype == torch.float32:
            return self
        start = self.threat.random_start(x)
        with self.exact.hardware.strict_float32():
            true = slope(self.precise, start, y, self.margin)
        rounded = slope(self.fast, start, y, self.margin)
        errors = (rounded.losses - true.losses).abs()
        ideal, reached = ((self.threat.ascent(found.gradient, x) * true.gradient).sum() for found in (true, rounded))
        if insist or bool(torch.maximum(ideal - reached, errors.sum()) <= _TOLERABLE_LOSS * ideal):
            return replace(self, noise=2 * float(errors.max()))
        return self.in_float32()

    def in_float32(self) -> "Judge":
        return self if self.fast.dtype == torch.float32 else replace(self, fast=self.precise, noise=0.0)

    @torch.no_grad()
    def attack(self, run: Run, x: Tensor, y: Tensor) -> Verdicts:
        """Run an attack. Where half precision may have cost it a success, run it again in strict float32."""
        found = self.verdicts(x, y, run(self.fast, x, y))
        if self.fast.dtype != torch.float32:
            close = (found.margins > -self.noise) | ~self.fast.correct(self.fast(found.points), y)
            close &= (found.outcomes != BROKEN) & self.threat.contains(x, found.points, slack=_ALMOST_INSIDE)
            if bool(close.any()):
                x, y = x[close], y[close]
                with self.exact.hardware.strict_float32():
                    again = self.verdicts(x, y, run(self.precise, x, y))
                for values, new in zip(found, again, strict=True):
                    values[close] = new
        return found

    def verdicts(self, x: Tensor, y: Tensor, candidates: Tensor) -> Verdicts:
        """A point that rounding left just outside is moved in; one that is well outside does not count."""
        # A column of whole numbers may hold a stray fraction, which is allowed to stay.
        candidates = torch.where(candidates == x, x, self.threat.snap(candidates))
        near = self.threat.contains(x, candidates, slack=1e-3)
        points = torch.where(per_example(near, x), self.threat.project(x, candidates), candidates.nan_to_num())
        outputs = self.outputs(points)
        counted = torch.where(near & self.threat.contains(x, points), BROKEN, OUTSIDE)
        return Verdicts(torch.where(self.exact.correct(outputs, y), HELD, counted), points, self.margin(outputs, y))
