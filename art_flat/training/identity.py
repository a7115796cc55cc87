"""Comparing a run's settings with those in its checkpoint, as plain values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from art_flat.errors import brief
from art_flat.runtime.plain import stable_repr


def plain(value: Any) -> Any:
    """Numbers, text, lists and dicts alone. Settings objects become dicts that hold their class's name."""
    if isinstance(value, BaseModel):
        return {"name": type(value).__name__, **plain(dict(value))}
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return stable_repr(value)


def defaults_of(settings: BaseModel | None) -> dict[str, Any]:
    fields = {} if settings is None else type(settings).model_fields
    optional = {name: field for name, field in fields.items() if not field.is_required()}
    return plain({name: field.get_default(call_default_factory=True) for name, field in optional.items()})


def changes(saved: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The name of each thing that has changed, and a phrase that says how."""
    for name, (was, is_now) in _differing(saved, now, defaults).items():
        if _are_settings(was, is_now) and was.get("name") == is_now.get("name"):
            parts = _differing(was, is_now, defaults.get(name))
            was, is_now = ({key: pair[side] for key, pair in parts.items()} for side in range(2))
        yield name, f"{name} was {brief(was)}, and is now {brief(is_now)}"


def _differing(saved: dict[str, Any], now: dict[str, Any], defaults: Any) -> dict[str, tuple[Any, Any]]:
    """A setting that is newer than the checkpoint counts as having had its default. One that has gone is ignored."""
    defaults = defaults if isinstance(defaults, dict) else {}
    pairs = {name: (saved.get(name, value), value) for name, value in now.items()}
    pairs |= {name: (defaults[name], now[name]) for name in now.keys() & defaults.keys() - saved.keys()}
    return {name: pair for name, pair in pairs.items() if not _same(*pair, defaults.get(name))}


def _same(saved: Any, now: Any, defaults: Any) -> bool:
    if _are_settings(saved, now):
        return not _differing(saved, now, defaults)
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(_same(*pair, None) for pair in zip(saved, now, strict=True))
    return saved == now


def _are_settings(*values: Any) -> bool:
    """Dicts by name, unlike such values as FLAT's ``{k: weight}``."""
    return all(isinstance(value, dict) and all(isinstance(key, str) for key in value) for value in values)
