"""Passing any computation off as one forward pass of a model."""

from collections.abc import Callable

from torch import nn


class Holder(nn.Module):
    """A module whose forward pass is any function that uses ``model``.

    What torch does around a forward pass, such as exchanging gradients or substituting weights, then spans a method's
    whole loss, attacks included.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward[T](self, compute: Callable[[], T]) -> T:
        return compute()
