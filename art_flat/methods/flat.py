import math
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator
from torch import Tensor

from art_flat.methods.base import Clock, Method, Plan, Step, pick
from art_flat.settings.options import NonNegative, Number, Positive


def linear_perturbation_rate(start: Tensor, inner: Tensor, end: Tensor, k: float | Tensor) -> Tensor:
    """LPR (Equation 7) from the losses at 0, k and 1 along a perturbation. It is negative on a concave curve."""
    return end - start - (inner - start) / k


class Segment(NamedTuple):
    """Outputs and per-example losses at both ends of a perturbation, and the weighted penalty on its shape."""

    start_outputs: Tensor
    start_losses: Tensor
    end_outputs: Tensor
    end_losses: Tensor
    penalty: Tensor


class FLAT(Method):
    """Fast Linear Adversarial Training ("Towards Understanding Catastrophic Overfitting in Fast Adversarial Training").

    The loss is ``mean ℓ(x+δ) + lam · mean max(−LPR, 0)`` with δ from FGSM. Where the paper is ambiguous, LPR keeps the
    1/k of Equation 7 (Algorithm 1 drops it), the hinge acts on each example, and the three points share one BatchNorm
    pass. The other readings collapse late in training. Read this way, the paper's λ = 4 regularises too hard.

    :param k: Where the inner point lies: one number, or ``{k: weight}`` to draw from on each batch.
    """

    lam: NonNegative = 1.5
    k: Annotated[dict[Annotated[Number, Field(gt=0, lt=1)], Positive], Field(min_length=1)] = {
        0.1: 0.4,
        0.2: 0.3,
        0.4: 0.2,
        0.8: 0.1,
    }

    @field_validator("k", mode="before")
    @classmethod
    def _distribution(cls, k: Any) -> Any:
        if isinstance(k, dict):
            return k
        return dict.fromkeys(k if isinstance(k, list | tuple) else [k], 1.0)

    def plan(self, clock: Clock) -> Plan:
        index = pick(self.k.values(), clock.rng.random())
        return Plan(knobs={"k": list(self.k)[index]})

    def loss(self, step: Step) -> Tensor:
        segment = self.along(step, step.x, step.attack())
        return segment.end_losses.mean() + segment.penalty

    def along(self, step: Step, start: Tensor, end: Tensor, share: float = 1.0) -> Segment:
        """The penalty is taken on this share of the batch."""
        count = math.ceil(share * len(end))
        first, inner, last = step.net.joint(start, start[:count].lerp(end[:count], step.knobs["k"]), end)
        at_start, at_end = step.losses(first), step.losses(last)
        step.observe(last, at_end, at_start)
        return Segment(first, at_start, last, at_end, self.penalty(step, first, inner, last))

    def penalty(self, step: Step, first: Tensor, inner: Tensor, last: Tensor) -> Tensor:
        """From the outputs at the three points, for as many of the batch's first examples as ``inner`` holds."""
        count = len(inner)
        at_start, inside, at_end = (step.net.loss(outputs[:count], step.y[:count]) for outputs in (first, inner, last))
        lpr = linear_perturbation_rate(at_start, inside, at_end, step.knobs["k"])
        step.record("lpr", lpr)
        return self.lam * (-lpr).relu().mean()
