"""Checks on data against the classifier that it is meant for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from art_flat.core.scale import outside_bounds
from art_flat.core.threat import Threat
from art_flat.data.examples import Examples
from art_flat.data.labels import as_array, read_labels
from art_flat.data.spellings import part_named
from art_flat.errors import InputError, refuse


@dataclass(frozen=True)
class Expected:
    """What a classifier takes."""

    shape: tuple[int, ...]
    classes: int
    threat: Threat

    def read(self, x: Any, y: Any, *, role: str = "") -> tuple[Examples, Tensor]:
        """Inputs and labels in canonical form, or one error with everything that is wrong with them."""
        examples = Examples.of(x)
        problems = list(self._input_problems(examples))
        try:
            labels = read_labels(y, self.classes)
            if len(labels) != len(examples):
                problems.append(f"There are {len(examples)} inputs but {len(labels)} labels.")
        except InputError as error:
            problems.append(str(error))
        refuse(f"{role}: {problem}" if role else problem for problem in problems)
        return examples, labels

    def _input_problems(self, x: Examples) -> Iterator[str]:
        if not len(x):
            yield "There are no examples."
        elif x.shape[1:] != self.shape:
            reordered = len(self.shape) == 3 and sorted(x.shape[1:]) == sorted(self.shape)
            fix = "Transpose the channel axis." if reordered else "Reshape them, or correct input_shape."
            yield f"Inputs have shape {x.shape[1:]}, but the classifier's input_shape is {self.shape}. {fix}"
        else:
            yield from outside_bounds(self._on_host, *x.extremes)

    @cached_property
    def _on_host(self) -> Threat:
        """Fetching the bounds from a GPU for each streamed batch would stall it."""
        low, high = (None if bound is None else bound.cpu() for bound in (self.threat.low, self.threat.high))
        return replace(self.threat, low=low, high=high)


def batch_pair(batch: Any) -> tuple[Any, Any]:
    """Inputs and labels from a batch: its first two items, or the entries of a dict that go by a usual name."""
    if isinstance(batch, Mapping):
        if "pixel_values" in batch:  # Hugging Face's transforms leave the raw image beside it.
            batch = {key: value for key, value in batch.items() if key == "pixel_values" or part_named(key) != "x"}
        inputs, labels = ([key for key in batch if part_named(str(key)) == part] for part in "xy")
        if len(inputs) != 1 or len(labels) != 1:
            raise InputError(
                "A batch that is a dict needs one key for inputs, such as pixel_values, image or x, and one for "
                f"labels, such as label or y. This one has: {', '.join(map(str, batch))}."
            )
        return batch[inputs[0]], batch[labels[0]]
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise InputError(f"Each batch must be a pair (inputs, labels) or a dict of both, not {type(batch).__name__}.")
    return batch[0], batch[1]


def is_dataset(data: Any) -> bool:
    """Whether indexing gives one example with its label. Hugging Face's data sets do so without being torch's."""
    return isinstance(data, Dataset) or hasattr(data, "with_format")


def array_batches(data: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One pass over a ``Dataset`` or ``DataLoader``."""
    try:
        for batch in data if isinstance(data, DataLoader) else DataLoader(data, batch_size=256):
            x, y = batch_pair(batch)
            yield as_array(x), as_array(y)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"The data must give tensors of one shape, each with its label, but: {error}") from error


def as_pair(data: Any) -> tuple[Any, Any]:
    """Inputs and labels from a pair or a dict; or from a ``Dataset`` or ``DataLoader``, which is read into memory."""
    if is_dataset(data) or isinstance(data, DataLoader):
        if batches := list(array_batches(data)):
            x, y = map(np.concatenate, zip(*batches, strict=True))
            return x, y
    elif isinstance(data, Mapping) or (isinstance(data, list | tuple) and len(data) == 2):
        return batch_pair(data)
    raise InputError("Expected a pair (x, y), or a Dataset or DataLoader that gives such pairs.")
