"""The gradient attack behind every built-in method, as a torchattacks ``Attack``."""

import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor
from torchattacks.attack import Attack

from art_flat.core.network import Network
from art_flat.core.norms import per_example
from art_flat.core.threat import Threat

Objective = Callable[[Tensor, Tensor], Tensor]


class Slope(NamedTuple):
    """What the network does at one point."""

    point: Tensor
    outputs: Tensor
    losses: Tensor
    gradient: Tensor


def slope(net: Network, point: Tensor, y: Tensor, objective: Objective | None = None) -> Slope:
    """Outputs, per-example loss and its input gradient. A model that gives no gradient gets zeros."""
    with net.attacking(), torch.enable_grad():
        leaf = point.detach().requires_grad_()
        outputs = net(leaf)
        losses = (objective or net.loss)(outputs, y)
        if losses.requires_grad:
            (gradient,) = torch.autograd.grad(losses.sum(), leaf, materialize_grads=True)
        else:
            gradient = torch.zeros_like(leaf)
    return Slope(point, outputs.detach(), losses.detach(), gradient)


class GradientAttack(Attack):
    """Projected gradient ascent. One full step from the clean point is FGSM; several small ones are PGD.

    On images in 0..1 it gives what torchattacks' FGSM and PGD give. Beyond them it takes any ``Threat``, ascends the
    user's loss, scales float16 gradients, keeps the first pass for reuse, and leaves layer modes to the caller.

    :param step_size: In radii.
    :param project: Whether to stay within the ball; the input bounds hold either way.
    """

    def __init__(
        self,
        net: Network,
        threat: Threat,
        *,
        steps: int = 1,
        step_size: float = 1.0,
        project: bool = True,
        objective: Objective | None = None,
    ) -> None:
        # torchattacks reads the device from a parameter, which a model need not have.
        super().__init__("GradientAttack", SimpleNamespace(parameters=lambda: iter([threat.eps])))
        self.model = net
        self.threat, self.steps, self.step_size = threat, steps, step_size
        self.project, self.objective = project, objective

    # torchattacks searches every assigned value for nested attacks, which costs more than a small network's pass.
    __setattr__ = object.__setattr__

    def __call__(self, inputs: Tensor, labels: Tensor, start: Tensor | None = None) -> Tensor:
        return self.forward(inputs, labels, start)

    def forward(self, inputs: Tensor, labels: Tensor, start: Tensor | None = None) -> Tensor:
        with self.model.repeating() if self.steps > 1 else self.model.attacking():
            for _, following in self.walk(inputs, labels, start):
                last = following
        return last

    def walk(self, x: Tensor, y: Tensor, start: Tensor | None = None) -> Iterator[tuple[Slope, Tensor]]:
        """For each step, what was found where it began, and the point that it reached."""
        cannot_leave = start is None and self.steps * self.step_size <= 1
        confine = self.threat.projection(x) if self.project and not cannot_leave else self.threat.clipping(x)
        point = x if start is None else start
        for index in range(self.steps):
            here = slope(self.model, point, y, self.objective)
            if index == 0:
                self.first = here
            point = confine(point.add(self.threat.ascent(here.gradient, x), alpha=self.step_size))
            yield here, point

    def search(self, x: Tensor, y: Tensor, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For measuring: a misclassified point on each example's path if it met one, else the last; and which did."""
        found = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        points = x if start is None else start
        for taken, (here, following) in enumerate(self.walk(x, y, start), 1):
            found |= ~self.model.correct(here.outputs, y)
            points = torch.where(per_example(found, x), points, following)
            # Each new batch size has its price in kernel set-up; on a GPU, more than the broken examples would cost.
            if self.model.hardware.takes_any_batch_size and 4 * int(found.sum()) >= len(x):
                if (rest := ~found).any():
                    onward = copy.copy(self)
                    onward.steps -= taken
                    points[rest], found[rest] = onward.search(x[rest], y[rest], points[rest])
                return points, found
        with torch.no_grad():
            return points, found | ~self.model.correct(self.model(points), y)
