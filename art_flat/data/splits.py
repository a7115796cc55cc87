"""Training, validation and test splits that never share an input."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from art_flat.data.reading import RawData, Split
from art_flat.data.sampling import stratified_order
from art_flat.errors import Caveat, InputError
from art_flat.settings.encoding import Encoding
from art_flat.settings.names import listed

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Data:
    """A data set ready for training. Pass ``*data.train`` to ``fit`` and ``*data.test`` to ``evaluate``."""

    train: Split
    validation: Split | None
    test: Split
    classes: list[str]
    bounds: tuple[float, float] | None
    encoding: Encoding | None
    """How a table's columns became inputs."""
    notes: list[str]
    """What was assumed or held out, for the user to read. Those that bear on a result are ``Caveat``s."""
    published: bool = False
    """Whether these are a named data set's official splits."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @property
    def columns(self) -> list[str] | None:
        """The names of a table's inputs."""
        return None if self.encoding is None else self.encoding.features

    def with_classes(self, classes: list[str], places: list[int]) -> "Data":
        """With labels that count along another list of classes, in which ours are at ``places``."""
        splits = {name: getattr(self, name) for name in ("train", "validation", "test")}
        moved: dict[str, Any] = {name: Split(s.x, np.array(places)[s.y]) for name, s in splits.items() if s is not None}
        return replace(self, classes=classes, **moved)


def complete(raw: RawData, *, validation: int, limit: int | None, format_1: bool = False) -> Data:
    """Hold out whichever splits are missing. They depend on the data alone, so every seed is tested on the same.

    A source's own test split stays whole, even if it repeats training examples: evaluation leaves those out.
    """
    train, test, held, notes = raw.train, raw.test, raw.validation, [*raw.notes, *_class_notes(raw)]
    if len(np.unique(train.y)) < 2:
        raise InputError("The training data has fewer than two classes, so there is nothing to learn.")
    for name, other in (("test", test), ("validation", held)):
        if other is not None and other.x.shape[1:] != train.x.shape[1:]:
            raise InputError(f"Training inputs have shape {train.x.shape[1:]}, but {name} inputs {other.x.shape[1:]}.")
    if test is None:
        train, test = _hold_out(train, max(1, round(TEST_SHARE * len(train.y))), format_1)
        notes.append(f"There is no test split, so {len(test.y):,} examples were held out, stratified by class.")
    if not len(test.y):
        raise InputError("There are too few distinct examples to test on. Give each class at least two.")
    if held is not None and not format_1:
        given, held = len(held.y), held.without(train.x.fingerprints).without(test.x.fingerprints)
        if len(held.y) < given:
            notes.append(f"{given - len(held.y):,} validation examples are in another split too, and were left out.")
    if (held is None or not len(held.y)) and (size := min(validation, int(VALIDATION_SHARE * len(train.y)))):
        train, held = _hold_out(train, size, format_1)
        held = held if format_1 or raw.published else held.without(test.x.fingerprints)
    if limit is not None:
        # A prefix of data that is sorted by class would leave classes out.
        prefix_will_do = len(np.unique(train.y[:limit])) == len(np.unique(train.y))
        train = train.subset(slice(limit) if prefix_will_do else np.sort(stratified_order(train.y)[:limit]))
    if untested := [raw.classes[index] for index in np.setdiff1d(train.y, test.y)]:
        notes.append(Caveat("rare-class", f"These classes have no test example: {listed(untested)}."))
    held = held if held is not None and len(held.y) else None
    done = replace(raw, train=train, validation=held, test=test, notes=notes).encoded()
    assert done.test is not None
    return Data(
        done.train, done.validation, done.test, raw.classes, raw.bounds, done.encoding, done.notes, raw.published
    )


def _class_notes(raw: RawData) -> list[str]:
    lonely = [raw.classes[index] for index in np.flatnonzero(np.bincount(raw.train.y) == 1)]
    message = f"These classes have only one example, so check their spelling: {listed(lonely)}."
    return [Caveat("rare-class", message)] if lonely else []


def _hold_out(split: Split, size: int, format_1: bool) -> tuple[Split, Split]:
    """The held-out part comes shuffled, so its first n examples are a fair sample. Each class keeps one to train on."""
    order = stratified_order(split.y)
    last_of_class = len(order) - 1 - np.unique(split.y[order][::-1], return_index=True)[1]
    held = np.delete(order, last_of_class)[:size]
    if not format_1:
        inputs, group = np.unique(split.x.fingerprints, return_inverse=True)
        if len(inputs) < len(group):
            held = _whole_groups(group, split.y, order, np.bincount(split.y[held], minlength=split.y.max() + 1))
    return split.subset(np.setdiff1d(np.arange(len(order)), held)), split.subset(held)


def _whole_groups(group: np.ndarray, y: np.ndarray, order: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Rows that fill each class's quota as nearly as can be done with whole groups of identical inputs."""
    members = np.argsort(group, kind="stable")
    sizes = np.bincount(group)
    ends, labels = np.cumsum(sizes).tolist(), y[members].tolist()
    room, taken = quotas.tolist(), np.zeros(len(sizes), dtype=bool)
    spare = (np.bincount(y) - 1 - quotas).tolist()

    def take(candidate: int, *, overfill: bool) -> bool:
        counts = Counter(labels[ends[candidate] - sizes[candidate] : ends[candidate]])
        if any(count > room[label] + overfill * spare[label] for label, count in counts.items()):
            return False
        for label, count in counts.items():
            room[label] -= count
        taken[candidate] = True
        return True

    # Each group has one place in the queue, so that a large one is no likelier to be held out than a small one.
    first = np.zeros(len(y), dtype=bool)
    first[np.unique(group, return_index=True)[1]] = True
    for candidate in group[order[first[order]]].tolist():
        take(candidate, overfill=False)
    for label in np.flatnonzero(quotas):
        if room[label] == quotas[label]:  # All of this class's groups are too large, so it gives its smallest.
            any(take(own, overfill=True) for own in sorted(np.unique(group[y == label]), key=sizes.__getitem__))
    held = np.flatnonzero(taken[group])
    return held[stratified_order(y[held])]
