"""A finished run's model, built again from its folder."""

from pathlib import Path

import torch
from torch import nn

from art_flat.errors import InputError
from art_flat.models.building import Blueprint
from art_flat.models.export import load_exported
from art_flat.models.names import canonical_name
from art_flat.models.weights import State, load_into
from art_flat.runs.config import Config
from art_flat.runs.metadata import Metadata
from art_flat.settings.names import OBJECT


def blueprint_for(config: Config, metadata: Metadata, model: str | nn.Module | None = None) -> Blueprint:
    """``model`` is the run's network as an object, or says where its code has moved to."""
    given = model if isinstance(model, nn.Module) else None
    name = OBJECT if isinstance(model, nn.Module) else canonical_name(model) if model else config.model
    filled = () if metadata.encoding is None else metadata.encoding.filled
    return Blueprint(
        name,
        metadata.shape,
        metadata.outputs,
        config.model_settings,
        metadata.framing,
        filled,
        metadata.hub_config,
        given,
    )


def rebuild(
    run: Path, config: Config, metadata: Metadata, state: State, model: str | nn.Module | None, device: str
) -> nn.Module:
    """The model in eval mode. A run of a model object has no code to import, so its export stands in."""
    blueprint = blueprint_for(config, metadata, model)
    if blueprint.name == OBJECT and blueprint.given is None:
        if not (run / "model.pt2").exists():
            raise InputError(f"{run} began with a model object, and has no model.pt2. Pass the network as `model`.")
        built = load_exported(run / "model.pt2", device)
    else:
        with torch.random.fork_rng([]):
            built = blueprint.finish(blueprint.network(), metadata.mean, metadata.std)
    load_into(built, state, None, run / "model.pt")
    return built.eval()
