"""The training examples on which the guard measures a model."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from art_flat.core.criterion import Criterion, class_indices, probabilities
from art_flat.data.examples import Examples
from art_flat.data.sources import ArraySource, Source

SIZE = 512
_PER_CLASS = 32
"""Kept of each class, however rare it is, so that its loss can be seen."""
_MOST = 2048
"""Kept for all the classes together, and held back between two trims."""


def class_weights(loss: Criterion) -> np.ndarray:
    """How much an example of each class counts in the user's loss."""
    weights, positive = (getattr(loss.batch_loss, name, None) for name in ("weight", "pos_weight"))
    if isinstance(weights, Tensor) and weights.shape == (loss.classes,):
        return weights.detach().cpu().double().numpy()
    if isinstance(positive, Tensor) and positive.numel() == 1 and loss.classes == 2:
        return np.array([1.0, float(positive)])
    return np.ones(loss.classes)


class Pool:
    """A random sample of all the examples that it is shown, in whatever order they come.

    Each class fills the share of the sample that it has of the loss, so that plain accuracy on the sample is the
    accuracy that the user trains for. A heavily weighted class with too few examples repeats them.

    :param attacking: Which classes are attacked, if not all. They fill at least half of the sample.
    """

    def __init__(self, loss: Criterion, attacking: Tensor | None = None) -> None:
        self.weights, self.attacking = class_weights(loss), attacking
        self._counts = np.zeros(loss.classes, dtype=np.int64)
        self._rng = np.random.default_rng(0)
        self._held: list[tuple[Tensor, Tensor]] = []
        self._new: list[tuple[Tensor, Tensor]] = []
        self._new_examples = 0
        self._keys = np.empty(0)
        self._store: Examples | None = None

    def add(self, x: Tensor, y: Tensor) -> None:
        self._new.append((x.detach().clone(), y.detach().clone()))
        self._new_examples += len(x)
        if self._new_examples >= _MOST:
            self._trim()

    def draw_from(self, x: Examples, y: Tensor) -> "Pool":
        """Sample a whole data set. Only row numbers are held, and the examples are read when they are needed."""
        self._store = x
        self.add(torch.arange(len(x)), y)
        return self

    @property
    def counts(self) -> np.ndarray:
        """The examples of each class that have been shown."""
        self._trim()
        return self._counts

    @property
    def shares(self) -> np.ndarray:
        """Each class's share of the loss."""
        return _normalised(self.counts * self.weights)

    def __len__(self) -> int:
        return min(SIZE, int(self.counts.sum()))

    def sample(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Part of the sample, which wraps round at its end."""
        self._trim()
        return self._read(self._order.take(range(first, first + count), mode="wrap"))

    def of_classes(self, classes: list[int]) -> tuple[Tensor, Tensor]:
        """Distinct examples of each of these classes."""
        self._trim()
        return self._read(np.concatenate([np.flatnonzero(self._labels == index)[:_PER_CLASS] for index in classes]))

    def _read(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        x, y = (held[rows] for held in self._held[0])
        return (x if self._store is None else torch.from_numpy(self._store[x.numpy()])), y

    def _quotas(self) -> np.ndarray:
        shares = _normalised(self._counts * self.weights)
        if self.attacking is not None:
            shares = _normalised(shares + _normalised(shares * self.attacking.cpu().numpy()))
        return np.diff(np.round(shares.cumsum() * min(SIZE, self._counts.sum())), prepend=0).astype(int)

    @cached_property
    def _order(self) -> np.ndarray:
        parts = [np.resize(np.flatnonzero(self._labels == index), quota) for index, quota in enumerate(self._quotas())]
        return np.random.default_rng(0).permutation(np.concatenate(parts))

    def _trim(self) -> None:
        """Give each new example a random key, and keep those of each class whose keys are lowest."""
        if not self._new:
            return
        classes, parts = len(self._counts), self._held + self._new
        soft = any(y.ndim == 2 for _, y in parts)
        x = torch.cat([x.cpu() for x, _ in parts])
        y = torch.cat([(probabilities(y, classes) if soft else y).cpu() for _, y in parts])
        labels = class_indices(y).numpy()
        self._counts += np.bincount(labels[len(self._keys) :], minlength=classes)
        keys = np.concatenate([self._keys, self._rng.random(self._new_examples)])
        order = np.lexsort((keys, labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        room = np.maximum(self._quotas(), np.clip(_MOST // classes, 1, _PER_CLASS))
        kept = order[ranks < room[labels[order]]]
        self._held, self._keys, self._labels = [(x[kept], y[kept])], keys[kept], labels[kept]
        self._new, self._new_examples = [], 0
        vars(self).pop("_order", None)


def pool_of(source: Source, loss: Criterion, attacking: Tensor | None) -> Pool:
    """A loader's first examples serve only if they show every class well. Otherwise it is read through once."""
    pool, (x, y) = Pool(loss, attacking), source.sample
    if isinstance(source, ArraySource):
        return pool.draw_from(source.x, source.y)
    if len(y) < SIZE or class_indices(y).bincount(minlength=loss.classes).min() >= 20:
        pool.add(x, y)
        return pool
    shuffler = None if source.generator is None else source.generator.get_state()
    for batch in source.batches(0, np.random.default_rng(0)):
        pool.add(batch.x, batch.y)
    if source.generator is not None and shuffler is not None:
        source.generator.set_state(shuffler)
    return pool


def _normalised(values: np.ndarray) -> np.ndarray:
    return values / (values.sum() or 1.0)
