from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.methods.base import Clock, Method, Plan, Step
from art_flat.settings.options import Number

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Tanh)


class DropoutSchedule(Method):
    """FGSM with dropout after every activation, fading out as training goes on (Vivek and Babu, arXiv:2004.08628).

    The probability falls linearly from ``probability`` to zero at the share ``until`` of the run. The authors published
    no code, and both defaults are ours. Dropout acts in the attack and in training, and is never left in the model.
    The probability moves in steps of 1/256.
    """

    compilable: ClassVar[bool] = False
    probability: Number = Field(0.3, ge=0, lt=1)
    until: Number = Field(1.0, gt=0, le=1)

    def problems(self, net: Network) -> Iterator[str]:
        if not any(isinstance(layer, _ACTIVATIONS) for layer in net.modules):
            yield "dropout-schedule needs activations as layers (nn.ReLU and the like), and this model has none."

    def plan(self, clock: Clock) -> Plan:
        probability = self.probability * max(0.0, 1 - clock.progress / self.until)
        return Plan(knobs={"dropped": min(255, round(256 * probability))})

    def loss(self, step: Step) -> Tensor:
        dropped, scale = step.knobs["dropped"], 256 / (256 - step.knobs["dropped"])

        def drop(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output * _random_bytes(output).to(output.dtype).ge_(dropped).mul_(scale)

        with ExitStack() as hooks:
            for layer in step.net.modules:
                if isinstance(layer, _ACTIVATIONS):
                    hooks.enter_context(layer.register_forward_hook(drop))
            adversarial = step.attack()
            step.start = None  # The two passes draw different masks, so their losses do not compare.
            return step.train_on(adversarial)


def _random_bytes(like: Tensor) -> Tensor:
    """In the layout of ``like``, eight from each draw: a float for every activation costs as much as a pass."""
    words = torch.empty(like.numel() // 8 + 1, dtype=torch.int64, device=like.device).random_(-(2**63), None)
    return words.view(torch.uint8).as_strided(like.shape, torch.empty_like(like).stride())
