"""A run's settings, and what the user asked for in a recipe and in keywords."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationInfo, field_validator

from art_flat.data.loading import canonical_source
from art_flat.methods import Method, method_named
from art_flat.models.architectures import ARCHITECTURES
from art_flat.models.names import canonical_name, library_of
from art_flat.recipes import is_shipped, merged, read_recipe, read_toml, tidy_keys
from art_flat.runtime.plugins import anchored
from art_flat.settings.augment import augment_text
from art_flat.settings.declaration import options_from
from art_flat.settings.names import OBJECT
from art_flat.settings.options import Count, Seed
from art_flat.settings.run import FORMAT, RecipeKeywords

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pandas import DataFrame
    from torch.utils.data import DataLoader, Dataset

type _Split = tuple[ArrayLike, ArrayLike] | Dataset | DataLoader | DataFrame
type InMemory = _Split | Mapping[str, _Split]
"""Data that is passed as objects."""
Layer = dict[str, Any]
"""Some settings from one place. Of several layers, later ones win."""


class Config(options_from(RecipeKeywords)):  # type: ignore[misc]
    """A recipe's keys, checked, with defaults filled in. It is what ``config.toml`` holds."""

    format: Count = FORMAT
    extended_from: list[Count] = []
    """The epochs at which the run had finished before it was extended."""
    seed: Seed = 0

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(f"version {version} is from a newer art-flat. Upgrade to open it.")
        return version

    @field_validator("augment", mode="before")
    @classmethod
    def _one_spelling(cls, choice: Any, others: ValidationInfo) -> str:
        return augment_text(choice, others.data.get("data"))

    @property
    def weights_path(self) -> Path | None:
        """The file or folder of the starting weights, unless there are none or a library fetches them."""
        return None if self.weights in (None, "pretrained") else Path(self.weights)

    @property
    def starting_run(self) -> Path | None:
        """The folder of the run that made those weights, if one did."""
        if (path := self.weights_path) is None:
            return None
        folder = path.parent if path.name in ("model.pt", "weights.pt", "best.pt") else path
        return folder if (folder / "config.toml").is_file() and "found" in read_toml(folder / "config.toml") else None

    def as_recipe(self) -> Layer:
        """The settings as plain values. TOML has no null, so a guard that is off is named."""
        plain = self.model_dump(mode="json", exclude_none=True)
        return {"format": self.format, **plain, "guard": plain.get("guard", "none")}

    def build_method(self) -> Method:
        return method_named(self.method, **tidy_keys(self.method_settings, "method_settings"))

    def changed(self, **settings: Any) -> "Config":
        return Config(**merged(dict(self), normalised(settings)))


def normalised(settings: Mapping[str, Any]) -> Layer:
    """Settings with names in one spelling and paths that work from anywhere."""
    tidy = {
        key: str(value.resolve()) if isinstance(value, Path) else value
        for key, value in settings.items()
        if key != "found"
    }
    for key, canonical in {"data": canonical_source, "model": canonical_name}.items():
        if isinstance(tidy.get(key), str) and tidy[key] != OBJECT:
            tidy[key] = canonical(tidy[key])
    if isinstance(method := tidy.get("method"), str):
        tidy["method"] = anchored(method) if ":" in method else method.lower().replace("_", "-")
    for key in ("weights", "data_dir", "label", "extra_data", "image_dir"):
        value = tidy.get(key)
        if isinstance(value, str) and value != "pretrained" and (key != "label" or value.lower().endswith(".npy")):
            tidy[key] = str(Path(value).expanduser().resolve())
    return tidy


def requested(recipe: str | Path | None, keywords: Mapping[str, Any]) -> list[Layer]:
    """What the user asked for, in rising priority. A mistake in it is reported now, before any data is read."""
    # A format marks a recipe as complete, so no default recipe is laid under a shipped one.
    complete = {"format": FORMAT} if recipe and is_shipped(recipe) else {}
    layers = [complete | normalised(read_recipe(recipe)) if recipe else {}, normalised(keywords)]
    run = Config(**merged(*layers)).starting_run
    return layers if run is None else [*_model_behind(run), *layers]


def _model_behind(run: Path) -> list[Layer]:
    """Weights from a run folder bring their architecture. A user's own code is imported only if named again."""
    saved = read_toml(run / "config.toml")
    known = saved["model"] in ARCHITECTURES or library_of(saved["model"])
    return [{key: saved[key] for key in ("model", "model_settings")}] if known else []
