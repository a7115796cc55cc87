"""The page about one or several models: first what a decision needs, then the diagnostics."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from art_flat.engine.callbacks import Record
from art_flat.errors import InputError
from art_flat.evaluation.result import Report
from art_flat.report import plots, result_plots
from art_flat.report.outcome import Curves, Outcome, is_strong, leading_figures, marked
from art_flat.report.page import Section, write_page
from art_flat.runs.config import Config
from art_flat.runs.describing import example_table, threat_in_words, without_folders
from art_flat.runs.folder import RunFolder, same_question
from art_flat.runs.measuring import may_show_examples
from art_flat.runs.metadata import Metadata
from art_flat.runtime.ownership import is_foreign, refuse_foreign
from art_flat.runtime.weights import state_digest

log = logging.getLogger("art_flat")


@dataclass
class Subject:
    """All that a page knows of one model."""

    config: Config
    metadata: Metadata | None
    evaluations: list[Report]
    measured: dict[str, np.ndarray] | None
    history: list[Record] = field(default_factory=list)
    before: Report | None = None
    curves: Curves | None = None
    alerts: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: RunFolder) -> "Subject":
        digest, saved = state_digest(folder.weights()) if folder.finished else None, folder.evaluations()
        current, alerts = [report for report in saved if report.weights_sha256 == digest], [*map(str, folder.caveats())]
        if stale := len(saved) - len(current):
            alerts.append(f"model.pt has changed, so {stale} earlier evaluations are left out.")
        metadata = folder.metadata() if "found" in folder.saved() else None
        comparison = folder.before(), folder.curves()
        return cls(folder.config(), metadata, current, folder.diagnostics(), folder.history(), *comparison, alerts)

    @property
    def strongest(self) -> Report:
        """The most telling evaluation with the threat model and test set of the first, which are the run's own."""
        tests = [(report.threat, report.settings.get("test_examples", report.examples)) for report in self.evaluations]
        alike = [report for report, test in zip(self.evaluations, tests, strict=True) if test == tests[0]]
        return max(alike, key=lambda report: (report.standard, is_strong(report), report.examples, -report.robust))

    @property
    def outcome(self) -> Outcome:
        paired = [report for report in self.evaluations if self.before and same_question(report, self.before)]
        return Outcome(paired[0], self.before) if paired else Outcome(self.strongest)

    def shared(self, text: object) -> str:
        return without_folders(str(text), self.config)


Subjects = dict[str, Subject]


def write_report(folders: Sequence[str | Path], out: str | Path) -> Path:
    """What ``art-flat report`` does: one self-contained page, with several runs overlaid."""
    if not folders or Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError("A report needs at least one run folder, and an output file that ends in .html.")
    refuse_foreign([Path(out)])
    subjects, seen = {}, Counter[str]()
    for folder in folders:
        seen[name := Path(folder).resolve().name] += 1
        subjects[name if seen[name] == 1 else f"{name} ({seen[name]})"] = Subject.read(RunFolder.open(folder))
    write_subjects(subjects, Path(out))
    return Path(out)


def refresh_page(folder: RunFolder) -> None:
    if is_foreign(page := folder.path / "report.html"):
        log.warning("%s was not written by art-flat, and was left as it is.", page)
    else:
        write_report([folder.path], page)


def write_subjects(subjects: Subjects, out: Path) -> None:
    def titled(name: str, sections: Iterator[Section]) -> Iterator[Section]:
        for section in sections:
            section.title += f": {name}" * (len(subjects) > 1)
            yield section

    sections = [*_trade_off(subjects), *(s for name, one in subjects.items() for s in titled(name, _decision(one)))]
    details = [*_evaluations(subjects), *_training(subjects), *_geometry(subjects), _settings(subjects)]
    write_page(out, ", ".join(subjects), sections, details)


def _decision(subject: Subject) -> Iterator[Section]:
    if not subject.evaluations or subject.metadata is None:
        yield Section("Summary", "Not evaluated yet.", alerts=list(map(subject.shared, subject.alerts)))
        return
    outcome, strongest = subject.outcome, subject.strongest
    statements = [("The threat", threat_in_words(outcome.after, subject.metadata)), *outcome.statements()]
    if strongest is not outcome.after:
        found = f"{strongest.attack_label} leaves {marked(strongest, leading_figures(strongest)[1])}"
        statements.append(("A further test", f"On {Outcome(strongest).examples()}, {found}."))
    statements.append(("What was not tested", outcome.limits()))
    alerts = [subject.shared(alert) for alert in dict.fromkeys([*subject.alerts, *outcome.warnings()])]
    yield Section("Summary", statements=statements, alerts=alerts, table=outcome.table())
    if subject.curves and subject.curves.after and subject.evaluations[0].threat == outcome.after.threat:
        note = f"Larger eps is a stronger attacker. Measured on {subject.curves.examples:,} of the test examples."
        yield Section("Accuracy against eps", note, result_plots.plot_curves(subject.curves, outcome))
    note = "Recall is the share of a class's examples that the model gets right."
    yield Section("By class", note, table=outcome.class_table())
    yield from _examples(subject, subject.metadata)


