import torch
from torch import Tensor

from art_flat.core.norms import per_example
from art_flat.methods.base import Method, Step
from art_flat.settings.options import NonNegative


class ELLE(Method):
    """FGSM with a penalty on non-linearity between random points of the ball (Abad Rocamora et al., arXiv:2401.11618).

    The penalty is the squared gap between the loss at a random interpolate of two points and their interpolated loss.
    The authors use ``lam`` 1,000 at 8/255 and 5,000 at 16/255. Here the points are clipped to the input bounds.
    """

    lam: NonNegative = 1000.0

    def loss(self, step: Step) -> Tensor:
        adversarial = step.attack()
        first, second = step.threat.random_start(step.x), step.threat.random_start(step.x)
        share = torch.rand(len(first), device=first.device)
        between = first.lerp(second, per_example(share, first))
        at_first, at_second, at_between = map(step.losses, step.net.joint(first, second, between))
        error = (at_between - at_first.lerp(at_second, share)).square()
        step.record("linearity_error", error)
        return step.train_on(adversarial) + self.lam * error.mean()
