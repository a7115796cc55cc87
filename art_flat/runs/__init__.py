"""Whole runs from settings to a folder of results: all that the command line does, for Python too."""

from typing import TYPE_CHECKING

from art_flat.lazy import lazy_names

if TYPE_CHECKING:
    from art_flat.runs.config import Config as Config
    from art_flat.runs.evaluating import evaluate_target as evaluate_target
    from art_flat.runs.fitting import fit as fit
    from art_flat.runs.folder import RunFolder as RunFolder
    from art_flat.runs.folder import load as load
    from art_flat.runs.reporting import write_report as write_report
    from art_flat.runs.submitting import submit as submit

_HOMES = {
    "Config": "config",
    "RunFolder": "folder",
    "evaluate_target": "evaluating",
    "fit": "fitting",
    "load": "folder",
    "submit": "submitting",
    "write_report": "reporting",
}
__getattr__, __dir__, __all__ = lazy_names(__name__, _HOMES)
