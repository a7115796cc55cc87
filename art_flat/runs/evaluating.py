"""Evaluating a run folder, a user's own model or a RobustBench zoo model on named data or files."""

import hashlib
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

from art_flat.data.examples import Examples, data_digest
from art_flat.data.loading import default_data_dir
from art_flat.data.splits import Found, Split, complete, stratified_order
from art_flat.errors import InputError, refuse, unknown
from art_flat.evaluation.evaluate import evaluate
from art_flat.evaluation.result import Report
from art_flat.evaluation.tracks import track_for
from art_flat.evaluation.zoo import import_robustbench, zoo_advice
from art_flat.report import plot_sweep
from art_flat.runs.config import Config, normalised
from art_flat.runs.folder import Metadata, RunFolder, load
from art_flat.runs.preparing import prepare
from art_flat.runs.reporting import write_report
from art_flat.runtime import processes
from art_flat.runtime.files import sole_writer
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import plain_torch
from art_flat.settings.names import name_key
from art_flat.settings.radii import read_bounds, read_eps

log = logging.getLogger("art_flat")


@plain_torch()
def evaluate_target(
    target: str | Path,
    *,
    eps: Sequence[Any] = (),
    attacks: Sequence[str] = ("apgd",),
    examples: int | None = None,
    restart: bool = False,
    plot: str | Path | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    verbose: bool = True,
    **settings: Any,
) -> list[Report]:
    """What ``art-flat evaluate`` does: one report for each radius in ``eps``, by default the run's or track's own.

    :param target: A run folder, which gets the results and a new report; a model such as ``file.py:factory``, with
        ``weights`` and ``data``; or the name of a RobustBench model.
    :param examples: Use the first so many test examples.
    :param restart: Discard saved progress, which is kept in the run folder, or else in the data folder.
    :param plot: An image file for the curve of accuracy against the radius.
    :param settings: Recipe keys about the data, model, norm, bounds and device.
    """
    if examples is not None and examples < 1:
        raise InputError("examples must be at least 1.")
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError("The plot's file must end in .png, .svg or .pdf.")
    run = RunFolder.open(target) if Path(target).is_dir() else None
    hardware = Hardware.named(settings.get("device", "auto"))
    device = hardware.device.type
    processes.join(hardware.device)
    with ExitStack() as stack:
        if run is not None:
            processes.on_leader(lambda: stack.enter_context(sole_writer(run.path)))
            config, metadata, classifier, split = processes.leader_first(lambda: _from_run(run, settings, device))
            saves = run.path / "evaluation-progress"
        else:
            open_it = _from_weights if ":" in str(target) or "weights" in settings else _from_zoo
            first = {"eps": eps[0]} if eps else {}
            config, metadata, classifier, split = processes.leader_first(
                lambda: open_it(str(target), settings | first, device)
            )
            saves = Path(config.data_dir or default_data_dir()) / "evaluation-progress"
        if config.norm != (run.config() if run else config).norm and not eps:
            raise InputError("The run was trained for another norm, so give --eps as well.")
        split = split.subset(slice(examples))
        reports = []
        for radius in [read_eps(e, metadata.columns, metadata.spread, len(metadata.shape)) for e in eps] or [
            metadata.eps
        ]:
            whose = None if run else (normalised({"data": target})["data"], config.weights)
            question = (whose, config.data, len(split.y), config.norm, radius, metadata.bounds, seed)
            checkpoint = saves / f"{hashlib.sha256(repr(question).encode()).hexdigest()[:16]}.npz"
            if restart:
                processes.on_leader(partial(checkpoint.unlink, missing_ok=True))
            options = {"seed": seed, "batch_size": batch_size, "precision": precision, "verbose": verbose}
            report = evaluate(
                classifier,
                *split,
                eps=radius,
                norm=config.norm,
                attacks=attacks,
                checkpoint=checkpoint,
                class_names=metadata.classes,
                **options,
            )
            reports.append(report)
            if run is not None:
                processes.on_leader(partial(run.add_evaluation, report))
        if run is not None:
            processes.on_leader(lambda: write_report([run.path], run.path / "report.html", redraw=False))
    if plot is not None:
        processes.on_leader(lambda: plot_sweep(reports).savefig(plot))
    return reports


_Opened = tuple[Config, Metadata, PyTorchClassifier, Split]


def _from_run(run: RunFolder, settings: dict[str, Any], device: str) -> _Opened:
    refuse(f"A run folder has its own {name}." for name in ("weights", "mean", "std") if name in settings)
    trained, metadata = run.config(), run.metadata()
    config = trained.changed(**settings)
    if "bounds" in settings:
        metadata = metadata.model_copy(update={"bounds": read_bounds(config.bounds, metadata.columns)})
    classifier = metadata.classifier(load(run.path, device=device, model=settings.get("model")).model, device)
    return config, metadata, classifier, held_out(config, metadata, same_source=config.data == trained.data)


