"""Keeping the caller's torch modes out of our work, and our changes of mode out of the caller's model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def plain_torch() -> Iterator[None]:
    """Undo the caller's ``inference_mode``, ``no_grad`` and ``autocast``, which would blunt attacks or stale weights.

    Every public function that runs a model is decorated with it.
    """
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    with torch.inference_mode(False), torch.enable_grad():
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)
        try:
            yield
        finally:
            for kind in kinds:
                torch.set_autocast_enabled(kind, True)
            # The caller's block may hold half-precision copies of weights that have since been trained.
            torch.clear_autocast_cache()


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Put every layer back in its own mode afterwards; ``model.train()`` alone would thaw frozen layers."""
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])
        for layer, training in modes:
            if layer.training != training:
                layer.training = training
