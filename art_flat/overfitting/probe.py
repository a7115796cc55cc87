"""Measurements of a network around one batch. None changes a weight, a buffer or a mode."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from itertools import islice
from operator import add
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from art_flat.core.attacks import GradientAttack, Slope, slope
from art_flat.core.criterion import class_indices
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.data.examples import Examples
from art_flat.methods.flat import linear_perturbation_rate
from art_flat.methods.gradalign import cosine
from art_flat.overfitting.diagnosis import Reading
from art_flat.runtime.randomness import private_streams

T = TypeVar("T")
PGD_STEPS = 10
_LIGHT = 110_000
"""Input values in a batch that needs little memory, whatever the network."""


class Probe:
    """Use it within ``net.evaluating()``, as ``over_batches`` does. Passes that signals share are made once."""

    def __init__(self, net: Network, threat: Threat, x: Tensor, y: Tensor) -> None:
        self.net, self.threat, self.x, self.y = net, threat, x, y

    @cached_property
    def clean(self) -> Slope:
        return slope(self.net, self.x, self.y)

    @cached_property
    def fgsm(self) -> Tensor:
        return self.threat.clipping(self.x)(self.x + self.threat.ascent(self.clean.gradient, self.x))

    @cached_property
    def fgsm_outputs(self) -> Tensor:
        with torch.no_grad():
            return self.net(self.fgsm)

    @cached_property
    def pgd(self) -> Tensor:
        return self._pgd_attack()(self.x, self.y, self.threat.random_start(self.x))

    def _pgd_attack(self) -> GradientAttack:
        return GradientAttack(self.net, self.threat, steps=PGD_STEPS, step_size=0.25)

    @torch.no_grad()
    def outputs_at(self, points: Iterable[Tensor]) -> list[Tensor]:
        """For each version of the batch. Those of a small batch share passes, which a large network makes faster."""
        waiting, outputs = iter(points), list[Tensor]()
        while together := list(islice(waiting, max(1, 16 // len(self.x)))):
            outputs += self.net(torch.cat(together)).chunk(len(together))
        return outputs

    def losses_at(self, points: Iterable[Tensor]) -> Tensor:
        """Examples × points."""
        return torch.stack([self.net.loss(outputs, self.y) for outputs in self.outputs_at(points)], dim=1)

    def rise(self) -> Tensor:
        """How much FGSM raises each loss. An example whose loss falls is abnormal."""
        return self.net.loss(self.fgsm_outputs, self.y) - self.clean.losses

    def lpr(self, k: float = 0.1) -> Tensor:
        inner = self.losses_at([self.x.lerp(self.fgsm, k)])[:, 0]
        return linear_perturbation_rate(self.clean.losses, inner, self.clean.losses + self.rise(), k)

    def lpr_t(self) -> Tensor:
        return self.rise() - _dot(self.fgsm - self.x, self.clean.gradient)

    def fosc(self) -> Tensor:
        gradient = slope(self.net, self.fgsm, self.y).gradient
        return _dot(self.threat.ascent(gradient, self.x) - (self.fgsm - self.x), gradient)

    def alignment(self) -> Tensor:
        nearby = slope(self.net, self.threat.random_start(self.x), self.y)
        value, defined = cosine(self.clean.gradient, nearby.gradient)
        return value.where(defined, torch.nan)

    def curve(self, direction: str, fractions: Sequence[float]) -> Tensor:
        """Losses (examples × fractions) along the FGSM or PGD perturbation."""
        end = self.pgd if direction == "pgd" else self.fgsm
        return self.losses_at(self.threat.clip(self.x.lerp(end, float(t))) for t in fractions)

    def surface(self, fractions: Sequence[float]) -> Tensor:
        """Losses (examples × FGSM fractions × PGD fractions) at sums of the two perturbations."""
        u, v = self.fgsm - self.x, self.pgd - self.x
        grid = self.losses_at(self.threat.clip(self.x + a * u + b * v) for a in fractions for b in fractions)
        return grid.view(-1, len(fractions), len(fractions))

    def reading(self, *, pgd: bool = True) -> Reading:
        """Accuracies in which an example counts against an attack only if it survived the weaker ones too.

        Without ``pgd``, FGSM's accuracy stands in for PGD's, as its upper bound.
        """
        clean = self.net.correct(self.clean.outputs, self.y)
        fgsm = clean & self.net.correct(self.fgsm_outputs, self.y)
        # On a GPU a new batch size costs more (cuDNN tunes for it) than attacking examples that are already lost.
        rows = fgsm if self.net.hardware.takes_any_batch_size else slice(None)
        x, y, broken = self.x[rows], self.y[rows], torch.zeros_like(fgsm)
        if pgd and len(x):
            broken[rows] = self._pgd_attack().search(x, y, self.threat.random_start(x))[1]
        classes = self.net.loss.classes
        predicted = self.net.scores(self.clean.outputs).argmax(1)
        return Reading(
            examples=len(self.x),
            clean=float(clean.float().mean()),
            fgsm=float(fgsm.float().mean()),
            pgd=float((fgsm & ~broken).float().mean()),
            loss=float(self.clean.losses.mean()),
            predicted=tuple(predicted.bincount(minlength=classes).tolist()),
            labelled=tuple(class_indices(self.y).bincount(minlength=classes).tolist()),
        )


def over_batches(
    measure: Callable[[Probe], T], net: Network, threat: Threat, x: Any, y: Tensor, *, batch_size: int, seed: int = 0
) -> list[T]:
    """Measure each batch of ``x`` (a tensor or ``Examples``), in eval mode and on a random stream of its own."""
    # On a CPU, passes over a few small inputs are mostly overhead. A summed loss would grow with a larger batch.
    if net.hardware.takes_any_batch_size and not net.loss.summed:
        batch_size = max(batch_size, min(128, _LIGHT // math.prod(x.shape[1:])))
    spans = [slice(first, first + batch_size) for first in range(0, len(x), batch_size)]
    with net.evaluating(), private_streams(seed, net.device), net.hardware.autotuning(False):
        return [
            measure(Probe(net, threat, torch.as_tensor(x[rows], device=net.device), y[rows].to(net.device)))
            for rows in spans
        ]


def validation_figures(net: Network, threat: Threat, x: Examples, y: Tensor, batch_size: int) -> dict[str, float]:
    """Loss and clean accuracy on all the examples; attacks, LPR and FOSC on a fixed 512 of them at most."""

    def plain(probe: Probe) -> Tensor:
        with torch.no_grad():
            outputs = net(probe.x)
        return torch.stack([net.loss(outputs, probe.y), net.correct(outputs, probe.y)], dim=1)

    def attacked(probe: Probe) -> tuple[Reading, Tensor]:
        return probe.reading(), torch.stack([probe.lpr(), probe.fosc()], dim=1)

    loss, clean = torch.cat(over_batches(plain, net, threat, x, y, batch_size=batch_size)).mean(0).tolist()
    rows = np.sort(np.random.default_rng(0).permutation(len(x))[:512])
    readings, signals = zip(
        *over_batches(attacked, net, threat, x.subset(rows), y[rows], batch_size=batch_size), strict=True
    )
    reading = reduce(add, readings)
    lpr, fosc = torch.cat(signals).mean(0).tolist()
    figures = {"loss": loss, "clean": clean, "fgsm": reading.fgsm, "pgd": reading.pgd, "lpr": lpr, "fosc": fosc}
    return {f"val_{name}": value for name, value in figures.items()}


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)
