"""Radii and bounds as people write them: ``8/255``, ``0.1std``, ``age=2,income=500,*=0``, ``age=0:120``."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from art_flat.errors import InputError, refuse, unknown
from art_flat.settings.names import name_key
from art_flat.settings.options import NonNegative, Options, number


class Limits(Options):
    """An ``eps`` for tables whose columns cannot move freely. Each field is one value, or one for each feature.

    :param down: How far a feature may fall, as a positive number; ``up`` likewise.
    :param relative: Whether those two are shares of the feature's own value.
    :param whole: Whether the feature takes whole numbers only.
    """

    down: NonNegative | list[NonNegative]
    up: NonNegative | list[NonNegative]
    relative: bool | list[bool] = False
    whole: bool | list[bool] = False


def read_eps(spec: Any, columns: list[str] | None, spread: list[float] | None, rank: int) -> float | list[Any]:
    """One radius, or a nested list of them that broadcasts to an input."""

    def radius(text: Any, index: int) -> float:
        if not (isinstance(text, str) and text.strip().lower().endswith("std")):
            return float(number(text))
        if spread is None:
            raise InputError("eps in standard deviations needs the training data. Give it in the inputs' own units.")
        return float(number(text.strip()[:-3].rstrip("* ") or "1")) * spread[index]

    if not _by_column(spec) and "std" not in str(spec).lower():
        return radius(spec, 0)
    count = len(columns or spread or [0])
    values = _each("eps", spec, columns, count, radius, None)
    return np.reshape(values, (-1, *[1] * (rank - 1))).tolist()


def read_bounds(spec: Any, columns: list[str] | None) -> list[Any] | None:
    """``[low, high]``, each one number or one a column. An empty side is open."""

    def pair(text: Any, index: int) -> list[float]:
        sides = text.split(":") if isinstance(text, str) else list(text)
        if len(sides) != 2:
            raise InputError(f"Write bounds as LOW:HIGH, such as 0:120 or 0: for no upper one; not {text!r}.")
        low, high = (
            open_end if str(s).strip() == "" else number(s)
            for s, open_end in zip(sides, (-math.inf, math.inf), strict=True)
        )
        if not low < high:
            raise InputError(f"The bounds {text!r} must have LOW below HIGH. To fix a column, give it an eps of 0.")
        return [float(low), float(high)]

    if str(spec).lower() == "none":
        return None
    if not _by_column(spec):
        return pair(spec, 0)
    return np.transpose(_each("bounds", spec, columns, len(columns or []), pair, ":")).tolist()


def _by_column(spec: Any) -> bool:
    return isinstance(spec, dict) or (isinstance(spec, str) and "=" in spec)


def _each(
    what: str, spec: Any, columns: list[str] | None, count: int, read: Callable[[Any, int], Any], otherwise: Any
) -> list[Any]:
    if not _by_column(spec):
        return [read(spec, index) for index in range(count)]
    if columns is None:
        raise InputError(f"{what} by column needs a table with named columns.")
    entries = spec.items() if isinstance(spec, dict) else [entry.rpartition("=")[::2] for entry in spec.split(",")]
    given = {name_key(name) or "*": value for name, value in entries}
    keys = [name_key(name) for name in columns]
    refuse(unknown(f"column in {what}", name, columns) for name in given if name not in [*keys, "*"])
    otherwise = given.get("*", otherwise)
    if otherwise is None and (left := [name for name, key in zip(columns, keys, strict=True) if key not in given]):
        raise InputError(
            f"{what} has no value for {', '.join(left)}. Add them, or *=VALUE for the rest; 0 fixes a column."
        )
    return [read(given.get(key, otherwise), index) for index, key in enumerate(keys)]
