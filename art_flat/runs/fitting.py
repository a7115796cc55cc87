"""A whole run: from a recipe to a folder with a model, its figures and a page."""

import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from art_flat.engine.callbacks import TensorBoard
from art_flat.errors import Caveat, InputError
from art_flat.evaluation.attacks import check_name
from art_flat.evaluation.result import Report
from art_flat.models.export import export, require_onnx
from art_flat.models.weights import bare_state
from art_flat.recipes import merged
from art_flat.report.outcome import Curves
from art_flat.runs.claiming import claimed, free_name, holds_run, settle
from art_flat.runs.config import Config, InMemory, requested
from art_flat.runs.folder import RunFolder, same_question
from art_flat.runs.job import Job, settings_of_sitting
from art_flat.runs.measuring import FINAL_ATTACKS
from art_flat.runs.reporting import refresh_page
from art_flat.runs.result import Run
from art_flat.runs.sources import split_objects
from art_flat.runtime import processes
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.ownership import is_foreign, refuse_foreign, replacing_own
from art_flat.settings.declaration import spelt_out
from art_flat.settings.run import RunKeywords

log = logging.getLogger("art_flat")


@plain_torch()
@spelt_out
def fit(
    recipe: str | Path | None = None,
    *,
    data: "str | Path | InMemory | None" = None,
    model: str | nn.Module | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    attacks: Sequence[str] = FINAL_ATTACKS,
    examples: int | None = None,
    onnx: bool = False,
    tensorboard: bool = False,
    extras: bool = True,
    callbacks: Sequence[Any] = (),
    verbose: bool = True,
    **settings: Unpack[RunKeywords],
) -> Run:
    """What ``art-flat fit`` does. Keywords override the recipe, and what both leave open suits the data and the model.

    :param recipe: A shipped recipe's name, or a TOML file.
    :param data: A data set's name or a path; or ``(x, y)``, a ``Dataset`` or a ``DataFrame``; or a dict of those under
        ``"train"`` and ``"test"``.
    :param model: A model's name, or the model itself. A copy of that is trained, starting from its weights.
    :param out: The run folder; by default a new one under ``runs/``.
    :param resume: Continue the run in ``out``. With more ``epochs``, a finished run is extended.
    :param overwrite: Replace the run in ``out``, once the new one has finished training.
    :param attacks: Those of the final evaluation.
    :param examples: How many test examples that takes; by default all, or a sample where all would take long.
    :param onnx: Whether to write ``model.onnx`` as well.
    :param tensorboard: Whether to log to ``tensorboard/`` in the run folder.
    :param extras: Whether to evaluate on the test split, export the model and write the page.
    :param callbacks: As for the trainers.
    :param verbose: Whether to show progress bars.
    """
    started = time.perf_counter()
    attacks = [check_name(name) for name in ([attacks] if isinstance(attacks, str) else attacks)]
    if examples is not None and examples < 1:
        raise InputError("`examples` must be at least 1.")
    if resume and out is None:
        raise InputError("`resume` needs the run's folder as `out`.")
    if onnx:
        require_onnx()
    sources = {name: value for name, value in {"data": data, "model": model}.items() if value is not None}
    keywords, objects = split_objects({**sources, **settings})
    layers = requested(recipe, keywords)
    asked = merged(*layers)
    processes.join(Hardware.named(Config(**asked).device).device)
    path = Path(out or processes.on_leader(lambda: free_name(Path(asked.get("data", "digits")).stem.strip("<>"))))
    if resume and not asked and not holds_run(path):
        raise InputError(f"{path} holds no run to resume. Start it again with the original command.")
    with ExitStack() as stack:
        place = processes.on_leader(lambda: stack.enter_context(claimed(path, resume=resume, overwrite=overwrite)))
        layers = processes.on_leader(lambda: settings_of_sitting(RunFolder(place), layers))
        job = Job.prepare(RunFolder(place), layers, objects, verbose=verbose)
        examples = examples or job.evaluator.final_examples(job.ready.test.split)
        if not job.trained:
            refuse_foreign([path / "model.onnx"] if onnx else [])
            job.begin()
            log.info("The run folder is %s.", path)
            if extras and job.measurable:
                _measure_start(job, attacks, examples)
            job.train([*callbacks, *([TensorBoard(job.folder.path / "tensorboard")] if tensorboard else [])])
        history, report, before = job.folder.history(), None, None
        if job.trained:
            processes.on_leader(lambda: settle(path))
            job.folder = RunFolder(path)
        if job.trained and extras:
            report, before = _measure_result(job, attacks, examples)
            processes.on_leader(lambda: _write_products(job, onnx=onnx))
    return Run(
        folder=RunFolder(path),
        config=job.config,
        metadata=job.ready.metadata,
        data=job.ready.data,
        test=job.ready.test,
        classifier=job.classifier,
        history=history,
        finished=job.trained,
        report=report,
        before=before,
        warnings=report.warnings if report else [*job.folder.caveats(), *job.ready.caveats],
        seconds=time.perf_counter() - started,
    )


def _measure_start(job: Job, attacks: Sequence[str], examples: int) -> None:
    test, earlier = job.ready.test, job.folder.before()
    if earlier is not None and (earlier.examples, earlier.settings["attacks"]) == (examples, attacks):
        return
    log.info("Measuring the starting model.")
    new_head = Caveat(
        "new-head", "The weights had no last layer for these classes, so one was fitted to clean examples."
    )
    before = job.evaluator.report(test, examples, attacks, [new_head] * job.ready.new_head)
    log.info("It has %.1f%% clean and %.1f%% robust accuracy.", 100 * before.clean, 100 * before.robust)
    count = job.evaluator.curve_examples(before)
    curve = job.evaluator.curve(test.split.sample(count))
    processes.on_leader(lambda: job.folder.write_comparison(before, Curves(count, curve, None) if curve else None))


def _measure_result(job: Job, attacks: Sequence[str], examples: int) -> tuple[Report, Report | None]:
    """The trained model's report, and the starting model's if that was put to the same test."""
    folder, test = job.folder, job.ready.test
    caveats, progress = folder.caveats(), folder.path / "evaluation-progress" / "final.npz"
    report = job.evaluator.report(test, examples, attacks, caveats, progress)
    before, curves = processes.on_leader(lambda: (folder.before(), folder.curves()))
    processes.on_leader(lambda: folder.add_evaluation(report))
    if before is None or not same_question(before, report):
        return report, None
    if curves is not None and curves.after is None:
        curves = curves._replace(after=job.evaluator.curve(test.split.sample(curves.examples)))
        processes.on_leader(lambda: folder.write_comparison(before, curves))
    return report, before


def _write_products(job: Job, *, onnx: bool) -> None:
    folder, model, data = job.folder, job.ready.model, job.ready.data
    folder.write_config(job.config.as_recipe(), job.ready.metadata)
    if not (folder.path / "weights.pt").exists():
        folder.write_weights(bare_state(model), "weights.pt")
    elif is_foreign(folder.path / "weights.pt"):
        log.warning("%s is not this run's, and was left as it is.", folder.path / "weights.pt")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.path) as scratch:
        converted, target = Path(scratch) / "model.onnx", folder.path / "model.onnx"
        export(model, data.shape, folder.path / "model.pt2", converted if onnx else None)
        if is_foreign(target):
            log.warning("%s is not known to be this run's, and was left as it is.", target)
        elif converted.exists():
            with replacing_own(target) as place:
                converted.replace(place)
    folder.write_diagnostics(job.evaluator.diagnostics(data.validation or data.test))
    refresh_page(folder)
