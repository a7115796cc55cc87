"""Attacks by name, each as a list of stages that run in turn on the examples still standing."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torchattacks
from torch import Tensor
from torch.nn.functional import cross_entropy

from art_flat.core.attacks import GradientAttack
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.errors import InputError, unknown
from art_flat.evaluation.autoattack import AutoAttacks
from art_flat.evaluation.spaces import UnitSpace
from art_flat.interop.attacks import bind, describe
from art_flat.settings.options import number

_PARTS = {"apgd": ["apgd-ce", "apgd-t"], "autoattack": ["apgd-ce", "apgd-t", "fab-t", "square"]}
_PGD = re.compile(r"pgd(?:-([1-9]\d*))?(?:-([1-9]\d*))?(?::(.+))?")
NAMES = ["fgsm", "pgd", "pgd-STEPS", "pgd-STEPS-RESTARTS", *_PARTS, *_PARTS["autoattack"], "torchattacks:NAME"]


@dataclass(frozen=True)
class Stage:
    key: str
    """Names the work, so that suites and sittings share it."""
    part: str
    passes: int
    """Roughly how many forward passes it costs an example."""
    run: Callable[[Network, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Suite:
    name: str
    stages: list[Stage]
    changes: list[str] = field(default_factory=list)
    """How it differs from the published attack of that name."""


def check_name(attack: str) -> str:
    name = attack.strip().lower()
    if name not in NAMES and not _PGD.fullmatch(name) and not name.startswith("torchattacks:"):
        raise InputError(unknown("attack", attack, NAMES))
    return name


def suite_for(attack: Any, auto: AutoAttacks, net: Network) -> Suite:
    if not isinstance(attack, str):
        return _foreign(type(attack).__name__, attack, auto.threat, net)
    name = check_name(attack)
    if name.startswith("torchattacks:"):
        return _foreign(name, _torchattack(name.partition(":")[2], auto.threat, net), auto.threat, net)
    if name == "fgsm":
        return Suite(name, [Stage(name, name, 3, partial(_ascend, auto.threat, 1, 1.0, 0.0))])
    if match := _PGD.fullmatch(name):
        steps, restarts = int(match[1] or 20), int(match[2] or 1)
        size = number(match[3]) / max(float(auto.threat.eps.max()), 1e-12) if match[3] else min(1.25, 2.5 / steps)
        run = partial(_ascend, auto.threat, steps, size, 1.0)
        return Suite(name, [Stage(f"pgd-{steps}:{size:g}#{n}", name, 2 * steps, run) for n in range(restarts)])
    parts = _PARTS.get(name, [name])
    changes = list(dict.fromkeys(change for part in parts for change in auto.changes(part)))
    return Suite(name, [stage for part in parts for stage in _auto_stages(part, auto)], changes)


def _auto_stages(part: str, auto: AutoAttacks) -> list[Stage]:
    if part == "apgd-ce":
        return [Stage(part, part, 200, auto.apgd_ce)]
    if part == "square":
        return [Stage(part, part, 5000, auto.square)]
    run, passes = (auto.apgd_t, 200) if part == "apgd-t" else (auto.fab_t, 300)
    return [Stage(f"{part}#{rank}", part, passes, partial(run, rank)) for rank in auto.targets]


def _ascend(threat: Threat, steps: int, size: float, noise: float, net: Network, x: Tensor, y: Tensor) -> Tensor:
    def objective(outputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(net.scores(outputs), labels, reduction="none")

    attack = GradientAttack(net, threat, steps=steps, step_size=size, objective=objective)
    return attack(x, y) if steps == 1 and not noise else attack.search(x, y, threat.random_start(x, noise))[0]


def _foreign(name: str, attack: Any, threat: Threat, net: Network) -> Suite:
    """Another library's attack runs on the user's own model, in float32."""
    perturb = bind(attack, net, threat)
    changes = ["it is not the standard AutoAttack; ask for 'autoattack'"] if "autoattack" in name.lower() else []
    return Suite(name, [Stage(describe(attack), name, 100, lambda _, x, y: perturb(x, y))], changes)


def _torchattack(name: str, threat: Threat, net: Network) -> Any:
    kinds = {
        known.lower(): kind
        for known, kind in vars(torchattacks).items()
        if isinstance(kind, type) and issubclass(kind, torchattacks.attack.Attack)
    }
    if name not in kinds:
        raise InputError(unknown("torchattacks attack", name, kinds))
    if not UnitSpace.suits(threat):
        raise InputError("torchattacks needs one eps and one finite input range. Use apgd or autoattack here.")
    assert threat.low is not None and threat.high is not None
    offered: dict[str, Any] = {"eps": float(threat.eps / (threat.high - threat.low)), "norm": f"L{threat.norm}"}
    offered["n_classes"] = net.loss.classes
    accepted = inspect.signature(kinds[name]).parameters
    if isinstance(usual := getattr(accepted.get("eps"), "default", None), float) and "alpha" in accepted:
        # Its default step suits its default radius.
        offered["alpha"] = accepted["alpha"].default * offered["eps"] / usual
    try:
        return kinds[name](net.model, **{key: value for key, value in offered.items() if key in accepted})
    except TypeError as error:
        raise InputError(f"torchattacks' {name} needs settings ({error}). Build it in Python and pass it.") from error
