"""Network architectures. This file needs torch alone, because a RobustBench submission carries a copy of it."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

Shape = Sequence[int]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


class Normalized(nn.Module):
    """A network behind its input normalisation, so that it takes raw inputs."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, mean: Sequence[float], std: Sequence[float], rank: int) -> None:
        super().__init__()
        self.net = net
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).reshape(-1, *[1] * (rank - 1)))

    def forward(self, x: Tensor) -> Tensor:
        return self.net((x - self.mean) / self.std)


def mlp(shape: Shape, classes: int, *, width: int = 256, depth: int = 2, activation: str = "relu") -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    size = math.prod(shape)
    for _ in range(depth):
        layers += [nn.Linear(size, width), ACTIVATIONS[activation]()]
        size = width
    return nn.Sequential(*layers, nn.Linear(size, classes))


def cnn(shape: Shape, classes: int, *, width: int = 16, hidden: int = 100, activation: str = "relu") -> nn.Module:
    """3×3 convolutions, at least two, that halve the image until it is 8 pixels or less; then one hidden layer."""
    channels, height, across = shape
    layers: list[nn.Module] = []
    depth = 0
    while depth < 2 or max(height, across) > 8:
        stride, out = 2 if depth or max(height, across) > 8 else 1, width * 2 ** min(depth, 3)
        layers += [nn.Conv2d(channels, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out), ACTIVATIONS[activation]()]
        channels, height, across, depth = out, math.ceil(height / stride), math.ceil(across / stride), depth + 1
    head = [nn.Linear(channels * height * across, hidden), ACTIVATIONS[activation](), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def _conv(channels: int, out: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, out, size, stride, size // 2, bias=False)


class _Block(nn.Module):
    def __init__(self, channels: int, out: int, stride: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        first = [_conv(channels, out, 3, stride), nn.BatchNorm2d(out), activation()]
        self.branch = nn.Sequential(*first, _conv(out, out), nn.BatchNorm2d(out))
        reshapes = stride != 1 or channels != out
        self.skip = nn.Sequential(_conv(channels, out, 1, stride), nn.BatchNorm2d(out)) if reshapes else nn.Identity()
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x) + self.skip(x))


class _PreActBlock(nn.Module):
    def __init__(self, channels: int, out: int, stride: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.entry = nn.Sequential(nn.BatchNorm2d(channels), activation())
        self.branch = nn.Sequential(_conv(channels, out, 3, stride), nn.BatchNorm2d(out), activation(), _conv(out, out))
        self.skip = _conv(channels, out, 1, stride) if stride != 1 or channels != out else None

    def forward(self, x: Tensor) -> Tensor:
        entered = self.entry(x)
        return self.branch(entered) + (x if self.skip is None else self.skip(entered))


class _Pool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Pooled in this order, the gradient comes back channels-last; mixed layouts slow every layer before it.
        return x.permute(0, 2, 3, 1).mean((1, 2))


def _residual(
    shape: Shape, classes: int, stem: int, widths: Sequence[int], blocks: int, activation: str, preactivated: bool
) -> nn.Module:
    make = ACTIVATIONS[activation]
    layers = [_conv(shape[0], stem), *([] if preactivated else [nn.BatchNorm2d(stem), make()])]
    channels = stem
    for stage, out in enumerate(widths):
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            layers.append((_PreActBlock if preactivated else _Block)(channels, out, stride, make))
            channels = out
    closing = [nn.BatchNorm2d(channels), make()] if preactivated else []
    return nn.Sequential(*layers, *closing, _Pool(), nn.Linear(channels, classes))


def resnet18(
    shape: Shape, classes: int, *, width: int = 64, activation: str = "relu", preactivated: bool = False
) -> nn.Module:
    """The CIFAR form of ResNet-18 (He et al., arXiv:1512.03385 and 1603.05027): a 3×3 stem and no max-pooling."""
    return _residual(shape, classes, width, [width * 2**stage for stage in range(4)], 2, activation, preactivated)


def wide_resnet(shape: Shape, classes: int, *, depth: int = 28, widen: int = 10, activation: str = "relu") -> nn.Module:
    """Zagoruyko and Komodakis, arXiv:1605.07146."""
    return _residual(shape, classes, 16, [n * widen for n in (16, 32, 64)], (depth - 4) // 6, activation, True)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def quicknet(
    shape: Shape,
    classes: int,
    *,
    width: int = 32,
    growth: Sequence[int] = (3, 6),
    blocks: int = 1,
    activation: str = "silu",
) -> nn.Module:
    """A residual network shaped for speed: each stage halves the image, then adds ``blocks`` residual convolutions.

    Narrow layers at full resolution are bound by memory and not by arithmetic, so the stem halves the image at once.
    Images of over 48 pixels are quartered there. The later stages are ``growth`` times as wide as the first.
    """

    def unit(convolution: nn.Conv2d) -> list[nn.Module]:
        return [convolution, nn.BatchNorm2d(convolution.out_channels), ACTIVATIONS[activation]()]

    widths = [width, *(width * factor for factor in growth)]
    stride = 4 if min(shape[1:]) > 48 else 2 if min(shape[1:]) > 12 else 1
    layers = unit(nn.Conv2d(shape[0], widths[0], stride + 2, stride, 1, bias=False))
    for stage, out in enumerate(widths):
        if stage:
            layers += unit(_conv(widths[stage - 1], out, 3, 2))
        layers += [_Residual(*unit(_conv(out, out))) for _ in range(blocks)]
    return nn.Sequential(*layers, _Pool(), nn.Linear(widths[-1], classes))


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "cnn": cnn,
    "mlp": mlp,
    "quicknet": quicknet,
    "resnet18": resnet18,
    "preactresnet18": partial(resnet18, preactivated=True),
    "wrn-28-10": wide_resnet,
}


def fit_head(net: nn.Module, width: int, classes: int) -> bool:
    """Replace the last linear layer with ``width`` outputs by a new one for ``classes``; False if there is none."""
    for name, layer in reversed(list(net.named_modules())):
        if name and isinstance(layer, nn.Linear) and layer.out_features == width:
            net.set_submodule(name, nn.Linear(layer.in_features, classes, bias=layer.bias is not None))
            return True
    return False
