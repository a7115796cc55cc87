"""What the benchmarks share."""

import argparse
import os
import platform
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

from art_flat.models.architectures import ARCHITECTURES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {
    "mlp": (64,),
    "cnn": (1, 28, 28),
    "resnet18": (3, 32, 32),
    "wrn-28-10": (3, 32, 32),
    "resnet50": (3, 224, 224),
}
"""The input shape that each model is timed on."""


def arguments(description: str | None, **defaults: Any) -> argparse.Namespace:
    """Command-line options from their defaults. Also sets the threads, and prints the hardware."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in {**defaults, "threads": torch.get_num_threads()}.items():
        many = isinstance(default, list)
        kind = type(default[0] if many else default)
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, default=default, nargs="+" if many else None)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{hardware()}, {options.threads} of {os.cpu_count()} threads, torch {torch.__version__}\n", flush=True)
    return options


def hardware() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())


class Whole(torch.nn.Module):
    """ART runs a bare ``nn.Sequential`` layer by layer, which its FBF and TRADES trainers do not survive."""

    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)


def build(
    model: str, shape: tuple[int, ...], *, seed: int = 0, optimizer: Any = "sgd", lr: float = 0.01, **settings: Any
) -> PyTorchClassifier:
    """A fresh ten-class classifier over inputs in 0..1."""
    torch.manual_seed(seed)
    if model == "resnet50":
        from torchvision.models import resnet50

        net = resnet50(num_classes=10).to(DEVICE)
    else:
        net = ARCHITECTURES[model](shape, 10, **settings).to(DEVICE)
    net = Whole(net)
    kinds = {"adam": torch.optim.Adam, "sgd": partial(torch.optim.SGD, momentum=0.9)}
    chosen = optimizer and kinds[optimizer](net.parameters(), lr)
    return PyTorchClassifier(
        net, torch.nn.CrossEntropyLoss(), shape, 10, optimizer=chosen, clip_values=(0.0, 1.0), preprocessing=None
    )


def random_data(count: int, shape: tuple[int, ...], *, learnable: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Noise, on which a step takes as long as on pictures. If ``learnable``, each class has a pattern under it."""
    rng = np.random.default_rng(0)
    x, y = rng.random((count, *shape), dtype=np.float32), rng.integers(0, 10, count)
    return ((x + rng.random((10, *shape), dtype=np.float32)[y]) / 2 if learnable else x), y


def timed(work: Callable[[], Any]) -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def header(*names: str) -> None:
    row(names)
    row(["---"] * len(names))


def row(cells: Sequence[Any]) -> None:
    """One line of a Markdown table, printed as soon as it is known."""
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
