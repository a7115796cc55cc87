"""The user's optimizer, stepped without a read back to the host.

It runs outside the CUDA graph, so a scheduler may change any of its settings as plain Python numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from art_flat.runtime import internals


class Updater:
    def __init__(self, optimizer: Optimizer, device: torch.device, *, clip_norm: float | None) -> None:
        self.optimizer, self.clip_norm = optimizer, clip_norm
        self.parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self.scaler = torch.amp.GradScaler(device.type, enabled=False)
        self._one = torch.ones((), device=device)
        self._unscaled = False

    @contextmanager
    def engaged(self, *, scale_loss: bool) -> Iterator[None]:
        """Use the optimizer's one-kernel form for the block, where it has one and the user has not chosen a form."""
        self.scaler = torch.amp.GradScaler(self._one.device.type, init_scale=2.0**12, enabled=scale_loss)
        optimizer: Any = self.optimizer
        groups = optimizer.param_groups
        fuse = type(optimizer) in (SGD, Adam, AdamW) and all(
            group["fused"] is None
            and group["foreach"] is None
            and not any(group.get(name) for name in ("differentiable", "capturable", "dampening"))
            for group in groups
        )
        try:
            if fuse:
                self._set_fused(True)
            self.align_state()
            yield
        finally:
            if fuse:
                self._set_fused(None)

    def _set_fused(self, fused: bool | None) -> None:
        internals.set_unscales_itself(self.optimizer, bool(fused))
        for group in self.optimizer.param_groups:
            group["fused"] = fused

    def align_state(self) -> None:
        """Fused kernels walk memory in order, so state must have its parameter's layout; and want counts beside it."""
        for group in self.optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = self.optimizer.state.get(parameter, {})
                for name, value in state.items():
                    if isinstance(value, Tensor) and name == "step":
                        state[name] = value.to(parameter.device if counts_on_device else "cpu")
                    elif isinstance(value, Tensor) and value.shape == parameter.shape:
                        if (value.stride(), value.device) != (parameter.stride(), parameter.device):
                            state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    elif isinstance(value, Tensor):
                        state[name] = value.to(parameter.device)
                # Fused SGD would leave this uninitialised if the first step overflowed.
                lacks_momentum = type(self.optimizer) is SGD and state.get("momentum_buffer") is None
                if lacks_momentum and group["fused"] and group["momentum"] and parameter.requires_grad:
                    self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def backward(self, loss: Tensor, weight: Tensor | float) -> Tensor | float:
        """Add a loss's gradient; return the factor that it was scaled by."""
        factor = self.scaler.scale(self._one) * weight if self.scaler.is_enabled() else weight
        (loss if isinstance(factor, float) and factor == 1 else loss * factor).backward()
        return factor

    def unscale(self) -> None:
        """Bring this update's gradients to their true size."""
        if not self._unscaled:
            self.scaler.unscale_(self.optimizer)
            self._unscaled = True

    def step(self) -> None:
        if self.clip_norm is not None:
            self.unscale()
            torch.nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._unscaled = False

    def moments(self) -> list[dict[str, Any]]:
        """The optimizer's state for each parameter, without its rates."""
        return [dict(self.optimizer.state.get(parameter, {})) for parameter in self.parameters]

    def load_moments(self, moments: list[dict[str, Any]]) -> None:
        self.optimizer.state.clear()
        for parameter, state in zip(self.parameters, moments, strict=True):
            if state:
                self.optimizer.state[parameter] = {
                    k: v.clone() if isinstance(v, Tensor) else v for k, v in state.items()
                }
        self.align_state()

    def state_dict(self) -> dict[str, Any]:
        groups = [
            {k: v for k, v in group.items() if k not in ("params", "fused")} for group in self.optimizer.param_groups
        ]
        return {"groups": groups, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.optimizer.param_groups, state["groups"], strict=True):
            group.update(saved)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
