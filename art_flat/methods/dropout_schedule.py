from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from art_flat.errors import InputError
from art_flat.methods.base import Clock, Method, Plan, Step
from art_flat.settings.options import Number

_NAMES = ("relu", "relu6", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "softplus", "hardswish")
_ACTIVATIONS = {*(getattr(nn.functional, name) for name in _NAMES), torch.relu, torch.tanh, Tensor.relu, Tensor.tanh}


class _AfterActivations(TorchFunctionMode):
    """Applies a function to the result of every activation, whether the model calls it as a layer or as a function."""

    def __init__(self, then: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.then, self.count = then, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _ACTIVATIONS:
            return result
        self.count += 1
        return self.then(result)


class DropoutSchedule(Method):
    """FGSM with dropout after every activation, fading out as training goes on (Vivek and Babu, arXiv:2004.08628).

    The probability falls linearly from ``probability`` to zero at the share ``until`` of the run. The authors published
    no code, and both defaults are ours. Dropout acts in the attack and in training, and is never left in the model.
    The probability moves in steps of 1/256.
    """

    compilable: ClassVar[bool] = False
    probability: Number = Field(0.3, ge=0, lt=1)
    until: Number = Field(1.0, gt=0, le=1)

    def plan(self, clock: Clock) -> Plan:
        probability = self.probability * max(0.0, 1 - clock.progress / self.until)
        return Plan(knobs={"dropped": min(255, round(256 * probability))})

    def loss(self, step: Step) -> Tensor:
        dropped, scale = step.knobs["dropped"], 256 / (256 - step.knobs["dropped"])

        def drop(output: Tensor) -> Tensor:
            return output * _random_bytes(output).to(output.dtype).ge_(dropped).mul_(scale)

        with _AfterActivations(drop) as activations:
            adversarial = step.attack()
            if not activations.count:
                raise InputError("dropout-schedule drops activations (ReLU and the like), and this model shows none.")
            step.start = None  # The two passes draw different masks, so their losses do not compare.
            return step.train_on(adversarial)


def _random_bytes(like: Tensor) -> Tensor:
    """In the layout of ``like``, eight from each draw: a float for every activation costs as much as a pass."""
    words = torch.empty(like.numel() // 8 + 1, dtype=torch.int64, device=like.device).random_(-(2**63), None)
    return words.view(torch.uint8).as_strided(like.shape, torch.empty_like(like).stride())
