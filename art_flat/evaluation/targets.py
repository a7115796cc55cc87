"""The model under evaluation, from any of the forms in which a caller may hold it."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.data.examples import Examples
from art_flat.errors import Caveat, InputError, brief, refuse
from art_flat.evaluation.caveats import POSTPROCESSING
from art_flat.interop import classifier as adapter
from art_flat.interop.agreement import disagreements
from art_flat.interop.modules import network_around
from art_flat.models.export import load_exported
from art_flat.runtime.hardware import Hardware

type Model = PyTorchClassifier | nn.Module | str | Path


@dataclass(frozen=True)
class Target:
    net: Network
    shape: tuple[int, ...]
    bounds: Any
    channels_first: bool
    classifier: PyTorchClassifier | None = None

    @property
    def classes(self) -> int:
        return self.net.loss.classes

    @property
    def summary(self) -> str:
        """Text that changes with the layers or the preprocessing, which the weights alone do not tell."""
        if self.classifier is None:
            return brief([type(layer).__name__ for layer in self.net.modules])
        return brief((adapter.layer_summary(self.classifier), adapter.preprocessing_summary(self.classifier)))

    @property
    def caveats(self) -> list[Caveat]:
        if self.classifier is None or not self.classifier.postprocessing_defences:
            return []
        ignored = "The classifier's postprocessing defences were left out: the attacks and accuracies use raw outputs."
        return [Caveat(POSTPROCESSING, ignored)]

    def trial(self, x: Tensor) -> int:
        """Try the model, and return how many inputs like ``x`` to attack at once.

        A classifier that serves other answers than the ones that would be measured is refused.
        """
        maps = {1}
        with ExitStack() as hooks:
            for layer in self.net.modules:
                if isinstance(layer, nn.Conv2d):
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, out: maps.add(out[0].numel())))
            if self.classifier is None:
                self.net.trial(x)
            else:
                refuse(disagreements(self.classifier, self.net, x))
        return self.net.hardware.attack_batch_size(x[0].numel(), max(maps))


def target_of(model: Model, x: Examples, clip_values: Any) -> Target:
    if isinstance(model, str | Path):
        model = load_exported(Path(model), Hardware.named().device)
    if isinstance(model, nn.Module):
        return _plain_module(model, x, clip_values)
    net = adapter.network_of(model)
    if clip_values is not None:
        raise InputError("An ART classifier has its own `clip_values`. Set them there.")
    return Target(net, tuple(model.input_shape), model.clip_values, model.channels_first, model)


def _plain_module(model: nn.Module, x: Examples, bounds: Any) -> Target:
    """The module stays on its device. Its outputs on a few inputs tell how many classes there are."""
    if not len(x):
        raise InputError("There are no examples.")
    shape, (smallest, largest) = x.shape[1:], x.extremes
    if bounds is None and len(shape) == 3 and smallest.min() >= 0 and largest.max() <= 1:
        bounds = (0.0, 1.0)
    if bounds is not None and not (hasattr(bounds, "__len__") and len(bounds) == 2):
        raise InputError(f"`clip_values` must be a pair, the lowest and the highest input, not {brief(bounds)}.")
    net = network_around(model, torch.from_numpy(x[:2]))
    return Target(net, shape, bounds, channels_first=shape[0] <= shape[-1])
