"""Every use of torch's private names, so that a new release of torch has one file to break."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode


def copy_each(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(values))


def lerp_each(targets: Sequence[Tensor], values: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(list(targets), list(values), weight)


def set_unscales_itself(optimizer: Optimizer, unscales: bool) -> None:
    """``GradScaler`` then hands its scale and overflow flag to ``step``, and reads nothing back from the device."""
    vars(optimizer)["_step_supports_amp_scaling"] = unscales


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=limit)


@cache
def cpu_multiplies_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def renew_gradient_nodes(parameters: Sequence[Tensor]) -> None:
    """Make autograd build new accumulation nodes for these parameters.

    A loss kept from earlier training keeps the old nodes alive, and those run on the default stream, which a capture
    may not touch. torch lets go of a node when the parameter's type changes.
    """
    for parameter in parameters:
        values = parameter.data
        parameter.grad = None
        parameter.data = values.new_empty(0, dtype=torch.float32 if values.dtype == torch.float64 else torch.float64)
        parameter.data = values


class KernelMode(TorchDispatchMode):
    """Within its block, every kernel goes through ``__torch_dispatch__``."""


class FusedAttention(KernelMode):
    """Notes the longest sequence that the CPU's fused attention kernel is given within the block."""

    longest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.longest = max(self.longest, args[0].shape[-2], args[1].shape[-2])
        return func(*args, **(kwargs or {}))
