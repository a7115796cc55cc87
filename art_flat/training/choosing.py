"""Telling a method's settings from a trainer's, where both are given as keywords."""

from collections.abc import Mapping
from typing import Any

from art_flat.errors import refuse, unknown
from art_flat.methods import METHODS, Method, method_named
from art_flat.runtime.plugins import import_object
from art_flat.settings.options import Options


def method_and_settings[S: Options](
    choice: str | Method, keywords: Mapping[str, Any], kind: type[S]
) -> tuple[Method, S]:
    """A keyword that ``kind`` does not know belongs to the method, if that is given by name."""
    if isinstance(choice, Method):
        return choice, kind(**keywords)
    named = import_object(choice) if ":" in choice else METHODS.get(choice.lower().replace("_", "-"))
    own = {name: value for name, value in keywords.items() if name not in kind.model_fields}
    if (fields := getattr(named, "model_fields", None)) is not None:
        refuse(unknown("setting", name, [*fields, *kind.model_fields]) for name in own if name not in fields)
    return method_named(choice, **own), kind(**{name: keywords[name] for name in keywords.keys() - own.keys()})
