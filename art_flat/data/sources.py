"""Where an epoch's batches come from: arrays held on the device or streamed, loaders, and ART generators."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from art.data_generators import DataGenerator, NumpyDataGenerator, PyTorchDataGenerator
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from art_flat.core.criterion import class_indices, probabilities
from art_flat.data.checks import Expected, batch_pair, is_dataset
from art_flat.data.examples import Examples, data_digest
from art_flat.errors import InputError
from art_flat.runtime.hardware import Hardware

_SAMPLE = 512


class Batch(NamedTuple):
    """This process's part of a batch, on the device. ``weight`` evens out parts of unequal size."""

    x: Tensor
    y: Tensor
    weight: float = 1.0


class Layout(NamedTuple):
    """How batches are dealt: to which device, among how many processes, in how many accumulated parts."""

    device: torch.device
    rank: int = 0
    world: int = 1
    parts: int = 1

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.device)

    @property
    def smallest(self) -> int:
        """A smaller last batch joins the one before: BatchNorm needs two examples in every pass."""
        return 2 * self.world * self.parts

    def share(self, rows: Any) -> tuple[Any, float]:
        mine = rows[self.rank :: self.world]
        return mine, len(mine) * self.world / len(rows)


def batch_spans(examples: int, batch_size: int, layout: Layout) -> list[slice]:
    if examples < layout.world * layout.parts:
        raise InputError("The examples do not fill one batch. Lower `batch_size` or `accumulate`.")
    starts = list(range(0, examples, batch_size))
    if len(starts) > 1 and examples - starts[-1] < min(layout.smallest, batch_size):
        starts.pop()
    return list(map(slice, starts, [*starts[1:], examples]))


class Source(ABC):
    steps: int
    """Batches in an epoch."""
    batch_size: int
    sample: tuple[Tensor, Tensor]
    """A fixed few hundred training examples on the device, for trials and probes."""
    extremes: tuple[Tensor, Tensor]
    generator: torch.Generator | None = None
    """A random stream of the user's that shuffles the data, which checkpoints must keep."""

    @abstractmethod
    def batches(self, epoch: int, rng: np.random.Generator) -> Iterator[Batch]: ...

    @abstractmethod
    def identity(self) -> str:
        """Text that changes when the data does."""


class ArraySource(Source):
    """Examples that can be read in any order. They move to a GPU once if they fit, and stream with prefetch if not."""

    def __init__(
        self, x: Examples, y: Tensor, batch_size: int, layout: Layout, *, shuffle: bool = True, drop_last: bool = False
    ) -> None:
        self.x, self.y, self.batch_size, self.layout, self.shuffle = x, y, batch_size, layout, shuffle
        self.spans = batch_spans(len(x) - len(x) % batch_size if drop_last else len(x), batch_size, layout)
        self.steps = len(self.spans)
        self.extremes = x.extremes
        rows = np.random.default_rng(0).choice(len(x), min(len(x), _SAMPLE), replace=False)
        self.sample = torch.from_numpy(x[rows]).to(layout.device), y[torch.from_numpy(rows)].to(layout.device)
        self.resident = self._upload() if layout.hardware.keeps_resident(x.stored_bytes) else None

    def identity(self) -> str:
        return data_digest(self.x, self.y)

    def batches(self, epoch: int, rng: np.random.Generator) -> Iterator[Batch]:
        order = rng.permutation(len(self.x)) if self.shuffle else np.arange(len(self.x))
        device, hardware = self.layout.device, self.layout.hardware
        if self.resident is not None:
            on_device = torch.from_numpy(order).to(device)
            for span in self.spans:
                rows, weight = self.layout.share(on_device[span])
                yield Batch(self.x.decode(self.resident[0][rows]), self.resident[1][rows], weight)
            return

        def read(span: slice) -> Batch:
            rows, weight = self.layout.share(order[span])
            x, y = self.x.stored(rows), torch.from_numpy(self.y.numpy()[rows])
            return Batch(hardware.pinned(x), hardware.pinned(y), weight)

        at_hand = self.x.in_memory and not hardware.is_gpu
        for x, y, weight in map(read, self.spans) if at_hand else prefetched(read, self.spans):
            yield Batch(self.x.decode(x.to(device, non_blocking=True)), y.to(device, non_blocking=True), weight)

    def _upload(self) -> tuple[Tensor, Tensor]:
        held = torch.empty(self.x.shape, dtype=self.x.stored([0]).dtype, device=self.layout.device)
        first = 0
        for chunk in self.x.chunks():
            held[first : first + len(chunk)] = chunk
            first += len(chunk)
        return held, self.y.to(self.layout.device)


