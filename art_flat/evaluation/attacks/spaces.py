"""Coordinates in which pyautoattack, which knows only 0..1 and one radius, can attack any threat model."""

import math

import torch
from torch import Tensor

from art_flat.core.network import Network
from art_flat.core.threat import Threat


class UnitSpace:
    """Inputs with one range and one radius, mapped onto 0..1. The attacks then run exactly as published."""

    def __init__(self, net: Network, threat: Threat, x: Tensor, channels_first: bool) -> None:
        assert threat.low is not None and threat.high is not None
        self.net, self.low, self.span = net, float(threat.low), float(threat.high - threat.low)
        self.transposed = x.ndim == 4 and not channels_first
        self.eps = float(threat.eps) / self.span
        unit = (x - self.low) / self.span
        self.start = (unit.permute(0, 3, 1, 2) if self.transposed else unit).contiguous()

    @staticmethod
    def suits(threat: Threat) -> bool:
        if threat.low is None or threat.high is None or threat.restrictions is not None:
            return False
        return all(value.ndim == 0 and bool(value.isfinite()) for value in (threat.eps, threat.low, threat.high))

    def raw(self, unit: Tensor, rows: Tensor | None = None) -> Tensor:
        x = unit.permute(0, 2, 3, 1).contiguous() if self.transposed else unit
        return x if (self.low, self.span) == (0, 1) else x * self.span + self.low

    def __call__(self, unit: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.net.scores(self.net(self.raw(unit, rows)))


class OffsetSpace:
    """Each example's own perturbation, in radii, laid out on a square grey image.

    It serves radii and bounds by feature, fixed features, limits, unbounded inputs and tables. A call must hold the
    whole batch in order, or say which ``rows`` of it.
    """

    eps = 0.25

    def __init__(self, net: Network, threat: Threat, x: Tensor) -> None:
        self.net, self.threat, self.x = net, threat, x
        # Square never moves its window into the last row or column, and its L2 form needs a side of five.
        self.side = max(5, math.isqrt(x[0].numel() - 1) + 1)
        self.start = torch.full((len(x), 1, self.side + 1, self.side + 1), 0.5, device=x.device)

    def raw(self, unit: Tensor, rows: Tensor | None = None) -> Tensor:
        x = self.x if rows is None else self.x[rows]
        offset = unit[:, 0, : self.side, : self.side].flatten(1)[:, : x[0].numel()].reshape(x.shape)
        point = x + (offset - 0.5) / self.eps * self.threat.radii(x)
        # The gradient passes straight through the bounds, so that an attack can come back from beyond them.
        return self.threat.clipping(x)(point.detach()) + (point - point.detach())

    def __call__(self, unit: Tensor, rows: Tensor | None = None) -> Tensor:
        return self.net.scores(self.net(self.raw(unit, rows)))


Space = UnitSpace | OffsetSpace
