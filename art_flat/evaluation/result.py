"""What an evaluation found."""

from dataclasses import asdict, dataclass
from typing import Any

from art_flat.core.intervals import wilson


@dataclass(frozen=True)
class Report:
    """Accuracies are fractions of all the examples. An example is robust if every attack failed on it."""

    clean: float
    robust: float
    by_attack: dict[str, float]
    """Accuracy under each attack alone."""
    stages: dict[str, dict[str, float]]
    """For each suite of several attacks, the accuracy left after each."""
    by_class: list[dict[str, Any]]
    warnings: list[str]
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

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of ``robust``: noise from the choice of examples, not from the attacks."""
        return wilson(self.robust, self.examples)

    @property
    def eps(self) -> Any:
        return self.threat["eps"]

    def label(self, attack: str) -> str:
        if attack in self.changes:
            return f"{attack} (adapted)"
        return {"autoattack": "standard AutoAttack", "apgd": "APGD-CE + APGD-T"}.get(attack, attack.upper())

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "interval": list(self.interval)}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Report":
        return cls(**{name: value for name, value in saved.items() if name != "interval"})

    def __str__(self) -> str:
        rows = [("clean", f"{self.clean:7.2%}")]
        for attack, accuracy in self.by_attack.items():
            rows.append((self.label(attack), f"{accuracy:7.2%}"))
            rows += [(f"  after {part}", f"{left:7.2%}") for part, left in self.stages.get(attack, {}).items()]
        rows.append(
            ("robust (worst case)", f"{self.robust:7.2%}  (95%: {self.interval[0]:.1%} to {self.interval[1]:.1%})")
        )
        width = max(len(name) for name, _ in rows)
        return "\n".join(
            [
                f"Accuracy on {self.examples:,} examples, {threat_text(self.threat)}",
                *(f"  {name:{width}}  {value}" for name, value in rows),
                *(f"{attack} is not standard here: {'; '.join(how)}." for attack, how in self.changes.items()),
                *(f"Warning: {warning}" for warning in self.warnings),
            ]
        )


def eps_text(eps: Any) -> str:
    """8/255 where that is what it is, else a decimal."""
    if isinstance(eps, list):
        return "by feature"
    levels = eps * 255
    return f"{round(levels)}/255" if abs(levels - round(levels)) < 1e-4 and round(eps, 3) != eps else f"{eps:g}"


def threat_text(threat: dict[str, Any]) -> str:
    return f"L{threat['norm']} eps {eps_text(threat['eps'])}"


def sweep_table(reports: list[Report]) -> str:
    """One line for each radius."""
    lines = [f"{'eps':>10}  {'robust':>7}  95% interval"]
    lines += [f"{eps_text(r.eps):>10}  {r.robust:7.2%}  {r.interval[0]:.1%} to {r.interval[1]:.1%}" for r in reports]
    return "\n".join(lines)


def class_table(report: Report, most: int = 10) -> str:
    """The least robust classes first."""
    rows = sorted(report.by_class, key=lambda row: row["robust"])[:most]
    title = "class" if len(report.by_class) <= most else "weakest classes"
    width = max(len(title), *(len(row["name"]) for row in rows))
    lines = [f"  {row['name']:{width}}  {row['examples']:8}  {row['clean']:6.1%}  {row['robust']:6.1%}" for row in rows]
    return "\n".join([f"  {title:{width}}  examples   clean  robust", *lines])
