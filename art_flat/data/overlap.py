"""Keeping the examples that a model was trained on out of its evaluation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from art_flat.data.reading import Split
from art_flat.data.splits import Data
from art_flat.errors import Caveat, InputError

TRAINED_ON = "trained-on.npy"
"""The file in which a run keeps the fingerprints of its training examples."""


class HeldOut(NamedTuple):
    """The examples to evaluate on, how many were left out for having been trained on, and what else to know."""

    split: Split
    left_out: int
    caveats: list[Caveat]


def trained_on(data: Data) -> np.ndarray:
    """The fingerprints of the training inputs, sorted, so that they keep neither their order nor their labels.

    A few official test sets repeat some training images. Published figures count those, so ours must too.
    """
    fingerprints = np.unique(data.train.x.fingerprints)
    return np.setdiff1d(fingerprints, data.test.x.fingerprints) if data.published else fingerprints


def unseen(split: Split, fingerprints: np.ndarray | None, notes: Iterable[str] = ()) -> HeldOut:
    """The examples that are not among ``fingerprints``. The caveats among ``notes`` are passed on."""
    kept = split if fingerprints is None else split.without(fingerprints)
    left_out, caveats = len(split.y) - len(kept.y), [note for note in notes if isinstance(note, Caveat)]
    if not len(kept.y):
        raise InputError(f"All {left_out:,} examples to test on are training examples too. Give `data` unseen ones.")
    if left_out:
        message = f"{left_out:,} of the {len(split.y):,} examples are training examples, and were left out."
        caveats.append(Caveat("trained-on", message))
    return HeldOut(kept, left_out, caveats)
