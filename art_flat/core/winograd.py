"""Wide 3×3 convolutions with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray, arXiv:1509.09308.

The image is cut into tiles. A tile and a kernel are each transformed to 6×6 values, in which form convolving them is
one product a value. The result is the usual one but for rounding, of a few parts in a million.
"""

from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TILE, _PATCH = 4, 6
_LEAST_CHANNELS = 64
"""With fewer, the transforms cost about what they save."""
_LEAST_TILES = 16
"""In a batch. With fewer, reading the transformed kernels, which are four times as large, takes longest."""
_LEAST_FILL = 0.7
"""The share of the tiles that the image must cover."""
_TILES_AT_ONCE = 256
"""For each thread: enough for efficient products, and few enough to stay in cache."""


def _powers(count: int) -> Tensor:
    """The matrix that evaluates a polynomial of so many coefficients at five points, and at infinity."""
    points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64, device="cpu")
    return torch.cat([torch.linalg.vander(points, N=count), torch.eye(count).to(points)[-1:]])


class _Scratch:
    """Two buffers, written in turn. They stay in cache, whereas new memory would have to be paged in at each step."""

    def __init__(self) -> None:
        self._buffers = cycle([torch.empty(0, dtype=torch.float32, device="cpu") for _ in range(2)])

    def take(self, *shape: int) -> Tensor:
        """Memory that holds its values until the second ``take`` from now."""
        return next(self._buffers).resize_(shape)

    def framed(self, images: Tensor, rows: int, columns: int) -> Tensor:
        """Channels-last images amid zeros: enough for so many tiles, and a pixel on every side."""
        examples, height, width, channels = images.shape
        frame = self.take(examples, rows * _TILE + 2, columns * _TILE + 2, channels)
        frame[:, 0] = frame[:, height + 1 :] = frame[:, :, 0] = frame[:, :, width + 1 :] = 0
        frame[:, 1 : height + 1, 1 : width + 1] = images
        return frame

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right, out=self.take(len(left), left.shape[1], right.shape[2]))

    def on_both_axes(self, matrix: Tensor, patches: Tensor) -> Tensor:
        """Multiply by the matrix along the patches' rows and columns, which are their leading axes."""
        halfway = self.product(matrix[None], patches.view(1, _PATCH, -1)).view(len(matrix), _PATCH, -1)
        return self.product(matrix.expand(len(matrix), -1, -1), halfway)


class _Filter(NamedTuple):
    """A convolution's weight, ready for tiles."""

    entry: Tensor
    kernels: Tensor
    """For each of a patch's values, a matrix from input to output channels."""
    exit: Tensor
    scratch: _Scratch

    @classmethod
    def of(cls, weight: Tensor, scratch: _Scratch) -> "_Filter":
        kernels = torch.kron(_powers(3), _powers(3)).float() @ weight.permute(2, 3, 1, 0).reshape(9, -1)
        entry, back = _powers(_PATCH).inverse().T.float(), _powers(_TILE).T.float()
        return cls(entry, kernels.view(_PATCH**2, weight.shape[1], -1), back, scratch)

    def adjoint(self) -> "_Filter":
        """The filter that gives the input's gradient. Mirroring the tiles saves keeping mirrored kernels."""
        return _Filter(self.entry.flip(1), self.kernels.mT, self.exit.flip(0), self.scratch)

    def convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        examples, channels, height, width = x.shape
        rows, columns, scratch = _tiles(height), _tiles(width), self.scratch
        shape = examples, self.kernels.shape[2], rows * _TILE, columns * _TILE
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        tiles = out.permute(0, 2, 3, 1).view(examples, rows, _TILE, columns, _TILE, -1)
        parts = -(-examples * rows * columns // (_TILES_AT_ONCE * torch.get_num_threads()))
        for given, wanted in zip(x.permute(0, 2, 3, 1).chunk(parts), tiles.chunk(parts), strict=True):
            patches = scratch.framed(given, rows, columns).unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE)
            patches = patches.permute(4, 5, 0, 1, 2, 3)
            values = scratch.on_both_axes(self.entry, scratch.take(*patches.shape).copy_(patches))
            found = scratch.on_both_axes(self.exit, scratch.product(values.view(_PATCH**2, -1, channels), self.kernels))
            found = found.view(_TILE, _TILE, len(given), rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
            torch.add(found, 0 if bias is None else bias, out=wanted)
        return out if shape[2:] == (height, width) else out[:, :, :height, :width].clone()


def _tiles(pixels: int) -> int:
    return -(-pixels // _TILE)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, tiled: _Filter, bias: Tensor | None) -> Tensor:
        return tiled.convolve(x, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.tiled = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Convolution.apply(gradient, ctx.tiled.adjoint(), None), None, None


def is_wide_kernel(weight: Tensor) -> bool:
    return weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= _LEAST_CHANNELS


class TiledConvolutions(TorchFunctionMode):
    """Within this block, the convolutions that gain from tiles use them. Each frozen weight is transformed once."""

    def __init__(self, least_tiles: int = _LEAST_TILES) -> None:
        super().__init__()
        self._least_tiles = least_tiles
        self._filters: dict[Tensor, _Filter] = {}
        self._scratch = _Scratch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv2d or kwargs or torch.compiler.is_compiling() or not self._gains(*args):
            return func(*args, **(kwargs or {}))
        x, weight, bias = args[:3]
        if weight not in self._filters:
            self._filters[weight] = _Filter.of(weight, self._scratch)
        return _Convolution.apply(x, self._filters[weight], bias)

    def _gains(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any) -> bool:
        """Given the arguments of ``conv2d``. The settings are its stride, padding, dilation and groups."""
        plain = settings in (((1, 1), (1, 1), (1, 1), 1), ((1, 1), "same", (1, 1), 1))
        frozen = all(
            isinstance(own, nn.Parameter) and not own.requires_grad for own in (weight, bias) if own is not None
        )
        if not (plain and frozen and is_wide_kernel(weight) and x.is_contiguous(memory_format=torch.channels_last)):
            return False
        examples, _, height, width = x.shape
        tiles = _tiles(height) * _tiles(width)
        enough = examples * tiles >= self._least_tiles and height * width >= _LEAST_FILL * tiles * _TILE**2
        return enough and x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
