"""Triage's own attack: gradient ascent, in shrinking steps, on one wrong class's lead over the right one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from art_flat.core.attacks import slope
from art_flat.core.norms import per_example
from art_flat.evaluation.judge import Judge

_FIRST_STEP = 2.0
"""In radii: enough to cross the ball. Later steps shrink along a cosine."""


class Climbed(NamedTuple):
    points: Tensor
    """Where each example came nearest to being misclassified, or went furthest beyond that."""
    leads: Tensor
    """For each class, its greatest lead over the right class anywhere on the way."""


@torch.no_grad()
def climb(judge: Judge, x: Tensor, y: Tensor, targets: Tensor, steps: int) -> Climbed:
    """Climb from random points. Nothing is read back from the device."""
    net, threat = judge.fast, judge.threat
    if x.ndim == 4:
        # That is how gradients come back, and arithmetic on mixed layouts is slow.
        x = x.contiguous(memory_format=torch.channels_last)
    project, (lower, upper) = threat.projection(x), threat.box(x)

    def leads_at(outputs: Tensor) -> Tensor:
        logits = judge.logits(outputs)
        return logits - logits.gather(1, y[:, None])

    def objective(outputs: Tensor, _: Tensor) -> Tensor:
        return leads_at(outputs).gather(1, targets[:, None])[:, 0]

    point = threat.random_start(x)
    nearest = point
    leads = torch.full((len(x), net.loss.classes), -torch.inf, device=x.device)
    for step in range(steps + 1):
        here = slope(net, point, y, objective) if step < steps else None
        # A NaN output counts as a mistake, so it is the best that can be found.
        now = leads_at(net(point) if here is None else here.outputs).nan_to_num(torch.inf)
        now.scatter_(1, y[:, None], -torch.inf)
        nearest = torch.where(per_example(now.amax(1) > leads.amax(1), x), point, nearest)
        leads = torch.maximum(leads, now)
        if here is not None:
            pull = here.gradient
            if not threat.ball.is_box:
                # A step's length is shared among the features, so none of it goes to those that are at their limit.
                pull = pull * torch.where(pull > 0, point < upper, point > lower)
            length = _FIRST_STEP * (1 + math.cos(math.pi * step / steps)) / 2
            point = project(point.add(threat.ascent(pull, x), alpha=length))
    return Climbed(nearest, leads)
