"""Data that is passed as Python objects: arrays, data sets, loaders and frames."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from art_flat.data.array_files import scratch_file
from art_flat.data.arrays import from_arrays
from art_flat.data.checks import array_batches, as_pair, is_dataset
from art_flat.data.labels import as_array
from art_flat.data.reading import RawData, Reading
from art_flat.data.sheets import frame_sheet
from art_flat.data.spellings import part_named, split_named
from art_flat.data.tables import read_sheet
from art_flat.errors import InputError
from art_flat.runtime.randomness import private_streams

_IN_MEMORY_BYTES = 1 << 28


def read_objects(source: Any, reading: Reading) -> RawData:
    """A pair ``(x, y)``, a ``Dataset``, ``DataLoader`` or ``DataFrame``; or a dict with one of those for each split."""
    if isinstance(source, Mapping) and all(part_named(str(key)) for key in source):
        return from_arrays({str(key): as_array(value) for key, value in source.items()}, "`data`", reading)
    given = dict(source) if isinstance(source, Mapping) else {"train": source}
    parts = {str(split_named(str(key))): value for key, value in given.items()}
    if "None" in parts or len(parts) < len(given) or not parts:
        raise InputError(f"The keys of `data` must be train, test and validation, not {', '.join(map(str, given))}.")
    if all(
        isinstance(part[0] if isinstance(part, tuple | list) and part else part, pd.DataFrame)
        for part in parts.values()
    ):
        return _from_frames(parts, reading)
    arrays = {}
    for role, part in parts.items():
        streamed = is_dataset(part) or isinstance(part, DataLoader)
        arrays[f"x_{role}"], arrays[f"y_{role}"] = _spooled(part, reading) if streamed else map(as_array, as_pair(part))
    if names := _class_names(next(iter(parts.values()))):
        arrays["classes"] = np.array(names)
    return from_arrays(arrays, "`data`", reading)


def _from_frames(parts: dict[str, Any], reading: Reading) -> RawData:
    frames = []
    for role, part in parts.items():
        if not isinstance(part, pd.DataFrame):
            x, y = as_pair(part)
            if len(x) != len(y):
                raise InputError(f"There are {len(x)} rows but {len(y)} labels.")
            reading = replace(reading, label=reading.label or "(label)")
            part = x.assign(**{str(reading.label): np.ravel(y)})
        frames.append(part.assign(split=role) if len(parts) > 1 else part)
    if len({frozenset(frame.columns) for frame in frames}) > 1:
        raise InputError("The splits of `data` have different columns.")
    return read_sheet(frame_sheet(pd.concat(frames), "`data`", reading.decimal), "`data`", reading, Path.cwd())


def _spooled(data: Any, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """One pass over a data set, into a scratch file. Its random transforms are drawn once, the same on each reading."""
    with private_streams(0, torch.device("cpu")):
        batches = array_batches(data)
        if (first := next(batches, None)) is None:
            raise InputError("The data gives no batches.")
        like, labels = first[0], []
        count = len(data) * (len(like) if isinstance(data, DataLoader) else 1) if hasattr(data, "__len__") else 0
        with scratch_file(reading.folder, count * like[0].nbytes) as file:
            for x, y in itertools.chain([first], batches):
                if x.shape[1:] != like.shape[1:]:
                    raise InputError(f"The data has inputs of shapes {like.shape[1:]} and {x.shape[1:]}. Use one.")
                file.write(np.ascontiguousarray(x, like.dtype).data)
                labels.append(y)
            file.flush()
            mapped = np.memmap(file, like.dtype, "r", shape=(sum(map(len, labels)), *like.shape[1:]))
    return mapped if mapped.nbytes > _IN_MEMORY_BYTES else np.array(mapped), np.concatenate(labels)


def _class_names(data: Any) -> list[str] | None:
    """Those of torchvision's data sets, also behind a loader or a subset."""
    while not hasattr(data, "classes") and hasattr(data, "dataset"):
        data = data.dataset
    names = getattr(data, "classes", None)
    return None if names is None or getattr(data, "target_transform", None) else list(map(str, names))
