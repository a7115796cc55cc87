"""From labels as people write them to a list of classes, and from one such list to another."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np

from art_flat.errors import Caveat, InputError, refuse, unknown
from art_flat.settings.names import listed, name_key, tidy_name

GAPS = frozenset(
    ("", "?", "??", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none")
)
"""What files hold in place of a missing value."""
_ALSO_NAMES = ("-", "--", "na", "none", "null")
_TYPOGRAPHY = str.maketrans("−–—‐‘’“”", "----''\"\"")
_NUMERAL = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d{1,2})?")


def label_key(name: object) -> str:
    """Labels with equal keys are one word, whatever its case, or one number."""
    key = name_key(name).translate(_TYPOGRAPHY)
    if _NUMERAL.fullmatch(key) and len(key) < 25 and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", key):
        return f"{Decimal(key.replace(',', '.')).normalize() + 0:f}"
    return key.rstrip(".") or key


def missing_labels(names: Sequence[str]) -> list[str]:
    """Those that mark a gap. Among numbers any marker does; among words, None or NA may be a class."""
    marks = [name for name in names if name_key(name) in GAPS]
    rest = [name_key(name) for name in set(names) - set(marks)]
    numbers = len(rest) > 1 and all(_NUMERAL.fullmatch(key) or key in ("true", "false") for key in rest)
    return [name for name in marks if numbers or name_key(name) not in _ALSO_NAMES]


def spelling_groups(counts: Mapping[str, int]) -> list[list[str]]:
    """The spellings of each name, the commonest first.

    Yes, YES and yes are one word. In codes, such as AA and Aa, the case tells names apart.
    """
    by_key = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        by_key[label_key(name)].append(name)
    groups: list[list[str]] = []
    for key, names in by_key.items():
        by_case = defaultdict(list)
        for name in names:
            by_case[tidy_name(name).translate(_TYPOGRAPHY).rstrip(".")].append(name)
        odd = [name for name in by_case if name not in (name.lower(), name.upper(), name.title(), name.capitalize())]
        is_code = len(odd) > 1 or (len(key) <= 2 and key not in ("no", "ok") and not _NUMERAL.fullmatch(key))
        groups += by_case.values() if is_code else [names]
    return groups


def number_classes(
    labels: Sequence[np.ndarray], notes: list[str], *, format_1: bool = False
) -> tuple[list[np.ndarray], list[str]]:
    """Indices into one sorted list of class names, for each array of labels. What was assumed joins ``notes``."""
    values = np.concatenate(labels)
    if values.dtype.kind in "iuf":
        if not np.isfinite(values).all() or (values != np.round(values)).any():
            raise InputError("Labels must be whole numbers or names; these hold fractions or gaps.")
        values = values.astype(np.int64)
    elif values.dtype.kind == "O":
        values = values.astype(str)
    distinct, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    spelt = [unicodedata.normalize("NFC", name) for name in distinct.astype(str).tolist()]
    if not format_1:
        refuse(f"The label {name!r} marks a gap. Fill those in, or remove them." for name in missing_labels(spelt))
        merged = _merged(dict(zip(spelt, counts.tolist(), strict=True)), notes)
        spelt = [merged[name] for name in spelt]
    place = {name: index for index, name in enumerate(sorted(set(spelt), key=_natural))}
    indices = np.array([place[name] for name in spelt], dtype=np.int64)[indices]
    return np.split(indices, np.cumsum([len(part) for part in labels[:-1]], dtype=int)), list(place)


def _merged(counts: dict[str, int], notes: list[str]) -> dict[str, str]:
    """Each spelling's class, which goes by its commonest spelling, or by its number if it has several."""
    groups = spelling_groups(counts)
    if joined := [" = ".join(map(repr, group)) for group in groups if len(group) > 1]:
        message = f"These spellings were taken as one class each; rename any that differ: {listed(joined)}."
        notes.append(Caveat("merged-labels", message))
    alike = defaultdict(list)
    for group in groups:
        alike[label_key(group[0])].append(repr(group[0]))
    if apart := [" and ".join(names) for key, names in alike.items() if len(names) > 1 and len(key) > 1]:
        notes.append(Caveat("merged-labels", f"These differ only in case, and are separate classes: {listed(apart)}."))
    if doubtful := [repr(name) for name in counts if name_key(name) in ("na", "null")]:
        notes.append(Caveat("merged-labels", f"{listed(doubtful)} is taken as a class, not as a missing label."))

    def title(group: list[str]) -> str:
        key = label_key(group[0])
        return key if _NUMERAL.fullmatch(key) and (len(group) > 1 or not group[0].isdecimal()) else group[0]

    return {name: title(group) for group in groups for name in group}


def _natural(name: str) -> tuple[float, str]:
    """Names that are numbers sort as numbers, so that a class called 10 gets index 10."""
    return (int(name), name) if name.removeprefix("-").isdecimal() else (float("inf"), name)


def find_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Where each name is among the known ones: as it is spelt, or else in another spelling."""
    exact = {name: index for index, name in enumerate(known)}
    loose = {label_key(name): index for index, name in enumerate(known)}
    return [exact.get(name, loose.get(label_key(name))) for name in names]


def class_places(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """Classes are matched by name; by position where one side has only numbers, as an .npz copy of a named set does."""
    places = find_classes(names, known)
    if all(map(str.isdecimal, names)) and not any(map(str.isdecimal, known)):
        places = [int(name) if int(name) < len(known) else None for name in names]
    elif list(known) == [str(index) for index in range(len(names))] and not any(map(str.isdecimal, names)):
        places = list(range(len(names)))
    refuse(unknown("class", name, known) for name, place in zip(names, places, strict=True) if place is None)
    return [place for place in places if place is not None]
