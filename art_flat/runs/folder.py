"""The files of a run folder."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_flat.engine.callbacks import Record
from art_flat.errors import InputError
from art_flat.evaluation.result import Report
from art_flat.interop.classifier import classifier_for
from art_flat.models.building import Blueprint, canonical_name
from art_flat.models.weights import load_into, read_weights
from art_flat.recipes import read_toml
from art_flat.runs.config import Config
from art_flat.runtime.files import replacing, write_text
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import plain_torch
from art_flat.settings.encoding import Encoding
from art_flat.settings.framing import Framing
from art_flat.settings.options import Options
from art_flat.settings.radii import Limits
from art_flat.settings.run import FORMAT

HEADER = "# The settings of an art-flat run. Pass this file as --recipe to repeat it.\n"
RESULTS = (
    "history.jsonl",
    "checkpoint.pt",
    "checkpoint.previous.pt",
    "model.pt",
    "model.pt2",
    "model.onnx",
    "evaluation.json",
    "evaluation-progress",
    "diagnostics.npz",
    "report.html",
    "tensorboard",
)


class Metadata(Options):
    """What a run found out from its data and model: the ``[found]`` table, which is ignored in a recipe."""

    shape: tuple[int, ...]
    classes: list[str]
    outputs: int
    eps: Limits | float | list[Any]
    bounds: Any = None
    columns: list[str] | None = None
    mean: list[float]
    std: list[float]
    spread: list[float] | None = None
    train_examples: int = 0
    test_sha256: str = ""
    encoding: Encoding | None = None
    framing: Framing | None = None
    white_level: float | None = None
    hub_config: str | None = None

    def classifier(self, model: nn.Module, device: str, optimizer: Any = None) -> PyTorchClassifier:
        bounds = None if self.bounds is None else np.array(self.bounds, dtype=np.float32)
        return classifier_for(model, self.shape, self.outputs, bounds=bounds, device=device, optimizer=optimizer)


Facts = Metadata


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        if not (Path(path) / "config.toml").is_file():
            raise InputError(f"{path} is not a run folder: it has no config.toml.")
        return cls(Path(path))

    def config(self) -> Config:
        return Config(**{key: value for key, value in self.saved().items() if key != "found"})

    def saved(self) -> dict[str, Any]:
        return read_toml(self.path / "config.toml")

    def metadata(self) -> Metadata:
        self.config()  # It refuses a newer format by name.
        if "found" not in (saved := self.saved()):
            raise self._unfinished()
        return Metadata(**saved["found"])

    facts = metadata

    def write_config(self, settings: dict[str, Any], metadata: Metadata | None = None) -> None:
        found = {} if metadata is None else {"found": metadata.model_dump(exclude_none=True)}
        present = {key: value for key, value in settings.items() if value is not None}
        write_text(self.path / "config.toml", HEADER + tomli_w.dumps(present | found))

    def history(self) -> list[Record]:
        path = self.path / "history.jsonl"
        return [_parsed(line, path) for line in path.read_text("utf-8").splitlines() if line] if path.exists() else []

    def write_history(self, history: list[Record]) -> None:
        write_text(self.path / "history.jsonl", "".join(to_json(record) + "\n" for record in history))

    def evaluations(self) -> list[Report]:
        path = self.path / "evaluation.json"
        saved = _parsed(path.read_text("utf-8"), path)["results"] if path.exists() else []
        return [Report.from_dict(result) for result in saved]

    def add_evaluation(self, report: Report) -> None:
        """It replaces an earlier one of the same attacks, threat model and data."""

        def question(r: Report) -> Any:
            return r.data_sha256, r.threat, r.settings["attacks"], r.settings["seed"]

        results = [*(other for other in self.evaluations() if question(other) != question(report)), report]
        content = {"format": FORMAT, "results": [result.to_dict() for result in results]}
        write_text(self.path / "evaluation.json", to_json(content, indent=2) + "\n")

    def diagnostics(self) -> dict[str, np.ndarray] | None:
        path = self.path / "diagnostics.npz"
        if not path.exists():
            return None
        with np.load(path, allow_pickle=False) as saved:
            return dict(saved)

    def write_diagnostics(self, arrays: dict[str, Any]) -> None:
        with replacing(self.path / "diagnostics.npz") as scratch:
            np.savez_compressed(scratch, **arrays)

    def weights(self) -> dict[str, torch.Tensor]:
        if not (self.path / "model.pt").exists():
            raise self._unfinished()
        return read_weights(self.path / "model.pt")

    def write_weights(self, model: nn.Module) -> None:
        # Through a Python file, a full disk is an OSError that says so.
        with replacing(self.path / "model.pt") as scratch, scratch.open("wb") as file:
            torch.save({name: value.cpu() for name, value in model.state_dict().items()}, file)

    def _unfinished(self) -> InputError:
        return InputError(f"{self.path} has not finished training. Run: art-flat fit --resume --out {self.path}")


@plain_torch()
def load(run_dir: str | Path, *, device: str = "auto", model: str | None = None) -> PyTorchClassifier:
    """A run's trained model as a classifier over raw inputs, in eval mode.

    A run of the user's own model imports the code that ``config.toml`` names; ``model`` says where it has moved to.
    """
    run = RunFolder.open(run_dir)
    config, metadata, state = run.config(), run.metadata(), run.weights()
    blueprint = Blueprint(
        canonical_name(model) if model else config.model, metadata.shape, metadata.outputs, config.model_settings
    )
    with torch.random.fork_rng([]):
        built = blueprint.finish(blueprint.network(), metadata.mean, metadata.std)
    load_into(built, state, None, run.path / "model.pt")
    return metadata.classifier(built.eval(), Hardware.named(device).device.type)


def to_json(value: Any, **layout: Any) -> str:
    """Strict JSON: NaN and infinity become null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), **layout)


def _parsed(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
