"""Taking a folder for a run without ever losing what was in it.

A run that replaces or extends another is trained in a hidden folder inside it. Only when that holds a ``model.pt`` are
its files moved up, in steps that whoever opens the folder next can finish.
"""

import itertools
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from art_flat.data.overlap import TRAINED_ON
from art_flat.errors import InputError, refuse
from art_flat.runtime.files import FolderBusy, sole_writer
from art_flat.runtime.ownership import is_foreign, record, refuse_foreign

log = logging.getLogger("art_flat")

HEADER = "# The settings of an art-flat run. Pass this file as --recipe to repeat it.\n"
REPLACEMENT, _MOVING = ".replacement", ".moving"
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
_RESERVED = (
    *("config.toml", "history.jsonl", *CHECKPOINTS, "model.pt", "model.pt2", TRAINED_ON),
    *("evaluation.json", "evaluation-progress", "diagnostics.npz", "tensorboard"),
)
"""Beside a config.toml of ours, these are the run's."""
_BEFORE_TRAINING = {"config.toml", TRAINED_ON, "evaluation.json", "tensorboard"}
"""A folder with no more than these holds nothing that could be lost."""
_CHECKED = ("weights.pt", "best.pt", "model.onnx", "report.html")
"""A user might put their own file of such a name into a run's folder."""


def free_name(name: str) -> Path:
    """``runs/NAME``, or the first of ``runs/NAME-2``, ``runs/NAME-3`` that is free."""
    paths = (Path("runs") / (name if count == 1 else f"{name}-{count}") for count in itertools.count(1))
    return next(path for path in paths if not path.exists())


def holds_run(path: Path) -> bool:
    config = path / "config.toml"
    return config.is_file() and config.read_bytes().startswith(HEADER.encode())


@contextmanager
def claimed(path: Path, *, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Lock the folder, and yield where to train. A run that is refused before its first checkpoint leaves nothing."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give `out` a folder.")
    new = not path.exists()
    try:
        with sole_writer(path):
            settle(path)
            place = _place_to_train(path, resume=resume, overwrite=overwrite)
            begun, pending = holds_run(place), holds_run(path / REPLACEMENT)
            try:
                yield place
            except InputError:
                if not begun and not any((place / name).exists() for name in (*CHECKPOINTS, "model.pt")):
                    _remove(*(place / name for name in _RESERVED))
                if not pending and not (path / REPLACEMENT / "history.jsonl").exists():
                    _remove(path / REPLACEMENT)
                raise
    except FolderBusy:
        raise
    except InputError:
        if new and {entry.name for entry in path.iterdir()} <= {".lock"}:
            shutil.rmtree(path)
        raise


def _place_to_train(path: Path, *, resume: bool, overwrite: bool) -> Path:
    present = [name for name in (*_RESERVED, *_CHECKED) if (path / name).exists()]
    if not holds_run(path):
        refuse(
            f"{path} already holds {name}, and is not a run folder. Move that, or choose another `out`."
            for name in present
        )
        return path
    replacement = path / REPLACEMENT
    if resume and holds_run(replacement):
        log.info("Continuing the run that is to replace the one in %s. To drop it, delete %s.", path, replacement)
        return replacement
    if resume:
        return path
    if set(present) <= _BEFORE_TRAINING:
        _remove(*(path / name for name in present))
        return path
    if not overwrite:
        raise InputError(
            f"{path} already holds a run. Continue it with `resume=True`, replace it with `overwrite=True`, or choose "
            "another `out`."
        )
    return fresh_replacement(path)


def fresh_replacement(path: Path) -> Path:
    """An empty place for the run that is to replace the one in ``path``."""
    refuse_foreign(path / name for name in _CHECKED if name != "model.onnx")
    _remove(path / REPLACEMENT)
    (path / REPLACEMENT).mkdir()
    return path / REPLACEMENT


def settle(path: Path) -> None:
    """If a replacement has its model, move it into place. Each step can be repeated, so a kill here loses nothing."""
    replacement, moving = path / REPLACEMENT, path / _MOVING
    if not (replacement / "model.pt").exists() and not moving.exists():
        return
    with sole_writer(path):
        if (replacement / "model.pt").exists():
            _remove(*(path / name for name in _RESERVED if name != "config.toml"))
            _remove(*(path / name for name in _CHECKED if not is_foreign(path / name)))
            replacement.rename(moving)
        for name in (*_RESERVED, *_CHECKED):
            if (moving / name).exists() and not (name in _CHECKED and is_foreign(path / name)):
                if name in _CHECKED:
                    record(moving / name, path / name)
                (moving / name).replace(path / name)
        shutil.rmtree(moving)


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
