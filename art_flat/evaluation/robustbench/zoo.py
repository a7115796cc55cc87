"""Importing RobustBench, or saying how to mend it.

torchattacks' wheel carries a 2022 copy of RobustBench under the same name. Whichever is installed last overwrites the
other, uv may interleave the two, and uninstalling either takes files from both.
"""

import base64
import csv
import hashlib
import importlib.util
import shlex
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import ModuleType

from art_flat.errors import InputError
from art_flat.runtime.old_packages import import_with_stand_ins


def import_robustbench() -> ModuleType:
    """The ``robustbench`` package, which a plain ``import`` cannot load on a fresh install."""
    if damage := _damaged_file():
        raise InputError(_advice(damage))
    try:
        robustbench = import_with_stand_ins()
    except Exception as error:  # A mix of two versions may raise anything.
        raise InputError(_advice(f"importing it fails ({error!r})")) from error
    if not hasattr(robustbench, "benchmark"):
        raise InputError(_advice("it is torchattacks' old copy, or it is incomplete"))
    return robustbench


def _damaged_file() -> str | None:
    """What is wrong with the first of RobustBench's files that is missing or is torchattacks' version."""
    spec = importlib.util.find_spec("robustbench")
    if spec is None or not spec.submodule_search_locations:
        return "it is not installed"
    root, old = Path(next(iter(spec.submodule_search_locations))).parent, _recorded_hashes("torchattacks")
    for name, expected in _recorded_hashes("robustbench").items():
        if not (root / name).is_file():
            return f"{name} is missing"
        found = base64.urlsafe_b64encode(hashlib.sha256((root / name).read_bytes()).digest()).decode().rstrip("=")
        if found != expected and found == old.get(name):
            return f"torchattacks has overwritten {name} with an old copy"
    return None


def _recorded_hashes(distribution: str) -> dict[str, str]:
    """The hash of each file that a distribution put in the ``robustbench`` folder."""
    with suppress(metadata.PackageNotFoundError):
        # Since Python 3.12, metadata.files leaves out the missing ones.
        rows = csv.reader((metadata.distribution(distribution).read_text("RECORD") or "").splitlines())
        return {row[0]: row[1].removeprefix("sha256=") for row in rows if row[0].startswith("robustbench/") and row[1]}
    return {}


def _advice(damage: str) -> str:
    package, python = "robustbench", shlex.quote(sys.executable)
    with suppress(metadata.PackageNotFoundError):
        package += f"=={metadata.version('robustbench')}"
    return (
        f"The robustbench package is damaged: {damage}. Mend it with one of these:\n"
        f"  {python} -m pip install --force-reinstall --no-deps {package}\n"
        f"  uv pip install --python {python} --reinstall --no-deps {package}"
    )
