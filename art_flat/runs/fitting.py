"""A whole run: from a recipe to a folder with a model, its figures and a report."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier

from art_flat.data.examples import data_digest
from art_flat.data.sources import Layout, batch_spans
from art_flat.data.splits import Data
from art_flat.engine.callbacks import Record, TensorBoard
from art_flat.errors import InputError, brief, refuse
from art_flat.evaluation.evaluate import evaluate
from art_flat.evaluation.result import Report, eps_text
from art_flat.models.export import export, require_onnx
from art_flat.overfitting.guard import GRAVE_EVENTS
from art_flat.recipes import merged
from art_flat.report.geometry import diagnostics
from art_flat.runs.claiming import claimed, free_name
from art_flat.runs.config import Config, requested, resolve
from art_flat.runs.folder import Metadata, RunFolder
from art_flat.runs.optimizers import optimizer_for, rate_curve
from art_flat.runs.preparing import prepare
from art_flat.runs.reporting import write_report
from art_flat.runtime import processes
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.weights import is_small
from art_flat.settings.declaration import declared
from art_flat.settings.training import TrainerKeywords
from art_flat.trainers import FastAdversarialTrainer

log = logging.getLogger("art_flat")

_FREE_ON_RESUME = ("device", "data_dir", "compile", "data")
"""Settings that may change between sittings. The data may move, because its content is checked."""


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    config: Config
    metadata: Metadata
    data: Data
    classifier: PyTorchClassifier
    history: list[Record]
    finished: bool
    """False if a callback stopped it early; ``resume`` continues it."""
    report: Report | None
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

    @property
    def warnings(self) -> list[str]:
        return [event["message"] for event in self.events if event["kind"] in GRAVE_EVENTS]


@plain_torch()
def fit(
    recipe: str | Path | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    onnx: bool = False,
    tensorboard: bool = False,
    extras: bool = True,
    callbacks: Sequence[Any] = (),
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """What ``art-flat fit`` does. ``settings`` are recipe keys, and override the recipe.

    :param extras: Whether to evaluate on the test split, export the model and write the report.
    """
    started = time.perf_counter()
    if resume and (out is None or overwrite):
        raise InputError("--resume needs the run's folder as --out, and cannot go with --overwrite.")
    if onnx:
        require_onnx()
    layers = requested(recipe, settings)
    asked = merged(*layers)
    processes.join(Hardware.named(Config(**asked).device).device)
    if resume and out is not None and not asked and not (Path(out) / "config.toml").exists():
        raise InputError(f"{out} holds no run to resume. Start it again with the original command.")
    folder = RunFolder(Path(out or processes.on_leader(lambda: free_name(Path(asked.get("data", "digits")).stem))))
    with ExitStack() as stack:
        processes.on_leader(lambda: stack.enter_context(claimed(folder.path, resume=resume, overwrite=overwrite)))
        layers = processes.on_leader(lambda: _begin(folder, layers))
        hooks = [*callbacks, *([TensorBoard(folder.path / "tensorboard")] if tensorboard else [])]
        config, metadata, data, trainer = _train(folder, layers, hooks, verbose)
        classifier, history, report = trainer.get_classifier(), trainer.history, None
        finished = len(history) == config.epochs or trainer.stopped
        processes.on_leader(lambda: folder.write_history(history))
        if finished:
            processes.on_leader(lambda: folder.write_weights(classifier.model))
        if finished and extras:
            report = _conclude(folder, config, metadata, data, classifier, onnx=onnx, verbose=verbose)
    return Run(folder, config, metadata, data, classifier, history, finished, report, time.perf_counter() - started)


def _begin(folder: RunFolder, layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Record the request now, so that a run killed while reading its data can resume; or check them on resuming."""
    if not (folder.path / "config.toml").exists():
        folder.write_config(merged(*layers))
        return layers
    saved = folder.saved()
    earlier = {key: value for key, value in saved.items() if key != "found"}
    if "found" in saved:
        metadata = folder.metadata()
        was, now = (
            dict(resolve(both, metadata.shape, metadata.train_examples)) for both in ([earlier], [earlier, *layers])
        )
        refuse(
            f"Cannot resume {folder.path}: {name} was {brief(was[name])}, and is now {brief(now[name])}. "
            "Leave it as it was, or train into a new folder."
            for name in was
            if was[name] != now[name] and name not in _FREE_ON_RESUME
        )
    return [earlier, *layers]


