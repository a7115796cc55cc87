"""What a training method is, and what it is handed on each batch."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from art_flat.core.attacks import GradientAttack, Objective, Slope
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.settings.options import Options


class Clock(NamedTuple):
    """Where the run stands. Every process of a distributed run sees the same clock and draws the same numbers."""

    batch: int
    progress: float
    """From 0 at the first batch towards 1 at the last."""
    rng: np.random.Generator
    epoch_draw: float
    """A uniform number in [0, 1) that holds for the whole epoch."""


class Plan(NamedTuple):
    """A method's choices for one batch. ``loss`` is captured once and replayed, so it may vary only through these."""

    variant: Hashable = None
    """Selects a branch of ``loss``; each value gets its own CUDA graph."""
    knobs: Mapping[str, float] = {}
    """Numbers that change from batch to batch; ``loss`` reads them as tensors."""
    guarded: bool = True
    """False while the method gives up robustness on purpose, so that the guard does not interfere."""


class AttackSpec(NamedTuple):
    """An attack in outline. Sizes are in radii; ``eps`` is set where it differs from the trainer's."""

    steps: int = 1
    step_size: float = 1.0
    start: float = 0.0
    eps: float | None = None


@dataclass
class Step:
    """One batch, with the tools to turn it into a loss."""

    net: Network
    x: Tensor
    y: Tensor
    threat: Threat
    """The threat model for this batch: ramped, and of radius 0 for examples that ``ratio`` leaves clean."""
    strength: Tensor
    """The factor by which that radius is below the full one."""
    chosen: Tensor | None
    """The rows to attack, or None for all."""
    rows: slice
    """Where this part of an accumulated batch sits in the whole."""
    variant: Hashable
    knobs: Mapping[str, Tensor]
    state: Mapping[str, Tensor]
    backward: Callable[[Tensor], Tensor | float]
    """Adds a further loss's gradient to this update, and returns the factor that the loss was scaled by."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    start: Slope | None = None
    """What the latest ``attack`` found at its starting point."""

    def attack(
        self,
        *,
        steps: int = 1,
        step_size: float = 1.0,
        start: Tensor | None = None,
        project: bool = True,
        objective: Objective | None = None,
    ) -> Tensor:
        """Adversarial examples for the batch; with no arguments, FGSM. See ``GradientAttack``."""
        attack = GradientAttack(
            self.net, self.threat, steps=steps, step_size=step_size, project=project, objective=objective
        )
        adversarial = attack(self.x, self.y, start)
        self.start = attack.first
        return adversarial

    def run(self, spec: AttackSpec) -> Tensor:
        start = self.threat.random_start(self.x, spec.start) if spec.start else None
        return self.attack(steps=spec.steps, step_size=spec.step_size, start=start)

    def losses(self, outputs: Tensor) -> Tensor:
        """The user's loss for each example."""
        return self.net.loss(outputs, self.y)

    def train_on(self, points: Tensor) -> Tensor:
        """The mean loss of a training pass over ``points``, observed."""
        outputs = self.net(points)
        losses = self.losses(outputs)
        self.observe(outputs, losses, None if self.start is None else self.start.losses)
        return losses.mean()

    def observe(self, outputs: Tensor, losses: Tensor, before: Tensor | None) -> None:
        """Record the free signals: accuracy at the trained point, and whether the attack lowered the loss."""
        self.record("accuracy", self.net.correct(outputs, self.y))
        if before is not None:
            self.record("abnormal", losses < before)

    def record(self, name: str, values: Tensor) -> None:
        """Put the epoch's mean of these values in the history."""
        self.metrics[name] = values.detach().float().mean()


class Method(Options):
    """Turns a batch into a loss. Settings are the fields; a method keeps nothing else on itself.

    ``loss`` must not read tensors back to Python (no ``.item()``, no ``if tensor``), or the step cannot be captured.
    """

    compilable: ClassVar[bool] = True
    """False if the loss hooks into layers or differentiates twice."""
    half_precision: ClassVar[bool] = True
    """False if the loss holds gradients, which float16 loses."""

    def loss(self, step: Step) -> Tensor:
        raise NotImplementedError

    def plan(self, clock: Clock) -> Plan:
        return Plan()

    def attacks(self) -> list[AttackSpec]:
        """The attacks that the method trains against. With none it is not adversarial, and is not guarded."""
        return [AttackSpec()]

    def updates(self) -> int:
        """How many times each batch is handed to ``loss``, with a weight update after each."""
        return 1

    def initial_state(self, net: Network, batch: Tensor) -> dict[str, Tensor]:
        """Tensors that ``loss`` updates in place and checkpoints keep. ``batch`` is zeros, of the largest size."""
        return {}

    def problems(self, net: Network) -> Iterator[str]:
        """Reasons why the method cannot train this network."""
        return iter(())


class AttackMethod(Method):
    """Trains on the examples of the method's one attack."""

    def loss(self, step: Step) -> Tensor:
        return step.train_on(step.run(self.attacks()[0]))


def pick(weights: Iterable[float], draw: float) -> int:
    """The index that a uniform draw in [0, 1) lands on, when indices are as likely as their weights."""
    edges = list(accumulate(weights))
    return bisect_right(edges, draw * edges[-1])
