"""Adversarial weight perturbation (Wu et al., arXiv:2004.05884), around any method that returns its whole loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.errors import InputError
from art_flat.methods.base import Method, Step
from art_flat.runtime.holder import Holder

FLOAT16_LIFT = 256.0
"""Keeps a weight gradient that no gradient scaler sees from underflowing."""


class _Tape:
    """Results that the first run of a method's loss computes, and the second is given again in the same order."""

    def __init__(self) -> None:
        self._results: list[Any] = []
        self._replay: Iterator[Any] | None = None
        self._busy = False

    def rewind(self) -> None:
        self._replay = iter(self._results)

    def once[T](self, compute: Callable[[], T]) -> T:
        if self._replay is not None:
            return next(self._replay)
        if self._busy:  # Within something that will not run again.
            return compute()
        self._busy = True
        self._results.append(compute())
        self._busy = False
        return self._results[-1]


@dataclass(frozen=True)
class _TapedThreat(Threat):
    tape: _Tape = field(default_factory=_Tape)

    def noise(self, x: Tensor) -> Tensor:
        return self.tape.once(partial(super().noise, x))


class _TapedStep(Step):
    def attack(self, **settings: Any) -> Tensor:
        attack = partial(super().attack, **settings)
        adversarial, self.start = once(self, lambda: (attack(), self.start))
        return adversarial


def once[T](step: Step, compute: Callable[[], T]) -> T:
    """Run an attack that does not go through ``step.attack``, so that AWP does not run it a second time."""
    return step.threat.tape.once(compute) if isinstance(step.threat, _TapedThreat) else compute()


def awp_problems(method: Method, net: Network, state: dict[str, Tensor]) -> Iterator[str]:
    if method.updates() > 1 or state:
        yield f"`awp` takes the loss twice, which would disturb the state that {type(method).__name__} keeps. Drop one."
    if any(isinstance(layer, torch.jit.ScriptModule | nn.DataParallel) for layer in net.modules):
        yield "`awp` cannot reach the weights of a TorchScript or DataParallel model. Pass the plain model."
    if not any(weight.ndim > 1 for weight in net.trainable):
        yield "`awp` perturbs weight matrices and kernels, and this model trains none."


def perturbed_loss(method: Method, step: Step, gamma: float) -> Tensor:
    """The method's loss at ``w + v``, where for each matrix or kernel ``v = gamma · ‖w‖ · g / ‖g‖``.

    ``g`` is the gradient of that same loss at ``w``. Both use the attack that was made at ``w``. The model's own
    weights never change, and its running statistics move once.
    """

    def no_backward(loss: Tensor) -> NoReturn:
        raise InputError(
            f"`awp` needs the whole loss at once, but {type(method).__name__} makes backward passes itself."
        )

    def loss_with(tensors: dict[str, Tensor], metrics: dict[str, Tensor]) -> Tensor:
        taped = _TapedStep(**vars(replace(step, threat=threat, backward=no_backward, metrics=metrics)))
        return torch.func.functional_call(holder, tensors, (partial(method.loss, taped),))

    threat, holder = _TapedThreat(**vars(step.threat)), Holder(step.net.model)
    weights = {name: weight for name, weight in holder.named_parameters() if weight.requires_grad and weight.ndim > 1}
    # The guard's signals describe the real weights, so the metrics are the first run's.
    loss = loss_with({name: buffer.clone() for name, buffer in holder.named_buffers()}, step.metrics)
    lift = FLOAT16_LIFT if step.net.dtype == torch.float16 else 1.0
    gradients = torch.autograd.grad(loss * lift, list(weights.values()), materialize_grads=True)
    moved = {}
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        direction = (gradient / gradient.norm().clamp_min(1e-20)).nan_to_num(0.0, 0.0, 0.0)
        moved[name] = weight + gamma * weight.detach().norm() * direction
    threat.tape.rewind()
    return loss_with(moved, {})
