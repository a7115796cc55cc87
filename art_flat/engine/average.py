"""Averaged weights."""

import torch
from torch import Tensor, nn

from art_flat.runtime import internals
from art_flat.runtime.weights import cloned, tensors_of


class Average:
    """An exponential moving average of weights and BatchNorm statistics.

    The decay warms up as n / (9 + n): a fixed one would leave a short run's average near its random start.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay, self.updates = decay, 0
        live = tensors_of(model)
        self.values: list[Tensor] = cloned(live)
        pairs = list(zip(self.values, live, strict=True))
        self._blended = [list(side) for side in zip(*(p for p in pairs if p[1].is_floating_point()), strict=True)]
        self._counters = [list(side) for side in zip(*(p for p in pairs if not p[1].is_floating_point()), strict=True)]

    @torch.no_grad()
    def update(self) -> None:
        decay = min(self.decay, self.updates / (9 + self.updates))
        self.updates += 1
        internals.lerp_each(self._blended[0], self._blended[1], 1 - decay)
        if self._counters:
            internals.copy_each(self._counters[0], self._counters[1])
