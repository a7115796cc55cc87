"""Extra or synthetic examples, mixed into every batch and read from disk a batch at a time."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_flat.core.criterion import probabilities
from art_flat.data.checks import Expected, as_pair
from art_flat.data.examples import Examples, data_digest
from art_flat.data.reading import Reading
from art_flat.data.sources import Batch, Layout, Source, prefetched
from art_flat.errors import InputError

_IDENTIFYING_ROWS = 1000


class MixedSource(Source):
    """Another source's batches, in each of which a share of the examples gives way to extra ones.

    The batch size and the length of an epoch stay as they were. Extra examples are drawn with replacement, from the
    epoch's own random stream, so nothing has to be saved for resuming.
    """

    def __init__(self, main: Source, x: Examples, y: Tensor, share: float, classes: int, layout: Layout) -> None:
        self.main, self.x, self.y, self.share, self.classes, self.layout = main, x, y, share, classes, layout
        self.steps, self.batch_size, self.generator = main.steps, main.batch_size, main.generator
        self.sample, self.extremes = main.sample, main.extremes

    def identity(self) -> str:
        """Hashing all of a file far larger than memory would take minutes, so evenly spaced rows stand for it."""
        rows = slice(None, None, max(1, len(self.x) // _IDENTIFYING_ROWS))
        extra = data_digest(self.x.subset(rows), self.y[rows])
        return f"{self.main.identity()}, with {self.share} of each batch from {len(self.x)} examples {extra}"

    def batches(self, epoch: int, rng: np.random.Generator) -> Iterator[Batch]:
        device, hardware = self.layout.device, self.layout.hardware
        placing, drawing = rng.spawn(self.layout.world)[self.layout.rank].spawn(2)
        usual = int(np.ceil(self.share * self.batch_size / self.layout.world))

        def read(rows: np.ndarray) -> tuple[Tensor, Tensor]:
            return hardware.pinned(self.x.stored(rows)), hardware.pinned(self.y[rows])

        def draws() -> Iterator[np.ndarray]:
            while True:
                yield drawing.integers(len(self.x), size=usual)

        with closing(prefetched(read, draws())) as ahead:
            for batch in self.main.batches(epoch, rng):
                # Rounding at random keeps the share exact on average, however small the batch.
                count = int(self.share * len(batch.x) + placing.random())
                parts = [next(ahead) for _ in range(max(1, -(-count // usual)))]
                x, y = (
                    torch.cat([values.to(device, non_blocking=True) for values in side])[:count]
                    for side in zip(*parts, strict=True)
                )
                places = hardware.pinned(torch.from_numpy(placing.permutation(len(batch.x))[:count]))
                yield self._replaced(batch, places.to(device, non_blocking=True), self.x.decode(x), y)

    def _replaced(self, batch: Batch, places: Tensor, x: Tensor, y: Tensor) -> Batch:
        labels = batch.y
        if labels.ndim != y.ndim:
            labels, y = probabilities(labels, self.classes), probabilities(y, self.classes)
        return Batch(batch.x.index_copy(0, places, x), labels.index_copy(0, places, y), batch.weight)


def with_extra(source: Source, extra_data: Any, share: float, expected: Expected, layout: Layout) -> Source:
    """Mix in ``extra_data``: a pair of arrays, which may be memory-mapped, or the path of arrays or images."""
    if extra_data is None:
        return source
    if not 0 < share < 1:
        raise InputError(f"`extra_share` must lie between 0 and 1, not {share}.")
    pair = _read(extra_data) if isinstance(extra_data, str | Path) else as_pair(extra_data)
    x, y = expected.read(*pair, role="`extra_data`")
    own, other = (float(extremes[1].max() - extremes[0].min()) for extremes in (source.extremes, x.extremes))
    if len(expected.shape) == 3 and max(own, other) > 100 * min(own, other) > 0:
        raise InputError(
            f"The values of `extra_data` span {other:g}, and those of the training data {own:g}. Use one scale."
        )
    return MixedSource(source, x, y, share, expected.classes, layout)


def _read(path: str | Path) -> tuple[Examples, np.ndarray]:
    from art_flat.data.loading import read_source  # Trainers without extra data do without the image readers.

    source = read_source(path, Reading())
    if not all(name.isdecimal() for name in source.classes):
        raise InputError(f"The labels in {path} are names, and a classifier knows only class numbers. Number them.")
    x, y = source.encoded().train
    return x, np.array(source.classes, dtype=np.int64)[y]
