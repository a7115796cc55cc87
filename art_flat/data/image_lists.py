"""Images that a table lists by file name."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from art_flat.data.cells import Sheet
from art_flat.data.examples import Examples
from art_flat.data.folders import has_image_suffix, walk
from art_flat.data.images import image_examples
from art_flat.data.reading import Reading
from art_flat.errors import InputError
from art_flat.settings.names import listed


def listed_images(
    sheet: Sheet, columns: list[str], folder: Path, reading: Reading, notes: list[str]
) -> Examples | None:
    """The images that one of these columns names, or None for a table of features.

    Names are paths from ``image_dir``, by default the table's own folder. A bare name, with or without its ending,
    is looked for in the folders below as well.
    """
    root = Path(reading.image_dir).expanduser() if reading.image_dir else folder
    first = {name: str(sheet.frame[name].iloc[0]).strip() for name in columns}
    with_ending = [name for name in columns if has_image_suffix(first[name])]
    only = sheet.frame[columns[0]]
    lone_text = len(columns) == 1 and only.dtype.kind == "O" and only.is_unique
    candidates = with_ending or (columns if reading.image_dir or lone_text else [])

    @cache
    def by_name() -> dict[str, list[str]]:
        files = defaultdict(list)
        for path in filter(has_image_suffix, walk(root)):
            files[Path(path).name].append(path)
            files[Path(path).stem].append(path)
        return files

    def find(cell: str) -> list[str]:
        path = root / cell.replace("\\", "/")
        return [str(path)] if cell and path.is_file() else by_name().get(cell, [])

    found = [name for name in candidates if any(find(str(cell).strip()) for cell in sheet.frame[name].head(20))]
    if not found and not reading.image_dir and (not with_ending or len(columns) > 2):
        return None
    if len(found) > 1:
        raise InputError(f"The columns {listed(found)} all name images. Leave all but one out with `drop`.")
    column, paths = (found or candidates)[0], []
    for row, cell in sheet.frame[column].items():
        if len(files := find(str(cell).strip())) != 1:
            count = f"{len(files)} images" if files else "no image"
            raise InputError(f"{sheet.place} {row}: {cell!r} names {count} in {root}. Set `image_dir` to their folder.")
        paths += files
    notes.append(f"The column {column!r} names the images." + " The other columns are not used." * (len(columns) > 1))
    return image_examples(paths, paths, reading, notes)
