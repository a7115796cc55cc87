"""A run in progress: its state, and what a supervisor may do with it."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor
from tqdm.auto import tqdm

from art_flat.core.network import Network
from art_flat.engine.average import Average
from art_flat.engine.callbacks import Record
from art_flat.engine.updates import Updater
from art_flat.methods.base import Method
from art_flat.runtime import processes
from art_flat.runtime.weights import assign, cloned, swapped_in, tensors_of

log = logging.getLogger("art_flat")

Snapshot = dict[str, Any]


@dataclass
class Session:
    net: Network
    updater: Updater
    average: Average | None
    method_state: dict[str, Tensor]
    steps_per_epoch: int
    total_steps: int
    ramp_steps: float
    bar: Any
    step: int = 0
    history: list[Record] = field(default_factory=list)
    notes: dict[str, list[Record]] = field(default_factory=lambda: {"events": [], "probes": []})
    """What the supervisor adds to the present epoch's record."""
    stopped: bool = False
    """Set by the supervisor to end the run for good."""

    @property
    def strength(self) -> float:
        """The share of the full radius at which the next step trains."""
        return min(1.0, (self.step + 1) / self.ramp_steps) if self.ramp_steps else 1.0

    def snapshot(self, *, copy: bool = True) -> Snapshot:
        """Everything that training has learnt, but not where its schedules stand."""
        snapshot = {
            "weights": [tensor.detach() for tensor in tensors_of(self.net.model)],
            "moments": self.updater.moments(),
            "average": None if self.average is None else self.average.values,
            "averaged": 0 if self.average is None else self.average.updates,
        }
        return cloned(snapshot) if copy else snapshot

    def restore(self, snapshot: Snapshot) -> None:
        assign(tensors_of(self.net.model), snapshot["weights"])
        self.updater.load_moments(snapshot["moments"])
        if self.average is not None:
            assign(self.average.values, snapshot["average"])
            self.average.updates = snapshot["averaged"]

    def returned_weights(self) -> AbstractContextManager[None]:
        """For the block, the model holds the weights that the run would return now."""
        return swapped_in(self.net.model, None if self.average is None else self.average.values)

    def adopt(self, weights: Sequence[Tensor]) -> None:
        assign(tensors_of(self.net.model), weights)

    def note(self, topic: str, **facts: Any) -> None:
        self.notes[topic].append({"step": self.step, "epoch": self.step / self.steps_per_epoch, **facts})

    def announce(self, kind: str, message: str, *, level: int = logging.INFO) -> None:
        """Put an event in the history, in the log and beside the progress bar."""
        self.note("events", kind=kind, message=message)
        self.bar.set_description(f"guard: {kind} at step {self.step}", refresh=True)
        if processes.rank() == 0:
            with tqdm.external_write_mode(file=getattr(self.bar, "fp", None)):
                log.log(level, "Step %d: %s", self.step, message)


class Supervisor(Protocol):
    """Watches a run and may take it over. The engine knows no more than this about the guard."""

    @property
    def takeover(self) -> Method | None:
        """A method to train with in place of the run's own."""

    def after_step(self, signals: dict[str, float] | None) -> None:
        """``signals`` holds the metrics' recent means on the steps when they were read."""

    def before_unguarded(self) -> None:
        """The method is about to give up robustness on purpose; no steps are reported until it has done."""

    def wants_signals(self) -> bool: ...

    def finish(self) -> None:
        """Leave the weights to return in the model."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
