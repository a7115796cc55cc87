"""What stands between raw inputs and a network that cannot take them as they are.

A RobustBench submission carries a copy of ``Adapted`` and ``resampling``, so they need torch alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from art_flat.core.network import logits_of
from art_flat.models.architectures import Normalized


def resampling(length: int, resized: int, cropped: int, mode: str) -> Tensor:
    """The matrix that scales one axis of an image as Pillow does, and cuts out its centre."""
    weights = nn.functional.interpolate(torch.eye(length)[None, None], (length, resized), mode=mode, antialias=True)
    start = (resized - cropped) // 2
    return weights[0, 0, :, start : start + cropped].contiguous()


class Adapted(Normalized):
    """``Normalized``, with the same state dict, that gives plain logits whatever the network returns.

    :param axes: The arguments of ``resampling`` for the height and the width. As two products, scaling is quick to
        differentiate, is deterministic on a GPU, and exports to ONNX.
    :param filled: The place, the gap flag's place and the filling of each number that may be missing. Where the flag
        is set the filling is put back, so that an attack cannot change a value that is not there.
    :param keywords: For the network's ``forward``.
    """

    rows: Tensor
    columns: Tensor
    flags: Tensor
    fillable: Tensor
    filling: Tensor

    def __init__(
        self,
        net: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        shape: Sequence[int],
        axes: Sequence[tuple[int, int, int, str]] = (),
        filled: Sequence[tuple[int, int, float]] = (),
        keywords: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(net, mean, std, len(shape))
        self.keywords = keywords or {}
        self.scales, self.fills = bool(axes), bool(filled)
        buffers: dict[str, Tensor] = {}
        if axes:
            buffers |= {"rows": resampling(*axes[0]).T.contiguous(), "columns": resampling(*axes[1])}
        if filled:
            flags, filling = torch.arange(shape[0]), torch.zeros(shape[0])
            for place, flag, value in filled:
                flags[place], filling[place] = flag, value
            buffers |= {"flags": flags, "filling": filling, "fillable": flags != torch.arange(shape[0])}
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.fills:
            x = torch.where(self.fillable & (x.index_select(1, self.flags) > 0.5), self.filling, x)
        x = (x - self.mean) / self.std
        if self.scales:
            x = self.rows @ x @ self.columns
        return logits_of(self.net(x, **self.keywords), x.shape[0])
