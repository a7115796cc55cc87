from collections.abc import Callable
from typing import Any

from torch import Tensor

from art_flat.core.criterion import divergence
from art_flat.methods.awp import once
from art_flat.methods.base import AttackSpec, Clock, Method, Plan, Step
from art_flat.settings.options import NonNegative


class External(Method):
    """Trains on attacks from other libraries, which take turns by batch as in ART.

    Their radii are their own, so the ramp shrinks the perturbation that they return.

    :param steps: The most that any of them takes.
    :param beta: If given, the loss is TRADES': ``ℓ(x) + beta · KL(p(x) ‖ p(x′))``.
    """

    perturbers: list[Callable[[Tensor, Tensor], Tensor]]
    descriptions: list[str]
    steps: int = 1
    beta: NonNegative | None = None

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.steps)]

    def plan(self, clock: Clock) -> Plan:
        return Plan(variant=clock.batch % len(self.perturbers))

    def loss(self, step: Step) -> Tensor:
        net, adversarial = step.net, once(step, lambda: self._attacked(step))
        if self.beta is None:
            return step.train_on(adversarial)
        clean, moved = net.joint(step.x, adversarial)
        step.record("accuracy", net.correct(moved, step.y))
        return step.losses(clean).mean() + self.beta * divergence(net.scores(clean), net.scores(moved)).mean()

    def _attacked(self, step: Step) -> Tensor:
        turn: Any = step.variant
        perturb, x = self.perturbers[turn], step.x
        if step.chosen is None:
            adversarial = perturb(x, step.y)
        else:
            adversarial = x.index_copy(0, step.chosen, perturb(x[step.chosen], step.y[step.chosen]))
        return x.lerp(adversarial, step.strength * (step.threat.eps > 0))
