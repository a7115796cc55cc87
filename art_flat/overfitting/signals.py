"""Signals of catastrophic overfitting, for any ART PyTorch classifier.

Each is taken in eval mode with the classifier's own loss, along δ = clip(x + FGSM step) − x, and leaves the model and
the random streams as they were. Equations are those of the FLAT paper.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, Literal

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_flat.data.checks import Expected
from art_flat.errors import InputError, refuse
from art_flat.interop.agreement import disagreements
from art_flat.interop.classifier import network_of, threat_of
from art_flat.overfitting.diagnosis import Reading
from art_flat.overfitting.probe import Probe, over_batches
from art_flat.runtime.modes import plain_torch
from art_flat.settings.arguments import Array, NormChoice, Radius


def lpr(
    classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf", k: float = 0.1
) -> np.ndarray:
    """Each example's ``[(1−k)·ℓ(x) + k·ℓ(x+δ) − ℓ(x+kδ)] / k`` (Equation 7): negative where the loss bends down."""
    if not 0 < k < 1:
        raise InputError(f"`k` must lie between 0 and 1, not {k}.")
    return _values(lambda probe: probe.lpr(k), classifier, x, y, eps, norm)


def lpr_t(classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf") -> np.ndarray:
    """Each example's ``ℓ(x+δ) − ℓ(x) − δᵀ∇ℓ(x)`` (Equation 6): all that the loss does beyond first order."""
    return _values(Probe.lpr_t, classifier, x, y, eps, norm)


def fosc(classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf") -> np.ndarray:
    """Each example's ``eps·‖∇ℓ(x+δ)‖₁ − δᵀ∇ℓ(x+δ)`` (Equation 12): 0 when FGSM has found the worst case."""
    return _values(Probe.fosc, classifier, x, y, eps, norm)


def gradient_alignment(
    classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf"
) -> np.ndarray:
    """Each example's cosine between the gradients at x and at a random point of the ball; NaN if either is zero."""
    return _values(Probe.alignment, classifier, x, y, eps, norm)


def abnormal_share(
    classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf"
) -> float:
    """The share of examples whose loss FGSM lowers."""
    return float((_values(Probe.rise, classifier, x, y, eps, norm) < 0).mean())


def fgsm_pgd_gap(
    classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf"
) -> Reading:
    """Clean, FGSM and PGD-10 accuracy. The result's ``gap`` is the share of FGSM accuracy that PGD takes away."""
    return reduce(add, measure(Probe.reading, classifier, x, y, eps, norm))


def loss_curve(
    classifier: PyTorchClassifier,
    x: Array,
    y: Array,
    *,
    eps: Radius,
    norm: NormChoice = "inf",
    direction: Literal["fgsm", "pgd"] = "fgsm",
    points: int = 11,
) -> tuple[np.ndarray, np.ndarray]:
    """Fractions of the radius from 0 to 1, and the mean loss at each along the attack's direction."""
    if direction not in ("fgsm", "pgd"):
        raise InputError(f"`direction` must be 'fgsm' or 'pgd', not {direction!r}.")
    fractions = np.linspace(0, 1, points)
    return fractions, _values(
        lambda probe: probe.curve(direction, fractions.tolist()), classifier, x, y, eps, norm
    ).mean(0)


def loss_surface(
    classifier: PyTorchClassifier, x: Array, y: Array, *, eps: Radius, norm: NormChoice = "inf", points: int = 9
) -> tuple[np.ndarray, np.ndarray]:
    """Fractions from 0 to 1, and the mean loss at ``x + a·δ_FGSM + b·δ_PGD`` with a by row and b by column."""
    fractions = np.linspace(0, 1, points)
    return fractions, _values(lambda probe: probe.surface(fractions.tolist()), classifier, x, y, eps, norm).mean(0)


@plain_torch()
def measure[T](
    what: Callable[[Probe], T], classifier: PyTorchClassifier, x: Array, y: Array, eps: Radius, norm: NormChoice
) -> list[T]:
    """Check the inputs, then apply ``what`` to a probe of each batch."""
    net, threat = network_of(classifier), threat_of(classifier, eps, norm)
    examples, labels = Expected(tuple(classifier.input_shape), classifier.nb_classes, threat).read(x, y)
    refuse([*disagreements(classifier, net, torch.from_numpy(examples[:4]).to(net.device))])
    return over_batches(what, net, threat, examples, labels, batch_size=128)


def _values(what: Callable[[Probe], Tensor], *arguments: Any) -> np.ndarray:
    return torch.cat(measure(what, *arguments)).cpu().numpy()
