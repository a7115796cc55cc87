"""What a run records about its data and its model."""

from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_flat.interop.classifier import classifier_for
from art_flat.settings.encoding import Encoding
from art_flat.settings.framing import Framing
from art_flat.settings.options import Options
from art_flat.settings.radii import Radius


class Metadata(Options):
    """The ``[found]`` table of ``config.toml``, which is ignored in a recipe."""

    shape: tuple[int, ...]
    classes: list[str]
    outputs: int
    eps: Radius
    bounds: Any = None
    columns: list[str] | None = None
    """The names of a table's inputs."""
    mean: list[float]
    std: list[float]
    spread: list[float] | None = None
    """The standard deviation of each channel or input in the training data."""
    train_examples: int = 0
    test_sha256: str = ""
    encoding: Encoding | None = None
    framing: Framing | None = None
    white_level: float | None = None
    """The value of white in image files of floats or of over 8 bits."""
    hub_config: str | None = None
    """A Hugging Face model's configuration as JSON, so that the run opens offline."""

    def classifier(
        self,
        model: nn.Module,
        device: str,
        optimizer: torch.optim.Optimizer | None = None,
        loss: nn.Module | None = None,
    ) -> PyTorchClassifier:
        bounds = None if self.bounds is None else np.array(self.bounds, dtype=np.float32)
        return classifier_for(
            model, self.shape, self.outputs, bounds=bounds, device=device, optimizer=optimizer, loss=loss
        )
