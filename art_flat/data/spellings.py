"""The usual names of splits, inputs and labels, in folders, archives and batches."""

import re

_SPLITS = {
    "train": ("train", "training", "trn", "tr"),
    "validation": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing", "tst", "te", "eval", "evaluation", "holdout", "heldout"),
}
_PARTS = {
    "y": ("y", "ys", "label", "labels", "target", "targets", "cls"),
    "x": ("x", "xs", "pixel", "pixels", "image", "images", "img", "imgs", "input", "inputs", "features", "data"),
}


def _words(name: str) -> list[str]:
    """``trainX``, ``X_train`` and ``Xtrain`` all have the words x and train."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(train(?:ing)?|test(?:ing)?|valid(?:ation)?|^[xy](?=val$|tr$|te$))", r" \1 ", spaced)
    return re.findall(r"[^\W\d_]+", spaced)


def split_named(name: str) -> str | None:
    """Which split a name such as ``training_set``, ``seg_test`` or ``X_val`` stands for."""
    words = [word.removesuffix("set") for word in _words(name)]
    splits = [split for split, spellings in _SPLITS.items() if any(word in spellings for word in words)]
    return splits[0] if len(splits) == 1 else None


def part_named(name: str) -> str | None:
    """``"x"`` for a name of inputs, ``"y"`` for one of labels, and None for one such as ``image_ids``."""
    ignored = {"set", "values", *(word for spellings in _SPLITS.values() for word in spellings)}
    words = [word for word in _words(name) if word not in ignored]
    if not all(word in _PARTS["x"] + _PARTS["y"] for word in words):
        return None
    return next((part for part, spellings in _PARTS.items() if any(word in spellings for word in words)), None)
