"""Data from named arrays, such as the members of an ``.npz`` file."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from art_flat.core.scale import outside_bounds
from art_flat.core.threat import Threat
from art_flat.data.array_files import open_arrays
from art_flat.data.classes import number_classes
from art_flat.data.examples import Examples
from art_flat.data.reading import RawData, Reading, Split
from art_flat.data.spellings import part_named, split_named
from art_flat.errors import Caveat, InputError, refuse
from art_flat.settings.names import listed, name_key

_CLASS_NAMES = ("classes", "class names", "label names", "target names")
_FORMAT_1_SUFFIXES = ("train", "", "test", "val", "valid", "validation")


def read_arrays(path: Path, reading: Reading) -> RawData:
    arrays = open_arrays(path, reading.label, reading.folder)
    return from_arrays(_format_1_arrays(arrays) if reading.format_1 else arrays, str(path), reading)


def from_arrays(arrays: dict[str, np.ndarray], source: str, reading: Reading) -> RawData:
    """Inputs and labels are known by their names, such as ``x_train``, ``test_images`` or ``y``."""
    notes: list[str] = []
    names = next((array for key, array in arrays.items() if name_key(key) in _CLASS_NAMES), None)
    pairs = _pairs({key: array for key, array in arrays.items() if array is not names}, source, notes)
    labels = [_flat_labels(y, len(x), split) for split, (x, y) in pairs.items()]
    indices, classes = number_classes(labels, notes, format_1=reading.format_1)
    if names is not None and all(map(str.isdecimal, classes)):
        if names.ndim != 1 or int(classes[-1]) >= len(names):
            raise InputError(f"{source} has {names.size} class names, but its labels run up to {classes[-1]}.")
        indices, classes = [np.array(classes, dtype=np.int64)[y] for y in indices], names.astype(str).tolist()
    as_given = reading.as_given and all(x.dtype != np.uint8 for x, _ in pairs.values())
    splits = {name: Split(_examples(x, as_given), y) for (name, (x, _)), y in zip(pairs.items(), indices, strict=True)}
    raw = RawData.of(splits, classes, notes=notes)
    if len(raw.train.x.shape) == 2:
        refuse(outside_bounds(Threat(torch.zeros(())), *raw.train.x.extremes))
        refuse(() if reading.format_1 else _row_numbers(raw.train.x, reading))
        return raw
    if len(raw.train.x.shape) != 4 and not as_given:
        return raw
    divisor, bounds = _pixel_range([split.x for split in splits.values()], notes, as_given)
    return raw.changed(lambda split: Split(replace(split.x, divisor=divisor), split.y), bounds=bounds)


def _pairs(arrays: dict[str, np.ndarray], source: str, notes: list[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each split's inputs and labels. An array that may be another split is never passed over."""
    if set(arrays) == {"arr_0", "arr_1"}:  # np.savez(path, x, y)
        arrays = {"x": arrays["arr_0"], "y": arrays["arr_1"]}
    keys: dict[tuple[str, str], str] = {}
    for key in arrays:
        if (part := part_named(key)) and (other := keys.setdefault((split_named(key) or "train", part), key)) != key:
            raise InputError(f"{source} has both {other} and {key}, which mean the same. Keep one.")
    splits = [split for split in ("train", "test", "validation") if (split, "x") in keys or (split, "y") in keys]
    if not splits or (len(splits) > 1 and "train" not in splits):
        raise InputError(f"{source} must hold x_train and y_train (or x and y); it has {listed(arrays) or 'nothing'}.")
    refuse(
        f"{source} has inputs or labels for the {split} split, but not both: {listed(arrays)}."
        for split in splits
        if (split, "x") not in keys or (split, "y") not in keys
    )
    pairs = {split: (arrays[keys[split, "x"]], arrays[keys[split, "y"]]) for split in splits}
    refuse(
        f"{source} has no examples in {key}." for key in keys.values() if not arrays[key].ndim or not arrays[key].size
    )
    unused = [key for key in arrays if key not in keys.values()]
    shape = pairs[splits[0]][0].shape[1:]
    like_inputs = [key for key in unused if arrays[key].shape[1:] == shape and len(np.atleast_1d(arrays[key])) > 1]
    if doubtful := like_inputs or [key for key in unused if len(splits) == 1 and split_named(key)]:
        raise InputError(
            f"{source} has {listed(doubtful)}, which may be a split of the data. Name the splits x_train, x_test "
            "and x_val, with y_train and so on, and remove any others."
        )
    if unused:
        notes.append(
            Caveat("skipped-files", f"These arrays are neither inputs nor labels, and are not used: {listed(unused)}.")
        )
    return pairs


