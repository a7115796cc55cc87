"""Evaluating a run folder, a user's own model or a RobustBench zoo model on named data or files."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from art_flat.data.reading import default_data_dir
from art_flat.errors import InputError
from art_flat.evaluation import DEFAULT_ATTACKS
from art_flat.evaluation.evaluate import evaluate, sweep
from art_flat.evaluation.result import Report
from art_flat.report.outcome import Curves, leading_figures
from art_flat.report.page import save_figure
from art_flat.report.result_plots import plot_sweep
from art_flat.runs.config import InMemory
from art_flat.runs.folder import RunFolder, to_json
from art_flat.runs.measuring import Evaluator, as_typed, out_of
from art_flat.runs.preparing import radius_for
from art_flat.runs.reporting import Subject, refresh_page, write_subjects
from art_flat.runs.sources import split_objects
from art_flat.runs.targets import Target, open_target, run_behind
from art_flat.runtime import processes
from art_flat.runtime.files import sole_writer
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.ownership import refuse_foreign, write_own_text
from art_flat.runtime.weights import state_digest
from art_flat.settings.declaration import spelt_out
from art_flat.settings.options import Precision
from art_flat.settings.run import FORMAT, EvaluationKeywords

log = logging.getLogger("art_flat")


@plain_torch()
@spelt_out
def evaluate_target(
    target: str | Path | nn.Module,
    *,
    data: "str | Path | InMemory | None" = None,
    model: str | nn.Module | None = None,
    eps: float | str | Sequence[float | str | dict[str, float | str]] = (),
    norm: str | float | None = None,
    attacking_classes: Sequence[str | int] | None = None,
    attacks: Sequence[str] = DEFAULT_ATTACKS,
    examples: int | None = None,
    restart: bool = False,
    out: str | Path | None = None,
    plot: str | Path | None = None,
    adversarial: str | Path | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    precision: Precision = "auto",
    verbose: bool = True,
    **settings: Unpack[EvaluationKeywords],
) -> list[Report]:
    """What ``art-flat evaluate`` does: one report for each radius in ``eps``, by default the run's or track's own.

    :param target: A run folder, which gets the results and a new page; its ``best.pt``; a ``model.pt2``; a model such
        as ``file.py:factory`` with ``weights``; a model object; or the name of a RobustBench model.
    :param data: As for ``fit``; by default the run's own.
    :param model: Where a run's own model code has moved to.
    :param examples: Use a sample of so many test examples.
    :param restart: Discard saved progress, which is kept in the run folder, or else in the data folder.
    :param out: A page ending in ``.html``, or a folder for ``report.html`` and ``evaluation.json``.
    :param plot: An image file for the curve of accuracy against the radius.
    :param adversarial: An ``.npz`` file for the adversarial examples.
    """
    if examples is not None and examples < 1:
        raise InputError("`examples` must be at least 1.")
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError("The file for `plot` must end in .png, .svg or .pdf.")
    outputs = _output_files(out)
    refuse_foreign([*outputs, *([Path(plot)] if plot else [])])
    radii = [eps] if isinstance(eps, str | float | int | dict) else list(eps)
    if isinstance(target, nn.Module):
        target, model = "", target
    named = {"data": data, "model": model, "norm": norm, "attacking_classes": attacking_classes}
    given, objects = split_objects({**{key: value for key, value in named.items() if value is not None}, **settings})
    processes.join(Hardware.named(given.get("device", "auto")).device)
    run = run_behind(target)
    keeps_results = run is not None and run.path == Path(target)
    if run is not None and keeps_results and not os.access(run.path, os.W_OK):
        log.info("%s is read-only, so the results are not saved there. Pass `out` to keep them.", run.path)
        keeps_results = False
    home = run if keeps_results else None
    with ExitStack() as stack:
        if home is not None:
            processes.on_leader(lambda: stack.enter_context(sole_writer(home.path)))
        first = {"eps": radii[0]} if radii else {}
        opened = processes.leader_first(lambda: open_target(str(target), run, given | first, objects))
        evaluator = Evaluator(opened.classifier, opened.config, opened.metadata, verbose)
        split, labels = opened.test.split.sample(examples), list(map(as_typed, radii or [opened.config.eps]))
        resolved = [radius_for(radius, opened.metadata) for radius in radii] or [opened.metadata.eps]
        progress = _progress_file(home, opened, [split.x.digest, resolved, seed])
        if restart and progress is not None:
            processes.on_leader(lambda: _discard(progress))
        options: dict[str, Any] = evaluator.keywords | {
            "attacks": attacks,
            "adversarial": adversarial or False,
            "caveats": list(dict.fromkeys([*opened.caveats, *opened.test.caveats])),
            "left_out": opened.test.left_out,
            "checkpoint": progress,
            "seed": seed,
            "batch_size": batch_size,
            "precision": precision,
        }
        if len(resolved) == 1:
            found = [evaluate(opened.classifier, *split, eps=resolved[0], eps_label=labels[0], **options)]
        else:
            found = sweep(opened.classifier, *split, eps=resolved, eps_labels=labels, **options)
        reports = [out_of(report, opened.test) for report in found]
        if home is not None:
            for report in reports:
                processes.on_leader(partial(home.add_evaluation, report))
            processes.on_leader(lambda: refresh_page(home))
    if plot is not None:
        processes.on_leader(lambda: save_figure(plot_sweep(reports), Path(plot)))
    if outputs:
        _write_outputs(outputs, opened, evaluator, reports)
    return reports


def shortfalls(reports: Sequence[Report], least: float) -> Iterator[str]:
    """Why these results do not show a robust accuracy of ``least``. It is the test of ``--fail-under``."""
    for report in reports:
        where = f"at {report.threat_label}"
        if report.robust < least:
            yield f"Robust accuracy {where} is {report.robust:.2%}, below {least:.2%}."
        elif leading_figures(report)[1] < least:
            yield f"Balanced robust accuracy {where} is {report.balanced_robust:.2%}, below {least:.2%}."
        elif report.unreliable and least > 0:
            yield f"Robust accuracy {where} is unreliable, so it cannot be shown to reach {least:.2%}."


def _output_files(out: str | Path | None) -> list[Path]:
    """The page, and the JSON file if there is a folder for it."""
    if out is None:
        return []
    path = Path(out)
    if path.suffix.lower() in (".html", ".htm"):
        return [path]
    if path.is_file() or (path.suffix.lower() in (".json", ".pdf", ".png") and not path.exists()):
        raise InputError(f"`out` takes a folder, or a page ending in .html; not {path}.")
    return [path / "report.html", path / "evaluation.json"]


def _progress_file(home: RunFolder | None, opened: Target, question: list[Any]) -> Path | None:
    """Each question about each set of weights has a file of its own; none where nothing can be written."""
    config = opened.config
    folder = (home.path if home else Path(config.data_dir or default_data_dir())) / "evaluation-progress"
    if not os.access(next(place for place in (folder, *folder.absolute().parents) if place.exists()), os.W_OK):
        return None
    weights = state_digest(opened.classifier.model.state_dict())
    identity = [weights, config.norm, config.attacking_classes, opened.metadata.bounds, *question]
    return folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.npz"


def _discard(progress: Path) -> None:
    """A sweep has a numbered file for each radius."""
    for path in progress.parent.glob(f"{progress.stem}*"):
        path.unlink()


def _write_outputs(outputs: list[Path], opened: Target, evaluator: Evaluator, reports: list[Report]) -> None:
    curves, split = None, opened.test.split
    if len(reports) == 1:
        count = evaluator.curve_examples(reports[0])
        curves = Curves(count, None, evaluator.curve(split.sample(count)))

    def write() -> None:
        config, measured = opened.config, evaluator.diagnostics(split)
        subject = Subject(config, opened.metadata, reports, measured, curves=curves)
        write_subjects({opened.name: subject}, outputs[0])
        for path in outputs[1:]:
            content = {"format": FORMAT, "results": [report.to_dict() for report in reports]}
            write_own_text(path, to_json(content, indent=2) + "\n")
        log.info("The page is %s.", outputs[0])

    processes.on_leader(write)
