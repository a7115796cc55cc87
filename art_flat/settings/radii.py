"""Radii and bounds as people write them: ``8/255``, ``0.1std``, ``age=2 whole,amount=-10%:0,*=0``, ``age=0:120``."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from art_flat.errors import InputError, refuse, unknown
from art_flat.settings.encoding import Column, Encoding
from art_flat.settings.names import listed, name_key
from art_flat.settings.options import NonNegative, Options, number

_WHOLE = re.compile(r"[\s:]*(whole|integer|int)$")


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


Radius = Limits | float | list[Any]
Columns = Encoding | Sequence[str] | None


class _Limit(NamedTuple):
    down: float = 0.0
    up: float = 0.0
    relative: bool = False
    whole: bool = False


def eps_spec(eps: Any) -> Any:
    """A plain radius as a number. One that needs the data to be understood stays as it was typed."""
    needs_data = isinstance(eps, str) and re.search(r"[=:%]|std|whole|int", eps.lower())
    return eps if needs_data else number(eps)


def read_eps(spec: Any, columns: Columns, spread: Sequence[float] | None, rank: int) -> Radius:
    """One radius, a nested list of them that broadcasts to an input, or ``Limits``.

    A table's categories and flags move only if ``spec`` names them, and its gaps never do.
    """
    table = _table("eps", spec, columns)
    if table is None:
        limits = [
            _limit(spec, deviation) for deviation in (spread if spread and "std" in str(spec).lower() else [None])
        ]
    else:
        limits = _limits_by_column(spec, table, spread)
    if any(limit.relative or limit.whole or limit.down != limit.up for limit in limits):
        if rank != 1:
            raise InputError("Directions, shares and whole numbers in `eps` are for tables. Give images one radius.")
        return Limits(**{name: [getattr(limit, name) for limit in limits] for name in _Limit._fields})
    radii = [limit.up for limit in limits]
    if len(set(radii)) == 1 and not _by_column(spec) and "std" not in str(spec).lower():
        return radii[0]
    return np.reshape(radii, (-1, *[1] * (rank - 1))).tolist()


def _limits_by_column(spec: Any, table: Encoding, spread: Sequence[float] | None) -> list[_Limit]:
    named, rest = _entries("eps", spec, table)
    left = [column.name for column in table.columns if column.name not in named and not column.discrete]
    if left and rest is None:
        raise InputError(f"`eps` has no value for {listed(left)}. Add them, or *=VALUE for the rest; 0 fixes a column.")
    limits = []
    for column, span in table.spans():
        text = named.get(column.name, 0 if column.discrete else rest)
        limits += [_limit(text, spread[at] if spread else None) for at in range(span.start, span.stop - column.gaps)]
        limits += [_Limit()] * column.gaps
    if not left and not named and any(_limit(rest, 1.0)[:2]):
        raise InputError(
            "Every column is a category or a flag, and those stay fixed, so nothing could be attacked. Name the "
            "columns that may change in `eps`, or write **=VALUE for all of them."
        )
    return limits


def _limit(spec: Any, deviation: float | None) -> _Limit:
    """From ``RADIUS`` or ``-DOWN:UP``, each a number, ``N%`` or ``Nstd``; then perhaps the word ``whole``."""
    text, whole = _WHOLE.subn("", str(spec).strip().lower().replace("−", "-"))
    sides = [side.strip() for side in text.split(":")]
    amounts = [_amount(side, deviation) for side in sides]
    low, high = amounts if len(sides) == 2 else (-amounts[0], amounts[0])
    if len(sides) > 2 or not -math.inf < low <= 0 <= high < math.inf:
        raise InputError(
            f"`eps` must be finite and at least 0, or a range of changes that includes 0, such as -50:0; not {spec!r}."
        )
    shares = {side.endswith("%") for side, amount in zip(sides, amounts, strict=True) if amount}
    if len(shares) > 1:
        raise InputError(f"Both ends of {spec!r} in `eps` must be shares of the value, or neither.")
    return _Limit(abs(low), high, True in shares, bool(whole))


def _amount(text: str, deviation: float | None) -> float:
    if text.endswith("%"):
        return float(number(text[:-1])) / 100
    if not text.endswith("std"):
        return float(number(text))
    if deviation is None:
        raise InputError("`eps` in standard deviations needs the training data. Give it in the inputs' own units.")
    factor = text[:-3].rstrip("* ")
    return float(number(factor + "1" if factor in ("", "-", "+") else factor)) * deviation


def read_bounds(spec: Any, columns: Columns) -> list[Any] | None:
    """``[low, high]``, each one number or one for each feature. An empty side is open."""
    if str(spec).lower() == "none":
        return None
    table = _table("bounds", spec, columns)
    if table is None or (not _by_column(spec) and all(len(c.features) == 1 and not c.discrete for c in table.columns)):
        return _range(spec)
    named, rest = _entries("bounds", spec, table)

    def ranges(column: Column) -> list[list[float]]:
        if column.categories is not None:
            return [[0.0, 1.0]] * len(column.features)
        own = _range(named.get(column.name, ":" if rest is None else rest))
        if column.flag and column.name not in named and not own[0] <= 0 < 1 <= own[1]:
            own = _range(":")  # Bounds such as 10:100 were not meant for flags.
        return [own] + [[0.0, 1.0]] * column.gaps

    return np.transpose([pair for column in table.columns for pair in ranges(column)]).tolist()


def _range(text: Any) -> list[float]:
    sides = text.split(":") if isinstance(text, str) else list(text)
    if len(sides) != 2:
        raise InputError(f"Write `bounds` as LOW:HIGH, such as 0:120 or 0: for no upper one; not {text!r}.")
    low, high = (
        open_end if str(side).strip() == "" else number(side)
        for side, open_end in zip(sides, (-math.inf, math.inf), strict=True)
    )
    if not low < high:
        raise InputError(f"The bounds {text!r} must have LOW below HIGH. To fix a column, give it an `eps` of 0.")
    return [float(low), float(high)]


def _by_column(spec: Any) -> bool:
    return isinstance(spec, dict) or (isinstance(spec, str) and "=" in spec)


def _table(setting: str, spec: Any, columns: Columns) -> Encoding | None:
    if columns is None and _by_column(spec):
        raise InputError(f"`{setting}` by column needs a table with named columns.")
    return columns if columns is None or isinstance(columns, Encoding) else Encoding.plain(columns)


def _entries(setting: str, spec: Any, table: Encoding) -> tuple[dict[str, Any], Any]:
    """The value of each column that is named, outright or by a pattern such as ``api_*``; and that of ``*``."""
    if not _by_column(spec):
        return {}, spec
    entries = spec.items() if isinstance(spec, dict) else [entry.rpartition("=")[::2] for entry in spec.split(",")]
    given = {name_key(name) or "*": value for name, value in entries if name or value.strip()}
    rest = given.pop("*", None)
    keys = {name_key(column.name): column.name for column in table.columns}
    matches = {name: [name] if name in keys else [key for key in keys if fnmatchcase(key, name)] for name in given}
    refuse(unknown(f"column in `{setting}`", name, keys.values()) for name, found in matches.items() if not found)
    # The entry that names the fewest columns wins.
    widest_first = sorted(given, key=lambda name: (-len(matches[name]), name in keys))
    return {keys[key]: given[name] for name in widest_first for key in matches[name]}, rest
