"""Changes to a model's layers that make it faster and alter nothing but rounding. Each is undone after its block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def channels_last(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for weight in model.parameters():
            if weight.ndim == 4:
                undo.callback(_restride, weight, weight.stride())
                _restride(weight, weight.data.to(memory_format=torch.channels_last).stride())
        for layer in model.modules():
            if isinstance(layer, nn.Flatten):
                undo.enter_context(layer.register_forward_pre_hook(_keep_gradient_channels_last))
        yield


def _restride(weight: Tensor, stride: tuple[int, ...]) -> None:
    weight.grad = None
    weight.data = weight.data.new_empty_strided(weight.shape, stride).copy_(weight.data)


def _keep_gradient_channels_last(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A flattened map's gradient comes back channels-first, and kernels are slow on mixed layouts."""
    if inputs[0].ndim == 4 and inputs[0].requires_grad and not torch.compiler.is_compiling():
        inputs[0].register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


@contextmanager
def exact_head(model: nn.Module, classes: int) -> Iterator[None]:
    """Compute the logits in float32: rounding them to half precision would be the largest error in LPR."""

    def recompute(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(output.device.type, enabled=False):
            return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)

    heads = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.out_features in (1, classes)]
    with ExitStack() as hooks:
        for head in heads[-1:]:
            hooks.enter_context(head.register_forward_hook(recompute, prepend=True))
        yield
