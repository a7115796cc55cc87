"""Short jobs from a cold start, each beside its ART counterpart. Times are median seconds.

Training is FGSM from a random start, against ART's FBF trainer; evaluation is PGD-20, against ART's PGD. A call from
Python is the first in its process, with checks and guard; the start-up rows time a script up to that call. A command is
timed as a whole process. ART has no report.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
from common import DEVICE, arguments, header, row, timed
from short_jobs import Job, in_python

# Small and large batch, examples to train on, epochs, and examples to test on.
SIZES = {
    "cpu": {
        "mlp": (32, 1024, 20480, 3, 2048),
        "cnn": (32, 512, 5120, 2, 512),
        "resnet18": (16, 128, 256, 1, 16),
        "wrn-28-10": (8, 32, 32, 1, 4),
        "resnet50": (4, 16, 32, 1, 4),
    },
    "cuda": {
        "mlp": (32, 1024, 20480, 3, 4096),
        "cnn": (32, 512, 20480, 2, 2048),
        "resnet18": (32, 512, 10240, 2, 1024),
        "wrn-28-10": (32, 256, 5120, 1, 512),
        "resnet50": (16, 128, 2048, 1, 256),
    },
}[DEVICE]
PLAIN = {"cnn": ["model.width=16", "model.activation=relu"], "resnet18": ["model.activation=relu"]}
"""Settings that make the command's model the one that the ART script builds."""

Timers = Iterator[tuple[str, list[Callable[[], float]]]]


def python_timers(job: Job) -> Timers:
    processes = multiprocessing.get_context("forkserver")
    # A fork cannot use CUDA if an import has touched it.
    processes.set_forkserver_preload(["torch", "torch._dynamo", "art"] if DEVICE == "cpu" else [])

    def seconds(call: str, ours: bool) -> float:
        with ProcessPoolExecutor(1, processes) as fresh:
            return fresh.submit(in_python, job, call, ours).result()

    for call in ("fit", "fit_generator", "evaluate"):
        yield call, [partial(seconds, call, True), partial(seconds, call, False)]


def process_seconds(*words: object) -> float:
    command = [sys.executable, *map(str, words)]
    return timed(lambda: subprocess.run(command, cwd=Path(__file__).parent, check=True, capture_output=True))


def startup_timers() -> Timers:
    """Whole scripts that stop once they have a classifier, importing the plugin after torch and ART or before them."""
    for job, name, optimizer in (("fit", "FastAdversarialTrainer", "'sgd'"), ("evaluate", "evaluate", None)):
        plugin, libraries = f"from art_flat import {name}", "import torch, art"
        ending = f"from common import build; build('mlp', (64,), optimizer={optimizer})"
        for order, ours in (("ART", f"{libraries}; {plugin}"), ("art-flat", f"{plugin}; {libraries}")):
            scripts = [f"{imports}; {ending}" for imports in (ours, libraries)]
            yield f"{job}, {order} first", [partial(process_seconds, "-c", script) for script in scripts]


def command_timers(job: Job) -> Timers:
    with tempfile.TemporaryDirectory() as scratch:
        file, out = f"{scratch}/data.npz", f"{scratch}/run"
        np.savez(file, **job.data())
        model = f"torchvision:{job.model}" if job.model == "resnet50" else job.model
        training = f"--model {model} --method fast --eps 8/255 --epochs {job.epochs} --lr 0.01 --overwrite".split()
        for setting in ["optimizer=sgd", "augment=none", "ema=0", *PLAIN.get(job.model, [])]:
            training += ["--set", setting]
        ours, size = partial(partial, process_seconds, "-m", "art_flat_cli"), ["--batch-size", job.batch_size]

        def script(name: str) -> Callable[[], float]:
            return partial(process_seconds, "-c", f"from short_jobs import Job, {name}; {name}({job}, {file!r})")

        yield "art-flat fit", [ours("fit", "--data", file, "--out", out, *size, *training), script("fit_script")]
        attacking = ours("evaluate", out, "--attacks", "pgd", "--restart", *size)
        yield "art-flat evaluate", [attacking, script("evaluate_script")]
        yield "art-flat report", [ours("report", out)]


def figures(timers: list[Callable[[], float]], repeats: int) -> list[object]:
    """The sides take turns, so that a slow spell of the machine falls on both."""
    rounds = [[timer() for timer in timers] for _ in range(repeats)]
    mine, *theirs = map(median, zip(*rounds, strict=True))
    return [mine, *([*theirs, theirs[0] / mine] if theirs else "––")]


def main() -> None:
    parts = {"python": python_timers, "command": command_timers}
    options = arguments(
        __doc__,
        models=list(SIZES),
        parts=["start-up", *parts],
        data=["noise", "learnable"],
        repeats=3,
        examples_factor=1.0,
    )
    header("Model", "Batch", "Data", "Job", "art-flat", "ART", "Ratio")
    for name, timers in startup_timers() if "start-up" in options.parts else ():
        row([*"–––", f"start-up for {name}", *figures(timers, 3 * options.repeats)])
    for model in options.models:
        *batch_sizes, examples, epochs, tests = SIZES[model]
        examples, tests = (round(count * options.examples_factor) for count in (examples, tests))
        for size, data, part in product(batch_sizes, options.data, [part for part in parts if part in options.parts]):
            for name, timers in parts[part](Job(model, size, examples, epochs, tests, data == "learnable")):
                row([model, size, data, name, *figures(timers, options.repeats)])


if __name__ == "__main__":
    main()
