"""Starting a command quickly."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from art_flat_cli.memory import keep_freed_memory


@contextmanager
def importing() -> Iterator[None]:
    """Keep the libraries out of the job's garbage collections."""
    keep_freed_memory()
    gc.disable()
    try:
        yield
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or extensions such as triton's would report their frozen objects as leaks.
    finally:
        gc.enable()
