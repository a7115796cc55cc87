"""A plain torch module as a network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from art_flat.core.criterion import Criterion
from art_flat.core.network import Network
from art_flat.runtime.weights import tensors_of

LossFunction = Callable[[Tensor, Tensor], Tensor]


def network_around(model: nn.Module, x: Tensor, loss: LossFunction | None = None) -> Network:
    """The classes are counted from the outputs for a few inputs ``x``. By default the loss is their cross-entropy."""
    device = next(iter(tensors_of(model)), x).device
    bare = Network(model, Criterion(nn.CrossEntropyLoss(), 2, device), device)
    with bare.trying(x), torch.no_grad():
        width = bare(x.to(device)).shape[1]
    if loss is None:
        loss = nn.CrossEntropyLoss() if width > 1 else nn.BCEWithLogitsLoss()
    return Network(model, Criterion(loss, max(width, 2), device), device)
