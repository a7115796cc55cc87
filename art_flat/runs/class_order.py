"""Which class each output of existing weights stands for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from art_flat.data.classes import find_classes
from art_flat.data.reading import Split
from art_flat.runtime.modes import modes_kept

_TRIAL_EXAMPLES = 200
_LEAST_A_CLASS = 10


def names_agree(classes: Sequence[str], known: Sequence[str], *, subset: bool) -> bool:
    """Whether weights for the ``known`` classes are for these. Numbers on one side match by position."""
    if None not in find_classes(classes, known):
        return subset or len(classes) == len(known)
    return [str(index) for index in range(len(known))] in (list(classes), list(known)) and len(classes) == len(known)


class Trial(NamedTuple):
    places: list[int]
    """The output that answers for each class: its own, unless the model is plainly right under another order."""
    knows_them: bool
    """Whether the model is then nearer to always right than to chance."""


def try_classes(model: nn.Module, split: Split, classes: int) -> Trial:
    """The sample has as many examples of each class, so a model that leans towards one gains nothing by a swap."""
    from scipy.optimize import linear_sum_assignment

    each = max(_LEAST_A_CLASS, _TRIAL_EXAMPLES // classes)
    members = [np.flatnonzero(split.y == label) for label in range(classes)]
    x, y = split.subset(np.concatenate([rows[:: max(1, len(rows) // each)][:each] for rows in members]))
    predicted = _predicted(model, Split(x, y))
    recall = np.zeros((classes, classes))
    np.add.at(recall, (y, predicted), 1 / np.bincount(y)[y])
    # The small bonus leaves a class where it is unless moving it gains something.
    places = linear_sum_assignment(recall + 0.1 * np.eye(classes), maximize=True)[1]
    moved = np.flatnonzero(places != np.arange(classes))
    now, then = predicted == y, predicted == places[y]
    wins, losses = (then & ~now).sum(), (now & ~then).sum()
    found = recall[moved, places[moved]]
    significant = wins - losses > 3 * np.sqrt(wins + losses)
    if not (significant and found.min() > 0.1 and found.mean() > max(0.5, recall[moved, moved].mean() + 0.4)):
        places = np.arange(classes)
    return Trial(places.tolist(), bool((predicted == places[y]).mean() > (1 + 1 / classes) / 2))


@torch.no_grad()
def _predicted(model: nn.Module, split: Split) -> np.ndarray:
    with modes_kept(model):
        batches = (torch.from_numpy(split.x[first : first + 32]) for first in range(0, len(split.y), 32))
        outputs = torch.cat([model.eval()(batch).reshape(len(batch), -1) for batch in batches])
    if outputs.shape[1] > 1:
        return outputs.argmax(1).numpy()
    is_probability = bool(((outputs >= 0) & (outputs <= 1)).all())
    return (outputs[:, 0] > 0.5 * is_probability).long().numpy()
