"""Names as people type them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from art_flat.errors import refuse, unknown

OBJECT = "<python object>"
"""What a run's settings hold in place of a model or data that was passed as an object."""


def name_key(name: object) -> str:
    """Typed names match whatever their case and spacing."""
    return tidy_name(name).casefold()


def tidy_name(name: object) -> str:
    """A name in its own case, with plain characters and single spaces."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", str(name))).strip()


def listed(names: Iterable[object], most: int = 12) -> str:
    """The first few names, for a message."""
    every = list(map(str, names))
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)


def class_numbers(chosen: Sequence[int | str], names: Sequence[str] | None, classes: int) -> list[int]:
    """Where these classes, given by name or else by index, are among a model's outputs."""
    indices = list(map(str, range(classes)))
    places = {name_key(name): index for known in (indices, names or ()) for index, name in enumerate(known)}
    refuse(unknown("class", one, names or indices) for one in chosen if name_key(one) not in places)
    exact: dict[int | str, int] = {name: index for index, name in enumerate(names or ())}
    exact |= {index: index for index in range(classes)}
    return [exact.get(one, places[name_key(one)]) for one in chosen]
