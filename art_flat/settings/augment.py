"""The names of the augmentations, as people write them."""

import re
from typing import Any

from art_flat.errors import InputError, refuse, unknown

NAMES = ("crop", "flip", "cutout", "cutmix")
_NEVER_FLIPPED = ("digits", "mnist", "svhn")


def augment_names(choice: Any) -> list[str]:
    """From a switch, a list, or names joined by plus signs, commas or spaces. True stands for crop and flip."""
    if not isinstance(choice, str | list | tuple | int | None):
        raise InputError(f"`augment` must be True, names such as 'crop+flip', or a transform; not {choice!r}.")
    text = "+".join(map(str, choice)) if isinstance(choice, list | tuple) else str(choice)
    names = re.findall(r"[^+,\s]+", text.lower())
    if names in (["none"], ["false"], ["off"], ["0"]):
        return []
    if names in (["true"], ["on"]):
        return ["crop", "flip"]
    refuse(unknown("augmentation", name, NAMES) for name in names if name not in NAMES)
    return [name for name in NAMES if name in names]


def augment_text(choice: Any, data: str | None = None) -> str:
    """The one spelling that is stored. Named sets of digits are not flipped: a mirrored digit is no digit."""
    return "+".join(name for name in augment_names(choice) if name != "flip" or data not in _NEVER_FLIPPED) or "none"
