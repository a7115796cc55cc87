"""Data from a folder of images, with a subfolder for each class, and perhaps one for each split above those."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from art_flat.data.classes import number_classes
from art_flat.data.images import image_examples
from art_flat.data.reading import RawData, Reading, Split
from art_flat.data.sampling import stratified_order
from art_flat.data.spellings import split_named
from art_flat.errors import Caveat, InputError
from art_flat.settings.names import listed

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "TGA", "PCX", "QOI", "ICO")
_UNREADABLE = {
    *(".heic", ".heif", ".jxl", ".svg", ".exr", ".hdr", ".psd", ".eps", ".dcm", ".dicom", ".nii", ".fits", ".npy"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
_FORMAT_1_SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation")


def read_folder(root: Path, reading: Reading) -> RawData:
    notes: list[str] = []
    parts = _format_1_splits(root) if reading.format_1 else _split_folders(root)
    if "validation" in parts and "test" not in parts and len(parts) > 1:
        parts["test"] = parts.pop("validation")
        notes.append(f"{parts['test'].name}/ is the test split; validation examples are held out of the training set.")
    skipped: list[str] = []
    files = {role: _labelled_files(folder, skipped, reading.format_1) for role, folder in parts.items()}
    if skipped:
        shown = listed((os.path.relpath(path, root) for path in skipped), 3)
        notes.append(Caveat("skipped-files", f"{len(skipped):,} files or folders gave no labelled image: {shown}."))
    labels, classes = number_classes(
        [np.array([*f.values()]) for f in files.values()], notes, format_1=reading.format_1
    )
    indices = dict(zip(files, labels, strict=True))
    first = "train" if "train" in files else next(iter(files))
    if untrained := [classes[index] for index in np.setdiff1d(np.arange(len(classes)), indices[first])]:
        raise InputError(f"These classes have no training images: {listed(untrained)}.")
    x = image_examples([path for paths in files.values() for path in paths], list(files[first]), reading, notes)
    splits, start = {}, 0
    for role, y in indices.items():
        split = Split(x.subset(slice(start, start := start + len(y))), y)
        splits[role] = split if role == first else split.subset(stratified_order(y))
    return RawData.of(splits, classes, bounds=(0.0, 1.0), notes=notes)


def _split_folders(root: Path) -> dict[str, Path]:
    """Each split's folder. A layout in which splits could be taken for classes, or be passed over, is refused."""
    root = _unwrapped(root)
    folders = _subfolders(root)
    roles = {folder: split_named(folder.name) for folder in folders}
    named = [folder for folder in folders if roles[folder]]
    # "train" may be one class among others, such as "bus"; then it holds images and no class folders.
    if not any(map(_subfolders, named)) and (len({roles[folder] for folder in named}) < 2 or len(named) < len(folders)):
        inner = [{child.name for child in _subfolders(folder)} for folder in folders]
        if len(folders) > 1 and len(shared := set.intersection(*inner)) > 1:
            raise InputError(
                f"{listed(folder.name for folder in folders)} in {root} all hold {listed(sorted(shared))}, so either "
                "could be the classes. Lay the images out as train/CLASS/image and test/CLASS/image."
            )
        return {"train": root}
    parts = {str(roles[folder]): _unwrapped(folder) for folder in named}
    others = [folder for folder in folders if not roles[folder] and any(map(has_image_suffix, walk(folder)))]
    if others or len(parts) < len(named) or ("train" not in parts and len(parts) > 1):
        raise InputError(
            f"{root} has images in {listed(folder.name for folder in [*named, *others])}, and it is not clear which "
            "split each is. Keep one folder for each of train, test and perhaps val there, and move the others away."
        )
    return parts


def _format_1_splits(root: Path) -> dict[str, Path]:
    parts = {str(split_named(f.name.lower())): f for f in _subfolders(root) if f.name.lower() in _FORMAT_1_SPLITS}
    return parts if "train" in parts and _subfolders(parts["train"]) else {"train": root}


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often puts the data's folder inside another."""
    only = _subfolders(folder)
    return only[0] if len(only) == 1 and len(_subfolders(only[0])) > 1 else folder


def _hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name))


def _suffix(path: str) -> str:
    return "." + path.rpartition(".")[2].lower()


def has_image_suffix(path: str) -> bool:
    return _suffix(path) in SUFFIXES


def walk(folder: Path, *, follow_links: bool = True) -> Iterator[str]:
    """Every visible file below a folder, in a fixed order. A folder that links lead to twice is entered once."""

    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.")

    entered = set(folder.resolve().parents)
    for parent, children, files in os.walk(folder, onerror=unreadable, followlinks=follow_links):
        again = (real := Path(parent).resolve()) in entered
        entered.add(real)
        children[:] = [] if again else sorted(child for child in children if not _hidden(child))
        yield from () if again else (f"{parent}{os.sep}{file}" for file in sorted(files) if not _hidden(file))


def _labelled_files(folder: Path, skipped: list[str], format_1: bool) -> dict[str, str]:
    """Each image's class. Whatever else is there joins ``skipped``."""
    labels = {}
    for entry in sorted(path for path in folder.iterdir() if not _hidden(path.name)):
        if not entry.is_dir():
            skipped += [str(entry)] if has_image_suffix(entry.name) or not entry.exists() else []
            continue
        paths = list(walk(entry, follow_links=not format_1))
        skipped += [] if paths else [str(entry)]
        for path in paths:
            if has_image_suffix(path) or (not format_1 and _is_other_image(path)):
                labels[path] = entry.name
            else:
                skipped.append(path)
    if not labels:
        raise InputError(f"{folder} has no class folders with images. Lay them out as {folder.name}/CLASS/image.png.")
    return labels


def _is_other_image(path: str) -> bool:
    """A file without a usual ending is known by its content."""
    if _suffix(path) in _UNREADABLE or path.lower().endswith(".nii.gz"):
        raise InputError(f"{path} is a kind of image that cannot be read. Convert such files to PNG or JPEG.")
    if not Path(path).exists():
        raise InputError(f"{path} is a link that leads nowhere. Mend or remove it.")
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
