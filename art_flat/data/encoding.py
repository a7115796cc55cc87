"""Learning a table's encoding from its training rows, and applying one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from art_flat.data.cells import Sheet
from art_flat.data.classes import find_classes, label_key, spelling_groups
from art_flat.data.sheets import frame_sheet, require_memory
from art_flat.errors import Caveat, refuse
from art_flat.settings.encoding import Column, Encoding
from art_flat.settings.names import listed, name_key

MOST_CATEGORIES = 100
_FLAG_VALUES = ([0, 1], [-1, 1], [1, 2])


class Cells(NamedTuple):
    """A column's numbers, or for each row an index into ``categories``. A gap is NaN."""

    values: np.ndarray
    categories: list[str] | None = None


def read_cells(sheet: Sheet, name: str, *, category: bool) -> Cells:
    if not category:
        return Cells(sheet.numbers(name).astype(np.float32))
    codes, texts = sheet.texts(name)
    if pd.api.types.is_float_dtype(sheet.frame[name]):  # One gap makes pandas write the code 7 as 7.0.
        texts = list(map(label_key, texts))
    counts = dict.fromkeys(texts, 0)
    for text, count in zip(texts, np.bincount(codes[codes >= 0], minlength=len(texts)).tolist(), strict=True):
        counts[text] += count
    groups = sorted(spelling_groups(counts), key=lambda group: (label_key(group[0]), group[0]))
    place = {text: index for index, group in enumerate(groups) for text in group}
    return Cells(np.array([*map(place.get, texts), np.nan], dtype=np.float32)[codes], [group[0] for group in groups])


def cells_for(sheet: Sheet, encoding: Encoding) -> dict[str, Cells]:
    """The columns that an encoding needs, wherever the sheet has them."""
    names = {name_key(name): name for name in sheet.frame.columns}
    refuse(f"The data has no column {c.name!r}." for c in encoding.columns if name_key(c.name) not in names)
    return {
        column.name: read_cells(sheet, names[name_key(column.name)], category=column.categories is not None)
        for column in encoding.columns
    }


def learn(table: dict[str, Cells], rows: np.ndarray) -> Encoding:
    """From these rows alone: the median of each number, and the commonest values of each category."""
    columns = []
    for name, (values, categories) in table.items():
        present = values[rows][~np.isnan(values[rows])]
        distinct, counts = np.unique(present, return_counts=True)
        gaps = len(present) < len(rows)
        if categories is not None:
            commonest = np.sort(distinct[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]])
            columns.append(Column(name=name, categories=[categories[int(code)] for code in commonest], gaps=gaps))
        else:
            # A value that occurs, so that whole numbers stay whole.
            fill = float(np.quantile(present, 0.5, method="lower")) if len(present) else 0.0
            columns.append(Column(name=name, fill=fill, gaps=gaps, flag=distinct[:3].tolist() in _FLAG_VALUES))
    return Encoding(columns=columns)


def encode(table: dict[str, Cells], encoding: Encoding) -> np.ndarray:
    """Model inputs. A category that the encoding does not have sets none of its column's inputs."""
    shape = len(next(iter(table.values())).values), len(encoding.features)
    require_memory(4 * shape[0] * shape[1], "With an input for each category, the table")
    inputs = np.zeros(shape, dtype=np.float32)
    for column, span in encoding.spans():
        cells = table[column.name]
        missing = np.isnan(cells.values)
        if column.categories is None:
            inputs[:, span.start] = np.where(missing, column.fill, cells.values)
        else:
            places = _places(cells, column.categories)
            known = np.flatnonzero(places >= 0)
            inputs[known, span.start + places[known]] = 1
        if column.gaps:
            inputs[:, span.stop - 1] = missing
    return inputs


def unseen_values(table: dict[str, Cells], encoding: Encoding) -> Iterator[Caveat]:
    """A caveat if rows hold what the encoding has no input for."""
    counts = {}
    for column in encoding.columns:
        cells = table[column.name]
        missing = np.isnan(cells.values)
        other = False if column.categories is None else (_places(cells, column.categories) < 0) & ~missing
        counts[column.name] = int((other | (missing & (not column.gaps))).sum())
    if found := [f"{name} ({count:,})" for name, count in counts.items() if count]:
        yield Caveat(
            "unseen-categories",
            "Some rows have a gap or a category that was absent or rare in training, and that the model takes as the "
            f"median or as no category: {listed(found)}.",
        )


def _places(cells: Cells, known: list[str]) -> np.ndarray:
    places = [-1 if place is None else place for place in find_classes(cells.categories or [], known)]
    return np.array([*places, -1])[np.nan_to_num(cells.values, nan=-1).astype(np.int64)]


def encode_frame(rows: Any, encoding: Encoding, decimal: str | None = None) -> np.ndarray:
    """Model inputs from a ``DataFrame``, a list of dicts, a dict of columns, or one row as a dict or ``Series``."""
    one_row = isinstance(rows, pd.Series) or (isinstance(rows, dict) and not any(map(np.ndim, rows.values())))
    sheet = frame_sheet(pd.DataFrame([dict(rows)] if one_row else rows), "The data", decimal)
    return encode(cells_for(Sheet(sheet.frame, sheet.place, decimal or ".", sheet.stated), encoding), encoding)
