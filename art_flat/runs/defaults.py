"""Filling in the settings that the user left open, from the data and the device."""

import numpy as np

from art_flat.data.named import known_name
from art_flat.errors import InputError
from art_flat.models.architectures import ARCHITECTURES
from art_flat.models.names import library_of
from art_flat.recipes import is_shipped, merged, read_recipe
from art_flat.runs.config import Config, Layer
from art_flat.runtime.hardware import Hardware
from art_flat.settings.names import OBJECT
from art_flat.settings.options import norm_name

_OPTIMIZERS = {"sgd": (0.1, 0.9, 5e-4), "adam": (1e-3, 0.9, 0.0), "adamw": (1e-3, 0.9, 0.01), "muon": (0.07, 0.6, 5e-4)}
"""Each one's usual rate, momentum and weight decay."""

_FINE_TUNING = {
    "method": "flat-quick",
    "method_settings": {"step_size": 1.0},
    "epochs": 10,
    "batch_size": 128,
    "optimizer": "adamw",
    "clip_norm": 1.0,
    "validate_every": 5,
}
"""For an image model that starts from weights. benchmarks/hardening.py measures these."""

_IMBALANCE = 2
"""Classes are weighted once the largest is this many times the smallest."""
_RARE = 5
"""From this ratio on, a table's network is also held back from memorising the smallest."""


def resolve(layers: list[Layer], shape: tuple[int, ...], labels: np.ndarray) -> Config:
    """Every setting, for training inputs of this shape with these labels."""
    asked = merged(*layers)
    config = Config(**merged(*([] if "format" in asked else _default_layers(asked, shape, len(labels))), *layers))
    if config.eps is None:
        raise InputError("`eps` is required here, in the units of the inputs.")
    usual = dict(zip(("lr", "momentum", "weight_decay"), _OPTIMIZERS[config.optimizer], strict=True))
    # Ordinary pretrained weights are so sharp that, at the full radius, training learns only to give up.
    usual["eps_ramp_epochs"] = config.epochs / (2 if starts_from_weights(asked) else 10)
    filled: Layer = {name: value for name, value in usual.items() if getattr(config, name) is None}
    counts = np.unique(labels, return_counts=True)[1]
    imbalance = counts.max() / counts.min()
    if config.class_weights is None:
        weighted = config.format > 1 and not known_name(config.data) and imbalance >= _IMBALANCE
        filled["class_weights"] = "balanced" if weighted else "none"
    has_rare_class = imbalance >= _RARE and filled.get("class_weights", config.class_weights) != "none"
    if has_rare_class and len(shape) == 1 and config.optimizer == "adamw" and config.weight_decay is None:
        # A network that can learn a rare class's few rows by heart does so, and then their weight has no effect.
        filled["weight_decay"] = round(float(np.clip(1000 / counts.min(), usual["weight_decay"], 6)), 2)
    filled["method_settings"] = config.build_method().model_dump(mode="json", exclude_none=True)
    return Config(**{**dict(config), **filled})


def starts_from_weights(settings: Layer) -> bool:
    model = settings.get("model", "")
    return bool(settings.get("weights")) or model == OBJECT or library_of(model) == "hf"


def _default_layers(asked: Layer, shape: tuple[int, ...], examples: int) -> list[Layer]:
    named, images = known_name(asked.get("data", "digits")), len(shape) == 3
    name = named or ("images" if images else "table")
    if is_shipped(f"{name}-laptop") and not Hardware.named(str(asked.get("device", "auto")).lower()).is_gpu:
        name += "-laptop"
    base = read_recipe(name)
    layers = [base]
    if starts_from_weights(asked):
        if "model" not in asked:
            raise InputError("Say which model the weights belong to, with `model`.")
        base = {"eps": base["eps"], **_FINE_TUNING} if images else base
        layers = [{key: value for key, value in base.items() if key not in ("model", "model_settings")}]
        if images and min(shape[1:]) >= 32 and examples < 20_000:
            # Few images are soon learnt by heart, which robustness suffers from first. Tiny ones do not bear shifts.
            layers.append({"augment": "crop"})
    elif base["optimizer"] == "muon" and asked.get("model", base["model"]) not in ARCHITECTURES.keys() - {"mlp", "cnn"}:
        # Muon rescales kernels, which suits only networks known to normalise after each one.
        layers.append({"optimizer": "adamw"})
    if not named:
        # A small data set needs small batches to get enough updates.
        layers.append({"batch_size": min(base["batch_size"], max(16, 2 ** (examples // 16).bit_length() // 2))})
    if images and norm_name(asked.get("norm", "inf")) == "2":
        layers.append({"eps": 0.5})
    return layers
