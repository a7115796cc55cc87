"""From a name, a path or objects to training, validation and test splits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from art_flat.data import array_files, arrays, folders, named
from art_flat.data.overlap import trained_on, unseen
from art_flat.data.reading import RawData, Reading
from art_flat.data.splits import Data, complete
from art_flat.errors import InputError, unknown
from art_flat.settings.names import OBJECT

log = logging.getLogger("art_flat")


def load_data(
    source: str | Path | Any,
    *,
    label: str | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    categories: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    image_dir: str | Path | None = None,
    image_size: int | tuple[int, int] | None = None,
    usual_side: int = 64,
    validation: int = 500,
    limit: int | None = None,
    data_dir: str | Path | None = None,
) -> Data:
    """Read data, and split it so that no input is on two sides. Assumptions that bear on a result are logged.

    :param source: A named data set, an image folder, ``.npz`` or ``.npy`` arrays, or a CSV, Parquet or Excel table.
        Or a pair ``(x, y)``, a ``Dataset``, a ``DataLoader``, a ``DataFrame``, or a dict of those by split.
    :param label: A table's label column, or the ``.npy`` file that holds the labels for another.
    :param drop: Table columns to leave out.
    :param keep: Table columns to use although they look like row numbers or identifiers.
    :param categories: Table columns whose numbers are codes for categories.
    :param decimal: A table's decimal mark, if its numbers do not show it.
    :param image_dir: The folder of the images that a table lists; by default the table's own.
    :param image_size: The side, or (height, width), that image files are brought to. By default images keep
        their size up to ``usual_side``.
    :param validation: At most how many training examples to hold out for validation; never over a tenth.
    :param limit: Train on this many examples at most.
    :param data_dir: Where downloads and scratch files go.
    """
    drop, keep, categories = ([names] if isinstance(names, str) else names for names in (drop, keep, categories))
    reading = Reading(label, drop, keep, categories, decimal, image_dir, image_size, usual_side, data_dir)
    data = complete(read_source(source, reading), validation=validation, limit=limit)
    test = unseen(data.test, trained_on(data), data.notes)
    for caveat in test.caveats:
        log.warning("%s", caveat)
    return replace(data, test=test.split, notes=list(dict.fromkeys([*data.notes, *test.caveats])))


def canonical_source(text: str) -> str:
    """A named set in its one spelling, or a path that works from anywhere."""
    return text if text == OBJECT else named.known_name(text) or str(Path(text).expanduser().resolve())


def read_source(source: str | Path | Any, reading: Reading) -> RawData:
    """The splits that the source itself has."""
    if reading.decimal not in (None, ".", ","):
        raise InputError(f"`decimal` must be a point or a comma, not {reading.decimal!r}.")
    if not isinstance(source, str | Path):
        from art_flat.data.objects import read_objects  # pandas is slow to import.

        raw = read_objects(source, reading)
    elif isinstance(source, str) and (name := named.known_name(source)):
        raw = named.read_named(name, reading.folder)
        if Path(source).is_dir():
            raw.notes.append(f"This is the built-in {name}. For the folder of that name, write ./{source}.")
    else:
        raw = _read_path(Path(source).expanduser(), reading)
    if reading.size is not None and (shape := raw.train.x.shape[1:])[1:] != tuple(reading.size):
        raise InputError(
            f"These inputs have shape {shape}, and `image_size` applies only to image files. "
            "To scale images inside the model, set `input_size`."
        )
    return raw


def _read_path(path: Path, reading: Reading) -> RawData:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. " + unknown("data set", path.name, named.NAMES))
    if path.is_dir() and not array_files.holds_arrays(path):
        return folders.read_folder(path, reading)
    if path.is_dir() or path.suffix.lower() in (".npz", ".npy"):
        return arrays.read_arrays(path, reading)
    from art_flat.data import sheets, tables  # pandas is slow to import.

    if path.suffix.lower() in sheets.SUFFIXES:
        return tables.read_table(path, reading)
    raise InputError(
        f"Cannot read {path.name}. Give an image folder, or a file ending in .npz, .npy, .csv, .parquet or .xlsx."
    )
