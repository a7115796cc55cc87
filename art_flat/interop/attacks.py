"""Other libraries' attacks on our networks."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from art.attacks import EvasionAttack
from torch import Tensor, nn
from torchattacks.attack import Attack

from art_flat.core.criterion import class_indices, probabilities
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.errors import InputError, refuse
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.plain import stable_repr
from art_flat.settings.options import NormName, norm_name

Perturb = Callable[[Tensor, Tensor], Tensor]


def bind(attack: Attack | EvasionAttack, net: Network, threat: Threat) -> Perturb:
    """A function from raw inputs and labels to adversarial inputs that leaves the model and the attack as they were."""
    refuse(attack_problems(attack, threat))
    if isinstance(attack, EvasionAttack):
        return _bind_art(attack, net)
    return _bind_torchattacks(attack, net, threat)


def describe(attack: object) -> str:
    """An attack and its settings, as text that is the same in every process."""
    return re.sub(r"verbose=(True|False), ", "", stable_repr(attack))


def norm_of(attack: object) -> NormName | None:
    """None for a norm other than ours. An attack that names none works under L∞, unless its own name says L2."""
    try:
        return norm_name(getattr(attack, "norm", "2" if "L2" in type(attack).__name__ else "inf"))
    except InputError:
        return None


def attack_problems(attack: Any, threat: Threat) -> Iterator[str]:
    name = type(attack).__name__
    if not isinstance(attack, Attack | EvasionAttack):
        yield f"{name} is not a name, a torchattacks attack or an ART evasion attack."
        return
    if getattr(attack, "targeted", False):
        yield f"{name} is targeted. Only untargeted attacks can be used here."
    span = math.inf if threat.low is None or threat.high is None else float((threat.high - threat.low).max())
    if isinstance(attack, Attack):
        if math.isinf(span):
            yield f"torchattacks' {name} clips to a known range. Give the classifier finite clip_values."
        if attack.normalization_used is not None:
            yield "Drop set_normalization_used from the attack, and give the classifier preprocessing=(mean, std)."
        span = 1.0  # Its eps is a share of the range.
    eps = getattr(attack, "eps", 0)
    if isinstance(eps, int | float) and eps > span and norm_of(attack) == "inf":
        yield f"The eps of {name} is {eps:g}, beyond its whole range of {span:g}. Did you mean {eps:g}/255?"


class _UnitView(nn.Module):
    """The network as torchattacks expects it: inputs in 0..1, a logit a class. Its mode switches stop here."""

    def __init__(self, net: Network, low: Tensor, span: Tensor) -> None:
        super().__init__()
        self.net, self.low, self.span = net, low, span
        self.anchor = nn.Parameter(torch.empty(0, device=net.device), requires_grad=False)

    def forward(self, unit: Tensor) -> Tensor:
        return self.net.scores(self.net(_Contiguous.apply(unit) * self.span + self.low))


class _Contiguous(torch.autograd.Function):
    """Attacks call ``.view`` on gradients, which a channels-last network would break."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def _bind_torchattacks(attack: Attack, net: Network, threat: Threat) -> Perturb:
    assert threat.low is not None and threat.high is not None
    low, span = threat.low, threat.high - threat.low
    own = attack.model is net.model
    bound = copy.deepcopy(attack, {id(attack.model): _UnitView(net, low, span) if own else attack.model})
    bound.set_device(net.device)

    def perturb(x: Tensor, y: Tensor) -> Tensor:
        mode = net.attacking() if attack._model_training else net.evaluating()
        with mode, nullcontext() if own else modes_kept(attack.model), torch.enable_grad():
            unit = bound(((x - low) / span).contiguous(), class_indices(y))
        return threat.clip(unit.detach() * span + low)

    return perturb


def _bind_art(attack: EvasionAttack, net: Network) -> Perturb:
    if "verbose" in attack.attack_params:
        attack.set_params(verbose=False)

    def perturb(x: Tensor, y: Tensor) -> Tensor:
        labels = probabilities(class_indices(y), net.loss.classes)
        # ART zeroes the model's gradients, which may hold part of an accumulated batch.
        gradients = [parameter.grad for parameter in net.trainable]
        with net.evaluating(), torch.enable_grad():
            adversarial = attack.generate(x.detach().cpu().numpy().copy(), y=labels.cpu().numpy())
        for parameter, gradient in zip(net.trainable, gradients, strict=True):
            parameter.grad = gradient
        return torch.as_tensor(adversarial, dtype=x.dtype, device=x.device)

    return perturb
