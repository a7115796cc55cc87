"""What an evaluation found."""

import html
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from art_flat.core.intervals import wilson
from art_flat.errors import Caveat
from art_flat.evaluation import caveats, labels
from art_flat.evaluation.labels import eps_text, threat_text

__all__ = ["Adversarial", "Report", "class_table", "eps_text", "sweep_table", "threat_text"]

_ATTACK_LABELS = {
    "autoattack": "standard AutoAttack",
    "apgd": "APGD-CE + APGD-T",
    "triage": "triage",
    "black-box": "black-box attack on the rest",
}
_IMBALANCE = 3
"""How many times as large as the smallest class the largest must be for plain accuracy to mislead."""


class Adversarial(NamedTuple):
    """One adversarial example for each example that was classified rightly and then broken."""

    rows: np.ndarray
    """Their places among the examples that were evaluated."""
    x: np.ndarray
    y: np.ndarray
    """The true classes."""
    predicted: np.ndarray


@dataclass(frozen=True, repr=False)
class Report:
    """Accuracies are fractions of all the examples. An example is robust if every attack failed on it."""

    clean: float
    robust: float
    by_attack: dict[str, float]
    """Accuracy under each attack alone."""
    stages: dict[str, dict[str, float]]
    """For each suite of several attacks, the accuracy left after each."""
    by_class: list[dict[str, Any]]
    warnings: list[Caveat]
    """Sentences, each with a ``kind``."""
    standard: bool
    """Whether unchanged, standard AutoAttack was among the attacks."""
    changes: dict[str, list[str]]
    """For each attack that had to be adapted, how."""
    examples: int
    threat: dict[str, Any]
    settings: dict[str, Any]
    """With ``threat``, all that is needed to repeat the evaluation."""
    weights_sha256: str
    data_sha256: str
    seconds: float
    eps_label: str | None = None
    """The radius as it was typed."""
    left_out: int = 0
    """How many further examples were not scored, because the model was trained on them."""
    adversarial: Adversarial | None = field(default=None, compare=False)
    """Present if they were asked for. ``to_dict`` leaves them out."""

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of ``robust``: noise from the choice of examples, not from the attacks."""
        return wilson(self.robust, self.examples)

    @property
    def balanced_clean(self) -> float:
        """The mean of the classes' clean accuracies."""
        return fmean(row["clean"] for row in self.by_class)

    @property
    def balanced_robust(self) -> float:
        """The mean of the classes' robust accuracies."""
        return fmean(row["robust"] for row in self.by_class)

    @property
    def imbalanced(self) -> bool:
        sizes = [row["examples"] for row in self.by_class]
        # In a small sample, classes of equal size differ by chance.
        return max(sizes) >= _IMBALANCE * min(sizes) + 10

    @property
    def unreliable(self) -> bool:
        """Whether a sanity check suggests that ``robust`` is too high."""
        return any(caveats.as_caveat(warning).kind in caveats.UNRELIABLE for warning in self.warnings)

    @property
    def eps(self) -> Any:
        return self.threat["eps"]

    @property
    def radius(self) -> tuple[float, str]:
        """The radius as one number in the unit that it was typed in, and that unit."""
        return labels.typed_radius(self.threat, self.eps_label)

    @property
    def threat_label(self) -> str:
        return threat_text(self.threat, self.eps_label)

    @property
    def threat_family(self) -> tuple[str, str]:
        """Reports may share a curve of accuracy against ``radius`` only if this is equal."""
        return labels.family(self.threat), self.radius[1]

    @property
    def attack_label(self) -> str:
        return ", ".join(map(self.label, self.by_attack))

    def label(self, attack: str) -> str:
        return f"{attack} (adapted)" if attack in self.changes else _ATTACK_LABELS.get(attack, attack.upper())

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON."""
        stored = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "adversarial"}
        return stored | {
            "warnings": [str(warning) for warning in self.warnings],
            "warning_kinds": [caveats.as_caveat(warning).kind for warning in self.warnings],
            "interval": list(self.interval),
            "balanced_clean": self.balanced_clean,
            "balanced_robust": self.balanced_robust,
            "unreliable": self.unreliable,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Report":
        stored = {item.name: saved[item.name] for item in fields(cls) if item.name in saved}
        if "warning_kinds" in saved:
            stored["warnings"] = list(map(Caveat, saved["warning_kinds"], saved["warnings"]))
        else:
            stored["warnings"] = list(map(caveats.from_format_1, saved["warnings"]))
        return cls(**stored)

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join([self._title(), *(f"  {name:{width}}  {value}" for name, value in rows), *self._notes()])

    def __repr__(self) -> str:
        return (
            f"<Report: clean {self.clean:.2%}, robust {self.robust:.2%}{_mark(self)}; {self.attack_label}; "
            f"{self.threat_label}; {self.examples:,} examples; {len(self.warnings)} warnings>"
        )

    def _repr_html_(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

        rows = "".join(f"<tr>{element('th', name)}{element('td', value)}</tr>" for name, value in self._rows())
        notes = "".join(element("p", note) for note in self._notes())
        return f"<div>{element('p', self._title())}<table>{rows}</table>{notes}</div>"

    def _title(self) -> str:
        left_out = f" ({self.left_out:,} training examples left out)" if self.left_out else ""
        return f"Accuracy on {self.examples:,} examples{left_out}, {self.threat_label}"

    def _rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.imbalanced:
            rows.append(("balanced clean", f"{self.balanced_clean:7.2%}"))
            rows.append(("balanced robust", f"{self.balanced_robust:7.2%}{_mark(self)}"))
        rows.append(("clean", f"{self.clean:7.2%}"))
        for attack, accuracy in self.by_attack.items():
            rows.append((self.label(attack), f"{accuracy:7.2%}"))
            rows += [(f"  after {part}", f"{left:7.2%}") for part, left in self.stages.get(attack, {}).items()]
        return [*rows, ("robust", f"{self.robust:7.2%}  (95%: {_interval_text(self)}){_mark(self)}")]

    def _notes(self) -> list[str]:
        adapted = [f"{attack} is not standard here: {'; '.join(how)}." for attack, how in self.changes.items()]
        return [*adapted, *(f"Warning: {warning}" for warning in self.warnings)]


def sweep_table(reports: list[Report]) -> str:
    """One line for each radius."""
    one_family = len({labels.family(report.threat) for report in reports}) == 1
    names = [labels.radius_text(r.threat, r.eps_label) if one_family else r.threat_label for r in reports]
    width = max(10, *map(len, names))
    lines = [
        f"{name:>{width}}  {report.robust:7.2%}  {_interval_text(report)}{_mark(report)}"
        for name, report in zip(names, reports, strict=True)
    ]
    return "\n".join([f"{'eps':>{width}}  {'robust':>7}  95% interval", *lines])


def class_table(report: Report, most: int = 10) -> str:
    """The least robust classes first."""
    rows = sorted(report.by_class, key=lambda row: row["robust"])[:most]
    title = "class" if len(report.by_class) <= most else "weakest classes"
    width = max(len(title), *(len(row["name"]) for row in rows))
    lines = [f"  {row['name']:{width}}  {row['examples']:8}  {row['clean']:6.1%}  {row['robust']:6.1%}" for row in rows]
    return "\n".join([f"  {title:{width}}  examples   clean  robust{_mark(report)}", *lines])


def _interval_text(report: Report) -> str:
    return f"{report.interval[0]:.1%} to {report.interval[1]:.1%}"


def _mark(report: Report) -> str:
    return " (unreliable)" if report.unreliable else ""
