"""Catastrophic overfitting: its signals, a detector, and the guard that acts on it."""

from typing import TYPE_CHECKING

from art_flat.lazy import lazy_names

if TYPE_CHECKING:
    from art_flat.overfitting.detector import Detector as Detector
    from art_flat.overfitting.diagnosis import Diagnosis as Diagnosis
    from art_flat.overfitting.diagnosis import Reading as Reading
    from art_flat.overfitting.diagnosis import diagnose as diagnose
    from art_flat.overfitting.guard import Guard as Guard
    from art_flat.overfitting.signals import abnormal_share as abnormal_share
    from art_flat.overfitting.signals import fgsm_pgd_gap as fgsm_pgd_gap
    from art_flat.overfitting.signals import fosc as fosc
    from art_flat.overfitting.signals import gradient_alignment as gradient_alignment
    from art_flat.overfitting.signals import loss_curve as loss_curve
    from art_flat.overfitting.signals import loss_surface as loss_surface
    from art_flat.overfitting.signals import lpr as lpr
    from art_flat.overfitting.signals import lpr_t as lpr_t

_HOMES = {
    "Detector": "detector",
    "Diagnosis": "diagnosis",
    "Guard": "guard",
    "Reading": "diagnosis",
    "abnormal_share": "signals",
    "diagnose": "diagnosis",
    "fgsm_pgd_gap": "signals",
    "fosc": "signals",
    "gradient_alignment": "signals",
    "loss_curve": "signals",
    "loss_surface": "signals",
    "lpr": "signals",
    "lpr_t": "signals",
}
__getattr__, __dir__, __all__ = lazy_names(__name__, _HOMES)
