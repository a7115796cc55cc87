"""When to step the user's learning-rate scheduler, which may be torch's or timm's."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from art_flat.engine.callbacks import Record
from art_flat.errors import InputError
from art_flat.settings.training import Interval

log = logging.getLogger("art_flat")


class Schedule:
    """A learning-rate scheduler with the knowledge of when to step it."""

    def __init__(self, scheduler: Any, interval: Interval, optimizer: Optimizer, epochs: int, steps: int) -> None:
        self.scheduler, self.optimizer, self.interval = scheduler, optimizer, interval
        # timm's schedulers are told of both steps and epochs, and heed whichever they were built for.
        self._from_timm = hasattr(scheduler, "step_update")
        self._plateau: Any = getattr(scheduler, "lr_scheduler", None) if self._from_timm else scheduler
        if scheduler is None:
            return
        if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "step"):
            raise InputError("`scheduler` must be one of torch's or timm's, built on classifier.optimizer.")
        if interval == "auto":
            self.interval = _interval_for(scheduler, epochs, epochs * steps)
        needed = epochs * steps if self.interval == "step" else epochs
        if isinstance(scheduler, lr_scheduler.OneCycleLR) and scheduler.total_steps < needed:
            raise InputError(
                f"OneCycleLR has {scheduler.total_steps} steps, but this run takes {needed}. Give it those."
            )

    @property
    def follows_metric(self) -> bool:
        return isinstance(self._plateau, lr_scheduler.ReduceLROnPlateau)

    def after_step(self, steps_done: int) -> None:
        if self._from_timm:
            self.scheduler.step_update(steps_done)
        elif self.scheduler is not None and self.interval == "step" and not self.follows_metric:
            self.scheduler.step()

    def after_epoch(self, record: Record, *, validates: bool = False) -> None:
        arguments = [record["epoch"]] if self._from_timm else []
        if self.follows_metric:
            names = {"min": ("loss", "val_loss"), "max": ("accuracy", "val_pgd")}[self._plateau.mode]
            if (metric := record.get(names[validates])) is not None:
                self.scheduler.step(*arguments, metric)
        elif self._from_timm or (self.scheduler is not None and self.interval == "epoch"):
            self.scheduler.step(*arguments)

    def wind_to(self, steps: int, epochs: int) -> None:
        """Bring a new scheduler to where it would stand after so many steps and epochs."""
        if self._from_timm:
            self.scheduler.step(epochs)
            self.scheduler.step_update(steps)
        elif self.scheduler is not None:
            for _ in range(self.scheduler.last_epoch, steps if self.interval == "step" else epochs):
                self.scheduler.step()

    def identity(self) -> dict[str, Any] | None:
        if self.scheduler is None:
            return None
        state, arguments = self.state_dict(), inspect.signature(type(self.scheduler)).parameters
        chosen = {name: state[name] for name in arguments if name in state and name != "last_epoch"}
        return {"name": type(self.scheduler).__name__, "interval": self.interval, **chosen}

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scheduler is None else self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None and state:
            self.scheduler.load_state_dict(state)


def _interval_for(scheduler: Any, epochs: int, steps: int) -> Interval:
    """torch's schedulers do not say what they count. One whose length fits the run's steps counts those."""
    if isinstance(scheduler, lr_scheduler.CyclicLR):
        return "step"
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return "epoch" if scheduler.total_steps == epochs else "step"
    if steps == epochs or hasattr(scheduler, "step_update"):
        return "epoch"
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        interval = _interval_of_curve(scheduler.lr_lambdas[0], epochs, steps)
    else:
        interval = _interval_of_state(scheduler.state_dict(), epochs, steps)
    if interval != "epoch":
        said = "seems to count batches, so it is stepped after each batch" if interval else "is stepped once an epoch"
        log.warning(
            "The %s %s. Pass `scheduler_interval` as 'step' or 'epoch' to say which it is meant for.",
            type(scheduler).__name__,
            said,
        )
    return interval or "epoch"


def _interval_of_state(state: dict[str, Any], epochs: int, steps: int) -> Interval | None:
    """None if something in it lies far beyond the last epoch, or is a function that cannot be seen."""
    lengths = list(_values_in(state, ("T_max", "total_iters", "total_steps")))
    if any(max(0.8 * steps, epochs) < length <= steps for length in lengths):
        return "step"
    counts = [*lengths, *_values_in(state, ("T_0", "step_size", "milestones", "_milestones"))]
    return None if max(counts, default=0) > 2 * epochs or list(_values_in(state, ("lr_lambdas",))) else "epoch"


def _values_in(state: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """What a scheduler, and those that it chains, hold under these names."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state) if isinstance(state, list) else ():
        if key in names:
            yield from value if isinstance(value, Iterable) else [value]
        else:
            yield from _values_in(value, names)


def _interval_of_curve(curve: Callable[[int], float], epochs: int, steps: int) -> Interval | None:
    """None if the curve's shape does not tell."""
    early = np.array([float(curve(count)) for count in range(epochs + 1)])
    counts = np.linspace(epochs, steps, 200).round().astype(int)
    try:
        later = np.array([float(curve(int(count))) for count in counts])
    except (LookupError, ArithmeticError, TypeError, ValueError):  # It is not defined beyond the last epoch.
        return "epoch"
    if early[-1] <= 0.5 * early.max() and early.argmax() < epochs:
        return "epoch"
    still_warming_up = early[0] <= 0.1 * later.max() and early[-1] < later.max() and (np.diff(early) > 0).all()
    halved = counts[later <= 0.5 * max(early.max(), later.max())]
    decays_late = len(halved) > 0 and halved[0] >= 0.25 * steps
    return "step" if still_warming_up or decays_late else None
