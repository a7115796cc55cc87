"""The report on one or several run folders."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from art_flat.engine.callbacks import Record
from art_flat.errors import InputError
from art_flat.evaluation.result import Report, threat_text
from art_flat.overfitting.guard import GRAVE_EVENTS
from art_flat.report import plots
from art_flat.report.sections import Section, write_page
from art_flat.runs.folder import RunFolder
from art_flat.runtime.weights import state_digest


@dataclass
class _Run:
    settings: dict[str, Any]
    classes: list[str]
    history: list[Record]
    evaluations: list[Report]
    stale: int
    """How many evaluations were of other weights."""
    measured: dict[str, np.ndarray] | None

    @classmethod
    def read(cls, path: str | Path) -> "_Run":
        folder = RunFolder.open(path)
        settings, saved = folder.config().as_recipe(), folder.evaluations()
        digest = state_digest(folder.weights()) if (folder.path / "model.pt").exists() else None
        current = [report for report in saved if report.weights_sha256 == digest]
        classes = folder.saved().get("found", {}).get("classes", [])
        return cls(settings, classes, folder.history(), current, len(saved) - len(current), folder.diagnostics())

    @property
    def events(self) -> list[Record]:
        return [event for record in self.history for event in record["events"]]


def write_report(folders: Sequence[str | Path], out: str | Path, *, redraw: bool = True) -> Path:
    """What ``art-flat report`` does: one self-contained page, with several runs overlaid.

    :param redraw: False keeps those figures in ``out`` whose data has not changed.
    """
    if not folders or Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError("A report needs at least one run folder, and an output file that ends in .html.")
    names = [Path(folder).resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = {name: _Run.read(folder) for name, folder in zip(names, folders, strict=True)}
    sections = [*_results(runs), *_training(runs), *_geometry(runs), _settings(runs)]
    write_page(Path(out), ", ".join(runs), sections, redraw=redraw)
    return Path(out)


def _by_name(runs: dict[str, _Run], part: str) -> Any:
    """One run's data alone, so that legends do not repeat its name."""
    found = {name: getattr(run, part) for name, run in runs.items() if getattr(run, part)}
    return next(iter(found.values()), None) if len(runs) == 1 else found


def _results(runs: dict[str, _Run]) -> Iterator[Section]:
    table: list[Any] = [("Run", "Threat model", "Examples", "Clean", "By attack", "Robust", "95% interval")]
    alerts, curves = [], defaultdict(list)
    for name, run in runs.items():
        alerts += [f"{name}: {event['message']}" for event in run.events if event["kind"] in GRAVE_EVENTS]
        if run.stale:
            alerts.append(f"{name}: model.pt has changed, so {run.stale} earlier evaluations are left out.")
        for report in run.evaluations:
            attacks = ", ".join(f"{report.label(attack)} {value:.2%}" for attack, value in report.by_attack.items())
            figures = (
                f"{report.clean:.2%}",
                attacks,
                f"{report.robust:.2%}",
                "{:.1%} to {:.1%}".format(*report.interval),
            )
            table.append((name, threat_text(report.threat), f"{report.examples:,}", *figures))
            alerts += [f"{name}: {warning}" for warning in report.warnings]
            alerts += [f"{name}: {attack} was adapted: {'; '.join(how)}." for attack, how in report.changes.items()]
            curves[name, "+".join(report.by_attack), report.threat["norm"], report.data_sha256].append(report)
    note = (
        "Accuracy on held-out data. Robust is the worst case for each example." if table[1:] else "Not evaluated yet."
    )
    yield Section("Results", note, table=table, alerts=list(dict.fromkeys(alerts)))
    sweeps = {f"{name}: {attacks}, L{norm}": found for (name, attacks, norm, _), found in curves.items() if found[1:]}
    if sweeps:
        yield Section("Accuracy against the radius", figure=partial(plots.plot_sweep, sweeps))
    for name, run in runs.items():
        if run.evaluations:
            last = run.evaluations[-1]
            rows = [(c["name"], c["examples"], f"{c['clean']:.1%}", f"{c['robust']:.1%}") for c in last.by_class]
            note = f"Under {', '.join(map(last.label, last.by_attack))} at {threat_text(last.threat)}."
            yield Section(f"By class: {name}", note, table=[("Class", "Examples", "Clean", "Robust"), *rows])


def _training(runs: dict[str, _Run]) -> Iterator[Section]:
    if not (histories := _by_name(runs, "history")):
        return
    note = "In a collapse FGSM accuracy holds or rises while PGD accuracy falls. Marks along the top are guard events."
    yield Section("Accuracy over time", note, partial(plots.plot_accuracy, histories))
    yield Section("Loss over time", figure=partial(plots.plot_loss, histories))
    note = "With negative LPR or rising FOSC, one step misses the worst case. FLAT can collapse without either."
    yield Section("LPR and FOSC", note, partial(plots.plot_signals, histories))
    events = [
        (name, f"{e['epoch']:.2f}", e["step"], e["kind"], e["message"])
        for name, run in runs.items()
        for e in run.events
    ]
    yield Section("Guard events", "" if events else "None.", table=[("Run", "Epoch", "Step", "Event", ""), *events])


def _geometry(runs: dict[str, _Run]) -> Iterator[Section]:
    if not (measured := _by_name(runs, "measured")):
        return
    note = "A healthy loss rises steadily in both directions. After a collapse it humps and falls along FGSM's."
    yield Section("Perturbation-loss curve", note, partial(plots.plot_loss_curve, measured))
    yield Section("Loss surface", figure=partial(plots.plot_loss_surface, measured))
    for name, run in runs.items():
        if run.measured is not None:
            note = "Titles are predictions; wrong ones are red. The difference is stretched to be visible."
            yield Section(
                f"Clean and adversarial examples: {name}", note, partial(plots.plot_examples, run.measured, run.classes)
            )


def _settings(runs: dict[str, _Run]) -> Section:
    keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
    rows = [(key, *(run.settings.get(key, "") for run in runs.values())) for key in keys]
    seconds = [f"{sum(record['seconds'] for record in run.history):.1f}" for run in runs.values()]
    return Section("Settings", table=[("Setting", *runs), ("seconds of training", *seconds), *rows])
