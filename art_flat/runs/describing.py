"""A run's threat model, examples and settings, as a page may show them to anyone."""

import re
from pathlib import Path

import numpy as np

from art_flat.evaluation.result import Report
from art_flat.runs.config import Config
from art_flat.runs.metadata import Metadata
from art_flat.runs.sources import encoding_of

_FOLDERS = re.compile(r"""(?<![^\s'"(\[=])(?:[A-Za-z]:|~)?[/\\]+(?:[^\s/\\'"]+[/\\]+)+""")
_COLUMNS_NAMED = 8
_ROWS_SHOWN = 4


def without_folders(text: str, config: Config) -> str:
    """Text in which each path is cut down to its last name."""
    # The run's own folders go first, because a pattern cannot tell where a name with spaces ends.
    paths = [Path(value) for value in dict(config).values() if isinstance(value, str)]
    folders = {str(path.parent) for path in paths if path.is_absolute() and path.parent != path.parent.parent}
    for folder in sorted(folders, key=len, reverse=True):
        text = re.sub(re.escape(folder) + r"[/\\]", "", text)
    return _FOLDERS.sub("", text)


def threat_in_words(report: Report, metadata: Metadata) -> str:
    """What the attacker may do, in the data's own units."""
    change = _columns_in_words(report, metadata) if metadata.columns else _values_in_words(report, metadata)
    attacking = [metadata.classes[index] for index in report.threat.get("attacking_classes") or ()]
    whose = f" Only examples of {_listed([f'“{name}”' for name in attacking])} are attacked." if attacking else ""
    return f"An attacker who knows the model may change {change}.{whose}"


def _values_in_words(report: Report, metadata: Metadata) -> str:
    pixels = len(metadata.shape) == 3 and report.threat.get("bounds") == [0, 1]
    if not isinstance(report.eps, float | int):
        return f"each input value by its own limit ({report.threat_label})"
    if report.threat["norm"] == "2":
        unit = ", where 1 is one pixel's way from black to white" if pixels else ""
        return f"an input by a total (Euclidean) distance of {report.eps:g}{unit}"
    if pixels:
        return f"every pixel by up to {255 * report.eps:.3g} of its 255 levels of brightness ({report.eps:.1%})"
    return f"every input value by up to {report.eps:g}"


def _columns_in_words(report: Report, metadata: Metadata) -> str:
    names = metadata.columns or []
    free = {"down": 1, "up": 1, "relative": False, "whole": False}
    down, up, relative, whole = (report.threat.get("restrictions", free)[key] for key in free)
    limits = np.multiply(report.eps, down), np.multiply(report.eps, up), relative, whole
    each = [np.broadcast_to(values, len(names)) for values in limits]
    movable = [_limit_in_words(name, *limit) for name, *limit in zip(names, *each, strict=True) if any(limit[:2])]
    if not movable:
        return "nothing"
    further = len(movable) - _COLUMNS_NAMED
    shown = movable[:_COLUMNS_NAMED] + [f"{further} more columns"] * (further > 0)
    shared = ", sharing one budget between them" * (report.threat["norm"] == "2")
    return _listed(shown) + shared + ". All else stays fixed" * (len(movable) < len(names))


def _limit_in_words(name: str, down: float, up: float, relative: bool, whole: bool) -> str:
    fall, rise = (f"{100 * amount:.3g}%" if relative else f"{float(f'{amount:.3g}'):,g}" for amount in (down, up))
    if down and up:
        reach = f"by up to {rise}" if down == up else f"by up to {fall} down or {rise} up"
    else:
        reach = f"downwards by up to {fall}" if down else f"upwards by up to {rise}"
    return f"“{name}” {reach}" + " in whole numbers" * bool(whole)


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def example_table(measured: dict[str, np.ndarray], metadata: Metadata) -> list[list[str]]:
    """A table's examples side by side: a line for each raw column, with what the attack made of it."""
    encoding = encoding_of(metadata)
    assert encoding is not None
    # Those that the attack turned come first.
    shown = np.argsort(measured["clean_predictions"] == measured["adversarial_predictions"], kind="stable")[
        :_ROWS_SHOWN
    ]
    examples = list(map(encoding.changes, measured["clean"][shown], measured["adversarial"][shown]))
    truth, before, after = (
        [metadata.classes[index] for index in measured[name][shown]]
        for name in ("labels", "clean_predictions", "adversarial_predictions")
    )
    return [
        ["", *(f"Example {number}" for number in range(1, len(examples) + 1))],
        ["True class", *truth],
        ["Prediction", *map(_change, before, after)],
        *([line[0].column, *(_change(c.before, c.after) for c in line)] for line in zip(*examples, strict=True)),
    ]


def _change(before: float | str | None, after: float | str | None) -> str:
    first, second = (
        "(missing)" if value is None else value if isinstance(value, str) else f"{value:.7g}"
        for value in (before, after)
    )
    return first if first == second else f"{first} → {second}"
