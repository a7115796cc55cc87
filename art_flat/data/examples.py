"""Inputs that are read a batch at a time, wherever they are stored."""

import hashlib
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_flat.data.labels import as_array
from art_flat.errors import InputError

_CHUNK_VALUES = 1 << 21


@dataclass(frozen=True, eq=False)
class Examples:
    """A selection of rows from an array, a memory map or a folder of images. Indexing gives float32 model inputs.

    :param store: Anything with ``shape`` and ``dtype`` that an array of row numbers indexes.
    :param divisor: Stored values are divided by it, on the device, so 8-bit images stay 8-bit until then.
    :param channels_last: Whether stored images are height × width × channel.
    :param official: Whether this is a benchmark's test set, whose examples and their order are fixed.
    """

    store: Any
    rows: np.ndarray
    divisor: float = 1.0
    channels_last: bool = False
    official: bool = False

    @classmethod
    def of(cls, x: Any, *, divisor: float = 1.0, channels_last: bool = False) -> "Examples":
        if isinstance(x, Examples):
            return x
        store = as_array(x)
        if store.dtype.kind not in "biuf" or store.ndim < 2:
            raise InputError(f"Inputs must be numbers, one row an example; got {store.dtype} of shape {store.shape}.")
        return cls(store, np.arange(len(store)), divisor, channels_last)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        chosen = np.asarray(self.rows[index])
        batch = self.decode(self._read(chosen.reshape(-1))).contiguous().numpy()
        return batch[0] if chosen.ndim == 0 else batch

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:].astype(dtype or np.float32, copy=False)

    @property
    def shape(self) -> tuple[int, ...]:
        one = tuple(self.store.shape[1:])
        return (len(self), *((one[-1], *one[:-1]) if self.channels_last else one))

    @property
    def stored_bytes(self) -> int:
        """The size of the examples as ``stored`` gives them."""
        return int(np.prod(self.shape)) * (1 if self.store.dtype == np.uint8 else 4)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.store, np.ndarray) and _mapping_of(self.store) is None

    def subset(self, index: Any) -> "Examples":
        chosen = replace(self, rows=self.rows[index])
        if "fingerprints" in vars(self):
            vars(chosen)["fingerprints"] = self.fingerprints[index]
        return chosen

    def stored(self, index: Any) -> Tensor:
        """A fresh copy of some rows, as uint8 or float32, not yet divided."""
        return self._read(self.rows[index])

    def decode(self, stored: Tensor) -> Tensor:
        return stored.float() if self.divisor == 1 else stored.to(torch.float32, copy=True).div_(self.divisor)

    def chunks(self) -> Iterator[Tensor]:
        size = max(1, _CHUNK_VALUES // max(1, int(np.prod(self.shape[1:]))))
        for first in range(0, len(self), size):
            yield self.stored(slice(first, first + size))

    @cached_property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """The smallest and largest value of each feature. A NaN anywhere shows in both."""
        low = high = self.stored([0]).numpy()[0]
        for chunk in self.chunks():
            values = chunk.numpy()  # NumPy reduces transposed bytes many times as fast.
            low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
        return self.decode(torch.from_numpy(low)), self.decode(torch.from_numpy(high))

    @cached_property
    def digest(self) -> str:
        """A hash of the values that a model would be given, whatever their storage."""
        content = hashlib.sha256(repr(self.shape).encode())
        for chunk in self.chunks():
            content.update(self.decode(chunk).contiguous().numpy().data)
        return content.hexdigest()

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """A 64-bit hash of each example's values, whatever their storage. Identical inputs have equal ones."""
        hashes = bytearray()
        for chunk in self.chunks():
            for row in self._canonical(chunk):
                hashes += hashlib.sha256(row.data).digest()[:8]
        return np.frombuffer(hashes, dtype="<u8")

    def _canonical(self, stored: Tensor) -> Iterable[np.ndarray]:
        """Images of 8-bit levels are hashed as those, so that the way they were divided by 255 does not matter."""
        if stored.ndim > 2 and stored.dtype == torch.uint8 and self.divisor == 255:
            return np.ascontiguousarray(stored.numpy())
        values = np.ascontiguousarray(self.decode(stored).flatten(1).numpy()) + np.float32(0)  # -0.0 becomes 0.0.
        if stored.ndim == 2:
            return values
        with np.errstate(invalid="ignore", over="ignore"):
            levels = np.rint(values * 255).astype(np.uint8)
            whole = np.abs(values * 255 - levels).max(1) < 1e-3
        return (levels[row] if whole[row] else values[row] for row in range(len(values)))

    def _read(self, rows: np.ndarray) -> Tensor:
        mapping = _mapping_of(self.store)
        values = self.store[rows] if mapping is None else _read_mapped(self.store, mapping, rows)
        batch = torch.from_numpy(np.asarray(values, dtype=np.uint8 if values.dtype == np.uint8 else np.float32))
        return batch.permute(0, 3, 1, 2) if self.channels_last else batch


def data_digest(x: Examples, y: Tensor) -> str:
    return hashlib.sha256(x.digest.encode() + y.cpu().contiguous().numpy().tobytes()).hexdigest()


def _read_mapped(store: np.ndarray, mapping: mmap.mmap, rows: np.ndarray) -> np.ndarray:
    """Touching a row can map megabytes around it, so pages are handed back every few rows: memory follows the batch."""
    parts = []
    for group in np.array_split(rows, min(32, 1 + len(rows) // 16)):
        parts.append(store[group])
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)
    return np.concatenate(parts)


def _mapping_of(store: Any) -> mmap.mmap | None:
    """The file mapping behind an array. Copy-on-write maps do not count: their pages may be the only copy."""
    while isinstance(store, np.ndarray) and getattr(store, "mode", None) != "c":
        if isinstance(store, np.memmap) and isinstance(store.base, mmap.mmap):
            return store.base
        store = store.base
    return None
