from contextlib import nullcontext
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from art_flat.methods.base import Method, Step
from art_flat.settings.options import NonNegative


def cosine(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine between each example's two gradients, and where both are non-zero so that it is defined."""
    first, second = first.flatten(1), second.flatten(1)
    defined = (first.norm(dim=1) > 1e-12) & (second.norm(dim=1) > 1e-12)
    return torch.cosine_similarity(first, second, dim=1, eps=1e-12), defined


def differentiable_gradient(step: Step, point: Tensor) -> tuple[Tensor, Tensor]:
    """Per-example losses at ``point`` and their input gradient, both differentiable in the weights."""
    leaf = point.detach().requires_grad_()
    # Fused attention and cuDNN's recurrent layers have no second derivative.
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in step.net.modules)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext():
        losses = step.losses(step.net(leaf))
    return losses, torch.autograd.grad(losses.sum(), leaf, create_graph=True)[0]


class GradAlign(Method):
    """FGSM plus ``lam · (1 − cos)`` between the input gradients at x and at a random point (arXiv:2007.02617).

    As in the authors' code, only the second gradient is differentiated and zero gradients are skipped. They use
    ``lam`` 0.2 at 8/255 and 2 at 16/255. Here the random point is clipped to the input bounds.
    """

    compilable: ClassVar[bool] = False
    half_precision: ClassVar[bool] = False
    lam: NonNegative = 0.2

    def loss(self, step: Step) -> Tensor:
        adversarial = step.attack()
        assert step.start is not None
        _, nearby = differentiable_gradient(step, step.threat.random_start(step.x))
        alignment, defined = cosine(step.start.gradient, nearby)
        misalignment = ((1 - alignment) * defined).sum() / defined.sum().clamp_min(1)
        step.record("misalignment", misalignment)
        return step.train_on(adversarial) + self.lam * misalignment
