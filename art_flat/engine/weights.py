"""Copying, averaging and fingerprinting a model's tensors. Always in place: a CUDA graph holds their addresses."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def is_small(model: nn.Module) -> bool:
    """Whether a few hundred extra passes would go unnoticed."""
    return sum(parameter.numel() for parameter in model.parameters()) < 1_000_000


@torch.no_grad()
def assign(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def cloned(value: Any) -> Any:
    """A deep copy of nested lists and dicts, with tensors detached."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, list):
        return [cloned(item) for item in value]
    if isinstance(value, dict):
        return {key: cloned(item) for key, item in value.items()}
    return value


@contextmanager
def swapped_in(model: nn.Module, values: Sequence[Tensor] | None) -> Iterator[None]:
    """Give the model other values for the block; with None, leave it as it is."""
    if values is None:
        yield
        return
    live = tensors_of(model)
    own = cloned(live)
    assign(live, values)
    try:
        yield
    finally:
        assign(live, own)


def state_digest(state: Mapping[str, Any]) -> str:
    content = hashlib.sha256()
    for name, value in state.items():
        if isinstance(value, Tensor):
            content.update(f"{name}{tuple(value.shape)}".encode())
            content.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()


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
        torch._foreach_lerp_(self._blended[0], self._blended[1], 1 - decay)
        if self._counters:
            torch._foreach_copy_(self._counters[0], self._counters[1])
