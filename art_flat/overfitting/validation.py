"""Measuring a model on held-out examples as it trains."""

from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.data.examples import Examples
from art_flat.overfitting.diagnosis import Reading
from art_flat.overfitting.pool import SIZE, class_weights
from art_flat.overfitting.probe import Probe, over_batches


def validation_figures(
    net: Network, threat: Threat, x: Examples, y: Tensor, batch_size: int, attacking: Tensor | None
) -> dict[str, float]:
    """Loss and clean accuracy on all the examples; attacks, LPR and FOSC on a fixed few hundred of them."""

    def attacked(probe: Probe) -> tuple[Reading, Tensor]:
        fosc = probe.fosc()  # First, so that the others reuse its pass.
        return probe.reading(), torch.stack([probe.lpr(), fosc], dim=1)

    def plain(probe: Probe) -> Tensor:
        outputs = net(probe.x)
        return torch.stack([net.loss(outputs, probe.y), net.correct(outputs, probe.y)], dim=1)

    some, rest = map(np.sort, np.split(np.random.default_rng(0).permutation(len(x)), [SIZE]))
    y_some, y_rest = y[torch.from_numpy(some)], y[torch.from_numpy(rest)]
    found = over_batches(attacked, net, threat, x.subset(some), y_some, batch_size=batch_size, attacking=attacking)
    reading = reduce(add, (reading for reading, _ in found))
    lpr, fosc = torch.cat([signals for _, signals in found]).mean(0).tolist()
    totals = np.array([reading.loss, reading.clean]) * len(some)
    for part in over_batches(plain, net, threat, x.subset(rest), y_rest, batch_size=batch_size):
        totals += part.sum(0).tolist()
    loss, clean = (totals / len(x)).tolist()
    figures = {"loss": loss, "clean": clean, "fgsm": reading.fgsm, "pgd": reading.pgd, "lpr": lpr, "fosc": fosc}
    if np.ptp(weights := class_weights(net.loss)):
        figures["pgd_weighted"] = reading.pgd_with(weights * reading.labelled)
    return {f"val_{name}": value for name, value in figures.items()}
