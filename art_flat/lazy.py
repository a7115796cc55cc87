"""Package names that are imported on first use, so that a job starts without the libraries that it does not need."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch and ART makes about a million lasting objects. Searching them for garbage adds half the time."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def lazy_names(package: str, homes: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's ``__getattr__``, ``__dir__`` and ``__all__``, from the submodule that holds each name."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with collector_paused():
            return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find, lambda: [*vars(import_module(package)), *homes], list(homes)
