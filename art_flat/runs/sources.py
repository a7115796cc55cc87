"""Reading a run's data as its settings, its starting weights and its own record demand."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from art_flat.data.loading import read_source
from art_flat.data.reading import RawData, Reading
from art_flat.data.splits import Data, complete
from art_flat.errors import InputError
from art_flat.models.architectures import ARCHITECTURES
from art_flat.runs.config import Config
from art_flat.runs.metadata import Metadata
from art_flat.runs.origin import origin_of
from art_flat.settings.declaration import declared
from art_flat.settings.encoding import Encoding
from art_flat.settings.names import OBJECT
from art_flat.settings.run import DataKeywords


@dataclass(frozen=True)
class Objects:
    """The model and the data, where they were passed as Python objects, which settings cannot hold."""

    model: nn.Module | None = None
    data: Any = None


NO_OBJECTS = Objects()


def split_objects(settings: dict[str, Any]) -> tuple[dict[str, Any], Objects]:
    """Settings with a placeholder for each object, and those objects."""
    given = {name: settings.get(name) for name in ("model", "data")}
    objects = {name: v for name, v in given.items() if not isinstance(v, str | None) and not hasattr(v, "__fspath__")}
    if "model" in objects and not isinstance(objects["model"], nn.Module):
        raise InputError(f"`model` must be a name or a torch.nn.Module, not {type(objects['model']).__name__}.")
    return settings | dict.fromkeys(objects, OBJECT), Objects(**objects)


def encoding_of(metadata: Metadata) -> Encoding | None:
    """A run's encoding of its table. Format 1 has only the names of columns, which are all numbers."""
    return metadata.encoding or (Encoding.plain(metadata.columns) if metadata.columns else None)


def reading_for(config: Config, earlier: Metadata | None = None) -> Reading:
    """With ``earlier``, files give the same inputs that they gave that run."""
    reading = Reading(
        **{name: getattr(config, name) for name in declared(DataKeywords)},
        usual_side=64 if config.model in ARCHITECTURES else 224,
        as_given=config.model == OBJECT and config.data == OBJECT,
        format_1=config.format == 1,
    )
    if earlier is None:
        origin = origin_of(config)
        if origin.metadata is None:
            return replace(reading, framing=origin.framing)
        return replace(reading, framing=origin.framing, encoding=encoding_of(origin.metadata))
    return replace(
        reading,
        encoding=encoding_of(earlier),
        framing=earlier.framing,
        white_level=earlier.white_level,
        run_size=(earlier.shape[1], earlier.shape[2]) if len(earlier.shape) == 3 else None,
    )


def read_source_for(config: Config, objects: Objects = NO_OBJECTS, reading: Reading | None = None) -> RawData:
    if config.data == OBJECT and objects.data is None:
        raise InputError("This run's data was passed from Python, and is not kept. Give it, or a test set, as `data`.")
    return read_source(objects.data if config.data == OBJECT else config.data, reading or reading_for(config))


def split_for(config: Config, raw: RawData) -> Data:
    return complete(raw, validation=config.validation, limit=config.limit, format_1=config.format == 1)


def read_data(config: Config, objects: Objects = NO_OBJECTS, earlier: Metadata | None = None) -> Data:
    """The three splits of a new run; or, with the metadata of one that has begun, of that run."""
    return split_for(config, read_source_for(config, objects, reading_for(config, earlier)))
