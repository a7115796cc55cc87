"""A trained model in forms that run without art-flat."""

import copy
import importlib.util
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from art_flat.errors import InputError
from art_flat.runtime.files import replacing

log = logging.getLogger("art_flat")


def require_onnx() -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript")):
        raise InputError("ONNX export needs two more packages. Run: pip install onnx onnxscript")


def export(model: nn.Module, shape: tuple[int, ...], path: Path, onnx_path: Path | None = None) -> None:
    """Write the model, for the CPU and any batch size. One that torch cannot trace is reported, not fatal."""
    # The example is stored in the file, so it must not be the user's data.
    example = (torch.zeros(2, *shape),)
    try:
        with _hushed():
            portable = copy.deepcopy(model).cpu().eval()
            program = torch.export.export(portable, example, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            with replacing(path) as scratch:
                torch.export.save(program, scratch)
            if onnx_path is not None:
                path = onnx_path
                converted = torch.onnx.export(program, input_names=["inputs"], output_names=["logits"], verbose=False)
                assert converted is not None
                with replacing(path) as scratch:
                    converted.save(scratch, external_data=False)
    except OSError:
        raise
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        log.warning("%s was not written; model.pt has the weights. %s", path.name, str(error).partition("\n")[0])


def load_exported(path: str | Path, device: torch.device | str) -> nn.Module:
    """A ``model.pt2`` as a module. Its layers are fixed in eval mode, so asking for a mode changes nothing."""
    try:
        with _hushed():
            # The graph names a device wherever the model made a tensor, and ``to`` would leave those behind.
            module = move_to_device_pass(torch.export.load(path), device).module()
    except (RuntimeError, OSError, ValueError, KeyError, AssertionError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be opened as a model that torch.export saved: {error}") from error
    # torch gives the object a train and an eval of its own, which only raise.
    for name in ("train", "eval"):
        vars(module).pop(name, None)
    return module.eval()


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporters warn about their own internals, which a user can do nothing about."""
    noisy = logging.getLogger("torch.onnx")
    level = noisy.level
    noisy.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        noisy.setLevel(level)
