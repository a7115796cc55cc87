"""Values as they go into files: nested lists and dicts, hashes of them, and text."""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with ``change`` applied to everything else in them."""
    if type(value) in (dict, OrderedDict):
        return {key: mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    return change(value)


def short_hash(value: Any, digits: int = 8) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:digits]


def stable_repr(value: object) -> str:
    """Without addresses, so that it is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def markdown_text(text: str) -> str:
    """Text on one line, with no character left that Markdown or its usual extensions would act on."""
    return re.sub(r"([\\|<>*_`\[\]&~$#]|(?<=\w)@|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(text.split()))
