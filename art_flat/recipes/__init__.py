"""Recipes: TOML files of settings. This module reads them, and knows nothing of what the settings mean."""

import re
import tomllib
from pathlib import Path
from typing import Any

from art_flat.errors import InputError, unknown

FOLDER = Path(__file__).parent


def shipped(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def is_shipped(name: str | Path, folder: Path = FOLDER) -> bool:
    return str(name).lower() in shipped(folder)


def locate(name: str | Path, folder: Path = FOLDER, kind: str = "recipe") -> Path:
    """A shipped file by its name, or the user's own by its path."""
    if is_shipped(name, folder):
        return folder / f"{str(name).lower()}.toml"
    if not Path(name).is_file():
        raise InputError(f"There is no file {name}. " + unknown(kind, str(name), shipped(folder)))
    return Path(name)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip() if found else ""
        raise InputError(
            f"{path} is not valid TOML: {error}"
            + (f", in {line!r}" if line else "")
            + ". Write one key = value a line, "
            'with straight quotes around text and fractions, as in eps = "8/255", and a point in decimals.'
        ) from None


def tidy_keys(settings: dict[str, Any], source: object) -> dict[str, Any]:
    """``Batch-Size`` means ``batch_size``."""
    tidy = {}
    for key, value in settings.items():
        name = key.strip().lower().replace("-", "_").replace(" ", "_")
        if name in tidy:
            raise InputError(f"{source} sets {name} twice.")
        tidy[name] = value
    return tidy


def read_recipe(name: str | Path) -> dict[str, Any]:
    """A recipe's settings. Files that it names are looked for beside it first."""
    path = locate(name)
    settings = tidy_keys(read_toml(path), path)
    if not settings:
        raise InputError(f"{path} holds no settings.")
    for key in ("data", "weights", "label", "model", "method", "extra_data", "image_dir"):
        value = settings.get(key)
        file = value.rpartition(":")[0] if isinstance(value, str) and ".py:" in value else value
        if (
            isinstance(file, str)
            and ("." in file or "/" in file or key.endswith(("data", "_dir")))
            and (path.parent / file).exists()
        ):
            settings[key] = str(path.parent.resolve() / str(value))
    return settings


def parse_value(text: str) -> Any:
    """A value from the command line: TOML if it reads as that, else text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def nested(key: str, value: Any) -> dict[str, Any]:
    """``method.lam`` and ``method_settings.lam`` both stand for ``{"method_settings": {"lam": value}}``."""
    table, dot, inner = key.strip().replace("-", "_").partition(".")
    if not dot:
        return {table: value}
    return {f"{table}_settings" if table in ("method", "model") else table: {inner: value}}


def merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win, and tables are merged. Settings that belong to a replaced choice go with it."""
    belongs = {
        "method": ["method_settings"],
        "model": ["model_settings"],
        "optimizer": ["lr", "momentum", "weight_decay"],
    }
    result: dict[str, Any] = {}
    for layer in layers:
        for choice, own in belongs.items():
            if choice in layer and choice in result and str(layer[choice]).lower() != str(result[choice]).lower():
                result = {key: value for key, value in result.items() if key not in own}
        for key, value in layer.items():
            result[key] = _joined(key, result.get(key), value)
    return result


def _joined(key: str, earlier: Any, later: Any) -> Any:
    if key == "guard" and (isinstance(earlier, dict) or isinstance(later, dict)):
        earlier, later = map(_guard_table, (earlier, later))
    tables = key.endswith("_settings") or key == "guard"
    return earlier | later if tables and isinstance(earlier, dict) and isinstance(later, dict) else later


def _guard_table(guard: Any) -> Any:
    """A policy's name is short for a table that holds only that."""
    is_policy = isinstance(guard, str) and guard.lower() not in ("none", "off", "false", "on", "true")
    return {"policy": guard.lower()} if is_policy else guard
