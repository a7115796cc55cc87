"""Writing files so that a kill or a full disk leaves the old version whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from art_flat.errors import InputError


class FolderBusy(InputError):
    """Another process holds the folder."""


@contextmanager
def replacing(path: Path, *, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path; once the block has filled it, it becomes ``path`` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system lets go when the holder dies, however it dies."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FolderBusy(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
