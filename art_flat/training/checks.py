"""Reasons to refuse a run before it starts."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from art_flat.core.attacks import slope
from art_flat.core.criterion import look_like_probabilities, margin
from art_flat.core.network import Network
from art_flat.core.scale import radius_too_large, radius_too_small
from art_flat.core.threat import Threat
from art_flat.methods import Method
from art_flat.runtime.randomness import private_streams
from art_flat.runtime.weights import swapped_in

log = logging.getLogger("art_flat")


def radius_problems(threat: Threat, method: Method, smallest: Tensor, largest: Tensor, sample: Tensor) -> Iterator[str]:
    own = [replace(threat, eps=torch.tensor(attack.eps)) for attack in method.attacks() if attack.eps is not None]
    for one in (threat, *own):
        yield from radius_too_large(one, smallest, largest)
        yield from radius_too_small(one, sample)


def gradient_problems(net: Network, x: Tensor, y: Tensor) -> Iterator[str]:
    """Without an input gradient every attack returns its starting point, and training would be ordinary training."""

    def has_gradient() -> bool:
        return bool(slope(net, x, y, lambda outputs, y: margin(net.scores(outputs), y)).gradient.nan_to_num().any())

    with net.evaluating(), private_streams(0, net.device):
        if has_gradient():
            return
        # A layer that starts at zero hides the gradient only until the first update.
        weights = [w.detach() + 0.05 * torch.randn_like(w) for w in net.model.parameters()]
        with swapped_in(net.model, [*weights, *(buffer.clone() for buffer in net.model.buffers())]):
            if has_gradient():
                return
    yield (
        "The model gives no input gradient, so attacks cannot move its inputs. Remove what cuts the gradient: "
        "detach, no_grad, rounding, or a trip through NumPy."
    )


def loss_problems(net: Network, x: Tensor, y: Tensor) -> Iterator[str]:
    """Methods need the loss of each example, and those must add up to the user's own."""
    outputs, name = net.trial(x), type(net.loss.batch_loss).__name__
    if not bool(outputs.isfinite().all()):
        yield "The model gives NaN or infinite outputs before any training. Check its weights and mean/std."
        return
    if outputs.shape[1] == 1 and isinstance(net.loss.batch_loss, nn.CrossEntropyLoss | nn.NLLLoss):
        yield f"A model with one output needs BCEWithLogitsLoss, not {name}."
        return
    try:
        each, whole = net.loss(outputs, y), net.loss.batch_loss(outputs, net.loss.target(outputs, y)).mean()
        fits = each.shape == (len(x),) and torch.allclose(each.mean(), whole, rtol=1e-3, atol=1e-6)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        yield f"The loss {name} fails on the model's outputs, or cannot be taken one example at a time: {error}"
        return
    if not fits:
        yield f"The loss {name} is not a mean over examples. Give it a `reduction` attribute that honours 'none'."
    if isinstance(net.loss.batch_loss, nn.CrossEntropyLoss) and look_like_probabilities(outputs):
        log.warning("The model ends in a softmax, which CrossEntropyLoss applies again. Give it logits to train well.")
