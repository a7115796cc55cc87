"""A run in progress, in our loop or in the user's: where it stands, and what each step trains with."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from art_flat.core.network import Network
from art_flat.engine.average import Average
from art_flat.engine.batch_loss import BatchLoss, Task
from art_flat.engine.callbacks import Record
from art_flat.engine.meter import Meter
from art_flat.engine.updates import Updater
from art_flat.methods.base import Clock, Method
from art_flat.runtime import processes
from art_flat.runtime.randomness import derive, seed_torch
from art_flat.runtime.weights import assign, cloned, swapped_in, tensors_of

log = logging.getLogger("art_flat")

Snapshot = dict[str, Any]


class Supervisor(Protocol):
    """Watches a run and may take it over. The engine knows no more than this about the guard."""

    @property
    def takeover(self) -> Method | None:
        """A method to train with in place of the run's own."""

    def wants_signals(self) -> bool: ...

    def after_step(self, signals: dict[str, float] | None) -> None:
        """``signals`` holds the metrics' recent means on the steps when they were read."""

    def before_unguarded(self) -> None:
        """The method is about to give up robustness on purpose; no steps are reported until it has done."""

    def extend(self) -> None:
        """A finished run has been given more epochs."""

    def finish(self) -> None:
        """Leave the weights to return in the model."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(kw_only=True)
class Session:
    """Call ``begin_epoch``, then ``begin_step`` and ``end_step`` around each update."""

    method: Method
    losses: BatchLoss
    updater: Updater | None
    seed: int
    steps_per_epoch: int | None
    total_steps: int | None
    """The user's own loop need not say how long it is."""
    ramp_steps: float
    awp: float = 0.0
    awp_warmup_steps: float = 0.0
    average: Average | None = None
    supervisor: Supervisor | None = None
    bar: Any = None
    step: int = 0
    stopped: bool = False
    """Set by the supervisor to end the run for good."""
    meter: Meter = field(default_factory=Meter)
    notes: dict[str, list[Record]] = field(default_factory=lambda: {"events": [], "probes": []})
    """What the supervisor adds to the present epoch's record."""
    guard_steps: int = 0
    """The steps of this epoch that the supervisor took over."""

    @property
    def net(self) -> Network:
        return self.losses.net

    @property
    def progress(self) -> float:
        """From 0 to 1; always 0 in a run of unknown length."""
        return min(1.0, self.step / self.total_steps) if self.total_steps else 0.0

    @property
    def strength(self) -> float:
        """The share of the full radius at which the next step trains."""
        return min(1.0, (self.step + 1) / self.ramp_steps) if self.ramp_steps else 1.0

    def begin_epoch(self, epoch: int) -> None:
        """Each epoch's randomness follows from the seed and its number alone, which makes resuming exact."""
        self._draws = np.random.default_rng([self.seed, epoch, 1])
        self._epoch_draw, self._guarded, self.guard_steps = self._draws.random(), True, 0
        seed_torch(derive(self.seed, epoch, 1 + processes.rank()), self.net.device)

    def begin_step(self) -> Task:
        clock = Clock(self.step, self.progress, self._draws, self._epoch_draw)
        method, plan, supervisor = self.method, self.method.plan(clock), self.supervisor
        if supervisor is not None and self._guarded and not plan.guarded:
            supervisor.before_unguarded()
        self._guarded = plan.guarded
        if supervisor is not None and supervisor.takeover is not None and plan.guarded:
            method, plan = supervisor.takeover, supervisor.takeover.plan(clock)
            self.guard_steps += 1
        self.losses.set_knobs(plan.knobs, self.strength)
        return Task(method, plan.variant, self.awp if self.step >= self.awp_warmup_steps else 0.0)

    def end_step(self) -> None:
        self.step += 1
        if self.supervisor is not None and self._guarded and not self.stopped:
            self.supervisor.after_step(self.meter.recent() if self.supervisor.wants_signals() else None)

    def finish(self) -> None:
        """Leave the weights to return in the model."""
        if self.supervisor is not None:
            self.supervisor.finish()
        elif self.average is not None:
            self.adopt(self.average.values)

    def snapshot(self, *, copy: bool = True) -> Snapshot:
        """Everything that training has learnt, but not where its schedules stand."""
        snapshot = {
            "weights": [tensor.detach() for tensor in tensors_of(self.net.model)],
            "moments": None if self.updater is None else self.updater.moments(),
            "average": None if self.average is None else self.average.values,
            "averaged": 0 if self.average is None else self.average.updates,
        }
        return cloned(snapshot) if copy else snapshot

    def restore(self, snapshot: Snapshot) -> None:
        self.adopt(snapshot["weights"])
        if self.updater is not None and snapshot["moments"] is not None:
            self.updater.load_moments(snapshot["moments"])
        if self.average is not None:
            assign(self.average.values, snapshot["average"])
            self.average.updates = snapshot["averaged"]

    def returned_weights(self) -> AbstractContextManager[None]:
        """For the block, the model holds the weights that the run would return now."""
        return swapped_in(self.net.model, None if self.average is None else self.average.values)

    def adopt(self, weights: Sequence[Tensor]) -> None:
        assign(tensors_of(self.net.model), weights)

    def note(self, topic: str, **details: Any) -> None:
        epoch = self.step / self.steps_per_epoch if self.steps_per_epoch else None
        self.notes[topic].append({"step": self.step, "epoch": epoch, **details})

    def announce(self, kind: str, message: str, *, level: int = logging.INFO) -> None:
        """Put an event in the history, in the log and beside the progress bar."""
        self.note("events", kind=kind, message=message)
        if self.bar is not None:
            self.bar.set_description(f"guard: {kind} at step {self.step}", refresh=True)
        if processes.rank() == 0:
            with tqdm.external_write_mode(file=getattr(self.bar, "fp", None)):
                log.log(level, "Step %d: %s", self.step, message)

    def state_dict(self) -> dict[str, Any]:
        """Where the run stands between two epochs."""
        return {
            "seed": self.seed,
            "step": self.step,
            "stopped": self.stopped,
            "ramp_steps": self.ramp_steps,
            "supervisor": None if self.supervisor is None else self.supervisor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.step, self.stopped = state["seed"], state["step"], state["stopped"]
        self.ramp_steps = state["ramp_steps"]
        if self.supervisor is not None and state["supervisor"] is not None:
            self.supervisor.load_state_dict(state["supervisor"])

    def epoch_state(self) -> dict[str, Any]:
        """What is needed besides, to go on from within an epoch."""
        return {
            "draws": self._draws.bit_generator.state,
            "epoch_draw": self._epoch_draw,
            "guarded": self._guarded,
            "meter": self.meter.state_dict(),
            "notes": cloned(self.notes),
        }

    def load_epoch_state(self, state: dict[str, Any]) -> None:
        self._draws.bit_generator.state = state["draws"]
        self._epoch_draw, self._guarded, self.notes = state["epoch_draw"], state["guarded"], cloned(state["notes"])
        self.meter.load_state_dict(state["meter"], self.net.device)
