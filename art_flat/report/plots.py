"""The figures of training and of the loss around examples.

Each takes one run's data, or a dict of them by name to overlay.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from art_flat.report.drawing import Plot, by_run, legend_label, panels, plain_text, with_legend

History = Sequence[Mapping[str, Any]]
Arrays = Mapping[str, np.ndarray]

_EVENTS = {"alarm": "v", "rollback": "<", "recovered": "^", "closing": "s", "restored": "*"}
_ATTACKS = {"clean": ("clean", ":"), "fgsm": ("FGSM", "--"), "pgd": ("PGD-10", "-")}


def plot_loss(histories: History | Mapping[str, History]) -> Figure:
    """Training loss, on whatever the method trains on, and clean validation loss."""
    figure, (axes,) = panels(("Loss", "epoch"))
    for colour, name, history in by_run(histories):
        _line(axes, history, "loss", color=colour, label=legend_label(name, "training"))
        _line(axes, history, "val_loss", color=colour, linestyle="--", label=legend_label(name, "validation"))
    return with_legend(figure)


def plot_accuracy(histories: History | Mapping[str, History]) -> Figure:
    """Clean, FGSM and PGD accuracy with the guard's events. Without validation data it shows the guard's probes."""
    figure, (axes,) = panels(("Accuracy", "epoch"))
    for index, (colour, name, history) in enumerate(by_run(histories)):
        validated = any("val_pgd" in record for record in history)
        points = history if validated else [probe for record in history for probe in record["probes"]]
        for key, (attack, style) in _ATTACKS.items():
            _line(
                axes,
                points,
                f"val_{key}" if validated else key,
                color=colour,
                linestyle=style,
                label=legend_label(name, attack),
            )
        events = [event for record in history for event in record["events"]]
        for kind in dict.fromkeys(event["kind"] for event in events):
            epochs = [event["epoch"] for event in events if event["kind"] == kind]
            marker, height = _EVENTS.get(kind, "X"), 1.04 + 0.05 * index
            axes.scatter(
                epochs, [height] * len(epochs), color=colour, marker=marker, s=28, label=legend_label(name, kind)
            )
            if kind == "alarm":
                axes.vlines(epochs, 0, height, color=colour, alpha=0.2, linewidth=1)
    axes.set_yticks(np.linspace(0, 1, 6))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure)


def plot_signals(histories: History | Mapping[str, History]) -> Figure:
    """LPR and FOSC on the validation data over time (the FLAT paper's Figures 3 and 6)."""
    figure, (left, right) = panels(("LPR (k = 0.1)", "epoch"), ("FOSC", "epoch"))
    left.axhline(0, color="grey", linewidth=0.8)
    for colour, name, history in by_run(histories):
        _line(left, history, "val_lpr" if any("val_lpr" in r for r in history) else "lpr", color=colour, label=name)
        _line(right, history, "val_fosc", color=colour)
    return with_legend(figure)


def plot_loss_curve(measured: Arrays | Mapping[str, Arrays]) -> Figure:
    """Loss, LPR and LPR-T as the perturbation grows (Figures 1, 2 and 5). A hump along FGSM is a collapse."""
    figure, (left, right) = panels(("Loss along the perturbation", "share of eps"), ("LPR and LPR-T", "share of eps"))
    right.axhline(0, color="grey", linewidth=0.8)
    for colour, name, arrays in by_run(measured):
        along = arrays["fractions"]
        left.plot(along, arrays["fgsm"], "--", color=colour, label=legend_label(name, "FGSM direction"))
        left.plot(along, arrays["pgd"], "-", color=colour, label=legend_label(name, "PGD direction"))
        right.plot(along, arrays["lpr"], "o-", markersize=3, color=colour, label=legend_label(name, "LPR"))
        right.plot(along, arrays["lpr_t"], ":", color=colour, label=legend_label(name, "LPR-T"))
    return with_legend(figure)


def plot_loss_surface(measured: Arrays | Mapping[str, Arrays]) -> Figure:
    """The mean loss over the plane of the FGSM and PGD directions (Figure 7)."""
    runs = by_run(measured)
    across, down = min(3, len(runs)), math.ceil(len(runs) / 3)
    figure = Plot(figsize=(4.2 * across + 0.6, 3.9 * down), layout="constrained")
    for index, (_, name, arrays) in enumerate(runs):
        axes: Any = figure.add_subplot(down, across, index + 1, projection="3d")
        fgsm, pgd = np.meshgrid(arrays["grid"], arrays["grid"], indexing="ij")
        axes.plot_surface(fgsm, pgd, arrays["surface"], cmap="viridis", edgecolor="white", linewidth=0.3)
        axes.set(xlabel="FGSM direction", ylabel="PGD direction", zlabel="loss", title=name)
        axes.view_init(24, -125)
        axes.set_box_aspect(None, zoom=0.85)
    return figure


def plot_examples(arrays: Arrays, class_names: Sequence[str] = ()) -> Figure:
    """Clean examples above their PGD versions and the stretched difference, with predictions; wrong ones in red."""
    clean, adversarial = arrays["clean"], arrays["adversarial"]
    images = clean.ndim == 4
    figure = Plot(figsize=(1.3 * len(clean) + 0.4, 4.4), layout="constrained")
    grid = figure.subplots(3, len(clean), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    low, high = min(clean.min(), adversarial.min()), max(clean.max(), adversarial.max())
    reach = max(float(np.abs(adversarial - clean).max()), 1e-12)
    rows = [
        ("clean", clean, low, high),
        ("adversarial", adversarial, low, high),
        ("difference", adversarial - clean, -reach, reach),
    ]
    for line, (kind, batch, bottom, top) in zip(grid, rows, strict=True):
        line[0].set_ylabel(kind)
        for column, (axes, example) in enumerate(zip(line, batch, strict=True)):
            if images:
                pixels = ((example - bottom) / max(top - bottom, 1e-12)).clip(0, 1)
                axes.imshow(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0), "gray", vmin=0, vmax=1)
            else:
                axes.stairs(example.ravel(), fill=True)
            if kind != "difference":
                guess = int(arrays[f"{kind}_predictions"][column])
                name = class_names[guess] if guess < len(class_names) else str(guess)
                axes.set_title(
                    plain_text(name, 16),
                    fontsize=9,
                    color="black" if guess == arrays["labels"][column] else "firebrick",
                )
    return figure


def _line(axes: Any, records: History, key: str, **style: Any) -> None:
    points = [(record["epoch"], record[key]) for record in records if record.get(key) is not None]
    if points:
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 15 else None, **style)
