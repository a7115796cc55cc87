"""Telling art-flat's own files from a user's, so that nothing of theirs is ever replaced.

Pages and pictures carry a signature. Other formats have no room for one, so their folder lists their hashes.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from art_flat.errors import refuse
from art_flat.runtime.files import replacing

SIGNATURE = "Made by art-flat"
_LISTING = ".written"

_SIGNED = (".html", ".htm", ".png", ".svg", ".pdf")


def is_foreign(path: Path) -> bool:
    """Whether something is at ``path`` that art-flat did not put there."""
    if not path.is_file():
        return path.exists()
    if path.suffix.lower() in _SIGNED:
        return SIGNATURE.encode() not in path.read_bytes() and not from_first_release(path)
    listing = path.with_name(_LISTING)
    return not listing.exists() or _entry(path, path.name) not in listing.read_text("utf-8").splitlines()


def from_first_release(page: Path) -> bool:
    """Its pages have no signature, so they are known by their style sheet."""
    return (
        page.is_file()
        and b"th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem" in page.read_bytes()
    )


def refuse_foreign(paths: Iterable[Path]) -> None:
    refuse(
        f"{path} was not written by art-flat, or has been edited since. Move it, or write somewhere else."
        for path in paths
        if is_foreign(path)
    )


def record(content: Path, path: Path) -> None:
    """List a file before it is moved to ``path``, so that it is known as ours whenever the process dies."""
    with path.with_name(_LISTING).open("a", encoding="utf-8") as listing:
        listing.write(_entry(content, path.name) + "\n")


@contextmanager
def replacing_own(path: Path) -> Iterator[Path]:
    """As ``replacing``, for a path that must be free or hold a file of ours."""
    refuse_foreign([path])
    with replacing(path) as scratch:
        yield scratch
        if path.suffix.lower() not in _SIGNED:
            record(scratch, path)


def write_own_text(path: Path, text: str) -> None:
    with replacing_own(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def _entry(content: Path, name: str) -> str:
    with content.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}"
