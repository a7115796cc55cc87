"""What a model's loss looks like around some examples, measured once so that pages need neither model nor data."""

from functools import partial
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_flat.core.criterion import class_indices
from art_flat.data.examples import Examples
from art_flat.data.labels import as_array
from art_flat.overfitting.probe import Probe
from art_flat.overfitting.signals import measure

_SHOWN = 8
EXAMPLE_ARRAYS = ("clean", "adversarial", "labels", "clean_predictions", "adversarial_predictions")
"""The part of the diagnostics that holds examples of the data."""


def diagnostics(
    classifier: PyTorchClassifier, x: Any, y: Any, *, eps: Any, norm: Any = "inf", most: int = 64, points: int = 11
) -> dict[str, np.ndarray]:
    """What ``plot_loss_curve``, ``plot_loss_surface`` and ``plot_examples`` draw, from the first ``most`` examples.

    :param points: Along a curve; the surface has about half as many each way.
    """
    examples = Examples.of(x)
    first = slice(min(most, 64, max(_SHOWN, 100_000 // int(np.prod(examples.shape[1:])))))
    (found,) = measure(partial(_survey, points), classifier, examples.subset(first), as_array(y)[first], eps, norm)
    if found["clean"].ndim == 4 and not classifier.channels_first:
        found |= {name: found[name].permute(0, 3, 1, 2) for name in ("clean", "adversarial")}
    return {name: values.cpu().numpy() for name, values in found.items()}


def _survey(points: int, probe: Probe) -> dict[str, Tensor]:
    fractions, grid = torch.linspace(0, 1, points), torch.linspace(0, 1, points // 2 + 2)
    radii = [Probe(probe.net, probe.threat.scaled(t), probe.x, probe.y) for t in fractions.tolist()]
    for smaller in radii:
        smaller.clean = probe.clean
    for smaller, outputs in zip(radii, probe.outputs_at(smaller.fgsm for smaller in radii), strict=True):
        smaller.fgsm_outputs = outputs
    with torch.no_grad():
        fooled = probe.net.scores(probe.net(probe.pgd[:_SHOWN])).argmax(1)
    return {
        "fractions": fractions,
        "fgsm": torch.stack([(probe.clean.losses + smaller.rise()).mean() for smaller in radii]),
        "pgd": probe.curve("pgd", fractions.tolist()).mean(0),
        "lpr": torch.stack([smaller.lpr().mean() for smaller in radii]),
        "lpr_t": torch.stack([smaller.lpr_t().mean() for smaller in radii]),
        "grid": grid,
        "surface": probe.surface(grid.tolist()).mean(0),
        "clean": probe.x[:_SHOWN],
        "adversarial": probe.pgd[:_SHOWN],
        "labels": class_indices(probe.y[:_SHOWN]),
        "clean_predictions": probe.net.scores(probe.clean.outputs[:_SHOWN]).argmax(1),
        "adversarial_predictions": fooled,
    }
