"""Names for threat models, given as the plain values of ``Report.threat``."""

import re
from typing import Any

import numpy as np

from art_flat.runtime.plain import short_hash
from art_flat.settings.options import number

_NUMBER_AND_UNIT = re.compile(r"(\d*\.?\d+(?:e-?\d+)?(?:/\d+)?)\s*\*?\s*(std|%)?", re.IGNORECASE)


def eps_text(eps: Any) -> str:
    """8/255 where that is what it is, else a decimal."""
    if not isinstance(eps, int | float):
        return "by feature"
    levels = eps * 255
    return f"{round(levels)}/255" if abs(levels - round(levels)) < 1e-4 and round(eps, 3) != eps else f"{eps:g}"


def radius_text(threat: dict[str, Any], typed: str | None = None) -> str:
    """The radius as it was typed. Radii by feature that came as arrays are told apart by their size and a hash."""
    if typed:
        return typed
    if isinstance(threat["eps"], list) or "restrictions" in threat:
        return f"by feature, up to {np.max(threat['eps']):.4g} [{short_hash(_directions(threat), 4)}]"
    return eps_text(threat["eps"])


def threat_text(threat: dict[str, Any], typed: str | None = None) -> str:
    """The norm and the radius; then the bounds, unless they are 0 and 1, and the classes that attack, unless all do."""
    parts, bounds = [f"L{threat['norm']} eps {radius_text(threat, typed)}"], threat["bounds"]
    if bounds is None:
        parts.append("no bounds")
    elif any(isinstance(bound, list) for bound in bounds):
        parts.append(f"bounds by feature [{short_hash(bounds, 4)}]")
    elif bounds != [0, 1]:
        parts.append("bounds " + ":".join("" if bound is None else f"{bound:g}" for bound in bounds))
    if attacking := threat.get("attacking_classes"):
        parts.append(f"attacking only {', '.join(threat.get('attacking_names') or map(str, attacking))}")
    return ", ".join(parts)


def family(threat: dict[str, Any]) -> str:
    """Equal for threat models that differ in size alone, so that each one lies within the larger ones."""
    return short_hash([threat["norm"], threat["bounds"], threat.get("attacking_classes"), _directions(threat)], 16)


def typed_radius(threat: dict[str, Any], typed: str | None) -> tuple[float, str]:
    """The radius as one number, with its unit: ``(0.1, "std")``."""
    if match := _NUMBER_AND_UNIT.fullmatch((typed or "").strip()):
        return number(match[1]), (match[2] or "").lower()
    return float(np.max(threat["eps"])), "largest radius" if isinstance(threat["eps"], list) else ""


def _directions(threat: dict[str, Any]) -> list[Any]:
    """What is left of the radii and their restrictions once their size is taken out."""
    eps = np.asarray(threat["eps"], dtype=float)
    shares = eps / eps.max() if eps.any() else np.ones(())
    arrays = [shares, *threat.get("restrictions", {}).values()]
    # The factor keeps a round share such as 5/16 off a tie, which float32's error would break either way.
    return [[f"{value * 1.000123:.3g}" for value in np.ravel(array)] for array in arrays]
