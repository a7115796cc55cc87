"""Fair samples of labelled examples. They depend on the data alone, so every seed gets the same."""

from typing import Any

import numpy as np
import torch

from art_flat.data.examples import Examples, data_digest
from art_flat.data.labels import as_array

CIFAR10_TEST_SHA256 = "322bb9543eeefb5da39ae1727d7136857e2672cc5dcc9d9230490f70468f1d17"


def stratified_order(y: np.ndarray) -> np.ndarray:
    """A fixed shuffle in which every prefix keeps the class shares."""
    # RandomState's stream is frozen across NumPy versions, so a run's test split is the same wherever it is reopened.
    shuffled = np.random.RandomState(0).permutation(len(y))
    grouped = shuffled[np.argsort(y[shuffled], kind="stable")]
    counts = np.bincount(y)
    rank_in_class = np.arange(len(y)) - np.repeat(np.cumsum(counts) - counts, counts)
    return grouped[np.argsort((rank_in_class + 0.5) / counts[y[grouped]], kind="stable")]


def sample_rows(x: Examples, y: Any, count: int | None) -> np.ndarray:
    """The row numbers of a sample of a test set, in which each class has its share, and at least one example.

    RobustBench fixes its samples as the first so many examples, so its test sets give those.
    """
    if count is None or count >= len(x):
        return np.arange(len(x))
    labels = as_array(y)
    labels = labels if labels.ndim == 1 else labels.argmax(1)
    if _is_benchmark(x, labels):
        return np.arange(count)
    order = stratified_order(labels)
    first_of_class = np.sort(np.unique(labels[order], return_index=True)[1])
    return np.concatenate([order[first_of_class], np.delete(order, first_of_class)])[:count]


def _is_benchmark(x: Examples, y: np.ndarray) -> bool:
    if x.official or x.shape != (10_000, 3, 32, 32):
        return x.official
    return data_digest(x, torch.from_numpy(y.astype(np.int64))) == CIFAR10_TEST_SHA256