def held_out(config: Config, metadata: Metadata, *, same_source: bool = True) -> Split:
    """A run's own test split, recognised by content wherever the data now is; or all of some other data."""
    if Path(config.data).is_dir() and len(metadata.shape) == 3 and config.image_size is None:
        config = config.changed(image_size=metadata.shape[1:])
    found = config.read_source()
    with suppress(InputError):  # Data too small to split is not the run's own.
        test = complete(found, validation=0, limit=None).test
        if data_digest(test.x, torch.from_numpy(test.y)) == metadata.test_sha256:
            return test
    if same_source:
        raise InputError(
            f"The data at {config.data} has changed since training, so its test split may hold training examples. "
            "Restore it, or pass a separate test set with --data."
        )
    return _aligned(found, metadata)


def _whole_or_test(found: Found) -> Split:
    if found.test is not None:
        return found.test
    log.info("The data has no test split, so all of it is used. Figures mean little if the model was trained on it.")
    return found.train.subset(stratified_order(found.train.y))


def _aligned(found: Found, metadata: Metadata) -> Split:
    """Other data in the run's own order of classes and columns."""
    x, y = _whole_or_test(found)
    if metadata.columns and found.columns:
        at = {name_key(name): index for index, name in enumerate(found.columns)}
        refuse(f"The data has no column {name!r}." for name in metadata.columns if name_key(name) not in at)
        x = Examples.of(x[:][:, [at[name_key(name)] for name in metadata.columns]])
    return Split(x, np.array(_class_places(found.classes, metadata.classes))[y])


def _class_places(names: list[str], known: list[str]) -> list[int]:
    """Classes are matched by name; by position where one side has only numbers, as an .npz copy of a named set does."""
    place = {name_key(name): index for index, name in enumerate(known)} | {name: i for i, name in enumerate(known)}
    if not any(map(str.isdecimal, known)):
        place |= {str(index): index for index in range(len(known))}
    elif known == [str(index) for index in range(len(names))] and not any(map(str.isdecimal, names)):
        return list(range(len(names)))
    refuse(unknown("class", name, known) for name in names if name not in place and name_key(name) not in place)
    return [place[name if name in place else name_key(name)] for name in names]


def _from_weights(target: str, settings: dict[str, Any], device: str) -> _Opened:
    refuse(f"Evaluating {target} needs --{name}." for name in ("weights", "data", "eps") if name not in settings)
    config = Config(**normalised({**settings, "model": target}))
    found = config.read_source()
    split = _whole_or_test(found)
    model, metadata = prepare(config, found.train.x, found.classes, found.bounds, found.columns, training=False)
    return config, metadata, metadata.classifier(model.eval(), device), split


def _from_zoo(name: str, settings: dict[str, Any], device: str) -> _Opened:
    config = Config(**normalised({"data": "cifar10", **settings}))
    robustbench = import_robustbench()
    zoo = {
        (dataset.value, threat.value, model)
        for dataset, threats in robustbench.model_zoo.model_dicts.items()
        for threat, models in threats.items()
        for model in models
    }
    if name not in {model for _, _, model in zoo}:
        raise InputError(
            f"{name} is not a run folder, a file.py:factory or a RobustBench model." + zoo_advice(robustbench)
        )
    found = config.read_source()
    track = track_for(len(found.classes), config.norm)
    if track is None or (track.dataset, track.threat, name) not in zoo:
        homes = ", ".join(sorted(f"{dataset} {threat}" for dataset, threat, model in zoo if model == name))
        raise InputError(
            f"{name} is a model for {homes}. Choose --data and --norm to match; ImageNet is not supported."
        )
    folder = Path(config.data_dir or default_data_dir()) / "robustbench"
    try:
        with redirect_stdout(sys.stderr):
            model = robustbench.load_model(name, folder, track.dataset, track.threat)
    except Exception as error:  # Its downloader raises many kinds.
        path = folder / track.dataset / track.threat / f"{name}.pt"
        raise InputError(
            f"RobustBench could not load {name}: {error}. If the download failed, put it at {path}."
        ) from error
    split = _whole_or_test(found)
    radius = read_eps(config.eps if config.eps is not None else track.eps, None, None, 3)
    metadata = Metadata(
        shape=split.x.shape[1:],
        classes=found.classes,
        outputs=track.classes,
        eps=radius,
        bounds=found.bounds,
        mean=[0],
        std=[1],
    )
    return config, metadata, metadata.classifier(model, device), split
