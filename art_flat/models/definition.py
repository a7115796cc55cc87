"""Source files that build a run's model without art-flat."""

import inspect
from pathlib import Path

import torch

from art_flat.core.network import logits_of
from art_flat.errors import InputError
from art_flat.models import architectures
from art_flat.models.adapters import Adapted, resampling
from art_flat.models.building import Blueprint, output_width
from art_flat.models.names import library_of
from art_flat.runtime.plugins import import_object
from art_flat.settings.names import OBJECT

_PUBLISHED_NAMES = {"resnet18": "ResNet-18", "preactresnet18": "PreActResNet-18", "cnn": "Small CNN", "mlp": "MLP"}


def architecture_name(blueprint: Blueprint) -> str:
    """As RobustBench's entries write it."""
    settings = blueprint.settings
    if blueprint.name == "wrn-28-10":
        return f"WideResNet-{settings.get('depth', 28)}-{settings.get('widen', 10)}"
    name = _PUBLISHED_NAMES.get(blueprint.name, blueprint.name.rpartition(":")[2].rpartition("/")[2])
    return f"{name} (width {settings['width']})" if "ResNet" in name and settings.get("width", 64) != 64 else name


def definition(blueprint: Blueprint, mean: list[float], std: list[float], module: str) -> dict[str, str]:
    """File names and their text. ``module``'s ``build()`` returns the model, ready for its weights."""
    if blueprint.name == OBJECT:
        raise InputError("This run began with a model object, whose code it does not have. Train from file.py:factory.")
    source, _, name = blueprint.name.rpartition(":")
    with torch.random.fork_rng([]):
        model = blueprint.wrap(blueprint.network(), mean, std)
    files, outputs, settings = {}, blueprint.outputs, blueprint.settings
    if blueprint.name in architectures.ARCHITECTURES:
        lines = [f"net = ARCHITECTURES[{name!r}]({blueprint.inner_shape!r}, {outputs}, **{settings!r})"]
    elif library_of(blueprint.name) == "hf":
        config = f"transformers.AutoConfig.for_model(**json.loads({blueprint.hub_config!r}))"
        lines = ["import json\n", "import transformers\n", f"config = {config}"]
        lines.append("net = transformers.AutoModelForImageClassification.from_config(config).float()")
    elif library_of(blueprint.name):
        create = "timm.create_model" if source == "timm" else "torchvision.models.get_model"
        lines = [f"import {source}\n", f"net = {create}({name!r}, num_classes={outputs}, **{settings!r})"]
    else:
        if source.endswith(".py"):
            files[f"{module}_network.py"] = Path(source).read_text("utf-8")
            source = f"{module}_network"
        factory = import_object(blueprint.name)
        is_model = hasattr(factory, "state_dict") and not isinstance(factory, type)
        call = "" if is_model else f"(**{blueprint.factory_arguments(factory)!r})"
        lines = [f"from {source} import {name}\n", f"net = {name}{call}"]
        width = output_width(model, blueprint.shape)
        lines += [f"fit_head(net, {width}, {outputs})"] if width != outputs else []
    helpers = [inspect.getsource(architectures)]
    if isinstance(model, Adapted):
        helpers += ["from collections.abc import Mapping\nfrom typing import Any\n"]
        helpers += [inspect.getsource(logits_of), inspect.getsource(resampling), inspect.getsource(Adapted)]
        lines.append(
            f"return Adapted(net, {mean!r}, {std!r}, {blueprint.shape!r}, **{blueprint.adaptations(model.net)!r})"
        )
    else:
        lines.append(f"return Normalized(net, {mean!r}, {std!r}, {len(blueprint.shape)})")
    body = "".join(f"    {line}\n" for line in lines)
    files[f"{module}.py"] = "\n\n".join([*helpers, f"def build() -> nn.Module:\n{body}"])
    return files
