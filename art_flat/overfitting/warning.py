"""Raising a caveat as a warning."""

import contextlib
import inspect
import warnings
from pathlib import Path

from art_flat.errors import Caveat, RobustnessWarning
from art_flat.runtime import processes


def warn(caveat: Caveat) -> None:
    """In the first process alone, and from the user's own line."""
    if processes.rank() == 0:
        package, files = Path(__file__).parents[1], [frame.filename for frame in inspect.stack(0)]
        users = (file != contextlib.__file__ and not Path(file).is_relative_to(package) for file in files)
        level = next((level for level, is_users in enumerate(users, 1) if is_users), 1)
        warnings.warn(RobustnessWarning(caveat), stacklevel=level)
