"""The user's loss as one value an example, and the model's outputs as one score a class."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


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
    """Calls a loss module so that the mean of its result is the loss that the module itself would give."""

    def __init__(self, loss: Any, classes: int, device: torch.device) -> None:
        self.classes = classes
        self.batch_loss: Any = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
        self._reduction = getattr(loss, "reduction", None)
        self.summed = self._reduction == "sum"
        self._example_loss = copy.copy(self.batch_loss)
        if self._reduction is not None:
            self._example_loss.reduction = "none"

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        target = self.target(outputs, y)
        if self._reduction is None:
            return torch.vmap(lambda out, want: self.batch_loss(out[None], want[None]).mean())(outputs, target)
        losses = self._example_loss(outputs, target)
        if losses.ndim > 1:
            losses = losses.flatten(1).sum(1) if self._reduction in ("sum", "batchmean") else losses.flatten(1).mean(1)
        if self.summed:
            return losses * len(losses)
        weights = self.batch_loss.weight if isinstance(self.batch_loss, nn.CrossEntropyLoss | nn.NLLLoss) else None
        if weights is not None and self._reduction == "mean" and target.ndim == 1:
            return losses / weights[target].mean().clamp_min(1e-12)
        return losses

    def share(self, part: Tensor, whole: Tensor) -> Tensor | float:
        """The weight of one part's loss in that of the whole batch, from their labels."""
        return 1.0 if self.summed else len(part) / len(whole)

    def target(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Labels in the form that ART would hand to this loss."""
        if outputs.shape[1] == 1:
            return probabilities(y, 2)[:, 1:]
        if isinstance(self.batch_loss, nn.CrossEntropyLoss):
            return y
        if isinstance(self.batch_loss, nn.NLLLoss | nn.MultiMarginLoss):
            return class_indices(y)
        return probabilities(y, self.classes)

    def scores(self, outputs: Tensor) -> Tensor:
        """One logit a class. A one-output model scores its second class against a first fixed at 0."""
        if outputs.shape[1] > 1:
            return outputs
        logit = outputs.logit(1e-7) if isinstance(self.batch_loss, nn.BCELoss) else outputs
        return torch.cat([torch.zeros_like(logit), logit], dim=1)
