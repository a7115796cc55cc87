"""Finding a user's own model or method from ``module:name`` or ``file.py:name``."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from art_flat.errors import InputError


def import_object(spec: str) -> Any:
    source, _, name = spec.rpartition(":")
    module = import_source(source)
    if not hasattr(module, name):
        raise InputError(f"{source} has nothing called {name!r}.")
    return getattr(module, name)


def import_source(source: str) -> ModuleType:
    """Import a module, looking in the working directory too, or run a file with its own folder on the path."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"There is no file {source}.")
    folder = str(Path(source).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return _run_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"Importing {source} failed with {type(error).__name__}: {error}") from error


def anchored(spec: str) -> str:
    """The same spec in a form that still works from another working directory."""
    source, colon, name = spec.rpartition(":")
    nearby = Path(source if source.endswith(".py") else f"{source}.py")
    return f"{nearby.resolve()}:{name}" if colon and nearby.is_file() else spec


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"art_flat_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
