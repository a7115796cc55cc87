"""Attacks from torchattacks and ART. They run on the user's own model, in float32."""

import inspect
import re
from typing import Any

import torchattacks

from art_flat.errors import InputError, unknown
from art_flat.evaluation.attacks.base import Stage, Suite, Task
from art_flat.evaluation.attacks.spaces import UnitSpace
from art_flat.interop.attacks import bind, describe

TORCHATTACKS_NAME = re.compile(r"torchattacks:.+")


def foreign_suite(name: str, attack: Any, task: Task) -> Suite:
    perturb = bind(attack, task.target.net, task.threat)
    changes = ["it is not the standard AutoAttack; ask for 'autoattack'"] if "autoattack" in name.lower() else []
    return Suite(name, [Stage(describe(attack), name, 100, lambda _, x, y: perturb(x, y))], changes)


def torchattacks_suite(name: str, task: Task) -> Suite:
    wanted, threat = name.partition(":")[2], task.threat
    kinds = {
        known.lower(): kind
        for known, kind in vars(torchattacks).items()
        if isinstance(kind, type) and issubclass(kind, torchattacks.attack.Attack)
    }
    if wanted not in kinds:
        raise InputError(unknown("torchattacks attack", wanted, kinds))
    if not UnitSpace.suits(threat):
        raise InputError("torchattacks needs one `eps` and one finite input range. Use triage or autoattack here.")
    assert threat.low is not None and threat.high is not None
    offered: dict[str, Any] = {"eps": float(threat.eps / (threat.high - threat.low)), "norm": f"L{threat.norm}"}
    offered["n_classes"] = task.target.classes
    accepted = inspect.signature(kinds[wanted]).parameters
    if isinstance(usual := getattr(accepted.get("eps"), "default", None), float) and "alpha" in accepted:
        # Its default step suits its default radius.
        offered["alpha"] = accepted["alpha"].default * offered["eps"] / usual
    try:
        attack = kinds[wanted](task.target.net.model, **{key: offered[key] for key in offered if key in accepted})
    except TypeError as error:
        raise InputError(f"torchattacks' {wanted} needs settings ({error}). Build it in Python and pass it.") from error
    return foreign_suite(name, attack, task)
