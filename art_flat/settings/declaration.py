"""How a setting is declared: as one line of a ``TypedDict``.

The keyword in a function's signature, its check, the recipe key, the flag and the reference all derive from that line.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from pydantic import Field, create_model

from art_flat.settings.options import Options


@dataclass(frozen=True)
class Setting:
    """Goes last in a keyword's ``Annotated`` type. ``metavar`` stands for the value in the command's help."""

    default: Any
    help: str
    metavar: str = "VALUE"


def declared(keywords: type) -> dict[str, tuple[Any, Setting]]:
    """The annotated type and the declaration of each keyword."""
    hints = get_type_hints(keywords, include_extras=True)
    return {name: (hint, hint.__metadata__[-1]) for name, hint in hints.items()}


def options_from(keywords: type) -> Any:
    """The ``Options`` class that checks these keywords and fills in their defaults."""
    fields: dict[str, Any] = {
        name: (hint, Field(setting.default, description=setting.help))
        for name, (hint, setting) in declared(keywords).items()
    }
    return create_model(keywords.__name__, __base__=Options, **fields)


def spelt_out[F: Callable[..., Any]](function: F) -> F:
    """Show each keyword of ``**settings: Unpack[...]`` in the function's signature and docstring, as ``help`` does."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    (keywords,) = get_args(rest.annotation)
    further = {name: found for name, found in declared(keywords).items() if name not in signature.parameters}
    named += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=get_args(hint)[0])
        for name, (hint, setting) in further.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=named)
    lines = "".join(f"\n:param {name}: {setting.help}" for name, (_, setting) in further.items())
    function.__doc__ = inspect.cleandoc(function.__doc__ or "") + "\n" + lines
    return function
