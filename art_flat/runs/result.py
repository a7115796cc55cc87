"""What ``fit`` returns."""

from dataclasses import dataclass
from typing import Any

from art.estimators.classification import PyTorchClassifier

from art_flat.data.overlap import HeldOut
from art_flat.data.splits import Data
from art_flat.engine.callbacks import Record
from art_flat.errors import Caveat
from art_flat.evaluation.result import Report, class_table
from art_flat.models.weights import normalisation_note
from art_flat.report.outcome import Outcome, aligned
from art_flat.runs.config import Config
from art_flat.runs.folder import RunFolder
from art_flat.runs.metadata import Metadata


@dataclass(frozen=True, repr=False)
class Run:
    """A run's model and figures. Printed, it is the command's summary."""

    folder: RunFolder
    config: Config
    metadata: Metadata
    data: Data
    test: HeldOut
    """The test split, less any example that was trained on."""
    classifier: PyTorchClassifier
    history: list[Record]
    finished: bool
    """False if a callback stopped it early; ``resume`` continues it."""
    report: Report | None
    before: Report | None
    """The starting model under the same attacks on the same examples, if the run began from weights."""
    warnings: list[Caveat]
    seconds: float

    @property
    def training_seconds(self) -> float:
        return sum(record["seconds"] for record in self.history)

    @property
    def compile_seconds(self) -> float:
        """The part of ``training_seconds`` that went on ``torch.compile``."""
        return sum(record.get("compile_seconds", 0.0) for record in self.history)

    @property
    def events(self) -> list[Record]:
        return [event for record in self.history for event in record["events"]]

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        return {
            "out": str(self.folder.path),
            **_figures(self.report),
            "before": self.before and _figures(self.before),
            "epochs": len(self.history),
            "training_seconds": self.training_seconds,
            "compile_seconds": self.compile_seconds,
            "seconds": self.seconds,
            "normalisation": {"mean": self.metadata.mean, "std": self.metadata.std},
            "events": self.events,
            "warnings": self.warnings,
            "warning_kinds": [warning.kind for warning in self.warnings],
        }

    def __repr__(self) -> str:
        compiling = f", {self.compile_seconds:.1f} s of it compiling" if self.compile_seconds else ""
        lines = [
            f"Trained for {len(self.history)} of {self.config.epochs} epochs in {self.training_seconds:.1f} s"
            f"{compiling} ({self.seconds:.1f} s in all)."
        ]
        if alarms := sum(event["kind"] == "alarm" for event in self.events):
            lines.append(f"The guard raised {alarms} alarm{'s' * (alarms > 1)}; report.html has the details.")
        if self.report is None:
            return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])
        outcome = Outcome(self.report, self.before)
        if self.before is None:
            lines += [str(self.report), *(["", class_table(self.report)] if self.report.imbalanced else [])]
        else:
            lines += [f"{self.report.threat_label}, under {self.report.attack_label}", "", aligned(outcome.table())]
            lines += ["", aligned(outcome.class_table(most=10)), ""]
            lines += [f"Warning: {warning}" for warning in outcome.warnings()]
        if outcome.sampled:
            lines.append(f"Measured on {outcome.examples()}. For all, run: art-flat evaluate {self.folder.path}")
        lines.append(f"Saved in {self.folder.path}; open report.html there.")
        return "\n".join([*lines, normalisation_note(self.metadata.mean, self.metadata.std, self.metadata.framing)])


def _figures(report: Report | None) -> dict[str, Any]:
    if report is None:
        return {}
    names = ("clean", "robust", "balanced_clean", "balanced_robust", "unreliable", "examples", "left_out", "by_class")
    return {**{name: getattr(report, name) for name in names}, **report.by_attack, "evaluation": report.to_dict()}
