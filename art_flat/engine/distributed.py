"""Exchanging gradients among the processes of a ``torchrun`` launch. Attack passes exchange nothing."""

from collections.abc import Callable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from art_flat.runtime.hardware import claim_gpu
from art_flat.runtime.holder import Holder

__all__ = ["as_one_pass", "claim_gpu", "parallel"]


def parallel(model: nn.Module) -> DistributedDataParallel:
    return DistributedDataParallel(model, find_unused_parameters=True)


def as_one_pass[T](wrapper: DistributedDataParallel | None, compute: Callable[[], T]) -> T:
    """Compute a loss from the wrapped model, however many passes that takes, as one forward pass of the wrapper."""
    if wrapper is None:
        return compute()
    model = wrapper.module
    wrapper.module = Holder(model)
    try:
        return wrapper(compute)
    finally:
        wrapper.module = model