class StreamSource(Source):
    """Batches that arrive in the user's own order, each checked as it comes."""

    def __init__(
        self,
        epoch_of: Callable[[int], Iterable[Any]],
        ahead: Iterable[Any],
        steps: int,
        expected: Expected,
        layout: Layout,
        *,
        already_shared: bool = False,
    ) -> None:
        self.epoch_of, self.steps, self.expected, self.layout = epoch_of, steps, expected, layout
        self.already_shared = already_shared
        seen: list[Batch] = []
        for batch in ahead:
            seen.append(self._read(batch))
            if sum(len(batch.x) for batch in seen) >= _SAMPLE:
                break
        if not seen:
            raise InputError("The data gives no batches.")
        self.batch_size = max(len(batch.x) for batch in seen)
        x, y, _ = self._joined(seen)
        self.sample = x[:_SAMPLE].to(layout.device), y[:_SAMPLE].to(layout.device)
        self.extremes = x.amin(0), x.amax(0)

    def identity(self) -> str:
        x, y = self.sample
        return f"{self.steps} batches from {data_digest(Examples.of(x), class_indices(y))}"

    def batches(self, epoch: int, rng: np.random.Generator) -> Iterator[Batch]:
        held: Batch | None = None
        for batch in map(self._read, self.epoch_of(epoch)):
            if held is not None and len(batch.x) < min(self.layout.smallest, self.batch_size):
                batch = self._joined([held, batch])
            elif held is not None:
                yield self._deal(held)
            held = batch
        if held is not None:
            yield self._deal(held)

    def _read(self, batch: Any) -> Batch:
        x, y = self.expected.read(*batch_pair(batch))
        return Batch(x.stored(slice(None)).float(), y)

    def _joined(self, batches: list[Batch]) -> Batch:
        soft = any(batch.y.ndim == 2 for batch in batches)
        labels = [probabilities(batch.y, self.expected.classes) if soft else batch.y for batch in batches]
        return Batch(torch.cat([batch.x for batch in batches]), torch.cat(labels))

    def _deal(self, batch: Batch) -> Batch:
        x, y, weight = batch
        if not self.already_shared:
            (x, weight), (y, _) = self.layout.share(x), self.layout.share(y)
        x, y = map(self.layout.hardware.pinned, (x, y))
        return Batch(x.to(self.layout.device, non_blocking=True), y.to(self.layout.device, non_blocking=True), weight)


def source_for(x: Any, y: Any, batch_size: int, expected: Expected, layout: Layout, *, shuffle: bool = True) -> Source:
    """The source for anything that ``fit`` or ``fit_generator`` may be given."""
    if not is_dataset(x) and not isinstance(x, DataLoader | DataGenerator):
        return ArraySource(*expected.read(x, y), batch_size, layout, shuffle=shuffle)
    if y is not None:
        raise InputError(f"A {type(x).__name__} brings its own labels. Leave `y` out.")
    if type(x) is TensorDataset and len(x.tensors) == 2:
        return ArraySource(*expected.read(*x.tensors), batch_size, layout, shuffle=shuffle)
    if type(x) is NumpyDataGenerator:
        examples, labels = expected.read(x.x, x.y)
        return ArraySource(examples, labels, x.batch_size, layout, shuffle=x.shuffle, drop_last=x.drop_remainder)
    if type(x) is PyTorchDataGenerator:
        return _loader_source(x.iterator, expected, layout)
    if isinstance(x, DataGenerator):
        return _generator_source(x, expected, layout)
    if is_dataset(x):
        workers = 0 if isinstance(x, IterableDataset) else layout.hardware.loader_workers(layout.world)
        workers = workers if workers and _on_host(x[0]) else 0
        shuffled = shuffle and not isinstance(x, IterableDataset)
        x = DataLoader(
            x, batch_size, shuffled, num_workers=workers, multiprocessing_context="fork" if workers else None
        )
    return _loader_source(x, expected, layout)


def _loader_source(loader: Any, expected: Expected, layout: Layout) -> Source:
    try:
        steps = len(loader)
    except TypeError:
        raise InputError("The data has no length, which the schedules need. Give the dataset a __len__.") from None
    shared = isinstance(loader.sampler, DistributedSampler)

    def epoch_of(epoch: int) -> Iterable[Any]:
        if shared:
            loader.sampler.set_epoch(epoch)
        return loader

    state = None if loader.generator is None else loader.generator.get_state()
    source = StreamSource(epoch_of, loader, steps, expected, layout, already_shared=shared)
    if state is not None:
        source.generator = loader.generator.set_state(state)
    return source


def _generator_source(generator: DataGenerator, expected: Expected, layout: Layout) -> Source:
    if generator.size is None:
        raise InputError("The generator's size is None. Give it the number of examples in an epoch.")
    steps = math.ceil(generator.size / generator.batch_size)
    # A generator cannot rewind, so the batches drawn for the sample are kept to open the first epoch.
    drawn = deque(generator.get_batch() for _ in range(min(steps, math.ceil(_SAMPLE / generator.batch_size))))

    def epoch_of(epoch: int) -> Iterator[Any]:
        return (drawn.popleft() if drawn else generator.get_batch() for _ in range(steps))

    return StreamSource(epoch_of, list(drawn), steps, expected, layout)


def _on_host(item: Any) -> bool:
    """A forked worker cannot use a GPU, so a Dataset that keeps its tensors there is read in this process."""
    if isinstance(item, Tensor):
        return item.is_cpu
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else ()
    return all(map(_on_host, parts))


def prefetched[T](read: Callable[[Any], T], requests: Iterable[Any], depth: int = 3) -> Generator[T, None, None]:
    """The result of each request, read a few ahead on another thread."""
    with ThreadPoolExecutor(1) as reader:
        jobs = (reader.submit(read, request) for request in requests)
        waiting: deque[Future[T]] = deque(islice(jobs, depth))
        while waiting:
            waiting.extend(islice(jobs, 1))
            yield waiting.popleft().result()
