"""Training methods by name. A new one is a file here and a line in ``METHODS``."""

from typing import Any

from art_flat.errors import InputError, unknown
from art_flat.methods.base import AttackSpec, Clock, Method, Plan, Step
from art_flat.methods.dropout_schedule import DropoutSchedule
from art_flat.methods.elle import ELLE
from art_flat.methods.fast import Fast
from art_flat.methods.fgsm import FGSM
from art_flat.methods.flat import FLAT
from art_flat.methods.flat_quick import FLATQuick
from art_flat.methods.flat_trades import FLATTRADES
from art_flat.methods.free import Free
from art_flat.methods.gradalign import GradAlign
from art_flat.methods.hybrid import Hybrid
from art_flat.methods.liet import LIET
from art_flat.methods.llr import LLR
from art_flat.methods.mart import MART
from art_flat.methods.nfgsm import NFGSM
from art_flat.methods.pgd import PGD
from art_flat.methods.pgd_corner import PGDCorner
from art_flat.methods.pgd_large import PGDLarge
from art_flat.methods.stable import Stable
from art_flat.methods.standard import Standard
from art_flat.methods.trades import TRADES
from art_flat.methods.yopo import YOPO
from art_flat.runtime.plugins import import_object

__all__ = ["METHODS", "AttackSpec", "Clock", "Method", "Plan", "Step", "method_named"]

METHODS: dict[str, type[Method]] = {
    "flat": FLAT,
    "flat-trades": FLATTRADES,
    "flat-quick": FLATQuick,
    "hybrid": Hybrid,
    "fgsm": FGSM,
    "pgd": PGD,
    "standard": Standard,
    "fast": Fast,
    "free": Free,
    "yopo": YOPO,
    "gradalign": GradAlign,
    "stable": Stable,
    "llr": LLR,
    "dropout-schedule": DropoutSchedule,
    "pgd-corner": PGDCorner,
    "pgd-large": PGDLarge,
    "nfgsm": NFGSM,
    "liet": LIET,
    "elle": ELLE,
    "trades": TRADES,
    "mart": MART,
}


def method_named(name: str, **settings: Any) -> Method:
    """A method from ``METHODS``, or a user's own as ``module:Class`` or ``file.py:Class``."""
    kind = import_object(name) if ":" in name else METHODS.get(name.lower().replace("_", "-"))
    if kind is None:
        raise InputError(unknown("method", name, METHODS))
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(f"{name} is not a subclass of art_flat.methods.Method.")
    return kind(**settings)
