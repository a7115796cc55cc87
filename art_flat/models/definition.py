"""Source files that build a run's model without art-flat."""

import inspect
from pathlib import Path

from art_flat.models import architectures
from art_flat.models.building import Blueprint, library_of, output_width
from art_flat.runtime.plugins import import_object

_PUBLISHED_NAMES = {"resnet18": "ResNet-18", "preactresnet18": "PreActResNet-18", "cnn": "Small CNN", "mlp": "MLP"}


def architecture_name(blueprint: Blueprint) -> str:
    """As RobustBench's entries write it."""
    settings = blueprint.settings
    if blueprint.name == "wrn-28-10":
        return f"WideResNet-{settings.get('depth', 28)}-{settings.get('widen', 10)}"
    name = _PUBLISHED_NAMES.get(blueprint.name, blueprint.name.rpartition(":")[2])
    return f"{name} (width {settings['width']})" if "ResNet" in name and settings.get("width", 64) != 64 else name


def definition(blueprint: Blueprint, mean: list[float], std: list[float], module: str) -> dict[str, str]:
    """File names and their text. ``module``'s ``build()`` returns the model, ready for its weights."""
    source, _, name = blueprint.name.rpartition(":")
    files, outputs, settings = {}, blueprint.outputs, blueprint.settings
    if blueprint.name in architectures.ARCHITECTURES:
        lines = [f"net = ARCHITECTURES[{name!r}]({blueprint.shape!r}, {outputs}, **{settings!r})"]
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
        width = output_width(architectures.Normalized(blueprint.network(), mean, std, 3), blueprint.shape)
        lines += [f"fit_head(net, {width}, {outputs})"] if width != outputs else []
    lines.append(f"return Normalized(net, {mean!r}, {std!r}, {len(blueprint.shape)})")
    body = "".join(f"    {line}\n" for line in lines)
    files[f"{module}.py"] = f"{inspect.getsource(architectures)}\n\ndef build() -> nn.Module:\n{body}"
    return files
