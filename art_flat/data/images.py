"""Image files as an array of one size."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from art_flat.data.array_files import scratch_file
from art_flat.data.examples import Examples
from art_flat.data.pixels import common_white_level, decode, opened
from art_flat.data.reading import Reading
from art_flat.errors import InputError

LARGEST_SIDE = 4096
_LARGEST_ENLARGED_SIDE = 1024


class ImageFiles:
    """Images as an array. Each is decoded once, on first use, into a scratch file that later epochs stream from."""

    dtype = np.dtype(np.uint8)

    def __init__(self, paths: list[str], size: tuple[int, int], reading: Reading) -> None:
        self.paths, self.size, self.reading = paths, size, reading
        self.shape = (len(paths), *size, 3)
        self.white_level = 65535.0 if reading.format_1 else reading.white_level
        """Unless given, it is known once an image of floats or of over 8 bits has been read."""
        self._file: Any = scratch_file(reading.folder, int(np.prod(self.shape)))
        weakref.finalize(self, self._file.close)
        self._decoded = np.zeros(len(paths), dtype=bool)
        self._lock = threading.Lock()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), *self.shape[1:]), dtype=np.uint8)
        missing = rows[~self._decoded[rows]]
        # Threads help only where decoding, which releases the GIL, outweighs Python's own work.
        if len(missing) and Path(self.paths[missing[0]]).stat().st_size > 8192:
            with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as decoders:
                list(decoders.map(self._fill, pixels, rows.tolist()))
        else:
            list(map(self._fill, pixels, rows.tolist()))
        return pixels

    def _fill(self, image: np.ndarray, row: int) -> None:
        known = self._decoded[row]
        if not known:
            image[:] = decode(self.paths[row], self.size, self.reading.framing, self._white, not self.reading.format_1)
        with self._lock:
            self._file.seek(row * image.size)
            (self._file.readinto if known else self._file.write)(image.data)
            self._decoded[row] = True

    def _white(self) -> float:
        with self._lock:
            self.white_level = self.white_level or common_white_level(self.paths)
            return self.white_level


def image_examples(paths: list[str], sized_by: list[str], reading: Reading, notes: list[str]) -> Examples:
    """The images at the size that was asked for, or else at one that suits those of ``sized_by``."""
    if reading.size is not None and reading.run_size is None:
        _check_size(reading.size, sized_by)
    size = reading.size or reading.run_size or _common_size(sized_by, reading)
    notes.append(f"Images are read as RGB in 0..1, scaled and centre-cropped to {size[0]}×{size[1]}.")
    return Examples(ImageFiles(paths, size, reading), np.arange(len(paths)), 255.0, channels_last=True)


def _sizes(paths: list[str], upright_up_to: int) -> set[tuple[int, int]]:
    """The widths and heights of a sample. Turning an image upright decodes it, so large ones are not turned."""
    sizes = set()
    for path in paths[:: max(1, len(paths) // 200)]:
        with opened(path) as image:
            sizes.add(ImageOps.exif_transpose(image).size if max(image.size) <= upright_up_to else image.size)
    return sizes


def _common_size(paths: list[str], reading: Reading) -> tuple[int, int]:
    """Images that share a size keep it if it is at most the usual one; others are brought to that."""
    usual = reading.usual_side if reading.framing is None else min(reading.framing.crop)
    sizes = _sizes(paths, usual)
    side = min(usual, max(map(max, sizes)))
    (width, height), *others = sizes
    if not others and max(height, width) == side:
        return height, width
    return (side, side) if reading.framing is None else reading.framing.crop


def _check_size(size: tuple[int, int], paths: list[str]) -> None:
    if min(size) < 1 or max(size) > LARGEST_SIDE:
        raise InputError(f"`image_size` must lie between 1 and {LARGEST_SIDE}, not {size[0]}×{size[1]}.")
    if max(size) > _LARGEST_ENLARGED_SIDE and max(size) > (own := max(map(max, _sizes(paths, 0)))):
        raise InputError(f"`image_size` is {max(size)}, and the images are {own} pixels across at most. Lower it.")
