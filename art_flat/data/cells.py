"""A table's cells as numbers or as categories."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from art_flat.data.classes import GAPS
from art_flat.errors import InputError

_CURRENCY = re.compile(r"\s*[$€£¥₹]\s*")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {
    mark: re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_WORDS = {"true": 1.0, "false": 0.0}


def plain(cell: object) -> str:
    """A cell without the padding, the case and the typography that do not change a number."""
    return " ".join(str(cell).replace("−", "-").casefold().split())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that some number shows to be the decimal one: 1,5 and 1.234,56 do, and 1,234 does not."""
    fits = {tuple(mark for mark in ",." if _NUMBER[mark].fullmatch(_CURRENCY.sub("", cell))) for cell in cells}
    return next((mark for mark in ",." if (mark,) in fits), None)


@dataclass(frozen=True)
class Sheet:
    """A table as its file has it. The frame's index holds the numbers that messages give for its rows.

    :param place: What comes before such a number, as in ``sales.csv, line``.
    :param decimal: The decimal mark of the file as a whole, if known; ``stated`` says that there is no doubt of it.
    :param points_likely: False for semicolons, which spreadsheets write where the comma is the decimal mark.
    """

    frame: pd.DataFrame
    place: str
    decimal: str | None = None
    stated: bool = False
    points_likely: bool = True

    def texts(self, name: str) -> tuple[np.ndarray, list[str]]:
        """A column's distinct values as text, and which of them each row has; -1 is a gap."""
        try:
            codes, distinct = pd.factorize(self.frame[name])
        except (TypeError, NotImplementedError):
            raise InputError(f"The column {name!r} holds lists or other objects. Leave it out with `drop`.") from None
        texts = [str(value).strip() for value in distinct]
        gaps = np.array([text.casefold() in GAPS for text in texts] + [True])
        places = np.where(gaps, -1, np.cumsum(~gaps) - 1)
        return places[codes], [text for text, gap in zip(texts, gaps, strict=False) if not gap]

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, with NaN for gaps."""
        column = self.frame[name]
        if pd.api.types.is_numeric_dtype(column):
            values = column.to_numpy(dtype=np.float64, na_value=np.nan)
        else:
            codes, texts = self.texts(name)
            cells = list(map(plain, texts))
            if len({"".join(_CURRENCY.findall(cell)).strip() for cell in cells}) == 1:
                cells = [_CURRENCY.sub("", cell) for cell in cells]
            mark = self._mark_for(name, cells, codes)
            values = np.array([_number(cell, mark) for cell in cells] + [np.nan])[codes]
        if (bad := np.abs(values) > np.finfo(np.float32).max).any():
            raise InputError(
                f"{self._cell(name, bad)}, which is not a plain number. Write numbers without units, name the column "
                "in `categories` if its values are categories, or leave it out with `drop`."
            )
        return values

    def _mark_for(self, name: str, cells: list[str], codes: np.ndarray) -> str:
        if self.decimal and self.stated:
            return self.decimal
        own = decimal_mark(cells)
        unclear = [index for index, cell in enumerate(cells) if _AMBIGUOUS.fullmatch(cell)]
        if own is not None:
            # Among numbers such as 10.25, a lone 1,030 may be a slip of the finger; 1,030.50 shows that it is not.
            other = "," if own == "." else "."
            groups = any(other in cell and not _AMBIGUOUS.fullmatch(cell) for cell in cells)
            unclear = [index for index in unclear if other in cells[index] and not groups]
        elif not (any(cells[index].endswith("0") for index in unclear) and any(map(str.isdecimal, cells))):
            unclear = [i for i in unclear if not (self.decimal or (self.points_likely and "." in cells[i]))]
        else:  # No program writes the decimal 1.250 beside 950: it would pad both, or neither.
            unclear = [index for index in unclear if self.decimal is None or self.decimal in cells[index]]
        if unclear:
            raise InputError(
                f"{self._cell(name, codes == unclear[0])}, which may have a decimal mark or a thousands separator. "
                "Set `decimal` to the file's decimal mark: a point or a comma."
            )
        return own or self.decimal or "."

    def _cell(self, name: str, rows: np.ndarray) -> str:
        first = int(rows.argmax())
        return f"{self.place} {self.frame.index[first]}: {name!r} is {str(self.frame[name].iloc[first]).strip()!r}"


def _number(cell: str, mark: str) -> float:
    """Infinity stands for text that is no number."""
    if not _NUMBER[mark].fullmatch(cell):
        return _WORDS.get(cell, np.inf)
    return float(re.sub(rf"[^-+\de{mark}]", "", cell).replace(",", "."))
