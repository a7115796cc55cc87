"""Which arithmetic a network runs in, and keeping float16 gradients in range."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from art_flat.core.norms import per_example
from art_flat.runtime.hardware import Hardware
from art_flat.settings.options import Precision

_WORTH_BFLOAT16 = 4_000_000
"""Operations an example, below which converting to bfloat16 costs a CPU as much as it saves."""


class _Triable(Protocol):
    hardware: Hardware

    def trial(self, x: Tensor) -> Tensor: ...


def dtype_for(precision: Precision, net: _Triable, x: Tensor) -> torch.dtype:
    """What ``"auto"`` means follows from the hardware and the model, never from a timing.

    A GPU gets float16, which is as fast there as bfloat16 and finer. A CPU gets bfloat16 if it has that natively and
    the network does enough arithmetic on inputs like ``x``.
    """
    if precision != "auto":
        return getattr(torch, precision)
    if net.hardware.is_gpu:
        return torch.float16
    if not net.hardware.native_bfloat16:
        return torch.float32
    with FlopCounterMode(display=False) as counter:
        net.trial(x)
    return torch.bfloat16 if counter.get_total_flops() >= _WORTH_BFLOAT16 * len(x) else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def with_scaled_gradient(forward: Callable[[Tensor], Tensor], x: Tensor, *, by_example: bool) -> Tensor:
    """Lift the gradient into float16's range for the way back: one that underflows has sign 0 and attacks nothing.

    In eval mode each example can have its own factor. BatchNorm in train mode couples them, so they share one.
    """
    factors: list[Tensor] = []

    def lift(gradient: Tensor) -> Tensor:
        size = gradient.abs().amax(1) if by_example else gradient.abs().amax()
        factors.append(64 / size.clamp_min(1e-30).reshape(-1, 1))
        return gradient * factors[-1]

    def lower(gradient: Tensor) -> Tensor:
        # A gradient that starts at an inner layer was never lifted.
        finite = gradient.nan_to_num(0.0, 65504.0, -65504.0)
        return finite / per_example(factors.pop(), gradient) if factors else finite

    entry = x.view_as(x)
    entry.register_hook(lower)
    outputs = forward(entry)
    if outputs.requires_grad:
        outputs.register_hook(lift)
    return outputs
