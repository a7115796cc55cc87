"""One sitting of a run: its settings checked against the folder's, its data and model made ready, and its training."""

import logging
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier

from art_flat.data.sources import Layout, batch_spans
from art_flat.engine.callbacks import Record
from art_flat.errors import InputError, RobustnessWarning, brief, refuse
from art_flat.evaluation.result import eps_text
from art_flat.models.weights import bare_state
from art_flat.recipes import merged
from art_flat.runs.claiming import fresh_replacement
from art_flat.runs.config import Config, Layer
from art_flat.runs.defaults import resolve
from art_flat.runs.folder import RunFolder
from art_flat.runs.hardening import fine_tuning_rate, fit_new_head, keep_no_worse, unknown_training_data
from art_flat.runs.held_out import write_trained_on
from art_flat.runs.losses import loss_for
from art_flat.runs.measuring import Evaluator, as_typed, attacking_numbers
from art_flat.runs.optimizers import optimizer_for, rate_curve
from art_flat.runs.preparing import Prepared, prepare_run
from art_flat.runs.sources import Objects, read_source_for, reading_for, split_for
from art_flat.runtime import processes
from art_flat.runtime.hardware import Hardware
from art_flat.settings.declaration import declared
from art_flat.settings.run import FORMAT
from art_flat.settings.training import FitKeywords, TrainerKeywords
from art_flat.trainers import FastAdversarialTrainer

log = logging.getLogger("art_flat")

_FREE_ON_RESUME = ("device", "data_dir", "compile", "cuda_graphs", "data", "show_examples")
"""Settings that may change between sittings. The data may move, because its content is checked."""


def settings_of_sitting(folder: RunFolder, layers: list[Layer]) -> list[Layer]:
    """Record a new run's request at once, so that it can resume if killed early; or check it against the folder's."""
    if not (folder.path / "config.toml").exists():
        asked = merged(*layers)
        folder.write_config({key: value for key, value in Config(**asked).as_recipe().items() if key in asked})
        return layers
    earlier = folder.settings()
    if "found" not in folder.saved():
        return [earlier, *layers]
    # The run keeps its format, and the precision that "auto" came to.
    layers = [earlier, *(_without(layer, "precision", "auto") for layer in layers), {"format": earlier["format"]}]
    was, now = (dict(resolve(both, folder.metadata().shape, np.zeros(1))) for both in ([earlier], layers))
    extends = folder.finished and now["epochs"] > was["epochs"]
    refuse(
        f"Cannot resume {folder.path}: `{name}` was {brief(was[name])}, and is now {brief(now[name])}. "
        "Leave it as it was, or train into a new folder."
        for name in was
        if was[name] != now[name] and name not in _FREE_ON_RESUME and not (extends and name == "epochs")
    )
    if extends and not (folder.path / "checkpoint.pt").exists():
        raise InputError(f"{folder.path} has no checkpoint to extend. Start a new run with it as `weights`.")
    return [*layers, {"extended_from": [*was["extended_from"], was["epochs"]]}] if extends else layers


def _without(layer: Layer, key: str, value: object) -> Layer:
    return {name: own for name, own in layer.items() if (name, own) != (key, value)}


