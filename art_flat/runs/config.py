"""A run's settings, and how recipes, flags and the kind of data combine into them."""

from pathlib import Path
from typing import Any

from pydantic import field_validator

from art_flat.data.loading import load_data, read_source
from art_flat.data.named import known_name
from art_flat.data.splits import Data, Found
from art_flat.errors import InputError
from art_flat.methods import Method, method_named
from art_flat.models.architectures import ARCHITECTURES
from art_flat.models.building import canonical_name, library_of
from art_flat.recipes import merged, read_recipe, read_toml, tidy_keys
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.plugins import anchored
from art_flat.settings.declaration import options_from
from art_flat.settings.options import Count, Seed, norm_name
from art_flat.settings.run import FORMAT, RecipeKeywords

_OPTIMIZERS = {"sgd": (0.1, 0.9, 5e-4), "adam": (1e-3, 0.9, 0.0), "adamw": (1e-3, 0.9, 0.01), "muon": (0.07, 0.6, 5e-4)}
"""Each one's usual rate, momentum and weight decay."""
_NEVER_FLIPPED = ("digits", "mnist", "svhn")


class Config(options_from(RecipeKeywords)):  # type: ignore[misc]
    """A recipe's keys, checked, with defaults filled in. It is what ``config.toml`` holds."""

    format: Count = FORMAT
    seed: Seed = 0

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(f"version {version} is from a newer art-flat. Upgrade to open it.")
        return version

    @field_validator("augment", mode="before")
    @classmethod
    def _one_spelling(cls, choice: Any) -> str | None:
        words = " ".join(choice) if isinstance(choice, list) else str(choice)
        names = words.lower().replace(",", " ").replace("+", " ").split()
        if names in ([], ["none"], ["false"], ["off"]):
            return None
        return "crop+flip" if names in (["true"], ["on"]) else "+".join(names)

    def as_recipe(self) -> dict[str, Any]:
        """The settings as plain values. TOML has no null, so a guard that is off is named."""
        plain = self.model_dump(mode="json", exclude_none=True)
        return {"format": self.format, **plain, "guard": plain.get("guard", "none")}

    def build_method(self) -> Method:
        return method_named(self.method, **tidy_keys(self.method_settings, "method_settings"))

    def load_data(self) -> Data:
        return load_data(self.data, validation=self.validation, limit=self.limit, **self._reading())

    def read_source(self) -> Found:
        return read_source(self.data, **self._reading())

    def _reading(self) -> dict[str, Any]:
        side = 64 if self.model in ARCHITECTURES else 224
        return {name: getattr(self, name) for name in ("label", "drop", "image_size", "data_dir")} | {
            "usual_side": side
        }

    def changed(self, **settings: Any) -> "Config":
        return Config(**merged(dict(self), normalised(settings)))


def normalised(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings with names in one spelling and paths that work from anywhere."""
    tidy = {
        key: str(value.resolve()) if isinstance(value, Path) else value
        for key, value in settings.items()
        if key != "found"
    }
    if isinstance(data := tidy.get("data"), str):
        tidy["data"] = known_name(data) or _absolute(data)
    if isinstance(tidy.get("model"), str):
        tidy["model"] = canonical_name(tidy["model"])
    if isinstance(method := tidy.get("method"), str):
        tidy["method"] = anchored(method) if ":" in method else method.lower().replace("_", "-")
    for key in ("weights", "data_dir", "label"):
        value = tidy.get(key)
        if isinstance(value, str) and value != "pretrained" and (key != "label" or value.lower().endswith(".npy")):
            tidy[key] = _absolute(value)
    return tidy


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def requested(recipe: str | Path | None, flags: dict[str, Any]) -> list[dict[str, Any]]:
    """What the user asked for, in rising priority. A mistake in it is reported now, before any data is read."""
    layers = [normalised(read_recipe(recipe)) if recipe else {}, normalised(flags)]
    weights = Config(**merged(*layers)).weights
    return [*_model_behind(Path(weights)), *layers] if weights and weights != "pretrained" else layers


wishes = requested


def _model_behind(weights: Path) -> list[dict[str, Any]]:
    """Weights from a run folder bring their architecture. A user's own code is imported only if named again."""
    config = weights / "config.toml" if weights.is_dir() else weights.with_name("config.toml")
    saved = read_toml(config) if config.is_file() and (weights.is_dir() or weights.name == "model.pt") else {}
    if "found" not in saved or not (saved["model"] in ARCHITECTURES or library_of(saved["model"])):
        return []
    return [{"model": saved["model"], "model_settings": saved["model_settings"]}]


def resolve(layers: list[dict[str, Any]], shape: tuple[int, ...], examples: int) -> Config:
    """Fill in every setting that the user left open, from the recipe that suits the data and the model."""
    asked = merged(*layers)
    config = Config(**merged(*([] if "format" in asked else _defaults(asked, shape, examples)), *layers))
    if config.eps is None:
        raise InputError("eps is required here, in the units of the inputs. Pass `eps`.")
    usual = dict(zip(("lr", "momentum", "weight_decay"), _OPTIMIZERS[config.optimizer], strict=True))
    # Ordinary pretrained weights are so sharp that, at the full radius, training learns only to give up.
    usual["eps_ramp_epochs"] = config.epochs / (2 if config.weights else 10)
    filled: dict[str, Any] = {name: value for name, value in usual.items() if getattr(config, name) is None}
    filled["method_settings"] = config.build_method().model_dump(mode="json", exclude_none=True)
    if config.data in _NEVER_FLIPPED:
        filled["augment"] = "+".join(name for name in (config.augment or "").split("+") if name != "flip") or "none"
    return Config(**{**dict(config), **filled})


def _defaults(asked: dict[str, Any], shape: tuple[int, ...], examples: int) -> list[dict[str, Any]]:
    data, images = asked.get("data", "digits"), len(shape) == 3
    base = read_recipe(known_name(data) or ("images" if images else "table"))
    layers = [base]
    if known_name(data) is None:
        # A small data set needs small batches to get enough updates.
        layers.append({"batch_size": min(base["batch_size"], max(16, 2 ** (examples // 16).bit_length() // 2))})
        if images and not Hardware.named(str(asked.get("device", "auto")).lower()).is_gpu:
            layers.append({"model": "cnn", "model_settings": {"width": 32, "activation": "silu"}})
    if images and norm_name(asked.get("norm", "inf")) == "2":
        layers.append({"eps": 0.5})
    model = asked.get("model", base["model"])
    if asked.get("weights"):
        if "model" not in asked:
            raise InputError("Say which model the weights belong to, with `model`.")
        layers = [{key: value for key, value in layer.items() if key != "model_settings"} for layer in layers]
        layers.append({"optimizer": "adamw", "lr": 5e-3})
    elif base["optimizer"] == "muon" and (model not in ARCHITECTURES or model == "mlp"):
        # Muon rescales kernels, which suits only networks known to normalise after each one.
        layers.append({"optimizer": "adamw"})
    return layers
