"""Starting and ending a command quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from art_flat.lazy import collector_paused


@contextmanager
def importing() -> Iterator[None]:
    """Keep the libraries out of every later garbage collection, the slow one at exit included."""
    with collector_paused():
        yield
        gc.freeze()
