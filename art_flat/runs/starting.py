"""The model that a run starts from, with its weights, its normalisation and the order of its classes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from art_flat.data.classes import class_places
from art_flat.data.moments import moments
from art_flat.data.reading import Split
from art_flat.errors import Caveat, InputError
from art_flat.models import hub
from art_flat.models.architectures import Normalized
from art_flat.models.building import Blueprint, output_width
from art_flat.models.names import library_of
from art_flat.models.weights import load_into, read_checkpoint, split_normalisation
from art_flat.runs.class_order import names_agree, try_classes
from art_flat.runs.config import Config
from art_flat.runs.metadata import Metadata
from art_flat.runs.origin import Origin
from art_flat.settings.encoding import Encoding
from art_flat.settings.names import OBJECT, listed

Normalisation = tuple[list[float], list[float]]


@dataclass(frozen=True)
class Start:
    model: Normalized
    metadata: Metadata
    """Without the threat model and the splits."""
    places: list[int]
    """The output for each of the data's classes."""
    from_weights: bool
    new_head: bool
    caveats: list[Caveat]


def starting_model(
    config: Config,
    origin: Origin,
    given: nn.Module | None,
    examples: Split,
    classes: list[str],
    encoding: Encoding | None,
    *,
    training: bool,
) -> Start:
    """Build the model for inputs like these. Unless ``training``, its weights must fit as they are, head and all."""
    shape = examples.x.shape[1:]
    if origin.framing is not None and len(shape) != 3:
        raise InputError(f"{config.model} is set up for images, and these inputs have shape {shape}.")
    state, saved_classes = (None, None) if origin.file is None else read_checkpoint(origin.file)
    known = origin.classes or saved_classes
    other_classes = known is not None and not config.classes and not names_agree(classes, known, subset=not training)
    order = config.classes or (known if known and not other_classes and _says_more(known, classes) else classes)
    if len(set(config.classes or ())) < len(config.classes or ()):
        raise InputError("`classes` names a class twice.")
    if config.one_logit and len(order) != 2:
        raise InputError(f"`one_logit` needs two classes, and the data has {len(order)}.")
    places = class_places(classes, order)
    hub_config = None if origin.metadata is None else origin.metadata.hub_config
    filled = () if encoding is None else encoding.filled
    outputs = 1 if config.one_logit else len(order)
    blueprint = Blueprint(
        config.model, shape, outputs, config.model_settings, origin.framing, filled, hub_config, given
    )
    from_weights = bool(config.weights or origin.hub_source) or config.model == OBJECT or not training
    mean, spread = (values.tolist() for values in moments(examples.x))
    # Nothing says what a user's own weights were normalised with, so they get the inputs as they are.
    usual = ([0.0], [1.0]) if from_weights else (mean, _divisors(spread, encoding))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        model, (mean, std), new_head = _build(blueprint, config, origin, state, usual)
    caveats: list[Caveat] = []
    if from_weights and not new_head and not config.classes and order is classes:
        # Weights that do not name these classes are tried on some examples.
        places, knows_them = try_classes(model, examples, len(classes))
        order, new_head = [classes[index] for index in np.argsort(places)], other_classes and not knows_them
        caveats += [_reordered(order, classes, training)] if order != classes else []
    new_head = from_weights and new_head
    if new_head and not training:
        theirs = f" They are for {listed(known, 5)}." if known else ""
        raise InputError(
            f"The weights have no head for these {len(classes)} classes, and a new one would only guess.{theirs} "
            "Train one with `fit`; or, if the data has some of their classes, name them all in `classes`."
        )
    metadata = Metadata(
        shape=shape,
        classes=order,
        outputs=output_width(model, shape),
        eps=0.0,
        columns=None if encoding is None else encoding.features,
        encoding=None if config.format == 1 else encoding,
        mean=mean,
        std=std,
        spread=spread,
        framing=origin.framing,
        white_level=None if config.format == 1 else getattr(examples.x.store, "white_level", None),
        hub_config=hub.saved_config(model.net) if library_of(config.model) == "hf" else None,
    )
    return Start(model, metadata, places, from_weights, new_head, caveats)


def _says_more(known: list[str], classes: list[str]) -> bool:
    """Weights that only number their classes leave the data's names as they are."""
    return not all(map(str.isdecimal, known)) or all(map(str.isdecimal, classes))


def _divisors(spread: list[float], encoding: Encoding | None) -> list[float]:
    """Dividing a rare category's input by its deviation would make it the loudest of all."""
    divisors = [deviation if deviation > 1e-12 else 1.0 for deviation in spread]
    for column, span in () if encoding is None else encoding.spans():
        first = span.start + (column.categories is None)
        divisors[first : span.stop] = [1.0] * (span.stop - first)
    return divisors


def _build(
    blueprint: Blueprint, config: Config, origin: Origin, state: dict[str, torch.Tensor] | None, usual: Normalisation
) -> tuple[Normalized, Normalisation, bool]:
    """The model, its normalisation, and whether its head is new."""
    if origin.hub_source is not None:
        net, new_head = replace(blueprint, name=f"hf:{origin.hub_source}").pretrained()
    else:
        net, new_head = blueprint.pretrained() if config.weights == "pretrained" else (blueprint.network(), False)
    if library_of(config.model) in ("timm", "torchvision"):
        usual = blueprint.published_normalisation(net)
    bare, carried = (None, None) if state is None else split_normalisation(state, net)
    usual = carried or origin.normalisation or usual
    mean, std = config.mean or usual[0], config.std or usual[1]
    if (channels := blueprint.shape[0]) > 1 and not {len(mean), len(std)} <= {1, channels}:
        raise InputError(f"`mean` and `std` need one value, or one for each of the {channels} channels or columns.")
    model = blueprint.wrap(net, mean, std)
    if bare is not None:
        if carried is not None or origin.run is not None:
            blueprint.fit_head(model)  # That run may have replaced the head that the factory makes.
        saved_width = load_into(net, bare, blueprint.outputs, origin.file)
        if (saved_width, blueprint.outputs) == (1, 2) and config.format > 1:
            return _build(replace(blueprint, outputs=1), config, origin, state, usual)
        new_head = saved_width is not None
    return model, (mean, std), blueprint.fit_head(model) or new_head


def _reordered(order: list[str], classes: list[str], training: bool) -> Caveat:
    finding = f"The weights answer as if their classes were in the order {','.join(order)}"
    if not training:
        # Reordering here could pass a model that is served with its classes mixed up.
        raise InputError(f"{finding}, not {listed(classes)}. Set `classes` to the order that they are served with.")
    return Caveat("class-order", f"{finding}, so the run keeps that order. `classes` sets another.")
