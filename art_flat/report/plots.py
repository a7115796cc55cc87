"""The figures. Each takes one run's data, or a dict of them by name to overlay."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, ScalarFormatter

from art_flat.evaluation.result import Report

History = Sequence[Mapping[str, Any]]
Arrays = Mapping[str, np.ndarray]

_EVENTS = {"alarm": "v", "rollback": "<", "recovered": "^", "closing": "s", "restored": "*"}
_ATTACKS = {"clean": ("clean", ":"), "fgsm": ("FGSM", "--"), "pgd": ("PGD-10", "-")}


def plot_loss(histories: History | Mapping[str, History]) -> Figure:
    """Training loss, on whatever the method trains on, and clean validation loss."""
    figure, (axes,) = _panels(("Loss", "epoch"))
    for colour, name, history in _runs(histories):
        _line(axes, history, "loss", color=colour, label=_label(name, "training"))
        _line(axes, history, "val_loss", color=colour, linestyle="--", label=_label(name, "validation"))
    return _with_legend(figure)


def plot_accuracy(histories: History | Mapping[str, History]) -> Figure:
    """Clean, FGSM and PGD accuracy with the guard's events. Without validation data it shows the guard's probes."""
    figure, (axes,) = _panels(("Accuracy", "epoch"))
    for index, (colour, name, history) in enumerate(_runs(histories)):
        validated = any("val_pgd" in record for record in history)
        points = history if validated else [probe for record in history for probe in record["probes"]]
        for key, (attack, style) in _ATTACKS.items():
            _line(
                axes,
                points,
                f"val_{key}" if validated else key,
                color=colour,
                linestyle=style,
                label=_label(name, attack),
            )
        events = [event for record in history for event in record["events"]]
        for kind in dict.fromkeys(event["kind"] for event in events):
            epochs = [event["epoch"] for event in events if event["kind"] == kind]
            marker, height = _EVENTS.get(kind, "X"), 1.04 + 0.05 * index
            axes.scatter(epochs, [height] * len(epochs), color=colour, marker=marker, s=28, label=_label(name, kind))
            if kind == "alarm":
                axes.vlines(epochs, 0, height, color=colour, alpha=0.2, linewidth=1)
    axes.set_yticks(np.linspace(0, 1, 6))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def plot_signals(histories: History | Mapping[str, History]) -> Figure:
    """LPR and FOSC on the validation data over time (the FLAT paper's Figures 3 and 6)."""
    figure, (left, right) = _panels(("LPR (k = 0.1)", "epoch"), ("FOSC", "epoch"))
    left.axhline(0, color="grey", linewidth=0.8)
    for colour, name, history in _runs(histories):
        _line(left, history, "val_lpr" if any("val_lpr" in r for r in history) else "lpr", color=colour, label=name)
        _line(right, history, "val_fosc", color=colour)
    return _with_legend(figure)


def plot_loss_curve(measured: Arrays | Mapping[str, Arrays]) -> Figure:
    """Loss, LPR and LPR-T as the perturbation grows (Figures 1, 2 and 5). A hump along FGSM is a collapse."""
    figure, (left, right) = _panels(("Loss along the perturbation", "share of eps"), ("LPR and LPR-T", "share of eps"))
    right.axhline(0, color="grey", linewidth=0.8)
    for colour, name, arrays in _runs(measured):
        along = arrays["fractions"]
        left.plot(along, arrays["fgsm"], "--", color=colour, label=_label(name, "FGSM direction"))
        left.plot(along, arrays["pgd"], "-", color=colour, label=_label(name, "PGD direction"))
        right.plot(along, arrays["lpr"], "o-", markersize=3, color=colour, label=_label(name, "LPR"))
        right.plot(along, arrays["lpr_t"], ":", color=colour, label=_label(name, "LPR-T"))
    return _with_legend(figure)


def plot_loss_surface(measured: Arrays | Mapping[str, Arrays]) -> Figure:
    """The mean loss over the plane of the FGSM and PGD directions (Figure 7)."""
    runs = _runs(measured)
    across, down = min(3, len(runs)), math.ceil(len(runs) / 3)
    figure = Figure(figsize=(4.2 * across + 0.6, 3.9 * down), layout="constrained")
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
    figure = Figure(figsize=(1.3 * len(clean) + 0.4, 4.4), layout="constrained")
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
                    _text(name, 16),
                    y=1,
                    fontsize=9,
                    color="black" if guess == arrays["labels"][column] else "firebrick",
                )
    return figure


def plot_sweep(reports: Sequence[Report] | Mapping[str, Sequence[Report]]) -> Figure:
    """Robust accuracy against the radius, with 95% intervals. Radii by feature are placed at their largest."""
    figure, (axes,) = _panels(("Robust accuracy", "eps"))
    for colour, name, results in _runs(reports):
        points = sorted((float(np.max(r.eps)), r.robust, *r.interval) for r in results)
        radii, robust, low, high = zip(*points, strict=True)
        axes.plot(radii, robust, "o-", color=colour, label=name)
        axes.fill_between(radii, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def plot_tradeoff(points: Mapping[str, Sequence[tuple[float, float]]], attack: str = "Robust") -> Figure:
    """Accuracy against training time. Each name has its (seconds, accuracy) pairs, such as one a seed."""
    figure, (axes,) = _panels(
        (_text(f"{attack} accuracy against training time", 80), "seconds of training"), height=4.8
    )
    for index, (colour, name, pairs) in enumerate(_runs(points)):
        axes.scatter(*zip(*pairs, strict=True), color=colour, marker="osD^vP"[index // 10 % 6], s=45, label=name)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "235" else "")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure)


def _runs(given: Any) -> list[tuple[Any, str, Any]]:
    one = not isinstance(given, Mapping) or isinstance(given.get("surface"), np.ndarray)
    named = {"": given} if one else given
    return [(colormaps["tab10"](index % 10), _text(name, 40), data) for index, (name, data) in enumerate(named.items())]


def _text(name: object, longest: int) -> str:
    """A user's words, kept from being read as mathematics or, with a leading underscore, hidden from the legend."""
    text = str(name) if len(str(name)) <= longest else str(name)[: longest - 1] + "…"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _label(name: str, what: str) -> str:
    return f"{name}: {what}" if name else what


def _panels(*titles: tuple[str, str], height: float = 3.4) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, height), layout="constrained")
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    for axes, (title, across) in zip(panels, titles, strict=True):
        axes.set_title(title, y=1)  # Left to matplotlib, finding this height takes a sixth of the drawing time.
        axes.set_xlabel(across)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if across == "epoch":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, panels


def _line(axes: Any, records: History, key: str, **style: Any) -> None:
    points = [(record["epoch"], record[key]) for record in records if record.get(key) is not None]
    if points:
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 15 else None, **style)


def _with_legend(figure: Figure) -> Figure:
    entries = sum(len(axes.get_legend_handles_labels()[0]) for axes in figure.axes)
    if entries:
        columns = math.ceil(entries / (figure.get_figheight() * 4.6))
        figure.set_figwidth(figure.get_figwidth() + 1.8 * (columns - 1))
        figure.legend(loc="outside right upper", frameon=False, fontsize=9, ncols=columns)
    return figure
