"""Which of a table's columns are numbers, which are categories, and which are no features at all."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from art_flat.data.cells import Sheet, plain
from art_flat.settings.names import name_key

Kind = Literal["number", "category", "identifier", "date", "empty"]

_INDEX_NAME = re.compile(
    r"unnamed: \d.*|(level|index level) \d|(row|record|line) ?(id|no|nr|num|number)?|id|idx|index|#"
)
_KEY_NAME = re.compile(r".* (id|uuid|key|no|nr|number)\.?|(uu|gu|u)id|no\.?|nr\.?|key")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{2,4}",
    rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d{{2,4}}",
)
_DATE = re.compile(rf"({'|'.join(_DAYS)})([ t].*)?|\d\d?:\d\d(:\d\d.*| ?[ap]m)?")
_AMOUNT = re.compile(r"[-+(]?[$€£¥₹]? ?-?[.,]?\d[\d.,'’ ]*(e[-+]?\d+)? ?[$€£¥₹%]?[-)]?|true|false")
_MEASURE = re.compile(r"(usd|eur|gbp|chf) ?-?[\d.,' ]+|[-+]?\d[\d.,' ]*[^\d]{1,8}")
_FEW = 20


def column_kind(sheet: Sheet, name: str, distinct_rows: int) -> Kind:
    """A column that is mostly numbers is one of numbers, so that a stray cell is refused and not made a category."""
    column = sheet.frame[name]
    if column.dtype.kind in "mM":
        return "date"
    if not pd.api.types.is_numeric_dtype(column):
        codes, texts = sheet.texts(name)
        if not texts:
            return "empty"
        present = codes[codes >= 0]
        cells = [plain(texts[code]) for code in present[:: max(1, len(present) // 500)]]

        def mostly(pattern: re.Pattern[str]) -> bool:
            return 2 * sum(bool(pattern.fullmatch(cell)) for cell in cells) >= len(cells)

        if mostly(_DATE):
            return "date"
        # A few values such as "36 months" are categories. Many are measurements with a unit.
        if not mostly(_AMOUNT) and not (mostly(_MEASURE) and len(texts) > min(_FEW, len(present) // 2)):
            return "identifier" if len(texts) > max(_FEW, min(len(present), distinct_rows) / 2) else "category"
    values = sheet.numbers(name)
    if np.isnan(values).all():
        return "empty"
    return "identifier" if is_row_number(name, values, distinct_rows) else "number"


def is_row_number(name: str, values: np.ndarray, distinct_rows: int) -> bool:
    """Whole numbers that name rows: by the column's name, or by repeating less than any measurement would."""
    values = values[~np.isnan(values)]
    if (values != np.round(values)).any():
        return False
    distinct = np.unique(values)
    count, span = len(distinct), distinct[-1] - distinct[0] + 1
    key = name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    if _INDEX_NAME.fullmatch(key):
        return count > min(_FEW, distinct_rows / 2)
    if _KEY_NAME.fullmatch(key):
        return count > max(2, distinct_rows / 2)
    if count < distinct_rows:
        return False
    if count < 100:
        return count >= 10 and span == count and distinct[0] in (0, 1)
    # Among n measurements spread over the span, about n² / 2·span pairs would be equal.
    return count**2 / (2 * span) > 10 or len(np.unique(np.diff(distinct))) == 1
