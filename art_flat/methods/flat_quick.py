import math

from torch import Tensor

from art_flat.methods.base import AttackSpec, Clock, Plan, Step
from art_flat.methods.flat import FLAT
from art_flat.settings.options import NonNegative, Positive, Share


class FLATQuick(FLAT):
    """FGSM from a random start, which pays for FLAT's penalty only late in the run and on a share of each batch.

    A step costs five forward passes where ``flat`` costs eleven. Short runs underfit, so they gain more from further
    steps than from the penalty, and collapses come late. The guard covers the rest. LPR is taken from the random
    start to the adversarial point.

    :param after: The share of the run from which the penalty applies.
    :param share: The share of each batch that it is taken on.
    :param noise: The size of the random start, in radii; ``step_size`` is in radii too.
    :param focus: From 0, which is off, to about 1. Examples are weighted by their likelihood to a power that grows to
        this, so that a small network spends less on those it will never get right. It trades clean accuracy, most of
        all that of hard classes, for robustness.
    """

    after: Share = 0.75
    share: Share = 0.125
    noise: Share = 0.5
    step_size: Positive = 1.0
    focus: NonNegative = 0.0

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(step_size=self.step_size, start=self.noise)]

    def plan(self, clock: Clock) -> Plan:
        knobs = {**super().plan(clock).knobs, "focus": self.focus * clock.progress}
        return Plan(variant=self.share > 0 and clock.progress >= self.after, knobs=knobs)

    def loss(self, step: Step) -> Tensor:
        end, k = step.run(self.attacks()[0]), step.knobs["k"]
        assert step.start is not None
        count = math.ceil(self.share * len(end))
        start = step.start.point[:count]
        outputs, *nearer = step.net.joint(end, *([start, start.lerp(end[:count], k)] if step.variant else []))
        losses = step.losses(outputs)
        step.observe(outputs, losses, step.start.losses)
        loss = (losses * (-step.knobs["focus"] * losses.detach()).softmax(0)).sum()
        return loss + self.penalty(step, nearer[0], nearer[1], outputs) if nearer else loss
