"""Progress bars: drawn by the first process alone, and seldom where each redrawing stays in a log."""

import sys
from typing import Any

from tqdm.auto import tqdm

from art_flat.runtime import processes


def progress_bar(name: str, total: int, verbose: bool, **looks: Any) -> tqdm:
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    shown = verbose and processes.rank() == 0
    return tqdm(desc=name, total=total, disable=not shown, mininterval=0.1 if watched else 10, **looks)
