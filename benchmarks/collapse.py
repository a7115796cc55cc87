"""Collapse with and without the guard, judged by torchattacks' PGD-50 on 500 test images."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchattacks
from common import DEVICE, arguments, build, header, row, timed

from art_flat import FastAdversarialTrainer, RobustnessWarning
from art_flat.data import load_data
from art_flat.methods import FLAT, PGD

SETTINGS: dict[str, dict[str, Any]] = {
    "fashion": {"data": "fashion-mnist", "limit": 20000, "eps": 0.2, "epochs": 8, "ramp": 2, "batch": 100}
    | {"model": {"model": "cnn", "optimizer": "adam", "lr": 1e-3}},
    "digits": {"data": "digits", "limit": None, "eps": 0.25, "epochs": 100, "ramp": 10, "batch": 32}
    | {"model": {"model": "cnn", "optimizer": "adam", "lr": 2e-3}},
    "mnist": {"data": "mnist", "limit": 4000, "eps": 0.3, "epochs": 15, "ramp": 3, "batch": 50}
    | {"model": {"model": "preactresnet18", "width": 4, "optimizer": "adam", "lr": 3e-3}},
}
RUNS: dict[str, tuple[Any, Any]] = {
    "fgsm": ("fgsm", None),
    "flat-4": (FLAT(lam=4), None),
    "hybrid": ("hybrid", None),
    "pgd-7": (PGD(steps=7, step_size=1 / 3), None),
    "fgsm+guard": ("fgsm", "pgd"),
    "flat+guard": ("flat", "pgd"),
}


def cost(work: Callable[[], Any]) -> float:
    """Seconds on a GPU; on a CPU, processor seconds, which other programs on the machine disturb least."""
    started = time.process_time()
    seconds = timed(work)
    return seconds if DEVICE == "cuda" else time.process_time() - started


def accuracies(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, eps: float) -> list[float]:
    torch.manual_seed(0)
    model.eval()
    attacks = [lambda x, y: x, torchattacks.FGSM(model, eps), torchattacks.PGD(model, eps, eps / 10, 50)]
    return [100 * float((model(attack(x, y)).argmax(1) == y).float().mean()) for attack in attacks]


def main() -> None:
    options = arguments(__doc__, settings=["fashion"], runs=list(RUNS), seeds=[0, 1, 2], mnist="mnist")
    warnings.simplefilter("ignore", RobustnessWarning)
    header("Setting", "Run", "Seed", "Clean", "FGSM", "PGD-50", "Seconds", "Alarms", "PGD steps", "Probes")
    for name in options.settings:
        setting = SETTINGS[name]
        source = options.mnist if name == "mnist" else setting["data"]
        data = load_data(source, validation=0, limit=setting["limit"])
        test = [torch.as_tensor(part[:500], device=DEVICE) for part in data.test]
        for run in options.runs:
            for seed in options.seeds:
                method, guard = RUNS[run]
                classifier = build(shape=data.shape, seed=seed, **setting["model"])
                trainer = FastAdversarialTrainer(
                    classifier,
                    method,
                    eps=setting["eps"],
                    eps_ramp_epochs=setting["ramp"],
                    guard=guard,
                    seed=seed,
                    verbose=False,
                )
                seconds = cost(partial(trainer.fit, *data.train, setting["batch"], setting["epochs"]))
                history = trainer.history
                alarms = sum(event["kind"] == "alarm" for record in history for event in record["events"])
                share = sum(record["guard_steps"] for record in history) / history[-1]["step"]
                probes = sum(len(record["probes"]) for record in history)
                figures = accuracies(classifier.model, *test, setting["eps"])
                row([name, run, seed, *figures, seconds, alarms, f"{share:.0%}", probes])


if __name__ == "__main__":
    main()
