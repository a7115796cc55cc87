"""Validation PGD accuracy against training time, for some run folders. This draws the README's plot."""

import argparse
from itertools import accumulate

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from art_flat.runs import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="NAME=FOLDER")
    parser.add_argument("--title", default="CIFAR-10, narrow ResNet-18, one CPU core")
    parser.add_argument("--out", default="progress.png")
    options = parser.parse_args()
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, folder in (run.split("=", 1) for run in options.runs):
        history = RunFolder.open(folder).history()
        seconds = list(accumulate(record["seconds"] for record in history))
        axes.plot(seconds, [record["val_pgd"] for record in history], marker="o", label=name)
    axes.set(title=options.title, xlabel="seconds of training", ylabel="validation PGD-10 accuracy", xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
