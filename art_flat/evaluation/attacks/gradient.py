"""FGSM and PGD on cross-entropy."""

import re
from functools import partial

from torch import Tensor
from torch.nn.functional import cross_entropy

from art_flat.core.attacks import GradientAttack
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.evaluation.attacks.base import Stage, Suite, Task
from art_flat.settings.options import number

PGD_NAME = re.compile(r"pgd(?:-(?P<steps>[1-9]\d*))?(?:-(?P<restarts>[1-9]\d*))?(?::(?P<size>.+))?")


def fgsm_suite(name: str, task: Task) -> Suite:
    def run(net: Network, x: Tensor, y: Tensor) -> Tensor:
        return _attack(net, task.threat, 1, 1.0)(x, y)

    return Suite(name, [Stage(name, name, 3, run)])


def pgd_suite(name: str, task: Task) -> Suite:
    given, threat = PGD_NAME.fullmatch(name), task.threat
    assert given is not None
    steps, restarts = int(given["steps"] or 20), int(given["restarts"] or 1)
    size = number(given["size"]) / max(float(threat.eps.max()), 1e-12) if given["size"] else min(1.25, 2.5 / steps)

    def run(net: Network, x: Tensor, y: Tensor) -> Tensor:
        return _attack(net, threat, steps, size).search(x, y, threat.random_start(x))[0]

    return Suite(name, [Stage(f"pgd-{steps}:{size:g}#{restart}", name, 2 * steps, run) for restart in range(restarts)])


def _attack(net: Network, threat: Threat, steps: int, size: float) -> GradientAttack:
    return GradientAttack(net, threat, steps=steps, step_size=size, objective=partial(_cross_entropy, net))


def _cross_entropy(net: Network, outputs: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(net.scores(outputs), y, reduction="none")
