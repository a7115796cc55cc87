"""Muon for convolutional networks."""

import math
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from art_flat.errors import InputError
from art_flat.runtime import internals
from art_flat.runtime.hardware import Hardware

_TINY = 1e-12


def orthogonalise(matrices: Tensor, iterations: int = 3) -> Tensor:
    """Push the singular values of a batch of matrices towards 1 with a quintic Newton–Schulz iteration.

    The work and the result are in bfloat16 where the hardware has that.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    dtype = torch.bfloat16 if Hardware(x.device).native_bfloat16 else torch.float32
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(_TINY)).to(dtype)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for convolution kernels (after Keller Jordan's Muon), and SGD for everything else.

    Each kernel is taken as an (outputs × rest) matrix and rescaled to Frobenius norm √outputs before its step. That
    replaces weight decay, and is harmless only when a normalisation layer follows; otherwise, and for pretrained
    weights, pass ``rescale=False``. Give it parameters and it makes the two groups, both open to a scheduler; or give
    it groups with ``"muon": True`` or ``False``.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.07,
        *,
        momentum: float = 0.6,
        rescale: bool = True,
        other_lr: float = 0.2,
        other_momentum: float = 0.9,
        weight_decay: float = 5e-4,
    ) -> None:
        if min(lr, other_lr, weight_decay) < 0 or not (0 <= momentum < 1 and 0 <= other_momentum < 1):
            raise InputError("Muon's rates and weight decay must be at least 0, and its momenta in [0, 1).")
        given = list(params)
        groups = []
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            parameters = list(group["params"])
            for muon in (True, False):
                chosen = [p for p in parameters if (group.get("muon", p.ndim > 2) and p.ndim > 1) == muon]
                others = {} if muon else {"lr": other_lr, "momentum": other_momentum, "weight_decay": weight_decay}
                if chosen:
                    groups.append({**others, **group, "params": chosen, "muon": muon})
        defaults = {"lr": lr, "momentum": momentum, "rescale": rescale, "weight_decay": 0.0, "muon": False}
        super().__init__(groups, defaults)
        internals.set_unscales_itself(self, True)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            parameters = sorted((p for p in group["params"] if p.grad is not None), key=_matrix_shape)
            for parameter in parameters:
                if "momentum_buffer" not in self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            if parameters:
                self._step_group(parameters, group)
        return loss

    def _step_group(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """The group is stepped as one long vector, and kernels of one shape as one batch, to launch few kernels."""
        buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        old_weights, old_momentum, gradient = (
            torch.cat([_in_memory_order(value, like).flatten() for value, like in zip(values, parameters, strict=True)])
            for values in (parameters, buffers, [parameter.grad for parameter in parameters])
        )
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            gradient /= scale
        if group["weight_decay"]:
            gradient.add_(old_weights, alpha=group["weight_decay"])
        momentum = gradient.add(old_momentum, alpha=group["momentum"])
        if group["muon"]:
            nesterov = gradient.add_(momentum, alpha=group["momentum"])
            weights = self._stepped_kernels(parameters, old_weights, nesterov, group)
        else:
            weights = old_weights.add(momentum, alpha=-group["lr"])
        if overflowed is not None:
            usable = overflowed == 0
            weights, momentum = weights.where(usable, old_weights), momentum.where(usable, old_momentum)
        targets = [
            _in_memory_order(value, like) for value, like in zip(parameters + buffers, parameters * 2, strict=True)
        ]
        sizes = [parameter.numel() for parameter in parameters]
        parts = [*weights.split(sizes), *momentum.split(sizes)]
        internals.copy_each(targets, [part.view(target.shape) for part, target in zip(parts, targets, strict=True)])

    @staticmethod
    def _stepped_kernels(parameters: list[Any], weights: Tensor, momentum: Tensor, group: dict[str, Any]) -> Tensor:
        shapes = [(len(list(alike)), *shape) for shape, alike in groupby(parameters, _matrix_shape)]
        sizes = [math.prod(shape) for shape in shapes]
        kernels, pulls = (
            [part.view(shape) for part, shape in zip(values.split(sizes), shapes, strict=True)]
            for values in (weights, momentum)
        )
        directions = torch.cat([orthogonalise(pull).flatten() for pull in pulls])
        if not group["rescale"]:
            return weights.add(directions, alpha=-group["lr"])
        stepped = directions.to(weights.dtype).mul_(-group["lr"])
        for part, alike in zip(stepped.split(sizes), kernels, strict=True):
            norms = alike.norm(dim=(1, 2), keepdim=True).clamp_min(_TINY)
            part.view(alike.shape).addcdiv_(alike, norms, value=alike.shape[1] ** 0.5)
        return stepped


def _matrix_shape(parameter: Tensor) -> tuple[int, int]:
    rows = len(parameter) if parameter.ndim else 1
    return rows, parameter.numel() // max(1, rows)


def _in_memory_order(values: Tensor, like: Tensor) -> Tensor:
    """A view that flattens without a copy if ``like`` is channels-last. The order of columns is nothing to Muon."""
    return values if like.is_contiguous() else values.movedim(1, -1)
