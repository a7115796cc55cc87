"""From a model's name to a network that takes raw inputs."""

import copy
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from art_flat.core.network import logits_of
from art_flat.errors import InputError, refuse, unknown
from art_flat.models import hub
from art_flat.models.adapters import Adapted
from art_flat.models.architectures import ACTIVATIONS, ARCHITECTURES, Normalized, fit_head
from art_flat.models.names import library_of
from art_flat.models.weights import load_into
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.old_packages import import_timm
from art_flat.runtime.plugins import import_object
from art_flat.settings.framing import Framing
from art_flat.settings.names import OBJECT

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build a model again.

    :param shape: That of one raw input.
    :param framing: How images of another size than its crop are brought to it, inside the model.
    :param filled: A table's numbers that may be missing, as ``Encoding.filled`` gives them.
    :param hub_config: A Hugging Face model's configuration, so that building it needs no network.
    :param given: The user's own object, if ``name`` stands for one. It is copied, never changed.
    """

    name: str
    shape: tuple[int, ...]
    outputs: int
    settings: dict[str, Any] = field(default_factory=dict)
    framing: Framing | None = None
    filled: Sequence[tuple[int, int, float]] = ()
    hub_config: str | None = None
    given: nn.Module | None = None

    @property
    def inner_shape(self) -> tuple[int, ...]:
        """The shape of what the network itself is given."""
        return self.shape if self.framing is None else (self.shape[0], *self.framing.crop)

    def network(self) -> nn.Module:
        """The bare network. A user's own is returned as their factory makes it, whatever its head."""
        library, _, name = self.name.partition(":")
        with self._building():
            if self.name in ARCHITECTURES:
                return self._ours()
            if library == "hf":
                return hub.untrained(name, self.hub_config, self.outputs, self.settings)
            if library == "timm":
                return import_timm().create_model(name, num_classes=self.outputs, **self.settings)
            if library == "torchvision":
                from torchvision.models import get_model

                return get_model(name, num_classes=self.outputs, **self.settings)
            return self._users()

    def pretrained(self) -> tuple[nn.Module, bool]:
        """The network with its library's weights, and whether its head had to be made anew."""
        library, _, name = self.name.partition(":")
        if not library_of(self.name):
            raise InputError("`weights='pretrained'` needs a timm, torchvision or Hugging Face model. Or give a file.")
        with self._building():
            if library == "hf":
                return hub.pretrained(name, self.outputs, self.settings)
            if library == "timm":
                # timm would unpickle a download without restriction if it has no safetensors form.
                with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
                    net = import_timm().create_model(name, pretrained=True, num_classes=self.outputs, **self.settings)
                return net, net.pretrained_cfg.get("num_classes") != self.outputs
            from torchvision.models import get_model_weights

            net, state = self.network(), get_model_weights(name)["DEFAULT"].get_state_dict(weights_only=True)
            return net, load_into(net, state, self.outputs, name) is not None

    def factory_arguments(self, factory: Callable[..., Any]) -> dict[str, Any]:
        offered = {"num_classes": self.outputs, "input_shape": self.inner_shape}
        accepted = inspect.signature(factory).parameters
        return {name: value for name, value in offered.items() if name in accepted} | self.settings

    def published_normalisation(self, net: nn.Module) -> tuple[list[float], list[float]]:
        """What the weights of timm or torchvision were trained with."""
        published = getattr(net, "pretrained_cfg", {})
        return (list(published["mean"]), list(published["std"])) if "mean" in published else _IMAGENET

    def adaptations(self, net: nn.Module) -> dict[str, Any]:
        """The keywords of ``Adapted`` that this model needs."""
        needs = {"filled": list(self.filled), "keywords": hub.forward_keywords(net, self.inner_shape[1:])}
        if self.framing is not None and self.shape != self.inner_shape:
            axes = zip(self.shape[1:], self.framing.resized(*self.shape[1:]), self.framing.crop, strict=True)
            needs["axes"] = [(*axis, self.framing.filter) for axis in axes]
        return {name: value for name, value in needs.items() if value}

    def wrap(self, net: nn.Module, mean: list[float], std: list[float]) -> Normalized:
        """The network as a model from raw inputs to logits."""
        if not (needs := self.adaptations(net)):
            model = Normalized(net, mean, std, len(self.shape))
            if isinstance(outputs := _trial(model, self.shape, self.name), Tensor) and outputs.ndim <= 2:
                return model
        return Adapted(net, mean, std, self.shape, **needs)

    def fit_head(self, model: Normalized) -> bool:
        """Give the network a head of the right size; return whether it needed a new one."""
        width = output_width(model, self.shape, self.name)
        if width == self.outputs or {width, self.outputs} == {1, 2}:
            return False
        if not fit_head(model.net, width, self.outputs):
            raise InputError(f"{self.name} gives {width} outputs, but the data has {max(self.outputs, 2)} classes.")
        return True

    def finish(self, net: nn.Module, mean: list[float], std: list[float]) -> Normalized:
        """``wrap``, with a head of the right size."""
        self.fit_head(model := self.wrap(net, mean, std))
        return model

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Users' factories and model hubs may raise anything.
            raise InputError(f"Building {self.name} failed with {type(error).__name__}: {error}") from error

    def _ours(self) -> nn.Module:
        if self.name != "mlp" and len(self.shape) != 3:
            raise InputError(f"{self.name} is for images, and these inputs have shape {self.shape}. Use the mlp model.")
        make = ARCHITECTURES[self.name]
        known = list(inspect.signature(make).parameters)[2:]
        refuse(unknown(f"{self.name} setting", name, known) for name in self.settings if name not in known)
        if self.settings.get("activation", "relu") not in ACTIVATIONS:
            raise InputError(unknown("activation", self.settings["activation"], ACTIVATIONS))
        return make(self.inner_shape, self.outputs, **self.settings)

    def _users(self) -> nn.Module:
        if self.name == OBJECT:
            if self.given is None:
                raise InputError("This run began with a model object. Pass it again as `model`.")
            net = copy.deepcopy(_unwrapped(self.given)).cpu()
            return net if net.training else net.train()
        factory = import_object(self.name)
        net = copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory(**self.factory_arguments(factory))
        if not isinstance(net, nn.Module):
            raise InputError(f"{self.name} must return a torch.nn.Module, not {type(net).__name__}.")
        return net.cpu()


def _unwrapped(net: nn.Module) -> nn.Module:
    """The user's own class, from behind ``torch.compile`` and the parallel wrappers."""
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(net.module)
    inner = dict(net.named_children()).get("_orig_mod")
    return net if inner is None else _unwrapped(inner)


def _trial(model: nn.Module, shape: tuple[int, ...], name: str, read: Callable[[Any], Any] = lambda out: out) -> Any:
    try:
        with modes_kept(model), torch.no_grad():
            return read(model.eval()(torch.zeros(2, *shape, device=next(model.buffers()).device)))
    except (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError) as error:
        hint = " `input_size` scales images for the network." if len(shape) == 3 else ""
        hint += " A table's gaps and categories add inputs, and its ids are left out." if len(shape) == 1 else ""
        raise InputError(f"{name} does not turn inputs of shape {shape} into logits: {error}.{hint}") from error


def output_width(model: nn.Module, shape: tuple[int, ...], name: str = "The model") -> int:
    return int(_trial(model, shape, name, lambda outputs: logits_of(outputs, 2).shape[1]))
