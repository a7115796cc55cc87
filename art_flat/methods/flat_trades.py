from typing import Annotated

from pydantic import Field
from torch import Tensor

from art_flat.core.criterion import divergence
from art_flat.methods.base import AttackSpec, Step
from art_flat.methods.flat import FLAT
from art_flat.settings.options import NonNegative, Share


class FLATTRADES(FLAT):
    """FLAT with the loss of TRADES, whose extra term is free because FLAT already has the start point's outputs.

    From a random start x₀ within ``noise`` radii, one projected step gives x′. The loss is
    ``ℓ(x₀) + beta · KL(p(x₀) ‖ p(x′)) + lam · max(−LPR, 0)``, with LPR taken from x₀ to x′.

    :param share: The share of each batch that LPR is taken on. A step costs ``8 + 3 · share`` forward passes.
    """

    lam: NonNegative = 2.0
    beta: NonNegative = 5.0
    noise: Share = 0.5
    share: Annotated[Share, Field(gt=0)] = 1.0

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(start=self.noise)]

    def loss(self, step: Step) -> Tensor:
        start = step.threat.random_start(step.x, self.noise)
        segment = self.along(step, start, step.attack(start=start), self.share)
        drift = divergence(step.net.scores(segment.start_outputs), step.net.scores(segment.end_outputs))
        return segment.start_losses.mean() + self.beta * drift.mean() + segment.penalty
