"""What the figures share."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


class Plot(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def by_run(given: Any) -> list[tuple[Any, str, Any]]:
    """The colour, name and data of each run, from one run's data or a dict of several."""
    one = not isinstance(given, Mapping) or isinstance(given.get("surface"), np.ndarray)
    named = {"": given} if one else given
    return [
        (colormaps["tab10"](index % 10), plain_text(name, 70), data) for index, (name, data) in enumerate(named.items())
    ]


def plain_text(name: object, longest: int) -> str:
    """A user's words, kept from being read as mathematics or, with a leading underscore, hidden from the legend."""
    text = str(name) if len(str(name)) <= longest else str(name)[: longest - 1] + "…"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def legend_label(name: str, what: str) -> str:
    return f"{name}: {what}" if name else what


def panels(*titles: tuple[str, str], height: float = 3.4) -> tuple[Figure, Any]:
    figure = Plot(figsize=(10, height), layout="constrained")
    row = figure.subplots(1, len(titles), squeeze=False)[0]
    for axes, (title, across) in zip(row, titles, strict=True):
        axes.set_title(title)
        axes.set_xlabel(across)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if across == "epoch":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, row


def with_legend(figure: Figure) -> Figure:
    entries = sum(len(axes.get_legend_handles_labels()[0]) for axes in figure.axes)
    if entries:
        columns = math.ceil(entries / (figure.get_figheight() * 4.6))
        figure.set_figwidth(figure.get_figwidth() + 1.8 * (columns - 1))
        figure.legend(loc="outside right upper", frameon=False, fontsize=9, ncols=columns)
    return figure
