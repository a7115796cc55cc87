"""From settings and data to the model and threat model of a run."""

from pathlib import Path

import torch

from art_flat.data.examples import Examples
from art_flat.data.moments import moments
from art_flat.errors import InputError
from art_flat.models.architectures import ARCHITECTURES, Normalized
from art_flat.models.building import Blueprint, library_of, output_width
from art_flat.models.weights import load_into, read_weights, split_normalisation
from art_flat.runs.config import Config
from art_flat.runs.folder import Facts
from art_flat.settings.radii import read_bounds, read_eps


def prepare(
    config: Config,
    x: Examples,
    classes: list[str],
    bounds: tuple[float, float] | None,
    columns: list[str] | None,
    *,
    training: bool = True,
) -> tuple[Normalized, Facts]:
    """Build the model for inputs like ``x``. Unless ``training``, its weights must fit exactly, head and all."""
    shape = x.shape[1:]
    if config.one_logit and len(classes) != 2:
        raise InputError(f"one_logit needs two classes, and the data has {len(classes)}.")
    outputs = 1 if config.one_logit else len(classes)
    mean, spread = (values.tolist() for values in moments(x))
    normalisation = mean, [deviation if deviation > 1e-12 else 1.0 for deviation in spread]
    blueprint = Blueprint(config.model, shape, outputs, config.model_settings)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        net = blueprint.network(pretrained=config.weights == "pretrained")
        if library_of(config.model):
            normalisation = blueprint.published_normalisation(net)
        elif config.weights or (config.model not in ARCHITECTURES and not training):
            # Nothing says what a user's own weights were normalised with, so they get the inputs as they are.
            normalisation = [0.0], [1.0]
        if config.weights and config.weights != "pretrained":
            path = Path(config.weights)
            state, carried = split_normalisation(read_weights(path / "model.pt" if path.is_dir() else path))
            normalisation = carried or normalisation
            if carried is not None:
                blueprint.finish(net, *carried, refit=training)
            load_into(net, state, outputs if training else None, path)
        mean, std = config.mean or normalisation[0], config.std or normalisation[1]
        if shape[0] > 1 and not {len(mean), len(std)} <= {1, shape[0]}:
            raise InputError(f"mean and std need one value, or one for each of the {shape[0]} channels or columns.")
        model = blueprint.finish(net, mean, std, refit=training)
    facts = Facts(
        shape=shape,
        classes=classes,
        outputs=output_width(model, shape),
        eps=read_eps(config.eps, columns, spread, len(shape)),
        bounds=bounds if config.bounds is None else read_bounds(config.bounds, columns),
        columns=columns,
        mean=mean,
        std=std,
        spread=spread,
    )
    return model, facts
