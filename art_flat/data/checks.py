"""Checks on data against the classifier that it is meant for."""

from collections.abc import Iterator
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


def as_pair(data: Any) -> tuple[Any, Any]:
    """Inputs and labels from a pair; or from a ``Dataset`` or ``DataLoader``, which is read into memory."""
    if isinstance(data, Dataset | DataLoader):
        batches = list(data if isinstance(data, DataLoader) else DataLoader(data, batch_size=256))
        if batches and all(isinstance(batch, list | tuple) and len(batch) >= 2 for batch in batches):
            x, y = (np.concatenate([as_array(batch[part]) for batch in batches]) for part in range(2))
            return x, y
    elif isinstance(data, list | tuple) and len(data) == 2:
        return data[0], data[1]
    raise InputError("Expected a pair (x, y), or a Dataset or DataLoader that gives such pairs.")
