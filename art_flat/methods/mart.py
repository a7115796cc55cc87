import torch
from torch import Tensor

from art_flat.core.criterion import class_indices, divergence
from art_flat.methods.base import AttackSpec, Method, Step
from art_flat.settings.options import Count, NonNegative, Positive


class MART(Method):
    """Misclassification-aware adversarial training (Wang et al., ICLR 2020).

    With x′ from an eval-mode PGD attack and p the predicted probabilities, the loss is
    ``ℓ(x′) − log(1 − max_{k≠y} p_k(x′)) + beta · KL(p(x) ‖ p(x′)) · (1 − p_y(x))``.
    As in ``TRADES``, x and x′ share one BatchNorm pass, and the attack starts within a twentieth of the radius.
    """

    beta: NonNegative = 5.0
    steps: Count = 10
    step_size: Positive = 0.25

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.steps, self.step_size, 0.05)]

    def loss(self, step: Step) -> Tensor:
        with step.net.evaluating():
            adversarial = step.run(self.attacks()[0])
        outputs = step.net.joint(step.x, adversarial)
        clean, moved = map(step.net.scores, outputs)
        right, losses = class_indices(step.y)[:, None], step.losses(outputs[1])
        step.observe(outputs[1], losses, None)
        rival = moved.detach().scatter(1, right, -torch.inf).argmax(1, keepdim=True)
        # log(1 − p) as the log of the other classes' share, which stays finite where p rounds to 1.
        boost = moved.logsumexp(1) - moved.scatter(1, rival, -torch.inf).logsumexp(1)
        doubt = 1 - clean.softmax(1).gather(1, right)[:, 0]
        return (losses + boost + self.beta * divergence(clean, moved) * doubt).mean()
