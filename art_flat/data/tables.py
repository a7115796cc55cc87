"""Data from a CSV or Parquet table with one label column."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from art_flat.data.examples import Examples
from art_flat.data.splits import Found, Split, number_classes
from art_flat.errors import InputError, refuse, unknown
from art_flat.settings.names import name_key

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
_SEPARATORS = ",;\t|"
_MOST_CLASSES = 1000


def read_table(path: Path, label: str | None, drop: Sequence[str]) -> Found:
    if label is None:
        raise InputError(f"Say which column of {path.name} holds the classes, with --label COLUMN.")
    if hasattr(os, "sysconf") and 4 * path.stat().st_size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise InputError(f"{path} is over a quarter of this machine's memory. Save it as .npy files, which stream.")
    is_text = path.suffix.lower() not in (".parquet", ".pq")
    frame = _read_csv(path, label) if is_text else _read_parquet(path)
    place = f"{path.name}, {'line' if is_text else 'row'}"
    notes = [f"Column {index + 1} has no name and was left out." for index in _unnamed_with_values(frame)]
    frame = frame.loc[:, [bool(name_key(name)) for name in frame.columns]]
    names = {name_key(name): name for name in frame.columns}
    if len(names) < len(frame.columns):
        keys = [name_key(name) for name in frame.columns]
        raise InputError(f"{path.name} has two columns called {max(keys, key=keys.count)!r}. Rename one.")
    refuse(unknown("column", name, map(str, frame.columns)) for name in [label, *drop] if name_key(name) not in names)
    labels = frame[names[name_key(label)]]
    features = frame.drop(columns=[names[name_key(name)] for name in [label, *drop]])
    if features.empty:
        raise InputError(f"{path.name} has no rows, or no column besides the label.")
    columns = [_numbers(features[name], place) for name in features.columns]
    refuse(problem for problem in columns if isinstance(problem, str))
    y, classes = _classes(labels, place)
    x = Examples.of(np.stack(columns, axis=1))
    return Found(Split(x, y), classes, columns=[str(name).strip() for name in features.columns], notes=notes)


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
    return frame.set_axis(range(1, len(frame) + 1))


@contextmanager
def _text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"{path} is not a regular table: {str(error).strip()}") from error


def _read_csv(path: Path, label: str) -> pd.DataFrame:
    """The table below its header, indexed by line number, without empty rows."""
    with _text(path) as file:
        top = list(islice(file, 100))
        line, separator, header = _find_header(top, label, path)
        file.seek(0)
        decimal = "," if separator != "," and _decimal_commas(top[line + 1 :], separator) else "."
        # Labels stay text, so that 007 and NA are names like any other. One spare column catches overlong rows.
        frame = pd.read_csv(
            file,
            sep=separator,
            decimal=decimal,
            skiprows=line + 1,
            names=range(len(header) + 1),
            index_col=False,
            dtype={index: str for index, name in enumerate(header) if name_key(name) == name_key(label)},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    frame.index += line + 2
    if (overlong := frame.pop(len(header)).dropna()).size:
        raise InputError(
            f"{path.name}, line {overlong.index[0]} has more fields than the header. Is a {separator!r} unquoted?"
        )
    frame.attrs["decimal"] = decimal
    return frame.set_axis(header, axis=1).dropna(how="all")


def _find_header(lines: list[str], label: str, path: Path) -> tuple[int, str, list[str]]:
    """The header is the first line that has the label among several names; a title above it has one."""
    widest: list[str] = []
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            named = [cell.strip() for cell in cells if cell.strip()]
            if len(named) > 1 and name_key(label) in map(name_key, named):
                return index, separator, [cell.strip() for cell in cells]
            widest = named if len(named) > len(widest) else widest
    if len(widest) < 2:
        raise InputError(f"{path.name} has no header row of names separated by commas, semicolons, tabs or bars.")
    raise InputError(unknown("column", label, widest))


def _decimal_commas(lines: list[str], separator: str) -> bool:
    """Whether some number has a comma that cannot be a thousands separator."""
    cells = [cell.strip() for row in csv.reader(lines, delimiter=separator) for cell in row]
    commas = [cell for cell in cells if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", cell)]
    return any(not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)


def _unnamed_with_values(frame: pd.DataFrame) -> list[int]:
    """pandas writes its row numbers under an empty name."""
    return [i for i, name in enumerate(frame.columns) if not name_key(name) and frame.iloc[:, i].notna().any()]


def _numbers(column: pd.Series, place: str) -> np.ndarray | str:
    """A feature column as float32, or what is wrong with it."""
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        text = column.astype(str).str.strip().str.replace("−", "-").str.casefold()
        if column.attrs.get("decimal") == ",":
            text = text.where(~text.str.contains(".", regex=False), "ambiguous").str.replace(",", ".")
        values = pd.to_numeric(text.replace({"true": "1", "false": "0"}), errors="coerce")
    with np.errstate(over="ignore"):
        numbers = values.to_numpy(dtype=np.float32, na_value=np.nan)
    bad = ~np.isfinite(numbers)
    if not bad.any():
        return numbers
    line, cell = column.index[bad][0], column[bad].iloc[0]
    if pd.isna(cell):
        return f"{place} {line} has no value for {column.name!r}. Fill it in or remove that row."
    return (
        f"{place} {line}: {column.name!r} is {str(cell)!r}, which is not a plain number. Write numbers without "
        "units or thousands separators, encode categories as numbers, or leave the column out with --drop."
    )


def _classes(labels: pd.Series, place: str) -> tuple[np.ndarray, list[str]]:
    text = labels.astype(str).str.strip()
    if (missing := labels.isna() | (text == "")).any():
        raise InputError(f"{place} {labels.index[missing][0]} has no label. Fill it in or remove that row.")
    # A spreadsheet may turn the label 1 into 1.0.
    text = text.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    # Each class goes by its commonest spelling. Case counts in names as short as "a" and "A".
    keys = {name: name_key(name).rstrip(".") if len(name) > 1 else name for name in text.value_counts().index}
    commonest = {key: name for name, key in reversed(keys.items())}
    (y,), classes = number_classes(text.map(keys).map(commonest).to_numpy(dtype=str))
    if len(classes) > min(_MOST_CLASSES, max(20, len(y) // 2)):
        raise InputError(
            f"The column {labels.name!r} has {len(classes):,} values in {len(y):,} rows, too many for classes. "
            "Is it the right one?"
        )
    return y, classes
