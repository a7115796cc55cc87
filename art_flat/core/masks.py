"""One dropout mask for every copy of an example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from art_flat.runtime.internals import KernelMode

_aten = torch.ops.aten


class SharedMasks(KernelMode):
    """For a pass over versions of one batch, of these ``sizes``: dropout and stochastic depth treat each alike.

    With independent masks, differences between the copies' losses would measure the masks and not the perturbation.
    It works on torch's kernels, and so reaches inside attention layers and TorchScript; but not inside a GPU's fused
    attention.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (_aten.bernoulli_, _aten.bernoulli):
            self._share(result)
        elif func.overloadpacket is _aten.native_dropout:
            (x, probability, training), mask = args, self._share(result[1])
            return (x * mask / (1 - probability), mask) if training and probability < 1 else result
        return result

    def _share(self, mask: Tensor) -> Tensor:
        """The batch is the first axis; or the second, in sequence models; or is merged with attention's heads."""
        total, leading = sum(self.sizes), mask.shape[:2]
        if total in leading or (leading and leading[0] % total == 0):
            axis = leading.index(total) if total in leading else 0
            first, *others = mask.unflatten(axis, (total, -1)).split(list(self.sizes), axis)
            for other in others:
                other.copy_(first.narrow(axis, 0, other.shape[axis]))
        return mask
