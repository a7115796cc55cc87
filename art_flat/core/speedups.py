"""Ways to run a model faster that alter nothing but rounding, and are undone afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

SHORT_SEQUENCE = 300
"""Up to this length, whole attention matrices take less memory than half precision saves."""
_PRODUCTS = (nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)


class Speedups(NamedTuple):
    layout: torch.memory_format = torch.contiguous_format
    dtype: torch.dtype = torch.float32
    plain_attention: bool = False
    """The CPU's fused attention is slower in half precision than in float32, and plain products are faster."""
    tiles: bool = False
    """Whether repeated passes compute wide convolutions by Winograd's method."""


@contextmanager
def applied(speedups: Speedups, model: nn.Module, classes: int, *, weights_too: bool) -> Iterator[None]:
    with ExitStack() as undo:
        if speedups.layout == torch.channels_last:
            for weight in model.parameters() if weights_too else ():
                if weight.ndim == 4:
                    undo.callback(_restride, weight, weight.stride())
                    _restride(weight, weight.data.to(memory_format=torch.channels_last).stride())
            for layer in model.modules():
                if isinstance(layer, nn.Flatten):
                    undo.enter_context(layer.register_forward_pre_hook(_keep_gradient_channels_last))
        if speedups.dtype != torch.float32:
            heads = [layer for layer in model.modules() if type(layer) is nn.Linear]
            for head in [layer for layer in heads if layer.out_features in (1, classes)][-1:]:
                undo.enter_context(head.register_forward_hook(_exact_logits, prepend=True))
        if speedups.plain_attention:
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
            allow = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp  # It governs the CPU too.
            undo.callback(allow, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
            allow(True)
        yield


class KeptCasts(TorchFunctionMode):
    """Autocast rounds each weight anew on every pass. Within this block that is done once, and kept for the next.

    Autocast's own cache takes only weights that require a gradient.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._casts: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight = args[1] if func in _PRODUCTS and len(args) > 1 else None
        if isinstance(weight, nn.Parameter) and torch.is_autocast_enabled(weight.device.type):
            if weight not in self._casts:
                self._casts[weight] = weight.detach().to(self.dtype)
            args = (args[0], self._casts[weight], *args[2:])
        return func(*args, **(kwargs or {}))


def _restride(weight: Tensor, stride: tuple[int, ...]) -> None:
    weight.grad = None
    weight.data = weight.data.new_empty_strided(weight.shape, stride).copy_(weight.data)


def _keep_gradient_channels_last(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A flattened map's gradient comes back channels-first, and kernels are slow on mixed layouts."""
    if inputs[0].ndim == 4 and inputs[0].requires_grad and not torch.compiler.is_compiling():
        inputs[0].register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


def _exact_logits(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Compute the logits in float32: rounding them to half precision would be the largest error in LPR."""
    with torch.autocast(output.device.type, enabled=False):
        return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)
