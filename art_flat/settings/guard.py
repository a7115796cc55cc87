"""The guard's settings."""

from typing import Any, Literal

from art_flat.errors import InputError
from art_flat.settings.options import Count, Options, Share

TOLERANCE = 0.13
"""Healthy runs lose under this share of their FGSM accuracy to PGD."""


class Guard(Options):
    """What to do when the detector raises an alarm.

    :param policy: ``"pgd"`` goes back to the last healthy weights if the collapse is deep, trains with PGD until the
        gap closes, then returns to the run's method. ``"flat"`` does so with FLAT (the FLAT paper's Figure 7).
        ``"stop"`` ends the run at a deep collapse, with the best healthy weights (Wong et al.). ``"switch"`` probes
        every 20 steps and answers a 10-point drop with 20 PGD steps (Li et al.). ``"warn"`` only reports.
    :param tolerance: The share of FGSM accuracy that PGD may take from a healthy model.
    :param steps: PGD's steps in recovery.
    """

    policy: Literal["pgd", "flat", "stop", "switch", "warn"] = "pgd"
    tolerance: Share = TOLERANCE
    steps: Count = 7


def guard_from(choice: Any) -> Guard | None:
    """From a ``Guard``, its settings as a dict, a policy's name, or a switch."""
    if isinstance(choice, Guard | dict):
        return choice if isinstance(choice, Guard) else Guard(**choice)
    if not isinstance(choice, str | bool | None):
        raise InputError(f"give a policy's name, a Guard or None; not {choice!r}.")
    word = str(choice).strip().lower()
    if word in ("none", "off", "false"):
        return None
    return Guard() if word in ("on", "true") else Guard(policy=word)