def _train(
    folder: RunFolder, layers: list[dict[str, Any]], hooks: list[Any], verbose: bool
) -> tuple[Config, Metadata, Data, FastAdversarialTrainer]:
    asked = merged(*layers)
    data = processes.leader_first(Config(**asked).load_data)
    config = resolve(layers, data.shape, len(data.train.y))
    if len(data.shape) == 3 and data.bounds != (0.0, 1.0) and "eps" not in asked:
        raise InputError("These images are not in 0..1, so there is no usual eps. Pass --eps in their own units.")
    model, metadata = prepare(config, data.train.x, data.classes, data.bounds, data.columns)
    test = data_digest(data.test.x, torch.from_numpy(data.test.y))
    metadata = metadata.model_copy(update={"train_examples": len(data.train.y), "test_sha256": test})
    earlier = processes.on_leader(lambda: folder.saved().get("found"))
    if earlier is not None and earlier["test_sha256"] != test:
        raise InputError(f"Cannot resume {folder.path}: the data has changed. Restore it, or train into a new folder.")
    device = Hardware.named(config.device).device.type
    optimizer = optimizer_for(config, model.to(device))
    layout = Layout(torch.device(device), world=processes.world(), parts=config.accumulate)
    steps = len(batch_spans(len(data.train.y), config.batch_size, layout))
    trainer = FastAdversarialTrainer(
        metadata.classifier(model, device, optimizer),
        config.build_method(),
        eps=metadata.eps,
        verbose=verbose,
        **{name: getattr(config, name) for name in declared(TrainerKeywords)},
    )
    if earlier is None:
        processes.on_leader(lambda: folder.write_config(config.as_recipe(), metadata))
    if processes.rank() == 0:
        _introduce(folder, config, data, device)
    trainer.fit(
        *data.train,
        config.batch_size,
        config.epochs,
        validation_data=data.validation,
        scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, rate_curve(config, steps)),
        scheduler_interval="step",
        callbacks=[lambda _: processes.on_leader(lambda: folder.write_history(trainer.history)), *hooks],
        checkpoint_dir=folder.path,
    )
    if earlier is not None:
        processes.on_leader(lambda: folder.write_config(config.as_recipe(), metadata))
    return config, metadata, data, trainer


def _introduce(folder: RunFolder, config: Config, data: Data, device: str) -> None:
    for note in data.notes:
        log.info("%s", note)
    sizes = [0 if split is None else len(split.y) for split in (data.train, data.validation, data.test)]
    log.info("Data: %d training, %d validation and %d test examples in %d classes.", *sizes, len(data.classes))
    eps = eps_text(config.eps) if isinstance(config.eps, float) else config.eps
    what = f"{config.model} with {config.method} at L{config.norm} eps {eps} for {config.epochs} epochs"
    log.info("Training %s on the %s, into %s", what, "GPU" if device == "cuda" else "CPU", folder.path)


def _conclude(
    folder: RunFolder,
    config: Config,
    metadata: Metadata,
    data: Data,
    classifier: PyTorchClassifier,
    *,
    onnx: bool,
    verbose: bool,
) -> Report:
    threat: dict[str, Any] = {"eps": metadata.eps, "norm": config.norm}
    report = evaluate(
        classifier, *data.test, attacks=["fgsm", "pgd"], class_names=data.classes, verbose=verbose, **threat
    )

    def write() -> None:
        folder.add_evaluation(report)
        export(
            classifier.model, metadata.shape, folder.path / "model.pt2", folder.path / "model.onnx" if onnx else None
        )
        # At full detail each example costs over 100 passes, which a short run would notice.
        most = max(config.epochs * metadata.train_examples // 400, 2 if is_small(classifier.model) else 0)
        x, y = data.validation or data.test
        folder.write_diagnostics(diagnostics(classifier, x, y, most=most or 1, points=11 if most else 5, **threat))
        write_report([folder.path], folder.path / "report.html")

    processes.on_leader(write)
    return report
