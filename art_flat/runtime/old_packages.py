"""Importing two packages whose releases need things that are gone: RobustBench, and the timm that it pins.

This file needs no other part of art-flat, so that a submission can be checked in a process without it.
"""

import importlib
import importlib.resources
import sys
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch


def import_timm() -> ModuleType:
    """timm 1.0.9 marks one class with ``torch.jit.interface``, which torch 2.16 has dropped."""
    mark = getattr(torch.jit, "interface", lambda kind: kind)
    with patch.object(torch.jit, "interface", mark, create=True):
        return importlib.import_module("timm")


def import_with_stand_ins() -> ModuleType:
    """RobustBench, with stand-ins for ``pkg_resources`` and ``autoattack``, which are taken away again afterwards."""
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
    import_timm()
    added = [name for name in contents if name not in sys.modules]
    for name in added:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents[name])
    try:
        return importlib.import_module("robustbench")
    finally:
        for name in added:
            del sys.modules[name]
