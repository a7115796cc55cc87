"""Collecting the adversarial examples of an evaluation, and saving them."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from art_flat.errors import InputError
from art_flat.evaluation.curve import Radius
from art_flat.evaluation.result import Adversarial
from art_flat.runtime.files import replacing

_MARK = "written_by_art_flat"


def collect(radius: Radius, smaller: list[Radius]) -> Adversarial:
    """A point that was found at a smaller radius serves at this one too."""
    bench, net = radius.bench, radius.bench.judge.exact
    points = {row: x for other in (*smaller, radius) for row, x in (other.bench.progress.points or {}).items()}
    rows = np.flatnonzero(bench.data.right & ~radius.robust)
    x = np.array([points[row] for row in rows.tolist()], dtype=np.float32).reshape(len(rows), *bench.data.x.shape[1:])
    predicted = np.empty_like(rows)
    for first in range(0, len(rows), bench.batch_size):
        part = slice(first, first + bench.batch_size)
        outputs = bench.judge.outputs(torch.from_numpy(x[part]).to(net.device))
        predicted[part] = net.scores(outputs).argmax(1).cpu().numpy()
    return Adversarial(rows, x, bench.data.y[rows], predicted)


def check_destination(path: Path) -> None:
    """Only earlier adversarial examples may be replaced. A data set's arrays can have the same names."""
    if path.suffix != ".npz":
        raise InputError(f"`adversarial` must name a file that ends in .npz, not {path.name}.")
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path} exists, and art-flat did not write it. Give `adversarial` another file.")


def save(examples: Adversarial, path: Path) -> None:
    arrays: dict[str, Any] = examples._asdict()
    with replacing(path) as scratch:
        np.savez(scratch, **arrays)
        with zipfile.ZipFile(scratch, "a") as archive:
            archive.comment = _MARK.encode()


def _is_ours(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _MARK.encode()
