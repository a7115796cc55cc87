"""The statistics that inputs are normalised with."""

import math

import numpy as np

from art_flat.data.examples import Examples


def moments(x: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of each image channel or table column; for images, from 2,000 evenly spaced ones."""
    sample = x if len(x.shape) == 2 else x.subset(slice(None, None, math.ceil(len(x) / 2_000)))
    axes = (0, *range(2, len(x.shape)))
    origin = sample[:64].astype(np.float64).mean(axes, keepdims=True)
    sums = np.zeros((2, x.shape[1]))
    for chunk in sample.chunks():
        values = sample.decode(chunk).numpy().astype(np.float64)
        sums += [(values - origin).sum(axes), ((values - origin) ** 2).sum(axes)]
    shift, square = sums / (np.prod(sample.shape) / x.shape[1])
    return np.ravel(origin) + shift, np.sqrt(np.maximum(square - shift**2, 0))
