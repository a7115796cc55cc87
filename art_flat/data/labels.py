"""Labels in every form that ART takes, brought to class indices or class probabilities."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_flat.errors import InputError


def as_array(values: Any) -> np.ndarray:
    """A NumPy view of arrays, tensors, frames or lists. Memory-mapped arrays stay on disk."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        return np.asanyarray(values)
    except ValueError as error:
        raise InputError(f"Expected an array with examples of one shape: {error}") from None


def read_labels(labels: Any, classes: int) -> Tensor:
    """Indices as (N,) int64 if the labels are hard, else probabilities as (N, classes) float32."""
    if labels is None:
        raise InputError("Labels are required: pass `y`.")
    y = as_array(labels)
    if y.dtype.kind not in "biuf":
        raise InputError(f"Labels must be class numbers from 0 to {classes - 1}, or one-hot rows; these are {y.dtype}.")
    if not np.isfinite(y).all():
        raise InputError("The labels hold NaN or infinite values. Remove those examples.")
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 1:
        if (y == y.astype(np.int64)).all():
            return _indices(y, classes)
        if classes != 2:
            raise InputError(f"Labels must be whole class numbers from 0 to {classes - 1}, or rows of probabilities.")
        y = np.stack([1 - y, y], axis=1)
    if y.shape[1:] != (classes,):
        raise InputError(
            f"Labels have shape {y.shape}, but the classifier has {classes} classes: use (N,) or (N, {classes})."
        )
    if (y < 0).any() or not np.allclose(y.sum(1), 1, atol=1e-2):
        raise InputError("Each row of one-hot or soft labels must be non-negative and sum to 1.")
    if np.count_nonzero(y) == len(y):
        return torch.tensor(y.argmax(1))
    return torch.from_numpy(y.astype(np.float32))


def _indices(y: np.ndarray, classes: int) -> Tensor:
    if len(y) and (y.min() < 0 or y.max() >= classes):
        raise InputError(
            f"Labels run from {int(y.min())} to {int(y.max())}, but with {classes} classes they must lie in "
            f"0 to {classes - 1}. Renumber them, or correct nb_classes."
        )
    return torch.from_numpy(y.astype(np.int64))
