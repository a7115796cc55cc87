"""What the guard costs a healthy run: Fashion-MNIST at eps 0.05. The time spent in the guard is clocked directly."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from collapse import cost
from common import DEVICE, arguments, build, header, row

from art_flat import FastAdversarialTrainer
from art_flat.data import load_data
from art_flat.overfitting.guard import Guardian

spent = [0.0]
clock = time.perf_counter if DEVICE == "cuda" else time.process_time


def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        started = clock()
        result = function(*args)
        spent[0] += clock() - started
        return result

    return wrapper


def main() -> None:
    options = arguments(
        __doc__, data="fashion-mnist", model="cnn", methods=["fgsm", "flat"], epochs=8, limit=20000, eps=0.05
    )
    Guardian.after_step, Guardian.finish = clocked(Guardian.after_step), clocked(Guardian.finish)
    data = load_data(options.data, validation=0, limit=options.limit)
    header("Method", "Seconds", "In the guard", "Share", "Probes", "Events")
    for method in options.methods:
        spent[0] = 0.0
        classifier = build(options.model, data.shape, optimizer="adam", lr=1e-3)
        trainer = FastAdversarialTrainer(classifier, method, eps=options.eps, seed=0, verbose=False)
        seconds = cost(partial(trainer.fit, *data.train, 100, options.epochs))
        counts = [sum(len(record[kind]) for record in trainer.history) for kind in ("probes", "events")]
        row([method, seconds, spent[0], f"{spent[0] / (seconds - spent[0]):.1%}", *counts])


if __name__ == "__main__":
    main()
