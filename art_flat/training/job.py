"""From a classifier, a method and data to a running loop: everything is checked and put together here."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from tqdm.auto import tqdm

from art_flat.core.network import BatchTransform, Network
from art_flat.core.precision import dtype_for
from art_flat.core.threat import Threat
from art_flat.data.augment import Augment
from art_flat.data.checks import Expected, as_pair
from art_flat.data.sources import Layout, Source, source_for
from art_flat.engine.average import Average
from art_flat.engine.callbacks import Callback, Record
from art_flat.engine.checkpoints import Checkpoints
from art_flat.engine.loop import Loop
from art_flat.engine.schedule import Schedule
from art_flat.engine.session import Session
from art_flat.engine.stepper import Stepper
from art_flat.engine.updates import Updater
from art_flat.errors import InputError, TrainingError, brief, refuse
from art_flat.interop import classifier as adapter
from art_flat.interop.agreement import disagreements
from art_flat.methods import Method
from art_flat.overfitting.detector import Watch
from art_flat.overfitting.guard import Guardian
from art_flat.overfitting.probe import validation_figures
from art_flat.runtime import internals, processes
from art_flat.runtime.files import sole_writer
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.randomness import private_streams
from art_flat.runtime.weights import tensors_of
from art_flat.settings.training import FitOptions, TrainerSettings
from art_flat.training.checks import gradient_problems, loss_problems, radius_problems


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

    def run(self, x: Any, y: Any, callbacks: Sequence[Callback], history: list[Record]) -> bool:
        """Train, filling ``history``; return whether the guard ended the run early."""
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
            loop = self._assemble(x, y, callbacks, history, stack)
            loop.run()
        for callback in callbacks:
            callback.on_train_end(history)
        return loop.session.stopped

    def _assemble(self, x: Any, y: Any, callbacks: Sequence[Callback], history: list[Record], stack: ExitStack) -> Loop:
        net, options, fit = self.net, self.options, self.fit
        expected = Expected(tuple(self.classifier.input_shape), net.loss.classes, self.threat)
        layout = Layout(net.device, processes.rank(), processes.world(), options.accumulate)
        source = source_for(x, y, fit.batch_size, expected, layout, shuffle=fit.shuffle)
        part = source.batch_size // (layout.world * layout.parts)
        if part < 1:
            raise InputError(f"A batch of {source.batch_size} cannot be split {layout.world * layout.parts} ways.")
        few_x, few_y = (values[:2] for values in source.sample)
        refuse(
            [
                *radius_problems(self.threat, self.method, *source.extremes, source.sample[0]),
                *disagreements(self.classifier, net, source.sample[0][:4]),
                *(gradient_problems(net, *(part[:8] for part in source.sample)) if self.method.attacks() else ()),
                *self.method.problems(net),
                *loss_problems(net, few_x, few_y),
            ]
        )
        validate = self._validator(expected, max(part, 2))
        schedule = Schedule(
            fit.scheduler, fit.scheduler_interval, self.classifier.optimizer, fit.nb_epochs, source.steps
        )
        transforms = self._transforms()
        checkpoints = (
            None if fit.checkpoint_dir is None else Checkpoints(fit.checkpoint_dir, self._identity(source, schedule))
        )

        processes.copy_from_leader(tensors_of(net.model))
        precision: Any = (
            "float32" if options.precision == "auto" and not self.method.half_precision else options.precision
        )
        updater = Updater(self.classifier.optimizer, net.device, clip_norm=options.clip_norm)
        stack.callback(updater.align_state)
        stack.enter_context(net.accelerated(few_x, dtype_for(precision, net, few_x)))
        stack.enter_context(updater.engaged(scale_loss=net.dtype == torch.float16))
        stack.enter_context(self._tuned_backends())

        # Room for a last batch that has joined the one before, and for a defence that doubles the batch.
        zeros = few_x.new_zeros(2 * (source.batch_size + layout.smallest), *expected.shape)
        state = self.method.initial_state(net, zeros)
        total = fit.nb_epochs * source.steps
        ramp = fit.nb_epochs / 10 if options.eps_ramp_epochs is None else options.eps_ramp_epochs
        shown = self.verbose and layout.rank == 0
        bar = stack.enter_context(tqdm(total=total, desc="training", unit="step", disable=not shown, smoothing=0.05))
        average = None if options.ema is None else Average(net.model, options.ema)
        session = Session(net, updater, average, state, source.steps, total, ramp * source.steps, bar, history=history)
        guardian = None
        if options.guard is not None and self.method.attacks() and bool(self.threat.eps.any()):
            watch = Watch(net, self.threat, *source.sample, batch_size=max(part, 2), tolerance=options.guard.tolerance)
            guardian = Guardian(options.guard, self.method, session, watch)
        stepper = Stepper(
            net,
            self.threat,
            updater,
            transforms=transforms,
            state=state,
            ratio=options.ratio,
            parts=options.accumulate,
            capture=options.cuda_graphs,
        )
        return Loop(
            session=session,
            method=self.method,
            source=source,
            stepper=stepper,
            schedule=schedule,
            supervisor=guardian,
            validate=validate,
            callbacks=callbacks,
            checkpoints=checkpoints,
            epochs=fit.nb_epochs,
            seed=self.seed,
            compile=options.compile,
        )

    def _validator(self, expected: Expected, batch_size: int) -> Any:
        held_out = self.fit.validation_data
        if held_out is None:
            return None
        x, y = expected.read(*as_pair(held_out), role="validation_data")
        return partial(validation_figures, self.net, self.threat, x, y, batch_size)

    def _transforms(self) -> list[BatchTransform]:
        first = self.classifier.channels_first
        augment = Augment.of(self.options.augment, tuple(self.classifier.input_shape), first)
        defences = adapter.batch_defences(self.classifier)
        return defences if augment is None else [lambda x, y: (augment(x, self.threat, first), y), *defences]

    def _identity(self, source: Source, schedule: Schedule) -> dict[str, str]:
        """What must stay the same for a checkpoint to continue this run."""
        optimizer, model = self.classifier.optimizer, self.net.model
        rates = [float(group.get("initial_lr", optimizer.defaults.get("lr", 0))) for group in optimizer.param_groups]
        layers = [(name, tuple(value.shape), value.requires_grad) for name, value in model.named_parameters()]
        settings = dict(self.options)
        facts = {
            **{name: settings[name] for name in settings.keys() - {"compile", "cuda_graphs"}},
            "the threat model": self.threat.describe(),
            "the method": self.method,
            "the data": processes.from_leader(source.identity()),
            "the model": (layers, adapter.layer_summary(self.classifier)),
            "the preprocessing": adapter.preprocessing_summary(self.classifier),
            "the loss": adapter.loss_summary(self.classifier),
            "the optimizer": (type(optimizer).__name__, rates, {k: v for k, v in optimizer.defaults.items() if v}),
            "the scheduler": schedule.identity(),
            "the number of processes": processes.world(),
            "batch_size": source.batch_size,
            "nb_epochs": self.fit.nb_epochs,
            "shuffle": self.fit.shuffle,
        }
        return {name: brief(value) for name, value in facts.items()}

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
    def _tuned_backends(self) -> Iterator[None]:
        with ExitStack() as stack:
            # With loss scaling the first update may be skipped, which torch mistakes for calls in the wrong order.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            stack.enter_context(self.net.hardware.autotuning(True))
            # The limit counts every run in the process, and each run compiles a few graphs.
            stack.enter_context(internals.recompile_limit(128))
            yield

    @contextmanager
    def _memory_advice(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            size, parts = self.fit.batch_size, self.options.accumulate
            raise TrainingError(
                f"The GPU ran out of memory at batch size {size}. Try batch size {max(1, size // 2)}, or keep the "
                f"batch and pass it through in {2 * parts} parts with accumulate={2 * parts} (--accumulate)."
            ) from error
