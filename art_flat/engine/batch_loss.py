"""From a batch to its loss: the part of a step that the trainers and ``AdversarialLoss`` share."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from art_flat.core.criterion import class_indices
from art_flat.core.network import Network
from art_flat.core.norms import per_example
from art_flat.core.threat import Threat
from art_flat.errors import InputError
from art_flat.methods.awp import perturbed_loss
from art_flat.methods.base import Method, Step

Backward = Callable[[Tensor], Tensor | float]


class Task(NamedTuple):
    """What to compute on a batch. Equal tasks run the same kernels."""

    method: Method
    variant: Hashable = None
    awp: float = 0.0

    @property
    def key(self) -> Hashable:
        return id(self.method), self.variant, self.awp


@dataclass
class BatchLoss:
    """Hands a batch to a method, with the radius that each example is due. It reads nothing back from the device."""

    net: Network
    threat: Threat
    state: dict[str, Tensor]
    """The method's own."""
    ratio: float = 1.0
    attacking: Tensor | None = None
    """Whether each class is attacked, if not all are."""
    _knobs: dict[str, Tensor] = field(default_factory=dict)
    _knob_values: dict[str, float] = field(default_factory=dict)

    def set_knobs(self, knobs: Mapping[str, float], strength: float) -> None:
        """Numbers that change between batches go into tensors, where a captured graph finds them."""
        for name, value in {**knobs, "strength": strength}.items():
            if name not in self._knobs:
                self._knobs[name] = torch.zeros((), device=self.net.device)
            if self._knob_values.get(name) != value:
                self._knobs[name].fill_(value)
                self._knob_values[name] = value

    def __call__(
        self, task: Task, x: Tensor, y: Tensor, rows: slice, backward: Backward
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the method's metrics. ``rows`` says where this part of a batch sits in the whole."""
        strength, chosen = self._knobs["strength"], None
        if self.ratio < 1:
            order = torch.rand(len(x), device=x.device).argsort()
            attacked = math.ceil(self.ratio * len(x))
            chosen = order[:attacked]
            strength = strength * per_example(order.argsort() < attacked, x)
        if self.attacking is not None:
            strength = strength * per_example(self.attacking[class_indices(y)], x)
        threat = self.threat.scaled(strength)
        step = Step(self.net, x, y, threat, strength, chosen, rows, task.variant, self._knobs, self.state, backward)
        with self.net.stepping(len(x)):
            loss = perturbed_loss(task.method, step, task.awp) if task.awp else task.method.loss(step)
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            raise InputError(f"{type(task.method).__name__}.loss must return one number that depends on the weights.")
        return loss, step.metrics
