from torch import Tensor

from art_flat.methods.base import Step
from art_flat.methods.pgd import PGD


class PGDCorner(PGD):
    """PGD pushed out to the nearest corner of the ball (FLAT paper, Appendix A.2): an experiment, prone to collapse."""

    def loss(self, step: Step) -> Tensor:
        delta = step.run(self.attacks()[0]) - step.x
        return step.train_on(step.threat.clipping(step.x)(step.x + step.threat.ascent(delta, step.x)))
