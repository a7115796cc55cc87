"""An evaluation beside the starting model's, in words and small tables for a reader who must make a decision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from art_flat.core.intervals import wilson
from art_flat.evaluation.result import Report

SCALES = (0.0, 0.25, 0.5, 1.0, 1.5)
"""The multiples of a run's radius at which its curves are measured."""


class Curves(NamedTuple):
    """Accuracy at each of ``SCALES``, for the starting model and the trained one."""

    examples: int
    before: list[float] | None
    after: list[float] | None


def leading_figures(report: Report) -> tuple[float, float]:
    """Clean and robust accuracy; where classes are imbalanced, their means over the classes."""
    return (report.balanced_clean, report.balanced_robust) if report.imbalanced else (report.clean, report.robust)


def is_strong(report: Report) -> bool:
    """Whether one of the attacks is known to leave little for a better one to find."""
    return bool({"triage", "apgd", "autoattack"} & report.by_attack.keys())


def marked(report: Report, accuracy: float, digits: int = 1) -> str:
    """An accuracy under attack, which must never be shown without its doubts."""
    return f"{accuracy:.{digits}%}" + " (unreliable)" * report.unreliable


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for the terminal, with figures flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


@dataclass(frozen=True)
class Outcome:
    after: Report
    before: Report | None = None

    @property
    def sampled(self) -> bool:
        return self.after.examples < self.after.settings.get("test_examples", 0)

    def examples(self) -> str:
        count, whole = self.after.examples, self.after.settings.get("test_examples")
        return f"a sample of {count:,} of the {whole:,} test examples" if self.sampled else f"{count:,} test examples"

    def warnings(self) -> list[str]:
        earlier = [own for own in self.before.warnings if own not in self.after.warnings] if self.before else []
        return [*self.after.warnings, *(f"Before training: {warning}" for warning in earlier)]

    def table(self) -> list[list[str]]:
        """The main figures. Balanced ones lead where classes are imbalanced."""
        names = {"balanced_clean": "Balanced accuracy", "balanced_robust": "Balanced accuracy under attack"}
        names = (names if self.after.imbalanced else {}) | {"clean": "Accuracy", "robust": "Accuracy under attack"}
        rows = [["", "Before", "After", "Change"] if self.before else ["", "Result"]]
        for key, name in names.items():
            values = [getattr(report, key) for report in self._reports]
            shown = [_shown(report, key, value) for report, value in zip(self._reports, values, strict=True)]
            rows.append([name, *shown, *([f"{100 * (values[1] - values[0]):+.1f} points"] if self.before else [])])
        return rows

    def class_table(self, most: int | None = None) -> list[list[str]]:
        """Recall by class; of more than ``most`` classes, the least robust."""
        places: Sequence[int] = range(len(self.after.by_class))
        if cut := most is not None and len(places) > most:
            places = sorted(places, key=lambda place: self.after.by_class[place]["robust"])[:most]
        times = (" before", " after") if self.before else ("",)
        headings = [f"{what}{when}" for what in ("Recall", "Under attack") for when in times]
        rows = [["Weakest classes" if cut else "Class", "Examples", *headings]]
        for place in places:
            own = self.after.by_class[place]
            recalls = [_shown(r, key, r.by_class[place][key]) for key in ("clean", "robust") for r in self._reports]
            rows.append([own["name"], f"{own['examples']:,}", *recalls])
        return rows

    def statements(self) -> Iterator[tuple[str, str]]:
        """What was gained and what was paid, each under a label."""
        after, before = self.after, self.before
        clean, robust = leading_figures(after)
        measure = "balanced accuracy (the mean over the classes)" if after.imbalanced else "accuracy"
        if before is None:
            yield (
                "The result",
                f"Its {measure} is {clean:.1%} on ordinary inputs, and {marked(after, robust)} under attack.",
            )
        else:
            was_clean, was_robust = leading_figures(before)
            gain = f"Under attack, {measure} {_moved(was_robust, robust, before, after)}."
            yield "What was gained", "Nothing. " * (robust <= was_robust) + gain
            yield "What was paid", self._price(before)
        weakest = min(after.by_class, key=lambda row: row["robust"])
        kept = f"{marked(after, weakest['robust'])} of its {weakest['examples']:,} examples"
        yield "The weakest class", f"Under attack, class “{weakest['name']}” is recognised in {kept}."

    def limits(self) -> str:
        after = self.after
        sentences = [
            f"The figures come from {self.examples()}, attacked with {after.attack_label}.",
            self._uncertainty(),
            f"{after.left_out:,} more were left out, because the model was trained on them." * bool(after.left_out),
            "Other kinds of change, larger changes, and data unlike the test data were not tested.",
            "Only quick attacks were used, and a stronger one may find more." * (not is_strong(after)),
        ]
        return " ".join(filter(None, sentences))

    @property
    def _reports(self) -> list[Report]:
        return [self.before, self.after] if self.before else [self.after]

    def _price(self, before: Report) -> str:
        after, pairs = self.after, zip(before.by_class, self.after.by_class, strict=True)
        was, now = max(pairs, key=lambda pair: pair[0]["clean"] - pair[1]["clean"])
        price = f"On ordinary inputs, accuracy {_moved(before.clean, after.clean)}"
        if after.imbalanced:
            price += f", and balanced accuracy {_moved(before.balanced_clean, after.balanced_clean)}"
        if now["clean"] >= was["clean"]:
            return f"Nothing. {price}."
        return f"{price}. Class “{now['name']}” lost most: its recall {_moved(was['clean'], now['clean'])}."

    def _uncertainty(self) -> str:
        """Where classes are imbalanced, the rarest has the fewest examples to go by."""
        what, (low, high) = "accuracy", self.after.interval
        if self.after.imbalanced:
            rarest = min(self.after.by_class, key=lambda row: row["examples"])
            what, (low, high) = f"the recall of “{rarest['name']}”", wilson(rarest["robust"], rarest["examples"])
        return f"On other examples like them, {what} under attack would probably lie between {low:.0%} and {high:.0%}."


def _shown(report: Report, key: str, value: float) -> str:
    return marked(report, value) if key.endswith("robust") else f"{value:.1%}"


def _moved(was: float, now: float, before: Report | None = None, after: Report | None = None) -> str:
    first, second = (marked(r, value) if r else f"{value:.1%}" for r, value in ((before, was), (after, now)))
    return f"stayed at {second}" if was == now else f"{'rose' if now > was else 'fell'} from {first} to {second}"
