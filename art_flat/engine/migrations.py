"""Bringing checkpoints of earlier formats up to the present one, a format at a time."""

import ast
import re
from typing import Any

from art_flat.settings.augment import augment_text

FORMAT = 2


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    for step in (_from_format_1,)[state["format"] - 1 :]:
        state = step(state)
    return state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    identity = _identity_from_text(state["identity"])
    precision, epochs = identity["precision"], identity["nb_epochs"]
    if precision == "auto":  # It meant float16, with its loss scaling, on a GPU alone.
        precision = "float16" if state["updater"]["scaler"] else "float32"
    ramp = epochs / 10 if identity["eps_ramp_epochs"] is None else identity["eps_ramp_epochs"]
    return state | {
        "format": 2,
        "identity": identity,
        "precision": precision,
        "ramp_steps": ramp * state["history"][0]["step"],
        "best": None,
        "supervisor": state["supervisor"] and _guard_from_format_1(state["supervisor"]),
    }


def _guard_from_format_1(guard: dict[str, Any]) -> dict[str, Any]:
    flags, watch = guard["plain"], dict(guard["watch"])
    phases = {"closing": flags["closing"], "recovering": flags["recovering"], "alarmed": flags["ailing"]}
    return {
        "state": {
            "phase": next((phase for phase, holds in phases.items() if holds), "watching"),
            "reported": flags["told"],
            **{name: flags[name] for name in ("relapses", "failed_checks", "recovered_at", "last_pgd")},
        },
        "monitor": {"schedule": watch.pop("pace"), **watch},
        **guard["kept"],
    }


def _identity_from_text(texts: dict[str, str]) -> dict[str, Any]:
    """Format 1 held ``repr`` strings, and a long one as a hash. What cannot be read back is no longer compared."""
    identity = {}
    for name, text in texts.items():
        try:
            identity[name] = _RESHAPED.get(name, lambda value: value)(_parsed(text))
        except (SyntaxError, ValueError):
            if name == "the threat model":
                identity["the threat model's text"] = text
    identity.pop("the model", None)
    if "the optimizer" in identity:
        kind, identity["the learning rates"], settings = identity["the optimizer"]
        identity["the optimizer"] = {"name": kind, **{key: value for key, value in settings.items() if key != "lr"}}
    return identity


def _scheduler(text: str) -> dict[str, Any] | None:
    if (parts := re.fullmatch(r"(\w+)\((.*)\) by (\w+)", text)) is None:
        return None
    return {"name": parts[1], "interval": parts[3], **_parsed(parts[2])}


_RESHAPED: dict[str, Any] = {
    "the scheduler": _scheduler,
    "augment": lambda choice: choice if isinstance(choice, dict) else augment_text(choice),
}


def _parsed(text: str) -> Any:
    """Literals as plain values; ``Name(key=value)`` as a dict with that name, and ``Counter(dict)`` as the dict."""

    def value(node: Any) -> Any:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id == "Counter":
                return value(node.args[0]) if node.args else {}
            if not node.args:
                return {"name": node.func.id, **{keyword.arg: value(keyword.value) for keyword in node.keywords}}
        if isinstance(node, ast.Dict):
            return {value(key): value(item) for key, item in zip(node.keys, node.values, strict=True)}
        if isinstance(node, ast.List | ast.Tuple):
            return [value(item) for item in node.elts]
        return ast.literal_eval(node)

    return value(ast.parse(text, mode="eval").body)
