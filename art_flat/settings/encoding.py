"""How a table's raw columns become a model's inputs. It is learnt from the training split and kept with the run."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from art_flat.settings.options import Options


class Change(NamedTuple):
    """One raw column of an example, before and after an attack. None is a gap, or a category that has no input."""

    column: str
    before: float | str | None
    after: float | str | None
    changed: bool


class Column(Options):
    """A raw column: a number, or a category that becomes one input for each of its values.

    :param fill: What stands in for a missing number.
    :param gaps: Whether a last input says that the value is missing.
    :param flag: Whether the number only tells two cases apart, as a flag or a one-hot column does.
    """

    name: str
    categories: list[str] | None = None
    fill: float = 0.0
    gaps: bool = False
    flag: bool = False

    @property
    def features(self) -> list[str]:
        values = [self.name] if self.categories is None else [f"{self.name}={value}" for value in self.categories]
        return values + [f"{self.name} is missing"] * self.gaps

    @property
    def discrete(self) -> bool:
        return self.flag or self.categories is not None

    def decode(self, features: np.ndarray) -> float | str | None:
        """The raw value behind this column's inputs."""
        if self.gaps and features[-1] > 0.5:
            return None
        if self.categories is None:
            return float(str(np.float32(features[0])))  # The shortest decimal: 0.1, not 0.10000000149.
        return ", ".join(name for name, on in zip(self.categories, features > 0.5, strict=False) if on) or None


class Encoding(Options):
    columns: list[Column]

    @classmethod
    def plain(cls, names: Sequence[str]) -> "Encoding":
        """For columns that are all numbers, with no gaps."""
        return cls(columns=[Column(name=name) for name in names])

    @property
    def features(self) -> list[str]:
        """The names of the model's inputs."""
        return [feature for column in self.columns for feature in column.features]

    @property
    def filled(self) -> list[tuple[int, int, float]]:
        """For each number with gaps: its place among the inputs, that of its gap flag, and what fills a gap."""
        numbers = [(column, span) for column, span in self.spans() if column.gaps and column.categories is None]
        return [(span.start, span.stop - 1, column.fill) for column, span in numbers]

    def spans(self) -> Iterator[tuple[Column, slice]]:
        """Each column, with where its inputs lie."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start := start + len(column.features))

    def changes(self, clean: Any, attacked: Any) -> list[Change]:
        """One example's inputs and an attacked copy of them, as named raw columns."""
        clean, attacked = np.asarray(clean), np.asarray(attacked)
        values = [(c.name, c.decode(clean[span]), c.decode(attacked[span])) for c, span in self.spans()]
        return [Change(name, before, after, before != after) for name, before, after in values]
