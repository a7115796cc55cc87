"""Reasons to refuse a run before it starts."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from art_flat.core.attacks import slope
from art_flat.core.criterion import look_like_probabilities, margin
from art_flat.core.network import Network
from art_flat.core.scale import radius_too_large, radius_too_small
from art_flat.core.threat import Threat
from art_flat.errors import InputError
from art_flat.methods import Method
from art_flat.runtime.randomness import private_streams
from art_flat.runtime.weights import swapped_in
from art_flat.settings.names import class_numbers

log = logging.getLogger("art_flat")


def training_problems(
    net: Network, threat: Threat, method: Method, x: Tensor, y: Tensor, extremes: tuple[Tensor, Tensor]
) -> Iterator[str]:
    """From a sample of the data, and the smallest and largest value of each feature."""
    yield from radius_problems(threat, method, *extremes, x)
    yield from gradient_problems(net, x[:8], y[:8]) if method.attacks() else ()
    yield from method.problems(net)
    yield from loss_problems(net, x[:2], y[:2])


def attacking_mask(chosen: Sequence[int | str] | None, names: Sequence[str] | None, net: Network) -> Tensor | None:
    """Whether each class is attacked, from indices or names; None if all are."""
    classes = net.loss.classes
    if names is not None and len(names) != classes:
        raise InputError(f"`class_names` has {len(names)} names, but there are {classes} classes.")
    if chosen is None:
        return None
    indices = class_numbers(chosen, names, classes)
    return torch.tensor([index in indices for index in range(classes)], device=net.device)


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
    outputs, name = net.trial(x), type(net.loss.batch_loss).__name__
    if not bool(outputs.isfinite().all()):
        yield "The model gives NaN or infinite outputs before any training. Check its weights and mean/std."
        return
    if outputs.shape[1] == 1 and isinstance(net.loss.batch_loss, nn.CrossEntropyLoss | nn.NLLLoss):
        yield f"A model with one output needs BCEWithLogitsLoss, not {name}."
        return
    try:
        net.loss(outputs, y)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        yield f"The loss {name} fails on the model's outputs: {error}"
        return
    if isinstance(net.loss.batch_loss, nn.CrossEntropyLoss) and look_like_probabilities(outputs):
        log.warning("The model ends in a softmax, which CrossEntropyLoss applies again. Give it logits to train well.")
