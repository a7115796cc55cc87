"""The training loop that every method, trainer and command shares."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from art_flat.core.precision import precision_name
from art_flat.data.sources import Batch, Source
from art_flat.engine.callbacks import Record, StepInfo
from art_flat.engine.checkpoints import Checkpoints
from art_flat.engine.compiling import repays_compiling
from art_flat.engine.hooks import Hooks
from art_flat.engine.schedule import Schedule
from art_flat.engine.session import Session
from art_flat.engine.stepper import Stepper
from art_flat.errors import Diverged, TrainingError
from art_flat.runtime import processes
from art_flat.runtime.randomness import derive, seed_all
from art_flat.runtime.weights import cloned

log = logging.getLogger("art_flat")


class BestWeights(NamedTuple):
    """The weights that were most robust on the validation data."""

    epoch: int
    val_pgd: float
    """Their PGD accuracy, with the loss's class weights if it has any."""
    state_dict: dict[str, Tensor]


@dataclass(kw_only=True)
class Loop:
    session: Session
    source: Source
    stepper: Stepper
    schedule: Schedule
    hooks: Hooks
    history: list[Record]
    epochs: int
    validate: Callable[[], Record] | None
    validate_every: int
    checkpoints: Checkpoints | None
    compile: bool | None
    """None compiles once the time left would repay it."""
    best: BestWeights | None = None

    def run(self) -> None:
        session, first = self.session, len(self.history)
        for epoch in range(first, self.epochs):
            if session.stopped:
                break
            self._consider_compiling(epochs_timed=epoch - first)
            record, cut_short = self._train_epoch(epoch)
            last = session.stopped or cut_short or epoch + 1 == self.epochs
            processes.copy_from_leader(session.net.model.buffers())
            if last or (epoch + 1) % self.validate_every == 0:
                self._validate(record)
            self.schedule.after_epoch(record, validates=self.validate is not None)
            self.history.append({**record, **session.notes})
            session.notes = {kind: [] for kind in session.notes}
            session.bar.set_postfix({name: f"{record[name]:.3f}" for name in ("loss", "val_pgd") if name in record})
            halt = self.hooks.call("on_epoch_end", self.history[-1])
            if cut_short:  # Resuming starts from the last whole epoch.
                break
            self._save(final=halt or last)
            if halt:
                break
        session.notes = {kind: self.history[-1][kind] for kind in session.notes}
        session.finish()
        processes.copy_from_leader(session.net.model.buffers())

    def _train_epoch(self, epoch: int) -> tuple[Record, bool]:
        """The epoch's record, and whether a callback ended it early."""
        session, started, first_step, halt = self.session, time.perf_counter(), self.session.step, False
        optimizer, total = self.schedule.optimizer, self.epochs * self.source.steps
        self.stepper.compile_seconds = 0.0
        for batch in self._batches(epoch):
            info = StepInfo(session.step + 1, epoch + 1, total, session.net.model, optimizer, batch.x, batch.y)
            self.hooks.call("on_step_begin", info)
            if session.step == first_step:
                rate = float(optimizer.param_groups[0]["lr"])
            strength = session.strength
            self._train_on(batch, info)
            if (halt := self.hooks.call("on_step_end", info)) or session.stopped:
                break
        means = session.meter.close()
        if not means:
            raise TrainingError(f"The data gave no batches in epoch {epoch + 1}. It must start again for each epoch.")
        if session.supervisor is None and not math.isfinite(means["loss"]) and not self._weights_finite():
            raise Diverged(f"Training diverged in epoch {epoch + 1}. Lower the learning rate, or set `clip_norm`.")
        record = {
            "epoch": epoch + 1,
            "step": session.step,
            "seconds": time.perf_counter() - started,
            **({"compile_seconds": self.stepper.compile_seconds} if self.stepper.compile_seconds else {}),
            "lr": rate,
            "eps": strength * float(session.losses.threat.eps.max()),
            **means,
            "guard_steps": session.guard_steps,
        }
        return record, halt

    def _train_on(self, batch: Batch, info: StepInfo) -> None:
        session, updater = self.session, self.stepper.updater
        task = session.begin_step()
        for _ in range(task.method.updates()):
            names, values = self.stepper.backward(task, batch)
            session.meter.add(names, values, len(batch.x))
            if self.hooks.wanted("on_after_backward", "on_step_end"):
                info.metrics = dict(zip(names, values.clone(), strict=True))
            if self.hooks.wanted("on_after_backward"):
                updater.unscale()
                self.hooks.call("on_after_backward", info)
            updater.step()
            if session.average is not None:
                session.average.update()
            self.hooks.follow_changes()
        self.schedule.after_step(session.step + 1)
        session.bar.update()
        session.end_step()

    def _batches(self, epoch: int) -> Iterator[Batch]:
        seed = self.session.seed
        seed_all(derive(seed, epoch), self.session.net.device)
        batches = self.source.batches(epoch, np.random.default_rng([seed, epoch, 0]))
        # A loader draws its order with its first batch. All processes need that order, and then their own noise.
        first = list(islice(batches, 1))
        self.session.begin_epoch(epoch)
        return chain(first, batches)

    def _validate(self, record: Record) -> None:
        if self.validate is None:
            return
        with self.session.returned_weights():
            record.update(processes.on_leader(self.validate))
            score = record["val_pgd_weighted" if "val_pgd_weighted" in record else "val_pgd"]
            if math.isfinite(record["val_loss"]) and (self.best is None or score >= self.best.val_pgd):
                self.best = BestWeights(record["epoch"], score, _plain_copy(self.session.net.model.state_dict()))

    def _weights_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.session.net.trainable)

    def _consider_compiling(self, epochs_timed: int) -> None:
        net, method = self.session.net, self.session.method
        if self.compile is False or not method.compilable:
            return
        batch_size = max(1, self.source.batch_size // (processes.world() * self.stepper.parts))
        if self.compile is None:
            # The first epoch's time holds warm-up and capture.
            if not net.hardware.gains_from_compiling or epochs_timed < 2:
                return
            seconds_left = self.history[-1]["seconds"] * (self.epochs - len(self.history))
            if not processes.from_leader(repays_compiling(method, batch_size, seconds_left)):
                return
        log.info("Compiling the model; the next steps will be slow.")
        self.compile = False
        net.compile(batch_size)
        self.stepper.graphs.clear()

    def _save(self, *, final: bool) -> None:
        checkpoints, session = self.checkpoints, self.session
        if checkpoints is None or not processes.from_leader(final or checkpoints.due()):
            return
        state = {
            **session.state_dict(),
            "precision": precision_name(session.net.dtype),
            "history": self.history,
            "snapshot": session.snapshot(copy=False),
            "best": self.best and self.best._asdict(),
            "method": processes.gathered({name: value.cpu() for name, value in session.losses.state.items()}),
            "updater": self.stepper.updater.state_dict(),
            "schedule": self.schedule.state_dict(),
            "shuffler": None if self.source.generator is None else self.source.generator.get_state(),
        }
        processes.on_leader(lambda: checkpoints.save(state))

    def resume(self, state: dict[str, Any], *, extending: bool) -> None:
        """Go on from a checkpoint. A run that is ``extending`` a finished one follows its own schedule of rates."""
        session = self.session
        session.load_state_dict(state)
        session.restore(state["snapshot"])
        self.history[:], self.best = state["history"], state["best"] and BestWeights(**state["best"])
        for name, held in session.losses.state.items():
            saved = state["method"][processes.rank()][name]
            # Format 1 kept rows for a whole batch, even where the data had fewer examples.
            held.copy_(saved[: len(held)] if held.ndim else saved)
        if extending and session.supervisor is not None:
            session.supervisor.extend()
        if extending and not self.schedule.follows_metric:
            self.schedule.wind_to(session.step, len(self.history))
        else:
            self.stepper.updater.load_state_dict(state["updater"])
            self.schedule.load_state_dict(state["schedule"])
        if self.source.generator is not None:
            self.source.generator.set_state(state["shuffler"])
        session.bar.initial = session.bar.n = session.bar.last_print_n = session.step
        log.info("Resuming after epoch %d of %d.", len(self.history), self.epochs)


def _plain_copy(state: dict[str, Any]) -> dict[str, Any]:
    """On the host, and out of the channels-last layout that training uses."""
    return {
        name: value.cpu().contiguous() if isinstance(value, Tensor) else value for name, value in cloned(state).items()
    }
