"""The files of a run folder."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_flat.engine.callbacks import Record
from art_flat.errors import Caveat, InputError
from art_flat.evaluation.result import Report
from art_flat.models.weights import read_weights
from art_flat.overfitting.guard import caveats_in
from art_flat.recipes import read_toml
from art_flat.report.outcome import Curves
from art_flat.runs.claiming import HEADER, settle
from art_flat.runs.config import Config, Layer
from art_flat.runs.metadata import Metadata
from art_flat.runs.rebuilding import rebuild
from art_flat.runtime.files import replacing, write_text
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.ownership import replacing_own
from art_flat.runtime.plain import mapped
from art_flat.settings.run import FORMAT

WEIGHT_FILES = ("model.pt", "best.pt")


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes one run's files."""

    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        settle(Path(path))
        if not (Path(path) / "config.toml").is_file():
            raise InputError(f"{path} is not a run folder: it has no config.toml.")
        return cls(Path(path))

    @property
    def finished(self) -> bool:
        return (self.path / "model.pt").exists()

    def saved(self) -> dict[str, Any]:
        """All of ``config.toml``. Until the data has been read, it holds only what the user asked for."""
        return read_toml(self.path / "config.toml")

    def settings(self) -> Layer:
        return {key: value for key, value in self.saved().items() if key != "found"}

    def config(self) -> Config:
        return Config(**self.settings())

    def metadata(self) -> Metadata:
        self.config()  # It refuses a newer format by name.
        if "found" not in (saved := self.saved()):
            raise self._unfinished()
        return Metadata(**saved["found"])

    def write_config(self, settings: Layer, metadata: Metadata | None = None) -> None:
        found = {} if metadata is None else {"found": metadata.model_dump(exclude_none=True)}
        write_text(self.path / "config.toml", HEADER + tomli_w.dumps(settings | found))

    def history(self) -> list[Record]:
        path = self.path / "history.jsonl"
        return [_parsed(line, path) for line in path.read_text("utf-8").splitlines() if line] if path.exists() else []

    def write_history(self, history: list[Record]) -> None:
        write_text(self.path / "history.jsonl", "".join(to_json(record) + "\n" for record in history))

    def caveats(self) -> list[Caveat]:
        """What training left to say about the returned model."""
        history = self.history()
        # Once other weights have taken the place of the last ones, the guard's verdict on those no longer applies.
        replaced = history[-1].get("returned") if history else None
        return [Caveat(**replaced)] if replaced else caveats_in(history)

    def evaluations(self) -> list[Report]:
        return [Report.from_dict(result) for result in self._evaluation_file()["results"]]

    def add_evaluation(self, report: Report) -> None:
        """It replaces an earlier one of the same attacks, threat model and data."""
        results = self.evaluations()
        place = next((at for at, other in enumerate(results) if same_question(other, report)), len(results))
        results[place : place + 1] = [report]
        self._update_evaluation_file(results=[result.to_dict() for result in results])

    def before(self) -> Report | None:
        """The starting model's evaluation, if the run began from weights."""
        saved = self._evaluation_file().get("before")
        return Report.from_dict(saved) if saved else None

    def curves(self) -> Curves | None:
        saved = self._evaluation_file().get("curves")
        return Curves(**saved) if saved else None

    def write_comparison(self, before: Report, curves: Curves | None) -> None:
        self._update_evaluation_file(before=before.to_dict(), curves=curves and curves._asdict())

    def _evaluation_file(self) -> dict[str, Any]:
        path = self.path / "evaluation.json"
        return _parsed(path.read_text("utf-8"), path) if path.exists() else {"format": FORMAT, "results": []}

    def _update_evaluation_file(self, **parts: Any) -> None:
        write_text(self.path / "evaluation.json", to_json(self._evaluation_file() | parts, indent=2) + "\n")

    def diagnostics(self) -> dict[str, np.ndarray] | None:
        path = self.path / "diagnostics.npz"
        if not path.exists():
            return None
        with np.load(path, allow_pickle=False) as saved:
            return dict(saved)

    def write_diagnostics(self, arrays: dict[str, Any]) -> None:
        with replacing(self.path / "diagnostics.npz") as scratch:
            np.savez_compressed(scratch, **arrays)

    def weights(self, name: str = "model.pt") -> dict[str, Tensor]:
        if not self.finished:
            raise self._unfinished()
        return read_weights(self.path / name)

    def write_weights(self, state: Mapping[str, Tensor], name: str = "model.pt") -> None:
        replace = replacing if name == "model.pt" else replacing_own
        # Through a Python file, a full disk is an OSError that says so.
        with replace(self.path / name) as scratch, scratch.open("wb") as file:
            torch.save({key: value.cpu() for key, value in state.items()}, file)

    def _unfinished(self) -> InputError:
        return InputError(f"{self.path} has not finished training. Run: art-flat fit --resume --out {self.path}")


@plain_torch()
def load(run_dir: str | Path, *, device: str = "auto", model: str | nn.Module | None = None) -> PyTorchClassifier:
    """A run's trained model as a classifier over raw inputs, in eval mode.

    :param run_dir: The run folder; or the ``best.pt`` in it, for the most robust epoch's weights.
    :param model: A run of your own model imports the code that ``config.toml`` names. This says where it has moved to,
        or gives an instance.
    """
    path = Path(run_dir)
    path, name = (path.parent, path.name) if path.name in WEIGHT_FILES else (path, "model.pt")
    run = RunFolder.open(path)
    metadata, kind = run.metadata(), Hardware.named(device).device.type
    return metadata.classifier(rebuild(run.path, run.config(), metadata, run.weights(name), model, kind), kind)


def same_question(first: Report, second: Report) -> bool:
    """Whether two evaluations put the same attacks to the same examples, whatever the model."""
    one, other = ((r.data_sha256, r.threat, r.settings["attacks"], r.settings["seed"]) for r in (first, second))
    return one == other


def to_json(value: Any, **layout: Any) -> str:
    """Strict JSON: NaN and infinity become null."""
    finite = mapped(lambda item: None if isinstance(item, float) and not math.isfinite(item) else item, value)
    return json.dumps(finite, **layout)


def _parsed(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
