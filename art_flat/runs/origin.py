"""What a run's starting weights bring with them: classes, preprocessing, and the examples that they have seen."""

from dataclasses import dataclass, replace
from pathlib import Path

from art_flat.errors import InputError
from art_flat.models import hub
from art_flat.models.names import is_hub_folder, library_of
from art_flat.runs.config import Config
from art_flat.runs.folder import RunFolder
from art_flat.runs.metadata import Metadata
from art_flat.settings.framing import Framing


@dataclass(frozen=True)
class Origin:
    file: Path | None = None
    """The weights, unless there are none or a library fetches them."""
    hub_source: str | None = None
    """The name or folder of a Hugging Face model whose own weights are used."""
    run: RunFolder | None = None
    metadata: Metadata | None = None
    classes: list[str] | None = None
    normalisation: tuple[list[float], list[float]] | None = None
    framing: Framing | None = None


def origin_of(config: Config) -> Origin:
    path = config.weights_path
    if path is not None and (folder := config.starting_run) is not None:
        metadata = (run := RunFolder(folder)).metadata()
        normalisation = metadata.mean, metadata.std
        file = path / "model.pt" if path.is_dir() else path
        origin = Origin(file, None, run, metadata, metadata.classes, normalisation, metadata.framing)
    elif library_of(config.model) == "hf":
        origin = _from_hub(config, path)
    else:
        names = ("model.pt", "model.safetensors")
        inside = [path / name for name in names if (path / name).is_file()] if path is not None else []
        origin = Origin(inside[0] if inside else path)
    if (side := config.input_size) is None:
        return origin
    return replace(origin, framing=(origin.framing or Framing(resize=side, crop=(side, side))).for_side(side))


def _from_hub(config: Config, weights: Path | None) -> Origin:
    """A Hugging Face model is its weights too, unless others are given."""
    in_folder = weights is not None and is_hub_folder(weights)
    source = str(weights) if in_folder else config.model.removeprefix("hf:")
    origin = (
        Origin(weights) if weights and not in_folder else Origin(hub_source=source, classes=hub.class_names(source))
    )
    if Path(source).is_dir() and not any(Path(source).glob("*processor_config.json")):
        if not (config.mean and config.std):
            raise InputError(f"{source} has no image processor. Save that there too, or set `mean` and `std`.")
        return origin
    mean, std, framing = hub.preprocessing(source)
    return replace(origin, normalisation=(mean, std), framing=framing)
