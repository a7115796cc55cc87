from typing import ClassVar

from torch import Tensor

from art_flat.core.attacks import slope
from art_flat.core.norms import per_example
from art_flat.methods.base import AttackSpec, Method, Step
from art_flat.methods.gradalign import differentiable_gradient
from art_flat.settings.options import Count, NonNegative, Positive


class LLR(Method):
    """Local linearity regularisation (Qin et al., arXiv:1907.02610), as in Equation 11 of the FLAT paper.

    The loss is ``ℓ(x) + lam · |ℓ(x+δ) − ℓ(x) − δᵀ∇ℓ| + mu · |δᵀ∇ℓ|``, where δ maximises the first penalty. Here δ comes
    from ``steps`` projected sign steps from a random start, which is our own choice of optimiser.
    """

    compilable: ClassVar[bool] = False
    half_precision: ClassVar[bool] = False
    lam: NonNegative = 4.0
    mu: NonNegative = 3.0
    steps: Count = 2
    step_size: Positive = 1.0

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.steps, self.step_size, 1.0)]

    def loss(self, step: Step) -> Tensor:
        clean, gradient = differentiable_gradient(step, step.x)
        point = self._least_linear(step, clean.detach(), gradient.detach())
        outputs = step.net(point)
        losses = step.losses(outputs)
        step.observe(outputs, losses, None)
        linear = ((point - step.x) * gradient).flatten(1).sum(1)
        return (clean + self.lam * (losses - clean - linear).abs() + self.mu * linear.abs()).mean()

    def _least_linear(self, step: Step, clean: Tensor, gradient: Tensor) -> Tensor:
        point, confine = step.threat.random_start(step.x), step.threat.projection(step.x)
        for _ in range(self.steps):
            here = slope(step.net, point, step.y)
            residual = here.losses - clean - ((point - step.x) * gradient).flatten(1).sum(1)
            uphill = per_example(residual.sign(), point) * (here.gradient - gradient)
            point = confine(point.add(step.threat.ascent(uphill, step.x), alpha=self.step_size))
        return point
