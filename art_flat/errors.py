"""What art-flat raises and warns of, and how its messages are put together.

A message names a setting by its Python keyword, between backticks: "Lower `eps`", "Pass `resume=True`". The command
line shows each of those as the flag that sets it.
"""

import hashlib
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the caller gave cannot work. The message names the fix."""


class TrainingError(RuntimeError):
    """A run could not go on: it diverged, or ran out of memory or disk."""


class Diverged(TrainingError):
    """The weights became NaN or infinite, with none healthy to go back to."""


class Caveat(str):
    """A sentence that a reader of a result must not miss. Programs test its ``kind``, never its words."""

    kind: str

    def __new__(cls, kind: str, message: str) -> "Caveat":
        caveat = super().__new__(cls, message)
        caveat.kind = kind
        return caveat

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.kind, str(self)


class RobustnessWarning(UserWarning):
    """The returned model is not the last one trained, or is not robust. ``kind`` says which."""

    @property
    def kind(self) -> str | None:
        return getattr(self.args[0], "kind", None)


def refuse(problems: Iterable[str]) -> None:
    """Raise one error that lists every problem, if there are any."""
    found = list(dict.fromkeys(problems))
    if len(found) == 1:
        raise InputError(found[0])
    if found:
        raise InputError(f"{len(found)} problems:" + "".join(f"\n  - {problem}" for problem in found))


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A message for a name that is not among the known ones."""
    names = list(known)
    close = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names) or '(there are none)'}."


def brief(value: object) -> str:
    """A value as text; a long one as its start and a hash."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:40]}… ({hashlib.sha256(text.encode()).hexdigest()[:16]})"
