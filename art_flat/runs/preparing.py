"""From settings and data to the model, the threat model and the test examples of a run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from art_flat.data.classes import class_places
from art_flat.data.examples import Examples
from art_flat.data.loading import read_source
from art_flat.data.overlap import HeldOut, trained_on
from art_flat.data.reading import Split
from art_flat.data.splits import Data
from art_flat.errors import Caveat, InputError
from art_flat.models.architectures import Normalized
from art_flat.runs.config import Config
from art_flat.runs.held_out import own_test, read_trained_on, split_digest, whole_or_test
from art_flat.runs.metadata import Metadata
from art_flat.runs.origin import Origin, origin_of
from art_flat.runs.sources import NO_OBJECTS, Objects, encoding_of, read_source_for, reading_for
from art_flat.runs.starting import starting_model
from art_flat.settings.names import listed
from art_flat.settings.radii import Limits, Radius, read_bounds, read_eps


@dataclass(frozen=True)
class Ready:
    """A model with its threat model, and the examples to evaluate it on."""

    model: Normalized
    metadata: Metadata
    test: HeldOut

    @property
    def caveats(self) -> list[Caveat]:
        return self.test.caveats


@dataclass(frozen=True)
class Prepared(Ready):
    data: Data
    """Its labels count along the model's outputs."""
    extra: Split | None
    trained_on: np.ndarray
    from_weights: bool
    new_head: bool
    """Whether the starting weights have no head for these classes, so that measuring them would mean nothing yet."""


def prepare_run(config: Config, data: Data, objects: Objects = NO_OBJECTS, earlier: Metadata | None = None) -> Prepared:
    """Everything that training needs. ``earlier`` is the metadata of the same run, if it has begun."""
    origin = origin_of(config)
    # Format 1 never reordered classes.
    settled = config.model_copy(update={"classes": data.classes}) if config.format == 1 else config
    start = starting_model(settled, origin, objects.model, data.train, data.classes, data.encoding, training=True)
    if earlier is not None and earlier.classes != start.metadata.classes:
        raise InputError(f"The run began with the classes {listed(earlier.classes)}. Restore its data and weights.")
    data = data.with_classes(start.metadata.classes, start.places)
    if data.classes != [str(index) for index in range(len(data.classes))]:
        note = f"The classes, in the order of the model's outputs, are: {listed(data.classes)}."
        data = replace(data, notes=[*data.notes, note])
    known = {"train_examples": len(data.train.y), "test_sha256": split_digest(data.test), "bounds": data.bounds}
    metadata = _with_threat(config, start.metadata.model_copy(update=known), data.train.x)
    extra = _extra_data(config, metadata)
    seen = [trained_on(data), _inherited(origin), None if extra is None else extra.x.fingerprints]
    fingerprints = np.unique(np.concatenate([part for part in seen if part is not None]))
    test = own_test(data, fingerprints)
    test.caveats.extend([*start.caveats, *threat_caveats(metadata.eps, metadata)])
    return Prepared(start.model, metadata, test, data, extra, fingerprints, start.from_weights, start.new_head)


def prepare_evaluation(config: Config, objects: Objects = NO_OBJECTS) -> Ready:
    """For weights or a model object that are measured as they are."""
    origin, raw = origin_of(config), read_source_for(config, objects).encoded()
    start = starting_model(config, origin, objects.model, raw.train, raw.classes, raw.encoding, training=False)
    metadata = _with_threat(config, start.metadata.model_copy(update={"bounds": raw.bounds}), raw.train.x)
    test = whole_or_test(raw.changed(lambda split: Split(split.x, np.array(start.places)[split.y])), _inherited(origin))
    test.caveats.extend(threat_caveats(metadata.eps, metadata))
    return Ready(start.model.eval(), metadata, test)


def radius_for(spec: Any, metadata: Metadata) -> Radius:
    """A radius as the user typed it, for this run's inputs."""
    return read_eps(spec, encoding_of(metadata), metadata.spread, len(metadata.shape))


def bounds_for(config: Config, metadata: Metadata) -> Any:
    """The bounds that were asked for, or else the data's own. A category's inputs always stay within 0..1."""
    encoding = encoding_of(metadata)
    if config.bounds is not None:
        return read_bounds(config.bounds, encoding)
    has_categories = encoding is not None and any(column.categories for column in encoding.columns)
    return read_bounds(":", encoding) if has_categories and metadata.bounds is None else metadata.bounds


def threat_caveats(radius: Radius, metadata: Metadata) -> Iterator[Caveat]:
    """What a table's threat model leaves out, or allows beyond real rows."""
    if metadata.encoding is None:
        return
    reach = np.maximum(radius.down, radius.up) if isinstance(radius, Limits) else radius
    moves = np.broadcast_to(reach, metadata.shape) > 0
    discrete = [(column, moves[span].any()) for column, span in metadata.encoding.spans() if column.discrete]
    if fixed := [column.name for column, moved in discrete if not moved]:
        yield Caveat("fixed-columns", f"These categories and flags stay fixed, and were not attacked: {listed(fixed)}.")
    if loose := [column.name for column, moved in discrete if moved and column.categories]:
        message = f"An attack may give a row several values of {listed(loose)}, or none, which a real row cannot have."
        yield Caveat("fixed-columns", message)


def _with_threat(config: Config, metadata: Metadata, x: Examples) -> Metadata:
    radius = radius_for(config.eps, metadata)
    if isinstance(radius, Limits) and np.any(radius.whole):
        fractional = np.any([(chunk != chunk.round()).any(0).numpy() for chunk in map(x.decode, x.chunks())], axis=0)
        if len(columns := np.flatnonzero(fractional & radius.whole)):
            names = listed(metadata.columns[index] if metadata.columns else index for index in columns)
            raise InputError(f"`eps` limits {names} to whole numbers, but the data has fractions there.")
    return metadata.model_copy(update={"eps": radius, "bounds": bounds_for(config, metadata)})


def _inherited(origin: Origin) -> np.ndarray | None:
    return None if origin.run is None else read_trained_on(origin.run.path)


def _extra_data(config: Config, metadata: Metadata) -> Split | None:
    if config.extra_data is None:
        return None
    raw = read_source(config.extra_data, replace(reading_for(config, metadata), image_dir=None)).encoded()
    x, y = raw.train
    if x.shape[1:] != metadata.shape:
        raise InputError(f"`extra_data` has inputs of shape {x.shape[1:]}, and the training data {metadata.shape}.")
    return Split(x, np.array(class_places(raw.classes, metadata.classes))[y])
