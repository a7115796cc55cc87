"""Opening ``.npz`` and ``.npy`` files. Large arrays stay on disk, and nothing is unpickled."""

import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from art_flat.errors import InputError

_IN_MEMORY_BYTES = 1 << 24


def holds_arrays(folder: Path) -> bool:
    return any(path.suffix.lower() == ".npy" for path in folder.iterdir())


def open_arrays(path: Path, labels: str | None, scratch: Path) -> dict[str, np.ndarray]:
    """The arrays of an ``.npz``, of a folder of ``.npy`` files, or of one ``.npy`` with another for its labels."""
    if path.is_dir():
        return {file.stem: _open_npy(file) for file in sorted(path.iterdir()) if _is_npy(file.name)}
    if _is_npy(path.name):
        if labels is None or not Path(labels).is_file():
            raise InputError(f"{path} holds inputs only. Name the .npy file of labels with `label`.")
        return {"x": _open_npy(path), "y": _open_npy(Path(labels))}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if _is_npy(Path(member.filename).name)]
            return {Path(m.filename).stem: _open_member(path, archive, m, scratch) for m in members}
    except (zipfile.BadZipFile, ValueError, EOFError, OSError) as error:
        raise _unreadable(path, error) from error


def _is_npy(name: str) -> bool:
    return name.lower().endswith(".npy") and not name.startswith(".")


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged, or holds Python objects, which are never unpickled: {error}")


def _open_npy(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r" if path.stat().st_size > _IN_MEMORY_BYTES else None, allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise _unreadable(path, error) from error


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, scratch: Path) -> np.ndarray:
    """NumPy cannot map an archive's member, so a large one is mapped where it lies, or unpacked if compressed."""
    with archive.open(member) as content:
        if member.file_size <= _IN_MEMORY_BYTES:
            return np.lib.format.read_array(content, allow_pickle=False)
        if member.compress_type != zipfile.ZIP_STORED:
            with scratch_file(scratch, member.file_size) as unpacked:
                shutil.copyfileobj(content, unpacked)
                unpacked.seek(0)
                return _mapped(unpacked)
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _mapped(file)


def _mapped(file: IO[bytes]) -> np.ndarray:
    header: Any = np.lib.format.read_array_header_2_0
    if np.lib.format.read_magic(file) == (1, 0):
        header = np.lib.format.read_array_header_1_0
    shape, fortran, dtype = header(file)
    if dtype.hasobject:
        raise ValueError("an array has dtype object")
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def scratch_file(folder: Path, size: int) -> IO[bytes]:
    """A nameless file, which the system removes however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if size > 0.9 * shutil.disk_usage(folder).free:
        raise InputError(
            f"Unpacking the data needs {size / 1e9:.1f} GB of scratch space, which {folder} lacks. "
            "Point `data_dir` at a larger disk, or use a smaller `image_size`."
        )
    return tempfile.TemporaryFile(dir=folder)
