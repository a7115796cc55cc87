import torch
from torch import Tensor

from art_flat.core.network import Network
from art_flat.methods.base import Method, Step
from art_flat.settings.options import Count


class Free(Method):
    """Adversarial training for free (Shafahi et al., arXiv:1904.12843).

    Each batch is replayed, and one backward pass updates both the weights and a perturbation that carries over to the
    next batch. An epoch is one pass over the data, so it holds ``replays`` times the usual number of updates.
    """

    replays: Count = 8

    def updates(self) -> int:
        return self.replays

    def initial_state(self, net: Network, batch: Tensor) -> dict[str, Tensor]:
        return {"delta": torch.zeros_like(batch)}

    def loss(self, step: Step) -> Tensor:
        delta, threat, x = step.state["delta"][step.rows], step.threat, step.x
        confine = threat.projection(x)
        point = confine(x + delta)

        def advance(gradient: Tensor) -> None:
            delta.copy_(confine(point + threat.ascent(gradient, x)) - x)

        leaf = point.detach().requires_grad_()
        leaf.register_hook(advance)
        return step.train_on(leaf)