def _examples(subject: Subject, metadata: Metadata) -> Iterator[Section]:
    measured = subject.measured
    if measured is None:
        return
    if "clean" not in measured or not may_show_examples(subject.config):
        yield Section("Examples", "This page shows none of your own data. Make it with --show-examples to see some.")
    elif metadata.columns:
        yield Section("Examples", "An arrow shows what the attacker changed.", table=example_table(measured, metadata))
    else:
        note = "Titles are predictions; wrong ones are red. The difference is stretched to be visible."
        yield Section("Examples", note, plots.plot_examples(measured, metadata.classes))


def _trade_off(subjects: Subjects) -> Iterator[Section]:
    outcomes = {name: subject.outcome for name, subject in subjects.items() if subject.evaluations}
    if len(outcomes) < 2:
        return
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    several_threats = len({outcome.after.threat_label for outcome in outcomes.values()}) > 1
    for name, outcome in outcomes.items():
        for label, report in ((name, outcome.after), ("starting model", outcome.before)):
            if report is not None:
                label += f", {report.threat_label}" * several_threats + " (unreliable)" * report.unreliable
                points[label].append(leading_figures(report))
    balanced = any(outcome.after.imbalanced for outcome in outcomes.values())
    yield Section(
        "The trade-off", "Up and to the right is better.", result_plots.plot_frontier(points, balanced=balanced)
    )


def _evaluations(subjects: Subjects) -> Iterator[Section]:
    table: list[Any] = [("Model", "Threat model", "Examples", "Clean", "By attack", "Robust", "95% interval")]
    alerts, sweeps = [], {}
    for name, subject in subjects.items():
        starting = [(f"{name}, before", subject.before)] if subject.before else []
        for label, report in [*starting, *((name, report) for report in subject.evaluations)]:
            attacks = ", ".join(f"{report.label(attack)} {value:.2%}" for attack, value in report.by_attack.items())
            figures = attacks, marked(report, report.robust, 2), "{:.1%} to {:.1%}".format(*report.interval)
            table.append((label, report.threat_label, f"{report.examples:,}", f"{report.clean:.2%}", *figures))
        above = subject.outcome.warnings() if subject.evaluations else []
        for report in subject.evaluations:
            alerts += [f"{name}: {subject.shared(warning)}" for warning in report.warnings if warning not in above]
            alerts += [f"{name}: {attack} was adapted: {'; '.join(how)}." for attack, how in report.changes.items()]
        if swept := [report for curve in result_plots.curves_in(subject.evaluations) if curve[1:] for report in curve]:
            sweeps[name if len(subjects) > 1 else ""] = swept
    note = "Robust is the worst case over the attacks for each example."
    if table[1:]:
        yield Section("All evaluations", note, table=table, alerts=list(dict.fromkeys(alerts)))
    if sweeps:
        yield Section("Accuracy against the radius", figure=result_plots.plot_sweep(sweeps))


def _by_name(subjects: Subjects, part: str) -> Any:
    """One run's data alone, so that legends do not repeat its name."""
    found = {name: getattr(subject, part) for name, subject in subjects.items() if getattr(subject, part)}
    return next(iter(found.values()), None) if len(subjects) == 1 else found


def _training(subjects: Subjects) -> Iterator[Section]:
    if not (histories := _by_name(subjects, "history")):
        return
    note = "In a collapse FGSM accuracy holds or rises while PGD accuracy falls. Marks along the top are guard events."
    yield Section("Accuracy over time", note, plots.plot_accuracy(histories))
    yield Section("Loss over time", figure=plots.plot_loss(histories))
    note = "With negative LPR or rising FOSC, one step misses the worst case. FLAT can collapse without either."
    yield Section("LPR and FOSC", note, plots.plot_signals(histories))
    events = [
        (name, f"{event['epoch']:.2f}", event["step"], event["kind"], event["message"])
        for name, subject in subjects.items()
        for record in subject.history
        for event in record["events"]
    ]
    yield Section("Guard events", "" if events else "None.", table=[("Run", "Epoch", "Step", "Event", ""), *events])


def _geometry(subjects: Subjects) -> Iterator[Section]:
    if measured := _by_name(subjects, "measured"):
        note = "A healthy loss rises steadily in both directions. After a collapse it humps and falls along FGSM's."
        yield Section("Perturbation-loss curve", note, plots.plot_loss_curve(measured))
        yield Section("Loss surface", figure=plots.plot_loss_surface(measured))


def _settings(subjects: Subjects) -> Section:
    columns = []
    for subject in subjects.values():
        settings, seconds = subject.config.as_recipe(), sum(record["seconds"] for record in subject.history)
        if subject.history:
            settings = {"seconds of training": f"{seconds:.1f}"} | settings
        else:
            settings = {key: value for key, value in settings.items() if key in subject.config.model_fields_set}
        columns.append({key: subject.shared(value) for key, value in settings.items() if value not in ([], {})})
    keys = dict.fromkeys(key for column in columns for key in column)
    return Section(
        "Settings", table=[("Setting", *subjects), *((key, *(c.get(key, "") for c in columns)) for key in keys)]
    )
