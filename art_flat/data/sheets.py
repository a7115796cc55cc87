"""Opening CSV, Parquet and Excel files."""

import csv
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from art_flat.data.cells import Sheet, decimal_mark, plain
from art_flat.data.reading import Reading
from art_flat.errors import InputError, unknown
from art_flat.settings.names import listed, name_key

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm")
_SEPARATORS = ",;\t|"
_TOP_LINES = 100
_BYTES_A_FILE_BYTE, _BYTES_A_CELL = 7, 50
"""The peak of reading and encoding a table is about the larger of these."""


def open_sheet(path: Path, label: str, reading: Reading) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return frame_sheet(_read_parquet(path), path.name, reading.decimal)
    return _read_excel(path, label, reading) if suffix.startswith(".xls") else _read_csv(path, label, reading)


def frame_sheet(frame: pd.DataFrame, source: str, decimal: str | None = None) -> Sheet:
    numbered = frame.set_axis(range(1, len(frame) + 1)).rename(columns=lambda name: str(name).strip())
    return Sheet(numbered, f"{source}, row", decimal, stated=decimal is not None)


def require_memory(size: float, source: object) -> None:
    """Refuse a table that cannot fit in this machine, or in the container that the process runs in."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")] if hasattr(os, "sysconf") else []
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if limits and size > min(limits):
        raise InputError(
            f"{source} needs about {size / 1e9:.1f} GB of memory, and there are {min(limits) / 1e9:.1f}. "
            "Use fewer rows or columns, or save it as .npy files, which stream."
        )


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    try:
        layout = parquet.read_metadata(path)
    except (ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
    require_memory(_BYTES_A_CELL * layout.num_rows * layout.num_columns, path)
    try:
        return pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def _read_excel(path: Path, label: str, reading: Reading) -> Sheet:
    """The one worksheet that has the label column."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        require_memory(_BYTES_A_FILE_BYTE * unpacked, path)
        pages = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError, KeyError, OSError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as an Excel workbook: {error}") from error
    rows = {
        (title, line): [str(cell).strip() for cell in cells]
        for title, page in pages.items()
        for line, cells in enumerate(page.head(_TOP_LINES).to_numpy())
    }
    lines = {title: line for (title, line), cells in reversed(rows.items()) if _is_header(cells, label)}
    if not lines:
        raise _no_header(rows.values(), label, path)
    if len(lines) > 1:
        raise InputError(f"{path.name} has {label!r} on several sheets: {listed(lines)}. Save one as its own file.")
    ((title, line),) = lines.items()
    frame = pages[title].iloc[line + 1 :].set_axis(rows[title, line], axis=1)
    frame = frame.mask(frame == "").dropna(how="all").infer_objects()
    return Sheet(frame.set_axis(frame.index + 1), f"{path.name}, row", reading.decimal or ".", bool(reading.decimal))


@contextmanager
def _text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"{path} is not a regular table: {str(error).strip()}") from error


def _read_csv(path: Path, label: str, reading: Reading) -> Sheet:
    """The table below its header, indexed by line number, without empty rows."""
    size = path.stat().st_size
    require_memory(_BYTES_A_FILE_BYTE * size, path)
    with _text(path) as file:
        top = list(islice(file, _TOP_LINES))
        line, separator, header = _find_header(top, label, path)
        require_memory(_BYTES_A_CELL * len(header) * len(top) * size / sum(map(len, top)), path)
        rows = list(csv.reader(top[line + 1 :], delimiter=separator, skipinitialspace=True))
        marks = [decimal_mark(plain(row[at]) for row in rows if at < len(row)) for at in range(len(header))]
        stated = reading.decimal is not None or reading.format_1
        decimal = reading.decimal or ("," if "," in marks and separator != "," else ".")
        # Labels stay text, so that 007 is a name like any other. So do columns in which 1.250 could mean two things.
        in_doubt = separator != "," and not stated
        as_text = [
            at
            for at, name in enumerate(header)
            if name_key(name) == name_key(label) or (in_doubt and marks[at] != decimal)
        ]
        file.seek(0)
        frame = pd.read_csv(
            file,
            sep=separator,
            decimal=decimal,
            skiprows=line + 1,
            names=range(len(header) + 1),  # One spare column catches overlong rows.
            index_col=False,
            dtype=dict.fromkeys(as_text, str),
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
    frame = frame.set_axis(header, axis=1).dropna(how="all")
    return Sheet(frame, f"{path.name}, line", decimal if stated or decimal in marks else None, stated, separator != ";")


def _find_header(lines: list[str], label: str, path: Path) -> tuple[int, str, list[str]]:
    rows = {
        (index, mark): [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
        for index, line in enumerate(lines)
        for mark in _SEPARATORS
    }
    for (index, separator), cells in rows.items():
        if _is_header(cells, label):
            return index, separator, cells
    raise _no_header(rows.values(), label, path)


def _is_header(cells: list[str], label: str) -> bool:
    """The header is the first line that has the label among several names; a title above it has one."""
    return sum(map(bool, cells)) > 1 and name_key(label) in map(name_key, cells)


def _no_header(rows: Iterable[list[str]], label: str, path: Path) -> InputError:
    widest = max(([cell for cell in cells if cell] for cells in rows), key=len, default=[])
    if len(widest) < 2:
        return InputError(f"{path.name} has no header row of names separated by commas, semicolons, tabs or bars.")
    return InputError(unknown("column", label, widest))
