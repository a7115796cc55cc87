"""Keeping the command's freed memory for its next pass.

glibc gives a large block back to the system as soon as it is freed, so each pass would fault its activations in again
page by page. The library leaves its host's allocator alone; the command owns its process.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """A user's own allocator settings stand."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)