@dataclass
class Job:
    folder: RunFolder
    config: Config
    ready: Prepared
    classifier: PyTorchClassifier
    verbose: bool
    trained: bool
    """Whether the model holds the run's final weights."""
    measurable: bool
    """Whether the run starts from a model whose accuracy on this data means something."""

    @classmethod
    def prepare(cls, folder: RunFolder, layers: list[Layer], objects: Objects, *, verbose: bool) -> "Job":
        asked = merged(*layers)
        earlier = processes.on_leader(lambda: folder.metadata() if "found" in folder.saved() else None)
        version = {"format": asked["format"] if earlier else FORMAT}
        reading = Config(**asked | version)
        raw = processes.leader_first(lambda: read_source_for(reading, objects, reading_for(reading, earlier)))
        data = split_for(reading, raw)
        if len(data.shape) == 3 and data.bounds != (0.0, 1.0) and "eps" not in asked:
            raise InputError("These images are not in 0..1, so there is no usual radius. Pass `eps` in their units.")
        config = resolve(layers, data.shape, data.train.y).changed(**version)
        trained = folder.finished and folder.config().epochs == config.epochs
        source = config.changed(weights=folder.path) if trained else config
        ready = processes.leader_first(lambda: prepare_run(source, data, objects, earlier))
        if earlier is not None and earlier.test_sha256 != ready.metadata.test_sha256:
            raise InputError(f"Cannot resume {folder.path}: the data has changed. Restore it, or use a new folder.")
        ready = replace(ready, metadata=earlier) if trained and earlier else ready
        ready.test.caveats.extend(unknown_training_data(config) if raw.test is None else ())
        device = Hardware.named(config.device).device.type
        classifier, measurable = ready.metadata.classifier(ready.model.to(device), device), False
        if ready.from_weights and not trained:
            train, balanced = ready.data.train, config.class_weights != "none"
            measurable = not ready.new_head or fit_new_head(
                ready.model, train, ready.metadata.outputs, balanced=balanced
            )
            if "lr" not in asked:
                config = config.changed(lr=processes.on_leader(lambda: fine_tuning_rate(ready.model, train, config)))
        return cls(folder, config, ready, classifier, verbose, trained, measurable)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.classifier, self.config, self.ready.metadata, self.verbose)

    def begin(self) -> None:
        """Record the settings. An extension goes on in a replacement, so the finished run stays whole meanwhile."""
        self.folder = processes.on_leader(self._recorded)
        if processes.rank() == 0:
            self._introduce()

    def _recorded(self) -> RunFolder:
        folder = self.folder
        if folder.finished:
            folder = RunFolder(fresh_replacement(self.folder.path))
            shutil.copy(self.folder.path / "checkpoint.pt", folder.path)
            if (self.folder.path / "tensorboard").exists():
                shutil.copytree(self.folder.path / "tensorboard", folder.path / "tensorboard")
        # A resumed run's settings are written again only once its checkpoint has been accepted.
        if folder != self.folder or "found" not in folder.saved():
            write_trained_on(folder.path, self.ready.trained_on)
            folder.write_config(self.config.as_recipe(), self.ready.metadata)
        return folder

    def _introduce(self) -> None:
        config, data = self.config, self.ready.data
        for note in data.notes:
            if note not in self.ready.caveats:
                log.info("%s", note)
        for caveat in self.ready.caveats:
            log.warning("%s", caveat)
        if self.ready.from_weights and not self.measurable:
            log.info("The starting model's last layer is new, so it has no accuracy to compare with.")
        sizes = [0 if split is None else len(split.y) for split in (data.train, data.validation, data.test)]
        log.info("Data: %d training, %d validation and %d test examples in %d classes.", *sizes, len(data.classes))
        if config.class_weights == "balanced":
            log.info("Each class gets the same weight in the loss. Change that with `class_weights`.")
        eps = as_typed(config.eps) or eps_text(config.eps)
        what = f"{config.model} with {config.method} at L{config.norm} eps {eps} for {config.epochs} epochs"
        log.info("Training %s, at a rate of %g, on %s.", what, config.lr, Hardware.named(config.device).name)

    def train(self, callbacks: Sequence[Any]) -> None:
        """Train, and unless a callback stops the run early, write the weights."""
        config, ready, model = self.config, self.ready, self.ready.model
        start = {name: value.cpu().clone() for name, value in model.state_dict().items()} if self.measurable else None
        optimizer, device = optimizer_for(config, model), self.classifier.device
        loss = loss_for(config, ready.data.classes, ready.metadata.outputs, ready.data.train.y)
        settings = {name: getattr(config, name) for name in declared(TrainerKeywords)}
        settings["attacking_classes"] = attacking_numbers(config, ready.metadata)
        trainer = FastAdversarialTrainer(
            ready.metadata.classifier(model, device.type, optimizer, loss.to(device)),
            config.build_method(),
            eps=ready.metadata.eps,
            verbose=self.verbose,
            **settings,
        )
        layout = Layout(device, world=processes.world(), parts=config.accumulate)
        steps = len(batch_spans(len(ready.data.train.y), config.batch_size, layout))
        trainer.fit(
            *ready.data.train,
            config.batch_size,
            config.epochs,
            validation_data=ready.data.validation,
            extra_data=ready.extra,
            class_names=ready.data.classes,
            scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, rate_curve(config, steps)),
            scheduler_interval="step",
            callbacks=[lambda _: processes.on_leader(lambda: self.folder.write_history(trainer.history)), *callbacks],
            checkpoint_dir=self.folder.path,
            **{name: getattr(config, name) for name in declared(FitKeywords)},
        )
        history, best = trainer.history, trainer.best and trainer.best.state_dict
        self.trained = len(history) == config.epochs or trainer.stopped
        if self.trained:
            self.config = config.changed(precision=trainer.precision)
        if self.trained and start is not None:
            judged_on = (ready.data.validation or ready.data.train).sample(2000)
            if caveat := keep_no_worse(model, start, best, lambda: self.evaluator.quick(judged_on)):
                history[-1]["returned"] = {"kind": caveat.kind, "message": str(caveat)}
                warnings.warn(caveat, RobustnessWarning, stacklevel=2)
        processes.on_leader(lambda: self._save(history, best))

    def _save(self, history: list[Record], best: dict[str, torch.Tensor] | None) -> None:
        self.folder.write_config(self.config.as_recipe(), self.ready.metadata)
        self.folder.write_history(history)
        if self.trained:
            if best is not None:
                self.folder.write_weights(best, "best.pt")
            self.folder.write_weights(bare_state(self.ready.model), "weights.pt")
            # This one goes last, because it marks the run as finished.
            self.folder.write_weights(self.ready.model.state_dict())
