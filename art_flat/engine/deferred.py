"""A method's own backward passes, where the last one is the user's."""

import torch
from torch import Tensor

from art_flat.core.network import Network
from art_flat.methods.awp import FLOAT16_LIFT


class DeferredBackward:
    """Holds those gradients back, and hands them on through the loss.

    They then meet the user's ``zero_grad``, gradient scaler, accumulation and exchange as any other gradient does.
    """

    def __init__(self, net: Network) -> None:
        self.weights = net.trainable
        self.factor = FLOAT16_LIFT if net.dtype == torch.float16 else 1.0
        self.gradients: list[Tensor | None] = []

    def __call__(self, loss: Tensor) -> float:
        users = self._swap(self.gradients or [None] * len(self.weights))
        try:
            (loss * self.factor).backward()
        finally:
            self.gradients = self._swap(users)
        return self.factor

    def added_to(self, loss: Tensor) -> Tensor:
        """A loss of the same value, whose gradient includes those held."""
        for weight, gradient in zip(self.weights, self.gradients, strict=False):
            if gradient is not None:
                loss = loss + ((weight - weight.detach()) * gradient).sum() / self.factor
        return loss

    def _swap(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        held = [weight.grad for weight in self.weights]
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient
        return held
