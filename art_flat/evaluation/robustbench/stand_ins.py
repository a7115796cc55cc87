"""RobustBench, made importable.

As released it imports ``pkg_resources`` and ``autoattack``, which a fresh install has neither of. This file needs no
other part of art-flat, so that a submission can be checked in a process without it.
"""

import importlib
import importlib.resources
import sys
from types import ModuleType
from typing import Any


def import_with_stand_ins() -> ModuleType:
    """Import it with stand-ins for the missing modules, which are taken away again afterwards."""
    from pyautoattack import AutoAttack
    from pyautoattack.state import EvaluationState

    class OfficialInterface(AutoAttack):
        def __init__(self, model: Any, *, log_path: Any = None, **settings: Any) -> None:
            super().__init__(model, **settings)

        def run_standard_evaluation(self, x: Any, y: Any, bs: int = 250, state_path: Any = None) -> Any:
            return super().run_standard_evaluation(x, y, batch_size=bs, state_path=state_path)[0]

    def resource_filename(module: str, name: str) -> str:
        return str(importlib.resources.files(module.partition(".")[0]) / name)

    contents: dict[str, dict[str, Any]] = {
        "pkg_resources": {"resource_filename": resource_filename},
        "autoattack": {"AutoAttack": OfficialInterface},
        "autoattack.state": {"EvaluationState": EvaluationState},
    }
    added = [name for name in contents if name not in sys.modules]
    for name in added:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents[name])
    try:
        return importlib.import_module("robustbench")
    finally:
        for name in added:
            del sys.modules[name]
