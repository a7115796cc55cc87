"""The threat model: where an attacker may move an input, and how to start, step and project within that set."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from art_flat.core.norms import BALLS, TINY, Ball
from art_flat.errors import InputError
from art_flat.settings.options import NormName, norm_name, number
from art_flat.settings.radii import Limits


class Restrictions(NamedTuple):
    """What ``Limits`` adds to a radius, by feature."""

    down: Tensor
    """The share of its radius by which a feature may fall."""
    up: Tensor
    relative: Tensor
    """1 where the radius is a share of the feature's own value."""
    whole: Tensor
    """1 where values are whole numbers."""


@dataclass(frozen=True)
class Threat:
    """All points ``x + d`` with ``‖d / eps‖ <= 1`` and ``low <= x + d <= high``, in the units of the raw inputs.

    ``eps`` broadcasts against a batch, so it may differ by feature or by example; 0 fixes a feature. It is a tensor
    so that a captured CUDA graph follows a changing radius. Wherever a method takes ``x``, that is the clean batch.
    """

    eps: Tensor
    norm: NormName = "inf"
    low: Tensor | None = None
    high: Tensor | None = None
    restrictions: Restrictions | None = None

    @classmethod
    def build(cls, eps: Any, norm: Any, bounds: Any, shape: tuple[int, ...], device: torch.device) -> "Threat":
        """Check a user's radius, norm and bounds against the shape of one input."""
        if eps is None:
            raise InputError("`eps` is required, in the units of the raw inputs: 8/255 is usual for images in 0..1.")
        restrictions = None
        if isinstance(eps, Limits):
            if np.any(eps.whole) and not BALLS[norm_name(norm)].is_box:
                raise InputError("Limits to whole numbers need `norm='inf'`: rounding could leave any other ball.")
            down, up, *flags = (_feature_values("`eps`", values, shape, device) for _, values in eps)
            eps = torch.maximum(down, up)
            restrictions = Restrictions(down / eps.clamp_min(TINY), up / eps.clamp_min(TINY), *flags)
        radius = _feature_values("`eps`", number(eps), shape, device)
        if not bool((radius.isfinite() & (radius >= 0)).all()):
            raise InputError(f"`eps` must be finite and at least 0, not {eps}.")
        if bounds is None:
            return cls(radius, norm_name(norm), None, None, restrictions)
        low, high = (_feature_values("clip_values", bound, shape, device) for bound in bounds)
        return cls(radius, norm_name(norm), low, high, restrictions)

    @property
    def ball(self) -> Ball:
        return BALLS[self.norm]

    def scaled(self, factor: float | Tensor) -> "Threat":
        return replace(self, eps=self.eps * factor)

    def radii(self, x: Tensor) -> Tensor:
        """How far each feature may move, in the inputs' own units."""
        if self.restrictions is None:
            return self.eps
        return self.eps * torch.where(self.restrictions.relative > 0, x.abs(), 1.0)

    def clip(self, x: Tensor) -> Tensor:
        return x if self.low is None else x.clamp(self.low, self.high)

    def clipping(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """For points that need not be brought back to the ball: it applies only the bounds and the restrictions."""
        return self.clip if self.restrictions is None else self.projection(x)

    def noise(self, x: Tensor) -> Tensor:
        """A random perturbation within the ball."""
        return self.ball.noise(x, self.radii(x))

    def random_start(self, x: Tensor, size: float = 1.0) -> Tensor:
        """A random valid point within ``size`` radii of ``x``."""
        return self.clipping(x)(x.add(self.noise(x), alpha=size))

    def ascent(self, gradient: Tensor, x: Tensor) -> Tensor:
        """The perturbation of one full radius that raises a linear loss most."""
        return self.ball.ascent(gradient, self.radii(x))

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value that each feature may take."""
        radii = self.radii(x)
        if self.restrictions is None:
            return self.clip(x - radii), self.clip(x + radii)
        down, up, _, whole = self.restrictions
        lower, upper = self.clip(x - down * radii), self.clip(x + up * radii)
        # The allowance keeps rounding in the line above from costing a whole unit.
        inner_lower, inner_upper = (lower - 1e-4).ceil().minimum(x), (upper + 1e-4).floor().maximum(x)
        return torch.where(whole > 0, inner_lower, lower), torch.where(whole > 0, inner_upper, upper)

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The function that brings points back into the allowed set around ``x``. It does not round: ``snap`` does."""
        radii, (lower, upper) = self.radii(x), self.box(x)
        return lambda point: self.ball.shrunk(x, point, radii).clamp(lower, upper)

    def project(self, x: Tensor, point: Tensor) -> Tensor:
        return self.projection(x)(point)

    def snap(self, point: Tensor) -> Tensor:
        """Round the features that are whole numbers. The gradient passes straight through."""
        if self.restrictions is None:
            return point
        return torch.where(self.restrictions.whole > 0, point.detach().round() + (point - point.detach()), point)

    def contains(self, x: Tensor, point: Tensor, *, slack: float = 0.0) -> Tensor:
        """Which points lie in the allowed set, up to float32 rounding and ``slack`` radii."""
        radii = self.radii(x)
        rounding = torch.finfo(torch.float32).eps * torch.maximum(x.abs(), point.abs()) * (radii > 0)
        moved = ((point - x).abs() - rounding).clamp_min(0) / radii.clamp_min(TINY)
        allowed = (point - self.clip(point)).abs() <= slack * radii
        if self.restrictions is not None:
            allowed &= (point - point.clamp(*self.box(x))).abs() <= slack * radii + rounding
            allowed &= (point == self.snap(point)) | (point == x)
        return (self.ball.size(moved).flatten() <= 1 + slack + 1e-6) & allowed.flatten(1).all(1)

    def describe(self) -> dict[str, Any]:
        """Plain values that identify this threat model."""
        bounds = None if self.low is None or self.high is None else [_plain(self.low), _plain(self.high)]
        described = {"norm": self.norm, "eps": _plain(self.eps), "bounds": bounds}
        if self.restrictions is not None:
            described["restrictions"] = {name: _plain(values) for name, values in self.restrictions._asdict().items()}
        return described


def _feature_values(name: str, values: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """One number, or one for each feature, as a tensor; equal numbers collapse to one."""
    try:
        array = np.array(values.cpu().numpy() if isinstance(values, Tensor) else values, dtype=np.float32)
        np.broadcast_to(array, (1, *shape))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one number, or an array that broadcasts to one input {shape}.") from None
    return torch.tensor(array.flat[0] if (array == array.flat[0]).all() else array, device=device)


def _plain(values: Tensor) -> Any:
    """Numbers as their shortest decimals (0.1, not 0.10000000149), with None for no bound."""
    array = values.cpu().numpy()
    return np.where(np.isfinite(array), array.astype(str).astype(float), np.array(None)).tolist()
