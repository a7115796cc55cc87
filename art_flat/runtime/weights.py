"""Copying, averaging and fingerprinting a model's tensors. Always in place: a CUDA graph holds their addresses."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from art_flat.runtime.plain import mapped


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
    return mapped(lambda item: item.detach().clone() if isinstance(item, Tensor) else item, value)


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
