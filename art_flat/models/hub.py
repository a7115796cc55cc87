"""Hugging Face image classifiers, by name or folder. Code that comes with a model is never run."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from art_flat.errors import InputError
from art_flat.settings.framing import Framing

_PILLOW_BILINEAR = 2


class Preprocessing(NamedTuple):
    """An image processor's steps, for inputs in 0..1."""

    mean: list[float]
    std: list[float]
    framing: Framing | None


@contextmanager
def _transformers(source: str) -> Iterator[Any]:
    """The library, without its advice about heads, which we fit ourselves."""
    try:
        import transformers
    except ImportError:
        raise InputError("Hugging Face models need one more package. Run: pip install transformers") from None
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except (OSError, ValueError, KeyError, ImportError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{source} cannot be opened as a Hugging Face image classifier: {reason}") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def preprocessing(source: str) -> Preprocessing:
    with _transformers(source) as transformers:
        steps = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False).to_dict()
    if steps.get("do_flip_channel_order") or steps.get("rescale_offset"):
        raise InputError(f"{source} reorders or offsets its channels. Give it as file.py:factory, with that step in.")
    unit = 255 * steps.get("rescale_factor", 1 / 255) if steps.get("do_rescale", True) else 255
    mean, std = (steps["image_mean"], steps["image_std"]) if steps.get("do_normalize") else (0.0, 1.0)
    mean, std = (torch.tensor(values, dtype=torch.float64).expand(3) for values in (mean, std))
    std = std**2 if steps.get("include_top") else std  # EfficientNet's processor divides twice.
    return Preprocessing((mean / unit).tolist(), (std / unit).tolist(), _framing(steps))


def _framing(steps: dict[str, Any]) -> Framing | None:
    size = steps.get("size") or {}
    resize = size.get("shortest_edge") or (size.get("height") and (size["height"], size["width"]))
    if not resize or not steps.get("do_resize", True):
        return None
    crop = (resize, resize) if isinstance(resize, int) else resize
    if steps.get("do_center_crop") and steps.get("crop_size"):
        crop = steps["crop_size"]["height"], steps["crop_size"]["width"]
    if steps.get("crop_pct") and isinstance(resize, int):  # ConvNeXt's rule, which ResNets share.
        resize = int(resize / steps["crop_pct"]) if resize < 384 else crop
    return Framing(
        resize=resize, crop=crop, filter="bilinear" if steps.get("resample") == _PILLOW_BILINEAR else "bicubic"
    )


def class_names(source: str) -> list[str] | None:
    """The classes of the model's head, in order, unless it has only placeholders."""
    with _transformers(source) as transformers:
        labels = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).id2label
    names = [str(labels[index]) for index in sorted(labels)]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def untrained(source: str, saved: str | None, outputs: int, settings: dict[str, Any]) -> nn.Module:
    """The architecture alone. With a ``saved`` configuration, nothing is read from ``source``."""
    with _transformers(source) as transformers:
        if saved is None:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **settings)
        else:
            config = transformers.AutoConfig.for_model(**json.loads(saved) | settings)
        config.num_labels = outputs
        model = transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
        return model.float().train()


def pretrained(source: str, outputs: int, settings: dict[str, Any]) -> tuple[nn.Module, bool]:
    """The model, and whether its head had to be made anew, as it does for a backbone or for other classes."""
    with _transformers(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **settings)
        if (config.num_labels, outputs) != (1, 2):
            config.num_labels = outputs
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            source, config=config, ignore_mismatched_sizes=True, output_loading_info=True, trust_remote_code=False
        )
    new = [*report["missing_keys"], *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])]
    parameters = dict(model.named_parameters())
    body = [key for key in new if key.startswith(f"{model.base_model_prefix}.") and key in parameters]
    if body := [key for key in body if "pooler" not in key]:
        raise InputError(f"The weights of {source} do not fit the model: {len(body)} are missing, such as {body[0]}.")
    return model.float().train(), any(key in parameters for key in new)


def saved_config(net: Any) -> str:
    """The configuration as JSON, without the place that it came from."""
    return json.dumps(
        {key: value for key, value in json.loads(net.config.to_json_string(False)).items() if key[0] != "_"}
    )


def forward_keywords(net: Any, size: tuple[int, ...]) -> dict[str, Any]:
    """Vision transformers must be told to adapt their positions to another size than their own."""
    own = getattr(getattr(net, "config", None), "image_size", None)
    resized = own is not None and tuple(size) != ((own, own) if isinstance(own, int) else tuple(own))
    if resized and "interpolate_pos_encoding" in inspect.signature(net.forward).parameters:
        return {"interpolate_pos_encoding": True}
    return {}
