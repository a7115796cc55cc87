"""The user's loss as one value an example, and the model's outputs as one score a class."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from art_flat.core.custom_loss import CustomLoss


def class_indices(y: Tensor) -> Tensor:
    """Labels travel as class indices (N,) or as probabilities (N, classes)."""
    return y if y.ndim == 1 else y.argmax(1)


def probabilities(y: Tensor, classes: int) -> Tensor:
    return y if y.ndim == 2 else (y[:, None] == torch.arange(classes, device=y.device)).float()


def margin(scores: Tensor, y: Tensor) -> Tensor:
    """How far the best wrong class is ahead of the right one. Unlike cross-entropy, it never saturates."""
    right = class_indices(y)[:, None]
    return scores.scatter(1, right, -torch.inf).amax(1) - scores.gather(1, right)[:, 0]


def divergence(scores: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(scores) ‖ softmax(other)) for each example."""
    log_p = scores.log_softmax(1)
    return (log_p.exp() * (log_p - other.log_softmax(1))).sum(1)


def look_like_probabilities(outputs: Tensor) -> bool:
    total = outputs.sum(1)
    return (
        outputs.shape[1] > 1 and bool((outputs >= 0).all()) and torch.allclose(total, torch.ones_like(total), atol=1e-4)
    )


class Criterion:
    """Gives each example a loss, so that their mean is what the user's loss gives the batch."""

    def __init__(self, loss: Any, classes: int, device: torch.device) -> None:
        self.classes = classes
        # A loss with weights of its own to learn must stay the object that the optimizer knows.
        movable = isinstance(loss, nn.Module) and not list(loss.parameters())
        self.batch_loss: Any = copy.deepcopy(loss).to(device) if movable else loss
        self.custom = None if type(loss).__module__ == nn.MSELoss.__module__ else CustomLoss(self.batch_loss)
        self._ends_in_sigmoid = False

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        target = self.target(outputs, y)
        if self.custom is not None:
            return self.custom(outputs, target)
        losses, reduction = self._unreduced(outputs, target), self.batch_loss.reduction
        if losses.ndim > 1:
            losses = losses.flatten(1).sum(1) if reduction in ("sum", "batchmean") else losses.flatten(1).mean(1)
        if reduction == "sum":
            return losses * len(losses)
        weights = self._weights_in_mean(target)
        return losses if weights is None else losses / weights.mean().clamp_min(1e-12)

    @property
    def summed(self) -> bool:
        """Whether the loss grows with the batch."""
        return self.batch_loss.reduction == "sum" if self.custom is None else self.custom.summed

    def share(self, part: Tensor, whole: Tensor) -> Tensor | float:
        """The weight of one part's loss in that of the whole batch, from their labels."""
        if self.summed or len(part) == len(whole):
            return 1.0
        mine, everyone = (self._weights_in_mean(self._labels(y)) for y in (part, whole))
        if mine is None or everyone is None:
            return len(part) / len(whole)
        return mine.sum() / everyone.sum().clamp_min(1e-12)

    def target(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Labels in the form that ART would hand to this loss."""
        return probabilities(y, 2)[:, 1:] if self._logits(outputs).shape[1] == 1 else self._labels(y)

    def scores(self, outputs: Tensor) -> Tensor:
        """One logit a class. A one-output model scores its second class against a first fixed at 0."""
        logits = self._logits(outputs)
        if logits.shape[1] > 1:
            return logits
        if self._ends_in_sigmoid or self._takes_probabilities:
            logits = logits.clamp_min(1e-37).log() - (1 - logits).clamp_min(1e-8).log()
        return torch.cat([torch.zeros_like(logits), logits], dim=1)

    def notice_sigmoid(self, outputs: Tensor) -> None:
        """From outputs with their graph: a final sigmoid makes them probabilities, whatever the loss expects."""
        node: Any = outputs.grad_fn
        while node is not None and node.name().startswith(("View", "Reshape", "Squeeze", "Unsqueeze", "ToCopy")):
            node = node.next_functions[0][0]
        self._ends_in_sigmoid = node is not None and node.name().startswith("Sigmoid")

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs if self.custom is None else self.custom.first_output(outputs)

    def _labels(self, y: Tensor) -> Tensor:
        if isinstance(self.batch_loss, nn.CrossEntropyLoss):
            return y
        if isinstance(self.batch_loss, nn.NLLLoss | nn.MultiMarginLoss):
            return class_indices(y)
        return probabilities(y, self.classes)

    def _weights_in_mean(self, target: Tensor) -> Tensor | None:
        """What each example adds to the divisor of torch's mean, where that is not 1."""
        loss = self.batch_loss
        if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss.reduction != "mean" or target.ndim > 1:
            return None
        if loss.weight is None and loss.ignore_index < 0:
            return None
        return (target != loss.ignore_index) * (1.0 if loss.weight is None else loss.weight[target])

    @cached_property
    def _unreduced(self) -> Any:
        loss = copy.copy(self.batch_loss)
        loss.reduction = "none"
        return loss

    @cached_property
    def _takes_probabilities(self) -> bool:
        """A loss on logits goes on falling below an output of 0 for the first class. One on probabilities does not."""
        # On the CPU, where an output out of range raises, and does not bring the device down.
        loss = copy.deepcopy(self.batch_loss).cpu() if isinstance(self.batch_loss, nn.Module) else self.batch_loss
        first_class, values = torch.zeros(1, 1), []
        with suppress(RuntimeError, ValueError, TypeError, IndexError), torch.no_grad():
            for output in (1e-3, -2.0):
                values.append(float(loss(first_class + output, first_class).sum()))
        return len(values) == 1 or (len(values) == 2 and not values[1] < values[0] - 0.01)
