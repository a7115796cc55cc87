"""One dropout mask for every copy of an example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DROPOUTS = (nn.functional.dropout, nn.functional.dropout1d, nn.functional.dropout2d, nn.functional.dropout3d)


class SharedMasks(TorchFunctionMode):
    """For a pass over versions of one batch, of these ``sizes``: dropout and stochastic depth treat each alike.

    With independent masks, differences between the copies' losses would measure the masks and not the perturbation.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Sequence models may hold the batch in their second axis.
        if (func not in _DROPOUTS and func is not Tensor.bernoulli_) or sum(self.sizes) not in args[0].shape[:2]:
            return func(*args, **kwargs)
        x = args[0]
        axis = x.shape.index(sum(self.sizes))
        drawn = func(torch.ones_like(x.narrow(axis, 0, max(self.sizes))), *args[1:], **kwargs)
        mask = torch.cat([drawn.narrow(axis, 0, size) for size in self.sizes], axis)
        return x.copy_(mask) if func is Tensor.bernoulli_ else x * mask
