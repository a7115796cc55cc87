"""Attacks by name. A new one is a file here and a line in ``ATTACKS``."""

from collections.abc import Sequence
from dataclasses import replace

from art.attacks import EvasionAttack
from torchattacks.attack import Attack

from art_flat.errors import InputError, unknown
from art_flat.evaluation.attacks.autoattack import autoattack_suite
from art_flat.evaluation.attacks.base import Builder, Stage, Suite, Task
from art_flat.evaluation.attacks.foreign import TORCHATTACKS_NAME, foreign_suite, torchattacks_suite
from art_flat.evaluation.attacks.gradient import PGD_NAME, fgsm_suite, pgd_suite
from art_flat.evaluation.attacks.triage import triage_suite

__all__ = ["ATTACKS", "Attacks", "Stage", "Suite", "Task", "check_name", "suites_for"]

type Attacks = str | Attack | EvasionAttack | Sequence[str | Attack | EvasionAttack]

ATTACKS: dict[str, Builder] = {
    "triage": triage_suite,
    "fgsm": fgsm_suite,
    "pgd": pgd_suite,
    "apgd": autoattack_suite,
    "autoattack": autoattack_suite,
    "apgd-ce": autoattack_suite,
    "apgd-t": autoattack_suite,
    "fab-t": autoattack_suite,
    "square": autoattack_suite,
}
_NAMES_WITH_SETTINGS = {PGD_NAME: pgd_suite, TORCHATTACKS_NAME: torchattacks_suite}


def check_name(attack: str) -> str:
    """The name in its usual spelling, if it is known."""
    name = attack.strip().lower()
    _builder(name)
    return name


def suites_for(attacks: Attacks, task: Task) -> list[Suite]:
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed:
        raise InputError("`attacks` is empty. Name at least one, such as 'triage'.")
    suites = [_suite(attack, task) for attack in listed]
    # Two objects of one attack class would share a name in the report.
    names = [suite.name for suite in suites]
    return [
        replace(suite, name=f"{suite.name} ({count + 1})") if (count := names[:index].count(suite.name)) else suite
        for index, suite in enumerate(suites)
    ]


def _suite(attack: object, task: Task) -> Suite:
    if not isinstance(attack, str):
        return foreign_suite(type(attack).__name__, attack, task)
    name = check_name(attack)
    return _builder(name)(name, task)


def _builder(name: str) -> Builder:
    builders = [builder for form, builder in _NAMES_WITH_SETTINGS.items() if form.fullmatch(name)]
    if name not in ATTACKS and not builders:
        raise InputError(unknown("attack", name, [*ATTACKS, "pgd-STEPS", "pgd-STEPS-RESTARTS", "torchattacks:NAME"]))
    return ATTACKS.get(name) or builders[0]
