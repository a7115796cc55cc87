"""Twelve small models on which attacks are compared. Each is trained once, and kept in a folder."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from common import DEVICE, Whole
from sklearn.datasets import load_digits, make_classification
from sklearn.preprocessing import minmax_scale

from art_flat import FastAdversarialTrainer
from art_flat.data import load_data
from art_flat.methods import PGD
from art_flat.models.architectures import ARCHITECTURES

EXAMPLES = 1000
NARROW = {"width": 16}


@dataclass(frozen=True)
class Subject:
    data: str
    model: str
    method: Any
    eps: float
    epochs: int
    norm: str = "inf"
    guard: str | None = None
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


TUNED_ON = {
    "fashion-fgsm": Subject("fashion-mnist", "cnn", "fgsm", 0.2, 6),
    "digits-pgd": Subject("digits", "mlp", "pgd", 0.15, 40, settings={"width": 128}),
    "cifar-fast": Subject("cifar10", "quicknet", "fast", 8 / 255, 3, settings=NARROW),
    "fashion-nfgsm": Subject("fashion-mnist", "cnn", "nfgsm", 0.2, 6),
    "fashion-ordinary-l2": Subject("fashion-mnist", "cnn", "standard", 0.5, 4, norm="2"),
    "cifar-pgd-l2": Subject("cifar10", "cnn", PGD(steps=3), 0.5, 3, norm="2"),
}
HELD_OUT = {
    "cifar-pgd": Subject("cifar10", "quicknet", PGD(steps=3), 8 / 255, 2, seed=1, settings=NARROW),
    "cifar-ordinary": Subject("cifar10", "cnn", "standard", 1 / 255, 5, seed=1),
    "fashion-guarded": Subject("fashion-mnist", "cnn", "fgsm", 0.2, 6, guard="pgd", seed=1),
    "fashion-flat": Subject("fashion-mnist", "cnn", "flat", 0.2, 6, seed=2),
    "fashion-pgd-l2": Subject("fashion-mnist", "cnn", PGD(steps=5), 1.5, 4, norm="2", seed=1),
    "table-fgsm-l2": Subject("table", "mlp", "fgsm", 0.08, 20, norm="2", seed=1, settings={"width": 128}),
}
SUBJECTS = TUNED_ON | HELD_OUT


@cache
def splits(data: str, cifar10: str) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Training and test examples, in 0..1."""
    if data in ("cifar10", "fashion-mnist"):
        found = load_data(cifar10, validation=0) if data == "cifar10" else load_data(data, validation=0, limit=20000)
        return (found.train.x[:], found.train.y), (found.test.x[:EXAMPLES], found.test.y[:EXAMPLES])
    if data == "digits":
        x, y = load_digits(return_X_y=True)
    else:
        x, y = make_classification(9000, 30, n_informative=20, n_classes=10, class_sep=2, random_state=0)
    order = np.random.default_rng(0).permutation(len(y))
    x, y = minmax_scale(x)[order].astype(np.float32).clip(0, 1), y[order]
    return (x[EXAMPLES:], y[EXAMPLES:]), (x[:EXAMPLES], y[:EXAMPLES])


def trained(name: str, folder: Path, cifar10: str) -> tuple[PyTorchClassifier, np.ndarray, np.ndarray]:
    """A model, with its test examples."""
    subject, path = SUBJECTS[name], folder / f"{name}.pt"
    train, test = splits(subject.data, cifar10)
    shape = train[0].shape[1:]
    torch.manual_seed(subject.seed)
    net = Whole(ARCHITECTURES[subject.model](shape, 10, **subject.settings)).to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3 if subject.data == "cifar10" else 1e-3)
    classifier = PyTorchClassifier(
        net, torch.nn.CrossEntropyLoss(), shape, 10, optimizer=optimizer, clip_values=(0.0, 1.0), preprocessing=None
    )
    if not path.exists():
        threat = {"eps": subject.eps, "norm": subject.norm, "eps_ramp_epochs": subject.epochs / 4}
        trainer = FastAdversarialTrainer(
            classifier, subject.method, **threat, guard=subject.guard, seed=subject.seed, verbose=False
        )
        trainer.fit(*train, 100, subject.epochs)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path, DEVICE))
    net.eval()
    return classifier, *test
