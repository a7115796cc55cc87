"""Accuracy against training time on CIFAR-10, as a table and a plot: our run folders beside peer_loop.py's files.

Every model meets the same attack, on the whole test set. The work is saved beside each, so adding one repeats nothing.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from common import DEVICE, arguments, header, row
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from peer_loop import MEAN, STD

from art_flat import evaluate, load
from art_flat.data import load_data
from art_flat.models.architectures import ARCHITECTURES, Normalized
from art_flat.runs import RunFolder


class Point(NamedTuple):
    name: str
    seconds: float
    robust: float
    ours: bool


def opened(path: Path) -> tuple[torch.nn.Module, float, float]:
    """The model, and its epochs and seconds of training."""
    if path.is_dir():
        history = RunFolder.open(path).history()
        return load(path).model, len(history), sum(record["seconds"] for record in history)
    saved = torch.load(path, weights_only=True)
    model = Normalized(ARCHITECTURES[saved["model"]]((3, 32, 32), 10, **json.loads(saved["settings"])), MEAN, STD, 3)
    model.load_state_dict(saved["weights"])
    return model.to(DEVICE), saved["epochs"], saved["seconds"]


def plot(points: list[Point], attack: str, out: str) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, seconds, robust, ours in points:
        axes.plot(seconds / 60, robust, "o" if ours else "s", color="tab:blue" if ours else "tab:grey", ms=8)
        axes.annotate(name, (seconds / 60, robust), (8, -3), textcoords="offset points", fontsize=9)
    axes.margins(0.6, 0.25)
    axes.set(xlabel="minutes of training", ylabel=f"robust accuracy ({attack})", xlim=(0, None))
    axes.set_title("CIFAR-10 at 8/255")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)


def main() -> None:
    options = arguments(__doc__, entries=["NAME=PATH"], data="cifar10", attack="triage", out="race.png")
    test, points = load_data(options.data).test, []
    header("Training", "Epochs", "Seconds", "Clean", options.attack)
    for name, _, path in (entry.rpartition("=") for entry in options.entries):
        model, epochs, seconds = opened(Path(path))
        progress = Path(f"{path}.progress.npz")
        report = evaluate(model, *test, eps=8 / 255, attacks=[options.attack], checkpoint=progress, verbose=False)
        row([name, f"{epochs:.3g}", f"{seconds:.0f}", f"{report.clean:.1%}", f"{report.robust:.1%}"])
        points.append(Point(name, seconds, report.robust, ours=Path(path).is_dir()))
    plot(points, options.attack, options.out)


if __name__ == "__main__":
    main()
