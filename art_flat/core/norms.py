"""One class for each norm. They work in radii, so the ball is the unit ball; each row of a batch is one example."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

TINY = 1e-30


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value an example so that it broadcasts against the batch ``like``."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


class Ball(ABC):
    """The perturbations ``d`` with ``‖d / radii‖ <= 1``. A radius of 0 fixes its feature."""

    order: float
    is_box: bool
    """Whether a limit on each feature is the whole constraint."""

    def size(self, vectors: Tensor) -> Tensor:
        """Each example's norm, shaped to broadcast against the batch."""
        return torch.linalg.vector_norm(vectors, self.order, tuple(range(1, vectors.ndim)), keepdim=True)

    @abstractmethod
    def noise(self, like: Tensor, radii: Tensor) -> Tensor:
        """A random perturbation in the ball."""

    @abstractmethod
    def ascent(self, gradient: Tensor, radii: Tensor) -> Tensor:
        """The perturbation in the ball that raises a linear loss most."""

    @abstractmethod
    def shrunk(self, x: Tensor, point: Tensor, radii: Tensor) -> Tensor:
        """The point, moved towards ``x`` until only the limits on single features are left to apply."""


class Linf(Ball):
    order, is_box = float("inf"), True

    def noise(self, like: Tensor, radii: Tensor) -> Tensor:
        return torch.empty_like(like).uniform_(-1, 1) * radii

    def ascent(self, gradient: Tensor, radii: Tensor) -> Tensor:
        return gradient.sign() * radii

    def shrunk(self, x: Tensor, point: Tensor, radii: Tensor) -> Tensor:
        return point


class L2(Ball):
    order, is_box = 2.0, False

    def noise(self, like: Tensor, radii: Tensor) -> Tensor:
        """Uniform in direction and in length."""
        direction = torch.randn_like(like) * (radii > 0)
        length = per_example(torch.rand(len(like), device=like.device), like)
        return direction * (length / self.size(direction).clamp_min(TINY)) * radii

    def ascent(self, gradient: Tensor, radii: Tensor) -> Tensor:
        pull = (gradient * radii).nan_to_num(0.0, 0.0, 0.0)
        # Squaring a confident example's tiny gradient would underflow.
        pull = pull / pull.abs().amax(dim=tuple(range(1, pull.ndim)), keepdim=True).clamp_min(TINY)
        return pull / self.size(pull).clamp_min(TINY) * radii

    def shrunk(self, x: Tensor, point: Tensor, radii: Tensor) -> Tensor:
        delta = (point - x) * (radii > 0)
        return x + delta / self.size(delta / radii.clamp_min(TINY)).clamp_min(1)


BALLS: dict[str, Ball] = {"inf": Linf(), "2": L2()}
