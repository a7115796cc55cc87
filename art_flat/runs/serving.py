"""Raw rows and image files as the inputs that a run's model takes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from art_flat.data.pixels import read_image
from art_flat.errors import InputError
from art_flat.runs.folder import RunFolder
from art_flat.runs.sources import encoding_of

if TYPE_CHECKING:
    import pandas as pd


def encode_rows(
    run_dir: str | Path, rows: "pd.DataFrame | pd.Series | Mapping[str, Any] | Sequence[Mapping[str, Any]]"
) -> np.ndarray:
    """A table's raw rows as float32 inputs, encoded as in training. Columns that the model does not use are ignored.

    :param rows: A ``DataFrame``, a list of dicts, or one row.
    """
    from art_flat.data.encoding import encode_frame  # pandas is slow to import.

    run = RunFolder.open(run_dir)
    if (encoding := encoding_of(run.metadata())) is None:
        raise InputError(f"{run_dir} was not trained on a table with named columns.")
    return encode_frame(rows, encoding, run.config().decimal)


def read_images(run_dir: str | Path, paths: Iterable[str | Path]) -> np.ndarray:
    """Image files as float32 inputs of shape (N, 3, height, width) in 0..1, read as in training."""
    metadata = RunFolder.open(run_dir).metadata()
    if len(metadata.shape) != 3 or metadata.shape[0] != 3:
        raise InputError(f"{run_dir} takes inputs of shape {metadata.shape}, which are not RGB images.")
    size = metadata.shape[1], metadata.shape[2]
    images = [read_image(path, size, framing=metadata.framing, white_level=metadata.white_level) for path in paths]
    return np.array(images, dtype=np.float32).reshape(-1, *size, 3).transpose(0, 3, 1, 2).copy() / np.float32(255)
