"""Half precision and channels-last for the length of a job, each kept only if the model bears it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from art_flat.engine.cpu_kernels import quick_gradients
from art_flat.engine.randomness import device_state, host_state, private_streams
from art_flat.errors import InputError
from art_flat.network import Network

log = logging.getLogger("art_flat")

Precision = Literal["auto", "float32", "float16", "bfloat16"]


def dtype_for(precision: Precision, device: torch.device) -> torch.dtype:
    """float16 on a GPU: bfloat16 is too coarse for LPR, which is a small difference of losses."""
    if precision == "auto":
        return torch.float16 if device.type == "cuda" else torch.float32
    return getattr(torch, precision)


@contextmanager
def fast_path(net: Network, x: Tensor, dtype: torch.dtype) -> Iterator[None]:
    """Speed up the network for inputs like ``x``, and undo it afterwards."""
    with ExitStack() as undo:
        undo.callback(vars(net).update, dtype=torch.float32, channels_last=False, compiled=None)
        if x.ndim == 4 and any(isinstance(layer, nn.Conv2d) for layer in net.modules):
            with ExitStack() as layout:
                layout.enter_context(_channels_last(net.model))
                if x.is_cpu:
                    layout.enter_context(quick_gradients(net.model))
                net.channels_last = True
                if _runs(net, x):
                    undo.enter_context(layout.pop_all())
                else:
                    net.channels_last = False
                    log.info("The model does not take channels-last tensors (a .view, perhaps), so it runs without.")
        if dtype != torch.float32:
            net.dtype = dtype
            undo.enter_context(_exact_head(net))
            if not _runs(net, x):
                net.dtype = torch.float32
                log.warning("The model fails or overflows in %s, so it runs in float32.", dtype)
        yield


def trial(net: Network, x: Tensor) -> Tensor:
    """The model's outputs on a few inputs, checked for their form. Nothing in the model changes."""
    try:
        with net.evaluating(), torch.no_grad(), private_streams(0, net.device):
            outputs = net(x)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError) as error:
        raise InputError(
            f"The model must turn float32 inputs of shape {tuple(x.shape)} into one tensor of logits, but: {error}"
        ) from error
    classes = net.loss.classes
    if outputs.shape not in [(len(x), classes), (len(x), 1 if classes == 2 else classes)]:
        raise InputError(
            f"The model gives outputs of shape {tuple(outputs.shape[1:])}, but there are {classes} classes. "
            "Correct nb_classes or the last layer."
        )
    return outputs


def draws_random_numbers(net: Network, x: Tensor) -> bool:
    """Whether a pass in the model's present mode moves a random stream, as dropout does."""
    with net.attacking(), torch.no_grad(), private_streams(0, net.device):
        before = host_state(), device_state(net.device)
        net(x)
        return before != (host_state(), device_state(net.device))


def _runs(net: Network, x: Tensor) -> bool:
    try:
        with net.attacking(), torch.enable_grad(), private_streams(0, net.device):
            leaf = x.clone().requires_grad_()
            outputs = net(leaf)
            if outputs.requires_grad:
                torch.autograd.grad(outputs.sum(), leaf, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return bool(outputs.isfinite().all())


@contextmanager
def _channels_last(model: nn.Module) -> Iterator[None]:
    kernels = [weight for weight in model.parameters() if weight.ndim == 4]
    strides = [weight.stride() for weight in kernels]
    for weight in kernels:
        weight.grad = None
        weight.data = weight.data.to(memory_format=torch.channels_last)
    try:
        yield
    finally:
        for weight, stride in zip(kernels, strides, strict=True):
            weight.grad = None
            weight.data = weight.data.new_empty_strided(weight.shape, stride).copy_(weight.data)


@contextmanager
def _exact_head(net: Network) -> Iterator[None]:
    """Compute the logits in float32: rounding them to half precision would be the largest error in LPR."""

    def recompute(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        with torch.autocast(net.device.type, enabled=False):
            return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)

    heads = [layer for layer in net.modules if type(layer) is nn.Linear and layer.out_features in (1, net.loss.classes)]
    with ExitStack() as hooks:
        for head in heads[-1:]:
            hooks.enter_context(head.register_forward_hook(recompute, prepend=True))
        yield
