import torch
from torch import Tensor

from art_flat.core.criterion import divergence
from art_flat.methods.base import AttackSpec, Method, Step
from art_flat.settings.options import Count, NonNegative, Positive


class TRADES(Method):
    """``ℓ(x) + beta · KL(p(x) ‖ p(x′))``, with x′ from an eval-mode attack on that divergence (arXiv:1901.08573).

    Two departures from the authors' code: x and x′ share one BatchNorm pass, and the attack starts from uniform noise
    of a twentieth of the radius, not Gaussian noise of 0.001, so that it does not depend on the input range.
    """

    beta: NonNegative = 6.0
    steps: Count = 10
    step_size: Positive = 0.25

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.steps, self.step_size, 0.05)]

    def loss(self, step: Step) -> Tensor:
        net = step.net
        with net.evaluating():
            with torch.no_grad():
                anchor = net.scores(net(step.x))
            adversarial = step.attack(
                steps=self.steps,
                step_size=self.step_size,
                start=step.threat.random_start(step.x, self.attacks()[0].start),
                objective=lambda outputs, _: divergence(anchor, net.scores(outputs)),
            )
        clean, moved = net.joint(step.x, adversarial)
        step.record("accuracy", net.correct(moved, step.y))
        return step.losses(clean).mean() + self.beta * divergence(net.scores(clean), net.scores(moved)).mean()
