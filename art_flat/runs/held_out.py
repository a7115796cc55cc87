"""The examples that a run may be evaluated on: those that it was not trained on, in its own classes and columns."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from art_flat.data.classes import class_places
from art_flat.data.examples import data_digest
from art_flat.data.overlap import TRAINED_ON, HeldOut, trained_on, unseen
from art_flat.data.reading import RawData, Split
from art_flat.data.sampling import stratified_order
from art_flat.data.splits import Data
from art_flat.errors import Caveat, InputError
from art_flat.runs.config import Config
from art_flat.runs.folder import RunFolder
from art_flat.runs.metadata import Metadata
from art_flat.runs.sources import NO_OBJECTS, Objects, read_data, read_source_for, reading_for, split_for
from art_flat.runtime.files import replacing
from art_flat.settings.run import FORMAT


def write_trained_on(run: Path, fingerprints: np.ndarray) -> None:
    with replacing(run / TRAINED_ON) as scratch, scratch.open("wb") as file:
        np.save(file, fingerprints)


def read_trained_on(run: Path) -> np.ndarray | None:
    """The fingerprints of a run's training examples. Without the file they come from its data, if that is unchanged."""
    if (path := run / TRAINED_ON).exists():
        try:
            return np.load(path, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
    folder = RunFolder(run)
    metadata = folder.metadata()
    with suppress(InputError):
        if (data := _own(read_data(folder.config(), earlier=metadata), metadata)) is not None:
            return trained_on(data)
    return None


def held_out(
    config: Config, metadata: Metadata, run: Path, *, same_source: bool = True, objects: Objects = NO_OBJECTS
) -> HeldOut:
    """A run's own test split, recognised by content wherever it now is; or other data, less what it trained on."""
    reading = reading_for(config, metadata)
    if objects.data is not None:
        same_source = False
    # Another source's test split is found without its training images being read.
    raw = own = None
    try:
        raw = read_source_for(config, objects, reading)
        if raw.test is None or not (run / TRAINED_ON).exists():
            own = _own(split_for(config, raw), metadata)
    except InputError:
        # Data that is too small to split, or that only today's rules can read, is not the run's own.
        if same_source or (raw is None and not reading.format_1):
            raise
    if own is not None:
        return own_test(own, read_trained_on(run) if (run / TRAINED_ON).exists() else trained_on(own))
    if raw is None or (reading.format_1 and not same_source):
        today = config.model_copy(update={"format": FORMAT})
        raw = read_source_for(today, objects, replace(reading, format_1=False))
    raw = raw.encoded()
    x, y = _whole_or_test(raw)
    split = Split(x, np.array(class_places(raw.classes, metadata.classes))[y])
    if same_source and split_digest(split) != metadata.test_sha256:
        raise InputError(
            f"The data at {config.data} has changed since training. Restore it, or pass a test set as `data`."
        )
    return other_test(split, read_trained_on(run), raw)


def split_digest(split: Split) -> str:
    return data_digest(split.x, torch.from_numpy(split.y))


def own_test(data: Data, fingerprints: np.ndarray | None) -> HeldOut:
    """The test split of the data that a run trains on."""
    held = unseen(data.test, fingerprints, data.notes)
    if data.published and (repeated := np.isin(data.test.x.fingerprints, data.train.x.fingerprints).sum()):
        message = f"{repeated:,} examples of the official test set are in its training set too, and count as usual."
        held.caveats.append(Caveat("benchmark-overlap", message))
    return held


def other_test(split: Split, fingerprints: np.ndarray | None, raw: RawData) -> HeldOut:
    """Examples for a model that may have been trained elsewhere. ``fingerprints`` is what it is known to have seen."""
    if fingerprints is None and raw.test is not None and not raw.published:
        fingerprints = raw.train.x.fingerprints
    held = unseen(split, fingerprints, raw.notes)
    if fingerprints is None and raw.test is None:
        message = (
            "The data has no test split, and the model's training examples are not known, so all of the data is used. "
            "The figures are too high if the model was trained on any of it."
        )
        held.caveats.append(Caveat("unknown-training-data", message))
    return held


def whole_or_test(raw: RawData, fingerprints: np.ndarray | None = None) -> HeldOut:
    """A source's test split, or else all of it."""
    raw = raw.encoded()
    return other_test(_whole_or_test(raw), fingerprints, raw)


def _whole_or_test(raw: RawData) -> Split:
    return raw.train.subset(stratified_order(raw.train.y)) if raw.test is None else raw.test


def _own(data: Data, metadata: Metadata) -> Data | None:
    """The data with the run's order of classes, if it is what the run began with."""
    data = data.with_classes(metadata.classes, class_places(data.classes, metadata.classes))
    return data if split_digest(data.test) == metadata.test_sha256 else None
