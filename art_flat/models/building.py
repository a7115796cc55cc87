"""From a model's name to a network that takes raw inputs."""

import copy
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from art_flat.errors import InputError, refuse, unknown
from art_flat.models.architectures import ACTIVATIONS, ARCHITECTURES, Normalized, fit_head
from art_flat.models.weights import load_into
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.plugins import anchored, import_object

LIBRARIES = ("torchvision", "timm")
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_SPELLINGS = {
    "smallcnn": "cnn",
    "wideresnet2810": "wrn-28-10",
    **{name.replace("-", ""): name for name in ARCHITECTURES},
}


def canonical_name(name: str) -> str:
    """One of ours, ``torchvision:NAME``, ``timm:NAME``, ``module:factory`` or ``/path/file.py:factory``."""
    library, _, rest = name.replace("/", ":", 1).partition(":")
    if library in LIBRARIES and ":" not in rest:
        return f"{library}:{rest}"
    if ":" in name:
        return anchored(name)
    if (ours := _SPELLINGS.get(name.lower().replace("-", "").replace("_", ""))) is not None:
        return ours
    import timm
    import torchvision

    if name in torchvision.models.list_models(torchvision.models):
        return f"torchvision:{name}"
    if timm.is_model(name):
        return f"timm:{name}"
    raise InputError(unknown("model", name, [*ARCHITECTURES, "torchvision:NAME", "timm:NAME", "file.py:factory"]))


def library_of(name: str) -> str | None:
    return library if (library := name.partition(":")[0]) in LIBRARIES else None


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build a model again."""

    name: str
    shape: tuple[int, ...]
    outputs: int
    settings: dict[str, Any] = field(default_factory=dict)

    def network(self, *, pretrained: bool = False) -> nn.Module:
        """The bare network. A user's own is returned as their factory makes it, whatever its head."""
        if pretrained and not library_of(self.name):
            raise InputError(
                "weights='pretrained' needs a timm:NAME or torchvision:NAME model. Or give a weights file."
            )
        try:
            if self.name in ARCHITECTURES:
                return self._ours()
            return self._from_library(pretrained) if library_of(self.name) else self._from_factory()
        except InputError:
            raise
        except Exception as error:  # Users' factories and model hubs may raise anything.
            raise InputError(f"Building {self.name} failed with {type(error).__name__}: {error}") from error

    def factory_arguments(self, factory: Callable[..., Any]) -> dict[str, Any]:
        offered = {"num_classes": self.outputs, "input_shape": self.shape}
        accepted = inspect.signature(factory).parameters
        return {name: value for name, value in offered.items() if name in accepted} | self.settings

    def published_normalisation(self, net: nn.Module) -> tuple[list[float], list[float]]:
        """What a library's weights were trained with."""
        published = getattr(net, "pretrained_cfg", {})
        return (list(published["mean"]), list(published["std"])) if "mean" in published else _IMAGENET

    def finish(self, net: nn.Module, mean: list[float], std: list[float], *, refit: bool = True) -> Normalized:
        """Put the normalisation in front, and give the network a head of the right size."""
        model = Normalized(net, mean, std, len(self.shape))
        width = output_width(model, self.shape, self.name)
        if (
            width != self.outputs
            and {width, self.outputs} != {1, 2}
            and not (refit and fit_head(net, width, self.outputs))
        ):
            raise InputError(f"{self.name} gives {width} outputs, but the data has {max(self.outputs, 2)} classes.")
        return model

    def _ours(self) -> nn.Module:
        if self.name != "mlp" and len(self.shape) != 3:
            raise InputError(f"{self.name} is for images, and these inputs have shape {self.shape}. Use the mlp model.")
        make = ARCHITECTURES[self.name]
        known = list(inspect.signature(make).parameters)[2:]
        refuse(unknown(f"{self.name} setting", name, known) for name in self.settings if name not in known)
        if self.settings.get("activation", "relu") not in ACTIVATIONS:
            raise InputError(unknown("activation", self.settings["activation"], ACTIVATIONS))
        return make(self.shape, self.outputs, **self.settings)

    def _from_library(self, pretrained: bool) -> nn.Module:
        library, _, name = self.name.partition(":")
        if library == "timm":
            import timm

            # timm would unpickle a download without restriction if it has no safetensors form.
            with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
                return timm.create_model(name, pretrained=pretrained, num_classes=self.outputs, **self.settings)
        from torchvision.models import get_model, get_model_weights

        net = get_model(name, num_classes=self.outputs, **self.settings)
        if pretrained:
            load_into(net, get_model_weights(name)["DEFAULT"].get_state_dict(weights_only=True), self.outputs, name)
        return net

    def _from_factory(self) -> nn.Module:
        factory = import_object(self.name)
        net = copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory(**self.factory_arguments(factory))
        if not isinstance(net, nn.Module):
            raise InputError(f"{self.name} must return a torch.nn.Module, not {type(net).__name__}.")
        return net.cpu()


def output_width(model: nn.Module, shape: tuple[int, ...], name: str = "The model") -> int:
    try:
        with modes_kept(model), torch.no_grad():
            outputs = model.eval()(torch.zeros(2, *shape, device=next(model.buffers()).device))
        return 1 if outputs.ndim == 1 else int(outputs.shape[1])
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError) as error:
        hint = " --image-size sets the size of a folder's images." if len(shape) == 3 else ""
        raise InputError(f"{name} does not turn inputs of shape {shape} into logits: {error}.{hint}") from error
