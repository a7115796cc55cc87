import torch
from torch import Tensor

from art_flat.core.norms import per_example
from art_flat.methods.base import Step
from art_flat.methods.fast import Fast
from art_flat.settings.options import Count


class Stable(Fast):
    """Stable single-step training (Kim et al., arXiv:2010.01799).

    Each example uses the smallest of the fractions j / ``checkpoints`` of its perturbation that fools the network, or
    all of it if none does. Examples that are wrong at the random start train clean.
    """

    checkpoints: Count = 3

    def loss(self, step: Step) -> Tensor:
        delta = step.run(self.attacks()[0]) - step.x
        assert step.start is not None
        fraction = torch.ones(len(delta), device=delta.device)
        with step.net.evaluating(), torch.no_grad():
            for index in reversed(range(1, self.checkpoints)):
                share = index / self.checkpoints
                fraction = fraction.where(step.net.correct(step.net(step.x + share * delta), step.y), share)
        fraction = fraction * step.net.correct(step.start.outputs, step.y)
        step.start = None  # Shortened perturbations lower the loss by design, which is no sign of collapse.
        return step.train_on(step.x + per_example(fraction, delta) * delta)
