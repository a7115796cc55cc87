"""The loss that a run's settings name."""

import numpy as np
import torch
from torch import Tensor, nn

from art_flat.errors import InputError
from art_flat.runs.config import Config
from art_flat.settings.names import class_numbers

_FEWEST = 5
"""A class with fewer examples is weighted as if it had this many, or one mislabelled row would rule the loss."""


def loss_for(config: Config, classes: list[str], outputs: int, labels: np.ndarray) -> nn.Module:
    weights = class_weights(config.class_weights, classes, labels)
    if outputs == 1:
        if config.label_smoothing:
            raise InputError("`label_smoothing` needs one output for each class. Leave it out, or `one_logit`.")
        if weights is None:
            return nn.BCEWithLogitsLoss()
        return nn.BCEWithLogitsLoss(pos_weight=weights[1:] / weights[0])
    # The mean reduction would divide by each batch's own weights, which undoes them where most batches lack a class.
    reduction = "mean" if weights is None else "none"
    return nn.CrossEntropyLoss(weights, reduction=reduction, label_smoothing=config.label_smoothing)


def class_weights(choice: str | dict[str, float], classes: list[str], labels: np.ndarray) -> Tensor | None:
    """One weight for each class, scaled so that the mean over the examples is 1."""
    if choice == "none":
        return None
    if isinstance(choice, dict):
        weights = np.full(len(classes), choice.get("*", 1.0))
        named = {name: weight for name, weight in choice.items() if name != "*"}
        weights[class_numbers(list(named), classes, len(classes))] = list(named.values())
    else:
        weights = 1 / np.bincount(labels, minlength=len(classes)).clip(_FEWEST)
    return torch.tensor(weights / weights[labels].mean(), dtype=torch.float32)
