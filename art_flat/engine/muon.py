"""Muon for convolutional networks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from art_flat.errors import InputError
from art_flat.runtime import internals
from art_flat.runtime.hardware import Hardware


def orthogonalise(matrices: Tensor, iterations: int = 3) -> Tensor:
    """Push the singular values of a batch of matrices towards 1 with a quintic Newton–Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    dtype = torch.bfloat16 if Hardware(x.device).native_bfloat16 and x.is_cuda else torch.float32
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype)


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
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
                    if "momentum_buffer" not in self.state[parameter]:
                        self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            for parameters in alike.values():
                self._step_alike(parameters, group)
        return loss

    def _step_alike(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Parameters of one shape are stacked, so a deep network needs few kernels."""
        buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        old_weights, old_momentum = torch.stack(parameters), torch.stack(buffers)
        gradient = torch.stack([parameter.grad for parameter in parameters])
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            gradient = gradient / scale
        if group["weight_decay"]:
            gradient = gradient.add(old_weights, alpha=group["weight_decay"])
        momentum = gradient.add(old_momentum, alpha=group["momentum"])
        weights, direction = old_weights, momentum
        if group["muon"]:
            nesterov = gradient.add(momentum, alpha=group["momentum"])
            direction = orthogonalise(nesterov.flatten(2)).reshape(weights.shape)
            if group["rescale"]:
                size = torch.linalg.vector_norm(weights, dim=tuple(range(1, weights.ndim)), keepdim=True)
                weights = weights * (weights.shape[1] ** 0.5 / size.clamp_min(1e-12))
        weights = weights.add(direction, alpha=-group["lr"])
        if overflowed is not None:
            weights, momentum = (
                weights.where(overflowed == 0, old_weights),
                momentum.where(overflowed == 0, old_momentum),
            )
        internals.copy_each([*parameters, *buffers], [*weights.unbind(), *momentum.unbind()])
