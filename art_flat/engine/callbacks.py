"""Hooks into a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from art_flat.errors import InputError
from art_flat.runtime import processes

Record = dict[str, Any]


@dataclass
class StepInfo:
    """What a step hook is told. Steps and epochs count from 1."""

    step: int
    epoch: int
    total_steps: int
    model: nn.Module
    optimizer: Optimizer
    x: Tensor
    """The batch, before augmentation and attack."""
    y: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """From the backward pass on: the batch's ``loss``, and the method's signals. Reading one waits for the device."""


class Callback:
    """Override any of these methods. A plain function of the epoch's record works as a callback too."""

    def on_step_begin(self, step: StepInfo) -> None:
        """Called before the batch is attacked."""

    def on_after_backward(self, step: StepInfo) -> None:
        """Called before each update, when the weights hold their true gradients: unscaled, and not yet clipped."""

    def on_step_end(self, step: StepInfo) -> bool | None:
        """Return True to stop the run at once."""
        return None

    def on_epoch_end(self, record: Record) -> bool | None:
        """Return True to stop the run."""
        return None

    def on_train_end(self, history: list[Record]) -> None:
        """Called once the model holds its final weights."""


class _Function(Callback):
    def __init__(self, function: Callable[[Record], Any]) -> None:
        self.function = function

    def on_epoch_end(self, record: Record) -> bool | None:
        return self.function(record)


def as_callbacks(given: Any) -> list[Callback]:
    """From None, one callback or several."""
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [_as_callback(one) for one in listed]


def _as_callback(given: Any) -> Callback:
    if isinstance(given, Callback):
        return given
    if callable(given) and not isinstance(given, type):
        return _Function(given)
    raise InputError(f"A callback is a Callback object or a function of the epoch's record, not {given!r}.")


class TensorBoard(Callback):
    """Writes each epoch's numbers and guard events for TensorBoard."""

    def __init__(self, log_dir: str | Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError("TensorBoard is not installed. Run: pip install tensorboard") from None
        self.writer = SummaryWriter(str(log_dir)) if processes.launch_rank() == 0 else None
        self._events_written = 0

    def on_epoch_end(self, record: Record) -> None:
        self._events_written = 0
        if self.writer is not None:
            for name, value in record.items():
                if isinstance(value, int | float) and name != "epoch":
                    self.writer.add_scalar(name, value, record["epoch"])
        self._write_events(record)

    def on_train_end(self, history: list[Record]) -> None:
        self._write_events(history[-1])
        if self.writer is not None:
            self.writer.close()

    def _write_events(self, record: Record) -> None:
        if self.writer is not None:
            for event in record["events"][self._events_written :]:
                self.writer.add_text("guard", event["message"], event["step"])
            self.writer.flush()
        self._events_written = len(record["events"])
