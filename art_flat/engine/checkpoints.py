"""Checkpoints that survive a kill, a full disk and a damaged file."""

import logging
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from art_flat.engine.migrations import FORMAT, migrated
from art_flat.errors import InputError, TrainingError
from art_flat.runtime.files import replacing
from art_flat.runtime.plain import mapped

log = logging.getLogger("art_flat")


class Checkpoints:
    """Keeps the last two checkpoints of one run. ``identity`` holds what must not change between its sittings."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.latest, self.previous = folder / "checkpoint.pt", folder / "checkpoint.previous.pt"
        self.identity = identity
        self._latest_is_good = False
        self._cost = self._saved_at = 0.0

    def due(self) -> bool:
        """Every epoch, unless epochs are so short that writing would take over a twentieth of the time."""
        return self._cost < 0.1 or time.monotonic() - self._saved_at > 20 * self._cost

    def save(self, state: dict[str, Any]) -> None:
        started = time.monotonic()
        try:
            with replacing(self.latest, keep_old_as=self.previous if self._latest_is_good else None) as scratch:
                torch.save(_loadable({"format": FORMAT, "identity": self.identity, **state}), scratch)
        except (OSError, RuntimeError) as error:
            raise TrainingError(
                f"Could not write {self.latest}; is the disk full? Earlier checkpoints are untouched, so make room and "
                f"resume. ({error})"
            ) from error
        self._latest_is_good = True
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, in the present format; or None if the run has none yet."""
        found = [path for path in (self.latest, self.previous) if path.exists()]
        for path in found:
            state = _read(path)
            if state is None:
                log.warning("%s is damaged and was passed over.", path)
                continue
            if state["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer art-flat. Upgrade to resume it.")
            self._latest_is_good = path == self.latest
            return migrated(state)
        if found:
            raise InputError(f"Every checkpoint in {self.latest.parent} is damaged. Delete them to start again.")
        return None


def _read(path: Path) -> dict[str, Any] | None:
    try:
        # torch.load does not verify the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return None
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError):
        return None
    return state if isinstance(state, dict) and "identity" in state else None


def _loadable(value: Any) -> Any:
    """NumPy values, which schedulers often hold, would stop a weights-only load."""
    return mapped(lambda item: item.tolist() if isinstance(item, np.generic | np.ndarray) else item, value)
