"""Adversarial training as a loss, for a training loop that stays the user's."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from art_flat.engine.callbacks import Record
from art_flat.engine.updates import Updater
from art_flat.errors import Caveat, InputError
from art_flat.interop.modules import LossFunction
from art_flat.methods import Method
from art_flat.overfitting.guard import caveats_in
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.weights import cloned
from art_flat.settings.arguments import Bounds, Radius
from art_flat.settings.declaration import spelt_out
from art_flat.settings.training import LossSettings, OwnLoopKeywords
from art_flat.training.choosing import method_and_settings
from art_flat.training.own_loop import OwnLoop

_FORMAT = 1


class AdversarialLoss(nn.Module):
    """Call it with a batch ``(x, y)``, and backpropagate the loss that it returns.

    It attacks the batch, ramps the radius and guards the run, with the code that the trainers use. Without gradients,
    as in validation, a call gives the loss at the full radius and counts no step.

    :param model: Takes raw inputs and gives logits. Under ``DistributedDataParallel``, pass the wrapper.
    :param method: A name, whose settings may follow as keywords, or a ``Method``. It must make one update a batch.
    :param eps: The radius, in the units of the raw inputs.
    :param clip_values: The lowest and the highest valid input, or None for no bounds.
    :param loss: The loss of the logits; by default cross-entropy.
    :param optimizer: Lets the guard roll a collapse back. It may also be assigned later, as ``.optimizer``.
    """

    model: nn.Module

    @spelt_out
    def __init__(
        self,
        model: nn.Module,
        method: str | Method = "flat",
        *,
        eps: Radius,
        clip_values: Bounds | None = (0.0, 1.0),
        loss: LossFunction | None = None,
        optimizer: Optimizer | None = None,
        **settings: Unpack[OwnLoopKeywords],
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"`model` must be a torch module, not {type(model).__name__}.")
        if not isinstance(method, str | Method):
            raise InputError(f"`method` must be a name or a Method, not {type(method).__name__}.")
        if any(isinstance(layer, DistributedDataParallel) for layer in list(model.modules())[1:]):
            raise InputError("Pass the DistributedDataParallel wrapper itself, with any other wrapper inside it.")
        keywords = {**settings, "eps": eps, "clip_values": clip_values}
        self.method, self.options = method_and_settings(method, keywords, LossSettings)
        if self.method.updates() > 1:
            name = type(self.method).__name__
            raise InputError(f"{name} makes several updates a batch, which a loss cannot. Use FastAdversarialTrainer.")
        # Not as submodules, whose weights would join this module's state.
        vars(self).update(model=model, _loss=loss)
        self.optimizer = optimizer
        self.signals: dict[str, Tensor] = {}
        """The latest batch's free signals, such as ``accuracy`` under attack."""
        self._loop: OwnLoop | None = None
        self._loaded: dict[str, Any] | None = None

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or not isinstance(y, Tensor) or len(x) != len(y) or not len(x):
            raise InputError("An AdversarialLoss takes two tensors of one length: the inputs, and their labels.")
        training = torch.is_grad_enabled()
        kind = next(self.model.parameters(), x).device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        with plain_torch():
            if not training:  # Tensors made in inference mode cannot be attacked.
                x, y = x.clone(), y.clone()
            loop = self._loop_for(x, y)
            if not training:
                return loop.measure(*loop.canonical(x, y), autocast)
            loss, self.signals = loop.train(*loop.canonical(x, y), autocast)
            return loss

    @plain_torch()
    def finish(self) -> list[Caveat]:
        """Call it after the last update, for the guard's final check. Returns what the guard has warned of.

        Earlier weights are brought back if they are clearly more robust.
        """
        if self._loop is None or not self._loop.calls:
            raise InputError("There is nothing to check: this AdversarialLoss has not trained on a batch yet.")
        self._loop.finish()
        return caveats_in([self._loop.session.notes])

    @property
    def events(self) -> list[Record]:
        """What the guard has done, each with its ``step``, ``kind`` and ``message``."""
        return [] if self._loop is None else self._loop.session.notes["events"]

    @property
    def probes(self) -> list[Record]:
        """What the guard has measured, each with its ``step`` and ``clean``, ``fgsm`` and ``pgd`` accuracy."""
        return [] if self._loop is None else self._loop.session.notes["probes"]

    @property
    def stopped(self) -> bool:
        """Whether the guard asks the loop to end: the run has diverged, or collapsed under ``guard="stop"``."""
        return self._loop is not None and self._loop.session.stopped

    def get_extra_state(self) -> dict[str, Any]:
        return {"format": _FORMAT, "loop": self._loaded if self._loop is None else self._loop.state_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise InputError("This state was saved by a newer art-flat. Upgrade to load it.")
        self._loop, self._loaded = None, cloned(state["loop"])

    def _loop_for(self, x: Tensor, y: Tensor) -> OwnLoop:
        if self._loop is not None and next(self.model.parameters(), x).device != self._loop.net.device:
            self.set_extra_state(self.get_extra_state())
        if self._loop is None:
            loop = OwnLoop(self.model, self.method, vars(self)["_loss"], self.options, x, y)
            if self._loaded is not None:
                loop.load_state_dict(self._loaded)
            self._loop, self._loaded = loop, None
        session = self._loop.session
        if self.optimizer is not None and (session.updater is None or session.updater.optimizer is not self.optimizer):
            session.updater = Updater(self.optimizer, session.net.device, clip_norm=None)
        return self._loop
