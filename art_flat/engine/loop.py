"""The training loop that every method, trainer and command shares."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from art_flat.data.sources import Batch, Source
from art_flat.engine.callbacks import Callback, Record
from art_flat.engine.checkpoints import Checkpoints
from art_flat.engine.schedule import Schedule
from art_flat.engine.session import Session, Supervisor
from art_flat.engine.stepper import Stepper, add_totals, means_of
from art_flat.errors import Diverged, TrainingError
from art_flat.methods.base import Clock, Method
from art_flat.runtime import processes
from art_flat.runtime.randomness import derive, seed_all, seed_torch
from art_flat.runtime.weights import assign

log = logging.getLogger("art_flat")

_COMPILE_SECONDS = 60


@dataclass
class Loop:
    session: Session
    method: Method
    source: Source
    stepper: Stepper
    schedule: Schedule
    supervisor: Supervisor | None
    validate: Callable[[], Record] | None
    callbacks: Sequence[Callback]
    checkpoints: Checkpoints | None
    epochs: int
    seed: int
    compile: bool | None
    """None compiles once the time left would repay it."""
    _model_shape: Any = None

    def run(self) -> None:
        session = self.session
        if self.checkpoints is not None and (saved := self.checkpoints.load()) is not None:
            self._load(saved)
        first = len(session.history)
        for epoch in range(first, self.epochs):
            if session.stopped:
                break
            self._follow_model_changes()
            self._consider_compiling(epochs_timed=epoch - first)
            record = self._train_epoch(epoch)
            processes.copy_from_leader(session.net.model.buffers())
            if self.validate is not None:
                with session.returned_weights():
                    record.update(processes.on_leader(self.validate))
            self.schedule.after("epoch", record.get("val_loss", record["loss"]))
            session.history.append({**record, **session.notes})
            session.notes = {kind: [] for kind in session.notes}
            session.bar.set_postfix({name: f"{record[name]:.3f}" for name in ("loss", "val_pgd") if name in record})
            asked = [callback.on_epoch_end(session.history[-1]) for callback in self.callbacks]
            halt = any(processes.gathered(any(asked)))
            self._save(final=halt or session.stopped or epoch + 1 == self.epochs)
            if halt:
                break
        self._finish()

    def _train_epoch(self, epoch: int) -> Record:
        session, supervisor = self.session, self.supervisor
        started, rate = time.perf_counter(), float(session.updater.optimizer.param_groups[0]["lr"])
        # Each epoch's randomness follows from the seed and its number alone, which makes resuming exact.
        order, draws = (np.random.default_rng([self.seed, epoch, stream]) for stream in range(2))
        epoch_draw = draws.random()
        totals: dict[str, tuple[float, int]] = {}
        taken_over, guarded = 0, True
        self.stepper.compile_seconds = 0.0
        for batch in self._batches(epoch, order):
            clock = Clock(session.step, min(1.0, session.step / session.total_steps), draws, epoch_draw)
            method, plan = self.method, self.method.plan(clock)
            if supervisor is not None and guarded and not plan.guarded:
                supervisor.before_unguarded()
            guarded, strength = plan.guarded, session.strength
            if supervisor is not None and supervisor.takeover is not None and guarded:
                method, plan = supervisor.takeover, supervisor.takeover.plan(clock)
                taken_over += 1
            for _ in range(method.updates()):
                self.stepper.step(method, plan, batch, strength)
                if session.average is not None:
                    session.average.update()
            self.schedule.after("step")
            session.step += 1
            session.bar.update()
            if supervisor is not None and guarded:
                recent = self.stepper.collect() if supervisor.wants_signals() else None
                add_totals(totals, recent or {})
                supervisor.after_step(None if recent is None else means_of(recent))
            if session.stopped:
                break
        add_totals(totals, self.stepper.collect())
        if not totals:
            raise TrainingError(f"The data gave no batches in epoch {epoch + 1}. It must start again for each epoch.")
        means = means_of(totals)
        if supervisor is None and not math.isfinite(means["loss"]) and not self._weights_finite():
            raise Diverged(f"Training diverged in epoch {epoch + 1}. Lower the learning rate, or set clip_norm.")
        return {
            "epoch": epoch + 1,
            "step": session.step,
            "seconds": time.perf_counter() - started,
            **({"compile_seconds": self.stepper.compile_seconds} if self.stepper.compile_seconds else {}),
            "lr": rate,
            "eps": strength * float(self.stepper.threat.eps.max()),
            **means,
            "guard_steps": taken_over,
        }

    def _batches(self, epoch: int, order: np.random.Generator) -> Iterator[Batch]:
        device = self.session.net.device
        seed_all(derive(self.seed, epoch), device)
        batches = self.source.batches(epoch, order)
        # A loader draws its order with its first batch. All processes need that order, and then their own noise.
        first = list(islice(batches, 1))
        seed_torch(derive(self.seed, epoch, 1 + processes.rank()), device)
        return chain(first, batches)

    def _weights_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.session.net.trainable)

    def _follow_model_changes(self) -> None:
        """A callback may have frozen or thawed layers, which captured graphs would ignore."""
        net = self.session.net
        net.rescan()
        shape = [id(parameter) for parameter in net.trainable], [layer.training for layer in net.modules]
        if shape != self._model_shape and self._model_shape is not None:
            net.model.zero_grad()
            self.stepper.graphs.clear()
            self.session.updater.align_state()
        self._model_shape = shape

    def _consider_compiling(self, epochs_timed: int) -> None:
        net, history = self.session.net, self.session.history
        if self.compile is False or not self.method.compilable:
            return
        if self.compile is None:
            # The first epoch's time holds warm-up and capture.
            if not net.hardware.gains_from_compiling or epochs_timed < 2:
                return
            multi_step = any(attack.steps > 2 for attack in self.method.attacks())
            saving = history[-1]["seconds"] * (self.epochs - len(history)) * (0.4 if multi_step else 0.1)
            if processes.from_leader(saving) < _COMPILE_SECONDS:
                return
        log.info("Compiling the model; the next steps will be slow.")
        self.compile = False
        net.compile(max(1, self.source.batch_size // (processes.world() * self.stepper.parts)))
        self.stepper.graphs.clear()

    def _finish(self) -> None:
        session = self.session
        session.notes = {kind: session.history[-1][kind] for kind in session.notes}
        if self.supervisor is not None:
            self.supervisor.finish()
        elif session.average is not None:
            session.adopt(session.average.values)
        processes.copy_from_leader(session.net.model.buffers())

    def _save(self, *, final: bool) -> None:
        checkpoints, session = self.checkpoints, self.session
        if checkpoints is None or not processes.from_leader(final or checkpoints.due()):
            return
        own = {name: value.cpu() for name, value in session.method_state.items()}
        state = {
            "seed": self.seed,
            "step": session.step,
            "stopped": session.stopped,
            "history": session.history,
            "snapshot": session.snapshot(copy=False),
            "method": processes.gathered(own),
            "updater": session.updater.state_dict(),
            "schedule": self.schedule.state_dict(),
            "supervisor": None if self.supervisor is None else self.supervisor.state_dict(),
            "shuffler": None if self.source.generator is None else self.source.generator.get_state(),
        }
        processes.on_leader(lambda: checkpoints.save(state))

    def _load(self, state: dict[str, Any]) -> None:
        session = self.session
        self.seed, session.step, session.stopped = state["seed"], state["step"], state["stopped"]
        session.history[:] = state["history"]
        session.restore(state["snapshot"])
        assign(list(session.method_state.values()), list(state["method"][processes.rank()].values()))
        session.updater.load_state_dict(state["updater"])
        self.schedule.load_state_dict(state["schedule"])
        if self.supervisor is not None:
            self.supervisor.load_state_dict(state["supervisor"])
        if self.source.generator is not None:
            self.source.generator.set_state(state["shuffler"])
        session.bar.initial = session.bar.n = session.bar.last_print_n = session.step
        log.info("Resuming after epoch %d of %d.", len(session.history), self.epochs)
