"""Exchanging gradients among the processes of a ``torchrun`` launch."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from art_flat.runtime.hardware import claim_gpu

__all__ = ["claim_gpu", "parallel"]


class _WholeLoss(nn.Module):
    """DistributedDataParallel sees a method's whole loss as one forward pass, so attack passes exchange nothing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


def parallel(model: nn.Module) -> DistributedDataParallel:
    """Call the result with a function that computes the loss."""
    return DistributedDataParallel(_WholeLoss(model), find_unused_parameters=True)
