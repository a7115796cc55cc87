"""Names as people type them."""

import re
import unicodedata
from collections.abc import Iterable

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
