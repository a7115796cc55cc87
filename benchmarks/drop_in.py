"""One script for each of ART's four trainers, run with ART's class and with ours: robustness, and time on ResNet-18."""

import contextlib
import io
import warnings
from functools import partial
from types import ModuleType
from typing import Any

import art.defences.trainer
import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from collapse import accuracies, cost
from common import DEVICE, MODELS, arguments, build, header, random_data, row

import art_flat
from art_flat.data import load_data

TRAINERS = ["MadryPGD", "FBFPyTorch", "TRADESPyTorch", "AWPPyTorch"]


def script(library: ModuleType, name: str, make: Any, x: Any, y: Any, eps: float, batch: int, epochs: int) -> Any:
    classifier, kind = make(), getattr(library, f"AdversarialTrainer{name}")
    attack = ProjectedGradientDescent(
        classifier, eps=eps, eps_step=eps / 4, max_iter=7, num_random_init=1, batch_size=batch, verbose=False
    )
    if name == "MadryPGD":
        trainer = kind(classifier, eps=eps, eps_step=eps / 4)
    elif name == "FBFPyTorch":
        trainer = kind(classifier, eps=eps)
    elif name == "TRADESPyTorch":
        trainer = kind(classifier, attack, beta=6.0)
    else:
        trainer = kind(classifier, make(), attack, mode="PGD", gamma=0.01, beta=6.0, warmup=0)
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.fit(x, np.eye(10, dtype=np.float32)[y], batch_size=batch, nb_epochs=epochs)
    return classifier


def robustness(options: Any) -> None:
    data = load_data(options.data, validation=0, limit=options.limit)
    x, y = data.train.x[:], data.train.y
    test = [torch.as_tensor(part[:1000], device=DEVICE) for part in data.test]
    header("Trainer", "Seed", "ART clean", "ART PGD-50", "Our clean", "Our PGD-50")
    for name in options.trainers:
        for seed in options.seeds:
            figures = []
            for library in (art.defences.trainer, art_flat):
                np.random.seed(seed)
                make = partial(build, "cnn", data.shape, seed=seed, lr=0.05)
                model = script(library, name, make, x, y, options.eps, 64, options.epochs).model
                figures += accuracies(model, *test, options.eps)[::2]
            row([name, seed, *figures])


def speed(options: Any) -> None:
    header("Trainer", "Examples", "ART s", "Our s", "Ratio")
    x, y = random_data(128, MODELS["resnet18"], learnable=True)
    for name in options.trainers:
        epochs = options.speed_epochs * (4 if name == "FBFPyTorch" else 1)
        job = name, partial(build, "resnet18", MODELS["resnet18"]), x, y, 8 / 255, options.speed_batch, epochs
        theirs, ours = (cost(partial(script, library, *job)) for library in (art.defences.trainer, art_flat))
        row([name, epochs * len(x), theirs, ours, theirs / ours])


def main() -> None:
    settings = {"data": "digits", "limit": 5000, "eps": 0.1, "epochs": 15, "speed_epochs": 2, "speed_batch": 64}
    options = arguments(__doc__, parts=["robustness", "speed"], trainers=TRAINERS, seeds=[0, 1, 2], **settings)
    warnings.simplefilter("ignore", art_flat.RobustnessWarning)
    for part in options.parts:
        {"robustness": robustness, "speed": speed}[part](options)


if __name__ == "__main__":
    main()
