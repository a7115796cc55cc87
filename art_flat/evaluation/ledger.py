"""Which examples each stage has tried and broken, kept on disk so that an evaluation can resume."""

import json
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from art_flat.errors import InputError, refuse
from art_flat.runtime import processes
from art_flat.runtime.files import replacing

UNTRIED, HELD, BROKEN, OUTSIDE = range(4)
"""OUTSIDE: misclassified, but at a point beyond the threat model, so it does not count."""


class Ledger:
    def __init__(self, path: Path | None, identity: dict[str, Any], examples: int) -> None:
        self.path, self.identity, self.examples = path, identity, examples
        self.outcomes: dict[str, np.ndarray] = {}
        self.findings: dict[str, list[str]] = {}
        self.seconds = 0.0
        self._marked = time.perf_counter()
        if path is not None and path.exists():
            self._load(path)

    def of(self, stage: str) -> np.ndarray:
        return self.outcomes.setdefault(stage, np.full(self.examples, UNTRIED, dtype=np.uint8))

    def save(self) -> None:
        now = time.perf_counter()
        self.seconds, self._marked = self.seconds + now - self._marked, now
        if self.path is not None:
            processes.on_leader(self._write)

    def _write(self) -> None:
        assert self.path is not None
        notes = {"identity": self.identity, "stages": list(self.outcomes), "findings": self.findings}
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            np.savez(file, notes=json.dumps(notes), seconds=self.seconds, outcomes=list(self.outcomes.values()))

    def _load(self, path: Path) -> None:
        try:
            with np.load(path, allow_pickle=False) as saved:
                notes, outcomes, seconds = json.loads(str(saved["notes"])), saved["outcomes"], float(saved["seconds"])
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} is not a readable saved evaluation ({error}). Delete it to start again."
            ) from error
        refuse(
            f"The saved evaluation in {path} does not apply: the {name} changed. Delete it (--restart) to start again."
            for name, value in self.identity.items()
            if notes["identity"].get(name) != value
        )
        self.outcomes, self.findings = dict(zip(notes["stages"], outcomes, strict=True)), notes["findings"]
        self.seconds = seconds
