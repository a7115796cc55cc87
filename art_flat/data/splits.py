"""Training, validation and test splits that never share an example."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from art_flat.data.examples import Examples
from art_flat.data.sampling import sample_rows, stratified_order
from art_flat.errors import InputError

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


class Split(NamedTuple):
    x: Examples
    y: np.ndarray

    def subset(self, rows: Any) -> "Split":
        return Split(self.x.subset(rows), self.y[rows])

    def sample(self, count: int | None) -> "Split":
        """At most ``count`` examples, chosen by ``sample_rows``."""
        return self.subset(sample_rows(self.x, self.y, count))


@dataclass
class Found:
    """What a reader found. ``y`` holds indices into ``classes``."""

    train: Split
    classes: list[str]
    test: Split | None = None
    validation: Split | None = None
    bounds: tuple[float, float] | None = None
    columns: list[str] | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Data:
    """A data set ready for training. Pass ``*data.train`` to ``fit`` and ``*data.test`` to ``evaluate``."""

    train: Split
    validation: Split | None
    test: Split
    classes: list[str]
    bounds: tuple[float, float] | None
    columns: list[str] | None
    notes: list[str]
    """What was assumed or held out, for the user to read."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]


def complete(found: Found, *, validation: int, limit: int | None) -> Data:
    """Hold out whichever splits are missing. They depend on the data alone, so every seed is tested on the same."""
    train, test, held, notes = found.train, found.test, found.validation, list(found.notes)
    if len(np.unique(train.y)) < 2:
        raise InputError("The training data has fewer than two classes, so there is nothing to learn.")
    for name, other in (("test", test), ("validation", held)):
        if other is not None and other.x.shape[1:] != train.x.shape[1:]:
            raise InputError(f"Training inputs have shape {train.x.shape[1:]}, but {name} inputs {other.x.shape[1:]}.")
    if found.classes != [str(index) for index in range(len(found.classes))]:
        shown = ", ".join(found.classes[:12]) + ", …" * (len(found.classes) > 12)
        notes.append(f"The classes, in the order of the model's outputs, are: {shown}.")
    if lonely := [found.classes[index] for index in np.flatnonzero(np.bincount(train.y) == 1)]:
        notes.append(f"These classes have only one example, so check their spelling: {', '.join(lonely[:12])}.")
    if test is None:
        train, test = _hold_out(train, max(1, round(TEST_SHARE * len(train.y))))
        notes.append(f"There is no test split, so {len(test.y):,} examples were held out, stratified by class.")
    if not len(test.y):
        raise InputError("There are too few examples to test on. Give each class at least two.")
    if held is None and (size := min(validation, int(VALIDATION_SHARE * len(train.y)))):
        train, held = _hold_out(train, size)
    if limit is not None:
        # A prefix of data that is sorted by class would leave classes out.
        prefix_will_do = len(np.unique(train.y[:limit])) == len(np.unique(train.y))
        train = train.subset(slice(limit) if prefix_will_do else np.sort(stratified_order(train.y)[:limit]))
    held = held if held is not None and len(held.y) else None
    return Data(train, held, test, found.classes, found.bounds, found.columns, notes)


def _hold_out(split: Split, size: int) -> tuple[Split, Split]:
    """The held-out part comes shuffled, so its first n examples are a fair sample. Each class keeps one to train on."""
    order = stratified_order(split.y)
    last_of_class = len(order) - 1 - np.unique(split.y[order][::-1], return_index=True)[1]
    held = np.delete(order, last_of_class)[:size]
    return split.subset(np.setdiff1d(np.arange(len(order)), held)), split.subset(held)


def number_classes(*labels: np.ndarray) -> tuple[list[np.ndarray], list[str]]:
    """Indices into one sorted list of class names, for labels of any kind."""
    values = np.concatenate(labels)
    if values.dtype.kind in "iuf":
        if not np.isfinite(values).all() or (values != np.round(values)).any():
            raise InputError("Labels must be whole numbers or names; these hold fractions or gaps.")
        values = values.astype(np.int64)
    distinct, indices = np.unique(values, return_inverse=True)
    spelt = [unicodedata.normalize("NFC", name) for name in distinct.astype(str).tolist()]
    place = {name: index for index, name in enumerate(sorted(set(spelt), key=_natural))}
    indices = np.array([place[name] for name in spelt], dtype=np.int64)[indices]
    return np.split(indices, np.cumsum([len(part) for part in labels[:-1]], dtype=int)), list(place)


def _natural(name: str) -> tuple[float, str]:
    """Names that are numbers sort as numbers, so that a class called 10 gets index 10."""
    return (int(name), name) if name.removeprefix("-").isdecimal() else (float("inf"), name)
