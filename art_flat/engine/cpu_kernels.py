"""Ways round two of torch's slow CPU kernels, as hooks that change nothing but rounding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def quick_gradients(model: nn.Module) -> Iterator[None]:
    """For a model on the CPU that is given channels-last inputs."""
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Flatten):
                hooks.enter_context(layer.register_forward_pre_hook(_keep_gradient_channels_last))
            elif _reads_grey_images(layer):
                hooks.enter_context(layer.register_forward_hook(_fold_input_gradient, prepend=True))
        yield


def _keep_gradient_channels_last(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A flattened map's gradient comes back channels-first, and CPU kernels are slow on mixed layouts."""
    if inputs[0].ndim == 4 and inputs[0].requires_grad and not torch.compiler.is_compiling():
        inputs[0].register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


def _reads_grey_images(layer: nn.Module) -> bool:
    """With fewer filters, torch's own kernel is as fast."""
    plain = type(layer) is nn.Conv2d and "forward" not in vars(layer) and not layer._forward_pre_hooks
    conv: Any = layer
    padded_simply = plain and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return padded_simply and conv.in_channels == 1 and conv.out_channels >= 16


def _fold_input_gradient(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """In an attack's pass, where the input alone needs a gradient."""
    trains = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    usual = len(inputs) == 1 and output.ndim == 4 and output.dtype == torch.float32
    if trains or not usual or not output.requires_grad or torch.compiler.is_compiling():
        return output
    return _FoldedGradient.apply(output.detach(), inputs[0], layer)


class _FoldedGradient(torch.autograd.Function):
    """oneDNN vectorises a convolution's input gradient over channels, so with one it is some three times too slow."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, layer: nn.Conv2d) -> Tensor:
        ctx.layer, ctx.size = layer, x.shape[2:]
        ctx.mark_dirty(output)  # Or torch would take it for a view, and refuse an in-place activation.
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        layer = ctx.layer
        patches = layer.weight.detach().flatten(1).T @ gradient.flatten(2)
        geometry = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        return None, nn.functional.fold(patches, ctx.size, *geometry), None
