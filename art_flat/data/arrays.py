"""Data from ``.npz`` and ``.npy`` files. Large arrays stay on disk, and nothing is unpickled."""

import shutil
import struct
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from art_flat.core.scale import outside_bounds
from art_flat.core.threat import Threat
from art_flat.data.examples import Examples
from art_flat.data.splits import Found, Split, number_classes
from art_flat.errors import InputError, refuse

_IN_MEMORY_BYTES = 1 << 24
_SPLITS = {"train": ("train", ""), "test": ("test",), "validation": ("val", "valid", "validation")}


def holds_arrays(folder: Path) -> bool:
    return any(path.suffix.lower() == ".npy" for path in folder.iterdir())


def read_arrays(path: Path, labels: str | None, scratch: Path) -> Found:
    """An ``.npz``; a folder of ``.npy`` files named as its members would be; or one ``.npy`` with one for labels."""
    arrays = _open_all(path, labels, scratch)
    pairs = {}
    for split, suffixes in _SPLITS.items():
        for suffix in suffixes:
            x, y = (arrays.get(f"{part}_{suffix}".strip("_"), arrays.get(f"{suffix}_{part}")) for part in "xy")
            if (x is None) != (y is None):
                raise InputError(
                    f"{path} has inputs or labels for the {split} split, but not both: {', '.join(arrays)}."
                )
            if x is not None and y is not None and split not in pairs:
                pairs[split] = x, _flat_labels(y, len(x), split)
    if "train" not in pairs:
        raise InputError(f"{path} must hold x_train and y_train (or x and y); it has {', '.join(arrays) or 'nothing'}.")
    indices, classes = number_classes(*(y for _, y in pairs.values()))
    splits = {name: Split(_examples(x), y) for (name, (x, _)), y in zip(pairs.items(), indices, strict=True)}
    found = Found(splits["train"], classes, splits.get("test"), splits.get("validation"))
    if len(found.train.x.shape) != 4:
        return found
    divisor, found.bounds = _pixel_range([split.x for split in splits.values()], found.notes)
    for name, part in splits.items():
        setattr(found, name, Split(replace(part.x, divisor=divisor), part.y))
    return found


def _open_all(path: Path, labels: str | None, scratch: Path) -> dict[str, np.ndarray]:
    if path.is_dir():
        return {file.stem.lower(): _open_npy(file) for file in sorted(path.iterdir()) if _is_npy(file.name)}
    if _is_npy(path.name):
        if labels is None or not Path(labels).is_file():
            raise InputError(f"{path} holds inputs only. Name the .npy file of labels with --label.")
        return {"x": _open_npy(path), "y": _open_npy(Path(labels))}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if _is_npy(Path(member.filename).name)]
            return {Path(m.filename).stem.lower(): _open_member(path, archive, m, scratch) for m in members}
    except (zipfile.BadZipFile, ValueError, EOFError, OSError) as error:
        raise _unreadable(path, error) from error


def _is_npy(name: str) -> bool:
    return name.lower().endswith(".npy") and not name.startswith(".")


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged, or holds Python objects, which are never unpickled: {error}")


def _open_npy(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r" if path.stat().st_size > _IN_MEMORY_BYTES else None, allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise _unreadable(path, error) from error


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, scratch: Path) -> np.ndarray:
    """NumPy cannot map an archive's member, so a large one is mapped where it lies, or unpacked if compressed."""
    with archive.open(member) as content:
        if member.file_size <= _IN_MEMORY_BYTES:
            return np.lib.format.read_array(content, allow_pickle=False)
        if member.compress_type != zipfile.ZIP_STORED:
            with scratch_file(scratch, member.file_size) as unpacked:
                shutil.copyfileobj(content, unpacked)
                unpacked.seek(0)
                return _mapped(unpacked)
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _mapped(file)


def _mapped(file: IO[bytes]) -> np.ndarray:
    header: Any = np.lib.format.read_array_header_2_0
    if np.lib.format.read_magic(file) == (1, 0):
        header = np.lib.format.read_array_header_1_0
    shape, fortran, dtype = header(file)
    if dtype.hasobject:
        raise ValueError("an array has dtype object")
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def scratch_file(folder: Path, size: int) -> IO[bytes]:
    """A nameless file, which the system removes however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if size > 0.9 * shutil.disk_usage(folder).free:
        raise InputError(
            f"Unpacking the data needs {size / 1e9:.1f} GB of scratch space, which {folder} lacks. "
            "Point --data-dir at a larger disk, or use a smaller --image-size."
        )
    return tempfile.TemporaryFile(dir=folder)


def _flat_labels(y: np.ndarray, count: int, split: str) -> np.ndarray:
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and (np.count_nonzero(y, axis=1) == 1).all():
        y = y.argmax(1)
    if y.shape not in [(count,), (count, 1)]:
        raise InputError(f"The {split} split has {count} inputs, but labels of shape {y.shape}. Give one class each.")
    return y.reshape(-1)


def _examples(x: np.ndarray) -> Examples:
    if x.ndim == 3:
        return Examples.of(x[:, None])
    if x.ndim != 4:
        return Examples.of(x)
    first, last = x.shape[1], x.shape[3]
    if first == last and first <= 4 and x.shape[2] > 4:
        raise InputError(f"Images of shape {x.shape[1:]} could have their channels first or last.")
    # Channels are the short end; with more than four, height and width are told apart by being equal.
    return Examples.of(x, channels_last=last < first if min(first, last) <= 4 else first == x.shape[2] != last)


def _pixel_range(parts: list[Examples], notes: list[str]) -> tuple[float, tuple[float, float] | None]:
    """The divisor that brings 8-bit images to 0..1 however they are stored, and the bounds after it."""
    train = parts[0]
    if len({part.store.dtype == np.uint8 for part in parts}) > 1:
        raise InputError("Some splits hold uint8 images and others do not, so their scales may differ. Use one type.")
    low, high = float(train.extremes[0].min()), float(train.extremes[1].max())
    refuse(outside_bounds(Threat(torch.zeros(())), *train.extremes))
    if low >= 0 and high <= 1:
        return 1.0, (0.0, 1.0)
    if train.store.dtype == np.uint8 or (low >= 0 and 127 < high <= 255):
        notes.append("Pixel values in 0..255 were divided by 255, so the model and eps work in 0..1.")
        return 255.0, (0.0, 1.0)
    if low >= -1 and high <= 1:
        return 1.0, (-1.0, 1.0)
    notes.append(f"Inputs run from {low:g} to {high:g} and are taken as unbounded; --bounds sets limits.")
    return 1.0, None
