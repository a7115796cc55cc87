"""Measurements of a network around one batch. None changes a weight, a buffer or a mode."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from art_flat.core.attacks import GradientAttack, Slope, slope
from art_flat.core.criterion import class_indices
from art_flat.core.network import Network
from art_flat.core.norms import per_example
from art_flat.core.threat import Threat
from art_flat.data.examples import Examples
from art_flat.methods.flat import linear_perturbation_rate
from art_flat.methods.gradalign import cosine
from art_flat.overfitting.diagnosis import Reading
from art_flat.runtime.randomness import private_streams

PGD_STEPS = 10
_PGD_STEP_SIZE = 0.25


class Probe:
    """Use it within ``net.evaluating()``, as ``over_batches`` does. Passes that signals share are made once.

    :param attacking: Whether each class is attacked, if not all are.
    """

    def __init__(self, net: Network, threat: Threat, x: Tensor, y: Tensor, attacking: Tensor | None = None) -> None:
        self.net, self.x, self.y, self.full_threat = net, x, y, threat
        self.attacked = x.new_ones(len(x), dtype=torch.bool) if attacking is None else attacking[class_indices(y)]
        self.threat = threat if attacking is None else threat.scaled(per_example(self.attacked, x))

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
        attack = GradientAttack(self.net, self.threat, steps=PGD_STEPS, step_size=_PGD_STEP_SIZE)
        return attack(self.x, self.y, self.threat.random_start(self.x))

    @torch.no_grad()
    def outputs_at(self, points: Iterable[Tensor]) -> list[Tensor]:
        """For each version of the batch."""
        return [self.net(point) for point in points]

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
        there = slope(self.net, self.fgsm, self.y)
        self.fgsm_outputs, gradient = there.outputs, there.gradient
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

    def reading(self) -> Reading:
        """Accuracies in which an example counts against an attack only if it survived the weaker ones too."""
        net, labels = self.net, class_indices(self.y)
        clean = net.correct(self.clean.outputs, self.y)
        fgsm = clean & net.correct(self.fgsm_outputs, self.y)
        pgd = fgsm.clone()
        # On a GPU a new batch size costs more (cuDNN tunes for it) than attacking examples that are already lost.
        rows = fgsm & self.attacked if net.hardware.takes_any_batch_size else slice(None)
        x, y = self.x[rows], self.y[rows]
        if len(x):
            attack = GradientAttack(net, self.full_threat, steps=PGD_STEPS, step_size=_PGD_STEP_SIZE)
            pgd[rows] &= ~(attack.search(x, y, self.full_threat.random_start(x))[1] & self.attacked[rows])

        def by_class(indices: Tensor) -> tuple[int, ...]:
            return tuple(indices.bincount(minlength=net.loss.classes).tolist())

        return Reading(
            examples=len(self.x),
            clean=float(clean.float().mean()),
            fgsm=float(fgsm.float().mean()),
            pgd=float(pgd.float().mean()),
            loss=float(self.clean.losses.mean()),
            predicted=by_class(net.scores(self.clean.outputs).argmax(1)),
            labelled=by_class(labels),
            correct=by_class(labels[clean]),
            robust=by_class(labels[pgd]),
            exempt=float((clean & ~self.attacked).float().mean()),
        )


def over_batches[T](
    measure: Callable[[Probe], T],
    net: Network,
    threat: Threat,
    x: Tensor | Examples,
    y: Tensor,
    *,
    batch_size: int,
    seed: int = 0,
    attacking: Tensor | None = None,
) -> list[T]:
    """Measure each batch of ``x``, in eval mode and on a random stream of its own."""
    spans = [slice(first, first + batch_size) for first in range(0, len(x), batch_size)]
    with net.evaluating(), net.repeating(), private_streams(seed, net.device), net.hardware.autotuning(False):
        return [
            measure(Probe(net, threat, torch.as_tensor(x[rows], device=net.device), y[rows].to(net.device), attacking))
            for rows in spans
        ]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)
