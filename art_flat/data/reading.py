"""What a reader of files is given, and what it gives back."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from art_flat.data.examples import Examples
from art_flat.data.sampling import sample_rows
from art_flat.settings.encoding import Encoding
from art_flat.settings.framing import Framing


def default_data_dir() -> Path:
    return Path(os.environ.get("ART_FLAT_DATA") or Path.home() / ".cache" / "art-flat")


@dataclass(frozen=True)
class Reading:
    """How to read a source. ``load_data`` explains the user's settings; the others come from a model or a run."""

    label: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    categories: Sequence[str] = ()
    decimal: str | None = None
    image_dir: str | Path | None = None
    image_size: int | tuple[int, int] | None = None
    usual_side: int = 64
    data_dir: str | Path | None = None
    encoding: Encoding | None = None
    framing: Framing | None = None
    white_level: float | None = None
    run_size: tuple[int, int] | None = None
    as_given: bool = False
    """Whether float arrays reach the model with the scale and the axes that they have."""
    format_1: bool = False
    """Whether to read and split as for a run folder of format 1, which must find the examples that it began with."""

    @property
    def folder(self) -> Path:
        """Where downloads and scratch files go."""
        return Path(self.data_dir).expanduser() if self.data_dir else default_data_dir()

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size


class Split(NamedTuple):
    x: Examples
    y: np.ndarray

    def subset(self, rows: Any) -> "Split":
        return Split(self.x.subset(rows), self.y[rows])

    def sample(self, count: int | None) -> "Split":
        """At most ``count`` examples, chosen by ``sample_rows``."""
        return self.subset(sample_rows(self.x, self.y, count))

    def without(self, fingerprints: np.ndarray) -> "Split":
        """The examples whose inputs are not among these."""
        known = np.isin(self.x.fingerprints, fingerprints)
        return self.subset(~known) if known.any() else self


@dataclass
class RawData:
    """The splits that a source itself has. ``y`` holds indices into ``classes``."""

    train: Split
    classes: list[str]
    test: Split | None = None
    validation: Split | None = None
    bounds: tuple[float, float] | None = None
    notes: list[str] = field(default_factory=list)
    published: bool = False
    """Whether these are a named data set's official splits."""
    encoder: Callable[[np.ndarray], tuple[Encoding, np.ndarray, list[str]]] | None = None
    """For a table, whose ``x`` holds raw cells: from the training rows to an encoding, all rows encoded, and notes."""
    encoding: Encoding | None = None

    @classmethod
    def of(cls, splits: dict[str, Split], classes: list[str], **rest: Any) -> "RawData":
        """From splits by name. A single one is all of the data, whatever it is called."""
        if len(splits) == 1:
            return cls(next(iter(splits.values())), classes, **rest)
        return cls(splits["train"], classes, splits.get("test"), splits.get("validation"), **rest)

    def changed(self, change: Callable[[Split], Split], **rest: Any) -> "RawData":
        """With the same change made to each split."""
        splits = {name: getattr(self, name) for name in ("train", "test", "validation")}
        rest |= {name: change(split) for name, split in splits.items() if split is not None}
        return replace(self, **rest)

    def encoded(self) -> "RawData":
        """With a table's cells as model inputs, by an encoding that has seen no row outside ``train``."""
        if self.encoder is None:
            return self
        encoding, inputs, notes = self.encoder(self.train.x.rows)
        return self.changed(
            lambda split: Split(Examples(inputs, split.x.rows), split.y),
            encoder=None,
            encoding=encoding,
            notes=[*self.notes, *notes],
        )
