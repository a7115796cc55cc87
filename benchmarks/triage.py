"""Triage beside pyautoattack, in one run and in processor seconds, on twelve small models.

--against pair: APGD-CE + APGD-T. --against standard: the whole suite. --against sweep: one sweep of ten radii, up
to twice the model's own, beside triage at each of them alone.
A name that is no model of the twelve is read as a run folder.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import DEVICE, arguments, header, row
from pyautoattack import AutoAttack
from triage_models import EXAMPLES, SUBJECTS, splits, trained

from art_flat import evaluate, load, sweep


def spent(work: Callable[[], Any]) -> tuple[Any, float]:
    clock = time.perf_counter if DEVICE == "cuda" else time.process_time
    started = clock()
    return work(), clock() - started


def peer(model: torch.nn.Module, x: np.ndarray, y: np.ndarray, eps: float, norm: str, whole: bool) -> float:
    attack = AutoAttack(model.eval().requires_grad_(False), eps=eps, norm=f"L{norm}", seed=0, device=DEVICE)
    if not whole:
        attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    _, predicted = attack.run_standard_evaluation(torch.tensor(x), torch.tensor(y))
    return float((predicted.numpy() == y).mean())


def beside_peer(
    classifier: Any, x: np.ndarray, y: np.ndarray, eps: float, norm: str, seed: int, whole: bool
) -> list[Any]:
    ours, seconds = spent(partial(evaluate, classifier, x, y, eps=eps, norm=norm, seed=seed, verbose=False))
    robust, theirs = spent(partial(peer, classifier.model, x, y, eps, norm, whole))
    figures = [f"{100 * value:.1f}" for value in (ours.clean, ours.robust, robust)]
    return [*figures, seconds, theirs, theirs / seconds, " ".join(warning.kind for warning in ours.warnings)]


def beside_singles(classifier: Any, x: np.ndarray, y: np.ndarray, eps: float, norm: str, seed: int) -> list[Any]:
    radii, settings = [eps * step / 5 for step in range(1, 11)], {"norm": norm, "seed": seed, "verbose": False}
    singles, costs = zip(*(spent(partial(evaluate, classifier, x, y, eps=r, **settings)) for r in radii), strict=True)
    reports, seconds = spent(partial(sweep, classifier, x, y, eps=radii, **settings))
    above = [100 * (report.robust - single.robust) for report, single in zip(reports, singles, strict=True)]
    return [seconds, seconds / costs[4], seconds / max(costs), seconds / sum(costs), np.mean(above), max(above)]


def main() -> None:
    options = arguments(
        __doc__, against="pair", models=list(SUBJECTS), examples=EXAMPLES, folder="runs/triage", cifar10="cifar10",
        seed=0,
    )  # fmt: skip
    if options.against == "sweep":
        compare = beside_singles
        header("Model", "Sweep s", "× own radius", "× dearest", "× all ten", "Mean points above", "Most above")
    else:
        compare = partial(beside_peer, whole=options.against == "standard")
        header("Model", "Clean %", "Triage %", "pyautoattack %", "Triage s", "pyautoattack s", "Ratio", "Warnings")
    for index, name in enumerate(options.models):
        if name in SUBJECTS:
            classifier, x, y = trained(name, Path(options.folder), options.cifar10)
            eps, norm = SUBJECTS[name].eps, SUBJECTS[name].norm
        else:
            classifier, (x, y), eps, norm = load(name), splits("cifar10", options.cifar10)[1], 8 / 255, "inf"
        x, y = x[: options.examples], y[: options.examples]
        if not index:
            # The first call in a process imports parts of torch.
            evaluate(classifier, x[:4], y[:4], eps=eps, norm=norm, attacks="fgsm", checks=False, verbose=False)
        row([name, *compare(classifier, x, y, eps, norm, options.seed)])


if __name__ == "__main__":
    main()
