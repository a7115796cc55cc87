"""Taking a folder for a run without ever losing what was in it."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from art_flat.errors import InputError
from art_flat.runs.folder import HEADER, RESULTS
from art_flat.runtime.files import FolderBusy, sole_writer


def free_name(name: str) -> Path:
    """``runs/NAME``, or the first of ``runs/NAME-2``, ``runs/NAME-3`` that is free."""
    paths = (Path("runs") / (name if count == 1 else f"{name}-{count}") for count in itertools.count(1))
    return next(path for path in paths if not path.exists())


@contextmanager
def claimed(path: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Lock the folder for a run. If the run is refused before its first checkpoint, the folder is left as it was."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give --out a folder.")
    with _removed_if_unused(path), sole_writer(path):
        config, aside = path / "config.toml", path / ".replaced"
        present = [name for name in ("config.toml", *RESULTS) if (path / name).exists()]
        ours = config.exists() and config.read_bytes().startswith(HEADER.encode())
        if resume and ours:
            yield
            return
        never_started = ours and present == ["config.toml"]
        if present and not overwrite and not never_started:
            raise InputError(
                f"{path} already holds {'a run' if ours else ', '.join(present)}. "
                "Continue a run with --resume, replace it with --overwrite, or choose another --out."
            )
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        for name in present:
            (path / name).rename(aside / name)
        try:
            yield
        except InputError:
            if not (path / "checkpoint.pt").exists():
                config.unlink(missing_ok=True)
                shutil.rmtree(path / "tensorboard", ignore_errors=True)
                for name in present:
                    (aside / name).replace(path / name)
            raise
        finally:
            shutil.rmtree(aside)


@contextmanager
def _removed_if_unused(path: Path) -> Iterator[None]:
    """A refused run leaves no new folder behind."""
    new = not path.exists()
    try:
        yield
    except FolderBusy:
        raise
    except InputError:
        if new and {entry.name for entry in path.iterdir()} <= {".lock"}:
            shutil.rmtree(path)
        raise
