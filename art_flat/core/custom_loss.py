"""A loss that is not one of torch's own, and so cannot be asked for each example's value."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FAILURES = (RuntimeError, ValueError, TypeError, AttributeError, IndexError)


class CustomLoss:
    """Applies the loss to each example alone, and scales the results so that their mean is the batch's own loss.

    What the loss accepts is found out on the first call. Where it takes all of a model's several outputs, as with an
    auxiliary head, those travel side by side in one tensor.
    """

    def __init__(self, loss: Callable[[Any, Tensor], Tensor]) -> None:
        self.loss, self.summed = loss, False
        self._takes_indices: bool | None = None
        self._vectorises = True
        self._takes_several: bool | None = None
        self._shapes: list[torch.Size] = []
        self._container: Callable[[list[Tensor]], Any] = tuple

    def __call__(self, outputs: Tensor, target: Tensor) -> Tensor:
        if self._takes_indices is None:
            self._examine(outputs[:1].detach(), target[:1])
        each = self._each(outputs, target)
        whole, mean = self._whole(outputs, target), each.mean()
        usable = mean.abs() > 1e-12
        return each * torch.where(usable, whole / mean.where(usable, 1.0), 1.0)

    def packed(self, outputs: Any, logits: Tensor, target: Tensor) -> Tensor:
        """All of a model's outputs in one tensor if the loss takes them, else its ``logits``."""
        if not isinstance(outputs, tuple | list) or not all(isinstance(part, Tensor) for part in outputs):
            return logits
        if self._takes_several is None:
            self._takes_several = _works(lambda: self.loss(outputs, target)) or _works(
                lambda: self.loss(outputs, target.argmax(-1))
            )
        if not self._takes_several:
            return logits
        self._shapes, self._container = [part.shape[1:] for part in outputs], getattr(outputs, "_make", type(outputs))
        return torch.cat([part.reshape(len(logits), -1).float() for part in outputs], dim=1)

    def first_output(self, outputs: Tensor) -> Tensor:
        return outputs[:, : math.prod(self._shapes[0])] if self._shapes else outputs

    def _examine(self, output: Tensor, target: Tensor) -> None:
        self._takes_indices = False
        if not _works(lambda: self._whole(output, target)):
            self._takes_indices = target.ndim == 2 and target.shape[1] > 1
        self._vectorises = _works(lambda: self._each(output, target))
        one, two = self._whole(output, target), self._whole(torch.cat([output] * 2), torch.cat([target] * 2))
        self.summed = bool(one != 0) and torch.allclose(two, 2 * one)

    def _whole(self, outputs: Tensor, target: Tensor) -> Tensor:
        sizes = [math.prod(shape) for shape in self._shapes]
        given: Any = outputs
        if outputs.shape[1] == sum(sizes):
            parts = zip(outputs.split(sizes, dim=1), self._shapes, strict=True)
            given = self._container([part.reshape(-1, *shape) for part, shape in parts])
        return self.loss(given, target.argmax(1) if self._takes_indices else target).mean()

    def _each(self, outputs: Tensor, target: Tensor) -> Tensor:
        def alone(output: Tensor, wanted: Tensor) -> Tensor:
            return self._whole(output[None], wanted[None])

        return torch.vmap(alone)(outputs, target) if self._vectorises else torch.stack([*map(alone, outputs, target)])


def _works(action: Callable[[], Any]) -> bool:
    try:
        action()
    except _FAILURES:
        return False
    return True
