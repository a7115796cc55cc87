"""When to step the user's learning-rate scheduler."""

import inspect
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from art_flat.errors import InputError
from art_flat.settings.training import Interval


class Schedule:
    """A learning-rate scheduler with the knowledge of when to step it."""

    def __init__(self, scheduler: Any, interval: Interval, optimizer: Optimizer, epochs: int, steps: int) -> None:
        self.scheduler = scheduler
        cycle = isinstance(scheduler, lr_scheduler.OneCycleLR)
        by_step = isinstance(scheduler, lr_scheduler.CyclicLR) or (cycle and scheduler.total_steps != epochs)
        self.interval = ("step" if by_step else "epoch") if interval == "auto" else interval
        if scheduler is None:
            return
        if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "step"):
            raise InputError("The scheduler must be a torch LRScheduler built on classifier.optimizer.")
        needed = epochs * steps if self.interval == "step" else epochs
        if cycle and scheduler.total_steps < needed:
            raise InputError(
                f"OneCycleLR has {scheduler.total_steps} steps, but this run takes {needed}. Give it those."
            )

    def after(self, interval: str, loss: float | None = None) -> None:
        if self.scheduler is None:
            return
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            if loss is not None:
                self.scheduler.step(loss)
        elif interval == self.interval:
            self.scheduler.step()

    def identity(self) -> str:
        if self.scheduler is None:
            return "none"
        state, arguments = self.state_dict(), inspect.signature(type(self.scheduler)).parameters
        chosen = {name: state[name] for name in arguments if name in state and name != "last_epoch"}
        return f"{type(self.scheduler).__name__}({chosen}) by {self.interval}"

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scheduler is None else self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state)
