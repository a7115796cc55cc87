"""Which examples each attack has tried and broken, kept on disk so that an evaluation can resume."""

import json
import logging
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from art_flat.errors import InputError
from art_flat.runtime import processes
from art_flat.runtime.files import replacing

log = logging.getLogger("art_flat")

UNTRIED, HELD, BROKEN, OUTSIDE = range(4)
"""OUTSIDE: misclassified, but at a point beyond the threat model, so it does not count."""

_SAVING_SHARE = 0.02
"""The most time that saving may take."""


class Progress:
    """Every process holds the same progress, and the first one saves it.

    :param identity: What the progress is about. Saved progress about anything else is discarded.
    :param keep_points: Whether to keep the adversarial examples too.
    """

    def __init__(self, path: Path | None, identity: dict[str, Any], examples: int, *, keep_points: bool) -> None:
        self.path, self.identity, self.examples = path, identity, examples
        self.outcomes: dict[str, np.ndarray] = {}
        self.unfinished: dict[str, dict[str, Any]] = {}
        """For each attack that adapts as it goes, what it has learnt so far, as arrays and numbers."""
        self.points: dict[int, np.ndarray] | None = {} if keep_points else None
        self.seconds = 0.0
        self._next_save = 0.0
        if path is not None and (saved := processes.on_leader(lambda: _read(path))):
            self._restore(*saved)

    def of(self, stage: str) -> np.ndarray:
        return self.outcomes.setdefault(stage, np.full(self.examples, UNTRIED, dtype=np.uint8))

    def save_if_due(self) -> None:
        if time.perf_counter() >= self._next_save:
            self.save()

    def save(self) -> None:
        if self.path is None or processes.rank() > 0:
            return
        started = time.perf_counter()
        notes = {"identity": self.identity, "stages": list(self.outcomes)}
        arrays: dict[str, Any] = {"outcomes": list(self.outcomes.values()), "seconds": self.seconds}
        arrays |= {f"{stage}|{name}": array for stage, own in self.unfinished.items() for name, array in own.items()}
        if self.points is not None:
            arrays |= {"rows": list(self.points), "points": list(self.points.values())}
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            np.savez(file, notes=json.dumps(notes), **arrays)
        self._next_save = started + (time.perf_counter() - started) / _SAVING_SHARE

    def _restore(self, notes: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        changed = [name for name, value in self.identity.items() if notes["identity"].get(name) != value]
        if changed or (self.points is not None and "points" not in arrays):
            reason = f"the {changed[0]} changed" if changed else "it holds no adversarial examples"
            log.info("The saved evaluation is discarded, because %s.", reason)
            return
        self.outcomes = dict(zip(notes["stages"], arrays["outcomes"], strict=True))
        self.seconds = float(arrays["seconds"])
        if "points" in arrays:
            self.points = dict(zip(arrays["rows"].tolist(), arrays["points"], strict=True))
        for key, array in arrays.items():
            stage, _, name = key.rpartition("|")
            if stage:
                self.unfinished.setdefault(stage, {})[name] = array if array.ndim else array.item()


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    if not path.exists():
        return None
    try:
        with np.load(path, allow_pickle=False) as saved:
            notes = json.loads(str(saved["notes"]))
            return {key: notes[key] for key in ("identity", "stages")}, dict(saved)
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a readable saved evaluation, so it is left alone. Delete it, or choose another file."
        ) from error
