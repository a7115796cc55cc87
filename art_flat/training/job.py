"""From a classifier, a method and data to a running loop: everything is checked and put together here."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_flat.core.network import Network
from art_flat.core.precision import dtype_for, precision_name
from art_flat.core.threat import Threat
from art_flat.data.augment import Augmentation, augmentation
from art_flat.data.checks import Expected, as_pair
from art_flat.data.extra import with_extra
from art_flat.data.sources import ArraySource, Layout, Source, source_for
from art_flat.engine.average import Average
from art_flat.engine.batch_loss import BatchLoss
from art_flat.engine.callbacks import Callback, Record
from art_flat.engine.checkpoints import Checkpoints
from art_flat.engine.hooks import Hooks
from art_flat.engine.loop import BestWeights, Loop
from art_flat.engine.schedule import Schedule
from art_flat.engine.session import Session
from art_flat.engine.stepper import Stepper
from art_flat.engine.updates import Updater
from art_flat.errors import InputError, TrainingError, refuse
from art_flat.interop import classifier as adapter
from art_flat.interop.agreement import disagreements
from art_flat.methods import Method
from art_flat.methods.awp import awp_problems
from art_flat.overfitting.guard import Guardian, needs_guard
from art_flat.overfitting.pool import pool_of
from art_flat.overfitting.validation import validation_figures
from art_flat.runtime import internals, processes
from art_flat.runtime.bars import progress_bar
from art_flat.runtime.files import sole_writer
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.randomness import private_streams
from art_flat.runtime.weights import tensors_of
from art_flat.settings.training import FitOptions, TrainerSettings
from art_flat.training.checks import attacking_mask, training_problems
from art_flat.training.resuming import Resumption, identity_of


@dataclass
class Outcome:
    """What a run has come to, filled in as it goes."""

    history: list[Record] = field(default_factory=list)
    precision: str | None = None
    best: BestWeights | None = None
    stopped: bool = False


@dataclass
class Training:
    """One call of ``fit``."""

    classifier: PyTorchClassifier
    net: Network
    threat: Threat
    method: Method
    options: TrainerSettings
    fit: FitOptions
    seed: int
    verbose: bool
    outcome: Outcome

    def run(self, x: Any, y: Any, callbacks: Sequence[Callback]) -> None:
        net, folder = self.net, self.fit.checkpoint_dir
        processes.join(net.device)
        self.seed = processes.from_leader(self.seed)
        with ExitStack() as stack:
            if folder is not None:
                processes.on_leader(lambda: stack.enter_context(sole_writer(folder)))
            # A fixed seed here gives a loader the same sample in every sitting, which is how its data is recognised.
            stack.enter_context(private_streams(0, net.device))
            stack.enter_context(self._training_mode())
            stack.enter_context(self._memory_advice())
            loop = self._assemble(x, y, callbacks, stack)
            try:
                loop.run()
            finally:
                self.outcome.best, self.outcome.stopped = loop.best, loop.session.stopped
        for callback in callbacks:
            callback.on_train_end(self.outcome.history)

    def _assemble(self, x: Any, y: Any, callbacks: Sequence[Callback], stack: ExitStack) -> Loop:
        net, options, fit, classifier = self.net, self.options, self.fit, self.classifier
        expected = Expected(tuple(classifier.input_shape), net.loss.classes, self.threat)
        layout = Layout(net.device, processes.rank(), processes.world(), options.accumulate)
        own_data = source_for(x, y, fit.batch_size, expected, layout, shuffle=fit.shuffle)
        source = with_extra(own_data, fit.extra_data, fit.extra_share, expected, layout)
        losses, few = self._checked_losses(source, layout), source.sample[0][:2]
        part = source.batch_size // (layout.world * layout.parts)
        validate = self._validator(expected, max(part, 2), losses.attacking)
        schedule = Schedule(fit.scheduler, fit.scheduler_interval, classifier.optimizer, fit.nb_epochs, source.steps)
        augment = augmentation(
            options.augment, expected.shape, expected.classes, self.threat, classifier.channels_first
        )
        checkpoints, resumption, precision = None, None, options.precision
        if fit.checkpoint_dir is not None:
            identity = identity_of(classifier, self.threat, self.method, options, fit, source, schedule, augment)
            checkpoints = Checkpoints(fit.checkpoint_dir, identity)
            if (saved := checkpoints.load()) is not None:
                resumption = Resumption(checkpoints, saved, net.model, self.threat, self.method, options)
                precision = saved["precision"]

        processes.copy_from_leader(tensors_of(net.model))
        updater = self._speed_up(few, precision, stack)
        session = self._session(losses, updater, source.steps, stack)
        if needs_guard(options.guard, self.method, self.threat):
            pool = pool_of(own_data, net.loss, losses.attacking)
            session.supervisor = Guardian(options.guard, session, pool, batch_size=part, class_names=fit.class_names)
        stepper = self._stepper(losses, updater, augment)
        loop = Loop(
            session=session,
            source=source,
            stepper=stepper,
            schedule=schedule,
            hooks=Hooks(callbacks, stepper, few),
            history=self.outcome.history,
            epochs=fit.nb_epochs,
            validate=validate,
            validate_every=fit.validate_every,
            checkpoints=checkpoints,
            compile=options.compile,
        )
        if resumption is not None:
            loop.resume(resumption.state, extending=resumption.extending)
        return loop

    def _checked_losses(self, source: Source, layout: Layout) -> BatchLoss:
        net, options, (x, y) = self.net, self.options, source.sample
        if source.batch_size < layout.world * layout.parts:
            raise InputError(f"A batch of {source.batch_size} cannot be split {layout.world * layout.parts} ways.")
        problems = [*disagreements(self.classifier, net, x[:4], training=True)]
        refuse([*problems, *training_problems(net, self.threat, self.method, x, y, source.extremes)])
        # Room for a last batch that has joined the one before, and for a defence that doubles the batch.
        largest = min(source.batch_size, len(source.y)) if isinstance(source, ArraySource) else source.batch_size
        zeros = x.new_zeros(()).expand(2 * (largest + layout.smallest), *x.shape[1:])
        state = self.method.initial_state(net, zeros)
        refuse(awp_problems(self.method, net, state) if options.awp else ())
        attacking = attacking_mask(options.attacking_classes, self.fit.class_names, net)
        return BatchLoss(net, self.threat, state, options.ratio, attacking)

    def _validator(self, expected: Expected, batch_size: int, attacking: Tensor | None) -> Callable[[], Record] | None:
        if self.fit.validation_data is None:
            return None
        x, y = expected.read(*as_pair(self.fit.validation_data), role="validation_data")
        return partial(validation_figures, self.net, self.threat, x, y, batch_size, attacking)

    def _speed_up(self, few: Tensor, precision: Any, stack: ExitStack) -> Updater:
        """Switch the model, the optimizer and torch to their fast forms until ``stack`` closes."""
        net = self.net
        if precision == "auto" and not self.method.half_precision:
            precision = "float32"
        updater = Updater(self.classifier.optimizer, net.device, clip_norm=self.options.clip_norm)
        stack.callback(updater.align_state)
        stack.enter_context(net.accelerated(few, dtype_for(precision, net, few)))
        stack.enter_context(updater.engaged(scale_loss=net.dtype == torch.float16))
        self.outcome.precision = precision_name(net.dtype)
        # With loss scaling the first update may be skipped, which torch mistakes for calls in the wrong order.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        stack.enter_context(net.hardware.autotuning(True))
        # The limit counts every run in the process, and each run compiles a few graphs.
        stack.enter_context(internals.recompile_limit(128))
        return updater

    def _session(self, losses: BatchLoss, updater: Updater, steps: int, stack: ExitStack) -> Session:
        options, epochs = self.options, self.fit.nb_epochs
        bar = progress_bar("training", epochs * steps, self.verbose, unit="step", smoothing=0.05)
        return Session(
            method=self.method,
            losses=losses,
            updater=updater,
            seed=self.seed,
            steps_per_epoch=steps,
            total_steps=epochs * steps,
            ramp_steps=steps * (epochs / 10 if options.eps_ramp_epochs is None else options.eps_ramp_epochs),
            awp=options.awp,
            awp_warmup_steps=steps * options.awp_warmup_epochs,
            average=None if options.ema is None else Average(self.net.model, options.ema),
            bar=stack.enter_context(bar),
        )

    def _stepper(self, losses: BatchLoss, updater: Updater, augment: Augmentation | None) -> Stepper:
        augments = [] if augment is None else [augment]
        return Stepper(
            losses,
            updater,
            eager_transforms=[one for one in augments if not one.capturable],
            transforms=[*(one for one in augments if one.capturable), *adapter.batch_defences(self.classifier)],
            parts=self.options.accumulate,
            capture=self.options.cuda_graphs,
        )

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """A model in eval mode, as ``predict`` leaves it, is woken whole. Otherwise layers in eval mode stay so."""
        model = self.net.model
        with modes_kept(model), torch.enable_grad():
            if not model.training:
                model.train()
            try:
                yield
            finally:
                model.zero_grad()

    @contextmanager
    def _memory_advice(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            size, parts = self.fit.batch_size, self.options.accumulate
            raise TrainingError(
                f"The GPU ran out of memory at batch size {size}. Try batch size {max(1, size // 2)}, or keep the "
                f"batch and pass it through in {2 * parts} parts with `accumulate={2 * parts}`."
            ) from error
