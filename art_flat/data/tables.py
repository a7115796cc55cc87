"""Data from a table with one label column."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from art_flat.data import image_lists
from art_flat.data.cells import Sheet
from art_flat.data.classes import missing_labels, number_classes
from art_flat.data.columns import column_kind
from art_flat.data.encoding import Cells, cells_for, encode, learn, read_cells, unseen_values
from art_flat.data.examples import Examples
from art_flat.data.reading import RawData, Reading, Split
from art_flat.data.sampling import stratified_order
from art_flat.data.sheets import open_sheet
from art_flat.data.spellings import split_named
from art_flat.errors import Caveat, InputError, refuse, unknown
from art_flat.settings.encoding import Encoding
from art_flat.settings.names import listed, name_key

_MOST_CLASSES = 1000
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "dataset", "data set", "fold", "phase")
_LEFT_OUT = {
    "identifier": "These columns name rows and are not features, so they were left out (`keep` keeps them)",
    "date": "These columns hold dates or times, and were left out (turn them into numbers to use them)",
    "empty": "These columns are empty, and were left out",
}


def label_column(reading: Reading, source: str) -> str:
    if reading.label is None:
        raise InputError(f"Say which column of {source} holds the classes, with `label`.")
    return reading.label


def read_table(path: Path, reading: Reading) -> RawData:
    return read_sheet(open_sheet(path, label_column(reading, path.name), reading), path.name, reading, path.parent)


def read_sheet(sheet: Sheet, source: str, reading: Reading, folder: Path) -> RawData:
    """Rows of features; or images, if a column names files in ``folder``."""
    frame, label = sheet.frame, label_column(reading, source)
    keys = [name_key(name) for name in frame.columns]
    # pandas writes its row numbers under an empty name.
    unnamed = [index + 1 for index, key in enumerate(keys) if not key and frame.iloc[:, index].notna().any()]
    notes = [f"Column {number} has no name and was left out." for number in unnamed]
    names = {key: name for key, name in zip(keys, frame.columns, strict=True) if key}
    if len(names) < sum(map(bool, keys)):
        raise InputError(f"{source} has two columns called {max(names, key=keys.count)!r}. Rename one.")
    asked = [label] if reading.encoding else [label, *reading.drop, *reading.keep, *reading.categories]
    refuse(unknown("column", name, names.values()) for name in asked if name_key(name) not in names)
    features = [name for key, name in names.items() if key not in map(name_key, [label, *reading.drop])]
    if frame.empty or not features:
        raise InputError(f"{source} has no rows, or no column besides the label.")
    y, classes = _classes(sheet, names[name_key(label)], notes, reading.format_1)
    parts = {"train": np.arange(len(y))}
    if not reading.format_1 and (found := _own_splits(sheet, features)):
        column, parts = found
        features.remove(column)
        notes.append(f"The column {column!r} gives the splits.")
    if reading.encoding is None and (files := image_lists.listed_images(sheet, features, folder, reading, notes)):
        return _with_splits(files, y, classes, parts, bounds=(0.0, 1.0), notes=notes)
    table = cells_for(sheet, reading.encoding) if reading.encoding else _feature_cells(sheet, features, reading, notes)

    def encoder(training_rows: np.ndarray) -> tuple[Encoding, np.ndarray, list[str]]:
        encoding = reading.encoding or learn(table, training_rows)
        return encoding, encode(table, encoding), list(unseen_values(table, encoding))

    cells = Examples.of(np.stack([column.values for column in table.values()], axis=1))
    return _with_splits(cells, y, classes, parts, notes=notes, encoder=encoder)


def _with_splits(
    x: Examples, y: np.ndarray, classes: list[str], parts: dict[str, np.ndarray], **rest: object
) -> RawData:
    splits = {name: Split(x, y).subset(rows) for name, rows in parts.items()}
    if "test" in splits and len(splits) > 1:
        splits["test"] = splits["test"].subset(stratified_order(splits["test"].y))
    return RawData.of(splits, classes, **rest)


def _own_splits(sheet: Sheet, features: list[str]) -> tuple[str, dict[str, np.ndarray]] | None:
    """A column such as ``split``, and the rows of each split that it names."""
    for name in features:
        if name_key(name) in _SPLIT_COLUMNS and not pd.api.types.is_numeric_dtype(sheet.frame[name]):
            codes, texts = sheet.texts(name)
            roles = np.array([*map(split_named, texts), None])[codes]
            if "train" not in roles and None in roles:
                continue
            if None in roles:
                row = sheet.frame.index[list(roles).index(None)]
                raise InputError(f"{sheet.place} {row}: {name!r} must be train, validation or test. Or `drop` it.")
            if "train" not in roles:
                return name, {"train": np.arange(len(roles))}
            return name, {role: np.flatnonzero(roles == role) for role in dict.fromkeys(roles)}
    return None


def _feature_cells(sheet: Sheet, features: list[str], reading: Reading, notes: list[str]) -> dict[str, Cells]:
    sheet = replace(sheet, frame=sheet.frame[features])
    distinct_rows = _distinct_rows(sheet)
    kinds: dict[str, str] = {}
    problems = []
    for name in features:
        try:
            told = name_key(name) in map(name_key, reading.categories)
            kinds[name] = "category" if told else column_kind(sheet, name, distinct_rows)
        except InputError as error:
            problems.append(str(error))
    refuse(problems)
    for name, kind in kinds.items():
        if kind in ("identifier", "date") and name_key(name) in map(name_key, reading.keep):
            kinds[name] = "number" if pd.api.types.is_numeric_dtype(sheet.frame[name]) else "category"
    for kind, reason in _LEFT_OUT.items():
        if left_out := [name for name in features if kinds[name] == kind]:
            notes.append(Caveat("identifier", f"{reason}: {listed(left_out)}."))
    table = {
        name: read_cells(sheet, name, category=kind == "category")
        for name, kind in kinds.items()
        if kind not in _LEFT_OUT
    }
    if not table:
        raise InputError(" ".join(["No column is left to learn from.", *notes]))
    return table


def _distinct_rows(sheet: Sheet) -> int:
    hashes = np.zeros(len(sheet.frame), dtype=np.uint64)
    for name, column in sheet.frame.items():
        values = column.to_numpy("float64", na_value=np.nan) if column.dtype.kind in "biuf" else sheet.texts(name)[0]
        hashes = hashes * np.uint64(1_000_003) + pd.util.hash_array(values)
    return len(np.unique(hashes))


def _classes(sheet: Sheet, name: str, notes: list[str], format_1: bool) -> tuple[np.ndarray, list[str]]:
    labels = sheet.frame[name]
    text = labels.astype(str).str.strip()
    marks = [""] if format_1 else missing_labels(text.dropna().unique().tolist())
    if (missing := labels.isna() | text.isin(marks)).any():
        raise InputError(f"{sheet.place} {labels.index[missing][0]} has no label. Fill it in or remove that row.")
    # A spreadsheet may turn the label 1 into 1.0.
    text = text.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    counts = text.value_counts()
    if len(counts) > (most := min(_MOST_CLASSES, max(20, len(text) // 2))) * 10:
        raise _too_many(name, len(counts), len(text))
    if format_1:  # It merged all spellings of a name of more than one letter.
        keys = {spelt: name_key(spelt).rstrip(".") if len(spelt) > 1 else spelt for spelt in counts.index}
        text = text.map(keys).map({key: spelt for spelt, key in reversed(keys.items())})
    (y,), classes = number_classes([text.to_numpy(dtype=str)], notes, format_1=format_1)
    if len(classes) > most:
        raise _too_many(name, len(classes), len(y))
    return y, classes


def _too_many(name: str, values: int, rows: int) -> InputError:
    return InputError(f"The column {name!r} has {values:,} values in {rows:,} rows, too many for classes. Is it right?")
