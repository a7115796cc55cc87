"""Calling the user's callbacks, and following what they change in the model."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from art_flat.engine.callbacks import Callback
from art_flat.engine.stepper import Stepper
from art_flat.runtime import processes

Hook = Literal["on_step_begin", "on_after_backward", "on_step_end", "on_epoch_end"]


class Hooks:
    """:param sample: A few inputs, with which to try out a model that has changed."""

    def __init__(self, callbacks: Sequence[Callback], stepper: Stepper, sample: Tensor) -> None:
        self.stepper, self.sample = stepper, sample
        self._overriding = {
            name: [getattr(one, name) for one in callbacks if getattr(type(one), name) is not getattr(Callback, name)]
            for name in ("on_step_begin", "on_after_backward", "on_step_end", "on_epoch_end")
        }
        self._changed = False

    def wanted(self, *names: Hook) -> bool:
        return any(self._overriding[name] for name in names)

    def call(self, name: Hook, argument: Any) -> bool:
        """Whether a callback asked to stop, in any process."""
        asked = False
        if self.wanted(name):
            model = self.stepper.net.model
            before = _settings_of(model)
            answers = [hook(argument) for hook in self._overriding[name]]
            asked = any(answers)
            self._changed |= _settings_of(model) != before
            if name != "on_after_backward":  # Its gradients have yet to be used.
                self.follow_changes()
        if name == "on_epoch_end" or (name == "on_step_end" and self.wanted(name)):
            return any(processes.gathered(asked))
        return False

    def follow_changes(self) -> None:
        """A captured graph would go on with a layer's old settings, and with weights that have since been frozen."""
        if self._changed:
            self._changed, net = False, self.stepper.net
            net.rescan()
            net.model.zero_grad()
            net.notice_randomness(self.sample)
            self.stepper.graphs.clear()
            self.stepper.updater.align_state()


def _settings_of(model: nn.Module) -> list[Any]:
    """A value that changes with any attribute, hook, tensor or part of any layer, but not with a tensor's contents."""
    # TorchScript keeps its modes and weights out of ``vars``.
    layers = [(layer.training, _outline(vars(layer))) for layer in model.modules()]
    return [*layers, *(parameter.requires_grad for parameter in model.parameters())]


def _outline(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return [(key, _outline(item)) for key, item in value.items()] if value else None
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return id(value)
