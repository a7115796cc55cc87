"""Data sets by name: scikit-learn's digits, which need no network, and five from torchvision."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np

from art_flat.data.examples import Examples
from art_flat.data.reading import RawData, Split
from art_flat.errors import InputError

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}
_ROBUSTBENCH = ("cifar10", "cifar100")
NAMES = ("digits", *_TORCHVISION)


def known_name(text: str) -> str | None:
    """The set that a spelling such as ``CIFAR-10`` or ``FashionMNIST`` stands for."""
    squeezed = text.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMES if name.replace("-", "") == squeezed), None)


def read_named(name: str, folder: Path) -> RawData:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        split = Split(Examples.of(digits.images[:, None].astype(np.uint8), divisor=16), digits.target)
        return RawData(split, classes=[str(digit) for digit in range(10)], bounds=(0.0, 1.0))
    (train, classes), (test, _) = (_torchvision_split(name, folder, train) for train in (True, False))
    test = Split(replace(test.x, official=name in _ROBUSTBENCH), test.y)
    return RawData(train, test=test, classes=classes, bounds=(0.0, 1.0), published=True)


def _torchvision_split(name: str, folder: Path, train: bool) -> tuple[Split, list[str]]:
    from torchvision import datasets

    which = {"split": "train" if train else "test"} if name == "svhn" else {"train": train}
    try:
        with redirect_stdout(sys.stderr):
            data = getattr(datasets, _TORCHVISION[name])(str(folder), download=True, **which)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {folder} and could not be downloaded ({str(error).splitlines()[0]}). Put torchvision's "
            "files there, point `data_dir` at them, or pass the data as an .npz file."
        ) from error
    images = np.asarray(data.data)
    x = Examples.of(
        images[:, None] if images.ndim == 3 else images, divisor=255, channels_last=name.startswith("cifar")
    )
    if name == "svhn":
        return Split(x, np.asarray(data.labels, dtype=np.int64)), [str(digit) for digit in range(10)]
    return Split(x, np.asarray(data.targets, dtype=np.int64)), list(data.classes)