def _format_1_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first of the spellings that format 1 knew, for each split; it passed over the rest."""
    lower = {key.lower(): array for key, array in arrays.items()}
    chosen: dict[str, np.ndarray] = {}
    for suffix in _FORMAT_1_SUFFIXES:
        for part in "xy":
            if (array := lower.get(f"{part}_{suffix}".strip("_"), lower.get(f"{suffix}_{part}"))) is not None:
                chosen.setdefault(f"{part}_{split_named(suffix) or 'train'}", array)
    return chosen if "x_train" in chosen else arrays


def _row_numbers(x: Examples, reading: Reading) -> Iterator[str]:
    """The model must take all of an array's columns, so one that numbers the rows can only be refused."""
    low, high = (values.numpy() for values in x.extremes)
    count, span = len(x), high - low + 1
    dense = (span == count) | ((count >= 100) & (count < span) & (span <= 5 * count))
    suspects = np.flatnonzero(dense & (low % 1 == 0) & (high % 1 == 0) & (count >= 20))
    top = x[:2000][:, suspects]
    for column, values in zip(suspects, top.T, strict=True):
        if str(column) not in reading.keep and not (values % 1).any() and len(np.unique(values)) == len(values):
            yield (
                f"Column {column} of the inputs, counting from 0, numbers the rows, which a model would memorise. "
                "Remove it, or give its number in `keep` if it is a feature."
            )


def _flat_labels(y: np.ndarray, count: int, split: str) -> np.ndarray:
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and (np.count_nonzero(y, axis=1) == 1).all():
        y = y.argmax(1)
    if y.shape not in [(count,), (count, 1)]:
        raise InputError(f"The {split} split has {count} inputs, but labels of shape {y.shape}. Give one class each.")
    return y.reshape(-1)


def _examples(x: np.ndarray, as_given: bool) -> Examples:
    if x.ndim == 3 and not as_given:
        return Examples.of(x[:, None])
    if x.ndim != 4:
        return Examples.of(x)
    first, last = x.shape[1], x.shape[3]
    if first == last and first <= 4 and x.shape[2] > 4:
        raise InputError(f"Images of shape {x.shape[1:]} could have their channels first or last.")
    # Channels are the short end; with more than four, height and width are told apart by being equal.
    return Examples.of(x, channels_last=last < first if min(first, last) <= 4 else first == x.shape[2] != last)


def _pixel_range(parts: list[Examples], notes: list[str], as_given: bool) -> tuple[float, tuple[float, float] | None]:
    """The divisor that brings 8-bit images to 0..1 however they are stored, and the bounds after it."""
    train = parts[0]
    if len({part.store.dtype == np.uint8 for part in parts}) > 1:
        raise InputError("Some splits hold uint8 images and others do not, so their scales may differ. Use one type.")
    low, high = float(train.extremes[0].min()), float(train.extremes[1].max())
    refuse(outside_bounds(Threat(torch.zeros(())), *train.extremes))
    if low >= 0 and high <= 1:
        return 1.0, (0.0, 1.0)
    if train.store.dtype == np.uint8 or (low >= 0 and 127 < high <= 255):
        if as_given:
            return 1.0, (0.0, 255.0)
        notes.append("Pixel values in 0..255 were divided by 255, so the model and `eps` work in 0..1.")
        return 255.0, (0.0, 1.0)
    if low >= -1 and high <= 1:
        return 1.0, (-1.0, 1.0)
    notes.append(f"Inputs run from {low:g} to {high:g} and are taken as unbounded; `bounds` sets limits.")
    return 1.0, None
