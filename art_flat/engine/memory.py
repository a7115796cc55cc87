"""Keeping a CPU job's freed memory for its next pass.

glibc gives a large block back to the system as soon as it is freed, so each pass would fault its activations in again
page by page. On a large network that takes as long as a good part of the arithmetic.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any change stops glibc from adapting its thresholds, so they are left where it takes them once tensors are large.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}

_jobs: list[None] = []


@contextmanager
def memory_reused(device: torch.device) -> Iterator[None]:
    """Freed memory is reused within the block, and given back after it. A user's own allocator settings stand."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if device.type != "cpu" or tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    _jobs.append(None)
    try:
        for setting in _KEEPING.items():
            libc.mallopt(*setting)
        yield
    finally:
        _jobs.pop()
        if not _jobs:
            for setting in _USUAL.items():
                libc.mallopt(*setting)
            libc.malloc_trim(0)
