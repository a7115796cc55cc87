"""The flags that follow from the declared settings, and those that several commands share."""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from art_flat.recipes import merged, nested, parse_value, shipped
from art_flat.settings.declaration import Setting, declared
from art_flat.settings.run import RecipeKeywords, flag, grouped, is_table

_OTHER_NAMES = {"nb_epochs": "epochs", "clip_values": "bounds"}
"""The trainers' keywords, which are ART's, that the command spells differently."""


def option(metavar: str, help: str, *names: str, heading: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, rich_help_panel=heading)


def switch(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", help=help)


Recipe = Annotated[str | None, option("NAME|FILE", f"A TOML file of settings, or one of: {', '.join(shipped())}.")]
Attacks = Annotated[
    list[str] | None,
    option(
        "A,B", "triage, fgsm, pgd, pgd-STEPS-RESTARTS, apgd, autoattack, torchattacks:NAME.", "--attacks", "--attack"
    ),
]
Examples = Annotated[int | None, option("N", "Evaluate on a sample of N test examples.", "--examples", "-n")]
Json = Annotated[bool, switch("json", "Print the result as JSON.")]
Quiet = Annotated[bool, switch("quiet", "Show no progress. Warnings are still shown.")]
_Set = Annotated[
    list[str] | None,
    option("KEY=VALUE", "Any recipe key, as in method.lam=4, model.width=32 or guard.tolerance=0.2.", "--set"),
]


class Sectioned(TyperCommand):
    """A command whose help lists its flags under their headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or kind].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def with_settings(names: Collection[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these settings, and ``--set``. What was given reaches it as ``settings``."""
    offered = {
        name: (heading, hint, setting)
        for heading, members in grouped().items()
        for name, (hint, setting) in members.items()
        if name in names and not is_table(name)
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def parsed(*, set_: list[str] | None, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in offered}
            named = {name: _value(text, offered[name][1]) for name, text in given.items() if text is not None}
            further = (nested(key, parse_value(value)) for key, value in pairs(set_))
            command(settings=merged(named, *further), **arguments)

        added = {"set_": _Set} | {name: _annotation(name, *found) for name, found in offered.items()}
        parameters = [own for own in inspect.signature(command).parameters.values() if own.name != "settings"]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in added.items()
        ]
        vars(parsed)["__signature__"] = inspect.Signature(parameters)
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parsed

    return decorate


def _annotation(name: str, heading: str, hint: Any, setting: Setting) -> Any:
    if set(_plain_types(hint)) - {type(None)} == {bool}:
        both = f"{flag(name)}/{flag(f'no_{name}')}"
        return Annotated[
            bool | None, typer.Option(both, help=setting.help, show_default=False, rich_help_panel=heading)
        ]
    return Annotated[str | None, option(setting.metavar, setting.help, flag(name), heading=heading)]


def _plain_types(hint: Any) -> Iterator[type]:
    """The types that a hint is made of; a literal counts as its own type."""
    parts = get_args(hint)[:1] if get_origin(hint) is Annotated else get_args(hint)
    if not parts:
        yield hint if isinstance(hint, type) else type(hint)
    for part in parts:
        yield from _plain_types(part)


def _value(text: str | bool, hint: Any) -> Any:
    """A column called 007 or true keeps its name."""
    return text if isinstance(text, bool) or str in _plain_types(hint) else parse_value(text)


def split(values: Sequence[str] | None) -> list[str]:
    """A list may be given with commas, by repeating the flag, or both."""
    return [part.strip() for value in values or [] for part in value.split(",") if part.strip()]


def pairs(entries: Sequence[str] | None) -> list[tuple[str, str]]:
    for entry in entries or []:
        if "=" not in entry:
            raise typer.BadParameter(f"Expected KEY=VALUE, not {entry!r}.")
    return [(key.strip(), value.strip()) for key, _, value in (entry.partition("=") for entry in entries or [])]


def as_flags(message: str, keywords: Collection[str]) -> str:
    """Show "Pass `resume=True`" as "Pass --resume". ``keywords`` are the commands' own, beside the settings."""
    known = {*keywords, *declared(RecipeKeywords)}

    def rewritten(found: re.Match[str]) -> str:
        name, value = _OTHER_NAMES.get(found[1], found[1]), found[2]
        if name not in known or is_table(name):
            return found[0]
        if value is None or value == "True":
            return flag(name)
        if value == "False":
            return flag(f"no_{name}")
        return f"{flag(name)} " + ("none" if value == "None" else value.strip("'\""))

    return re.sub(r"`(\w+)(?:=([^`]+))?`", rewritten, message)
