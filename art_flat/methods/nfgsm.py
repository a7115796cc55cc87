from torch import Tensor

from art_flat.methods.base import AttackSpec, Method, Step
from art_flat.settings.options import NonNegative, Positive


class NFGSM(Method):
    """FGSM from strong noise, never projected back (de Jorge et al., arXiv:2202.01181). Sizes are in radii."""

    noise: NonNegative = 2.0
    step_size: Positive = 1.0

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(step_size=self.step_size, start=self.noise)]

    def loss(self, step: Step) -> Tensor:
        start = step.threat.random_start(step.x, self.noise)
        return step.train_on(step.attack(start=start, step_size=self.step_size, project=False))
