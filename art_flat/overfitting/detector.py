"""Detecting catastrophic overfitting in a loop that makes its own attacks."""

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_flat.core.threat import Threat
from art_flat.data.checks import Expected
from art_flat.data.examples import Examples
from art_flat.errors import InputError
from art_flat.interop.classifier import network_of, threat_of
from art_flat.interop.modules import network_around
from art_flat.overfitting.diagnosis import Diagnosis
from art_flat.overfitting.monitor import MIN_INTERVAL, Monitor
from art_flat.overfitting.pool import Pool
from art_flat.runtime import processes
from art_flat.runtime.modes import plain_torch
from art_flat.settings.arguments import Array, Bounds, NormChoice, Radius
from art_flat.settings.guard import TOLERANCE


class Detector:
    """Watches a model in your own training loop. Call ``step`` after each update.

    :param model: An ART ``PyTorchClassifier``, or a torch module that gives logits.
    :param x: Examples from which the probes draw a few hundred. Do not use the test set.
    :param clip_values: The input bounds, for a torch module; a classifier has its own.
    :param tolerance: The share of FGSM accuracy that PGD may take from a healthy model.
    """

    @plain_torch()
    def __init__(
        self,
        model: PyTorchClassifier | nn.Module,
        x: Array,
        y: Array,
        *,
        eps: Radius,
        norm: NormChoice = "inf",
        clip_values: Bounds | None = (0.0, 1.0),
        tolerance: float = TOLERANCE,
    ) -> None:
        examples = Examples.of(x)
        if not len(examples):
            raise InputError("There are no examples.")
        if isinstance(model, nn.Module):
            net = network_around(model, torch.from_numpy(examples[:2]))
            threat = Threat.build(eps, norm, clip_values, examples.shape[1:], net.device)
        else:
            net, threat = network_of(model), threat_of(model, eps, norm)
        examples, labels = Expected(examples.shape[1:], net.loss.classes, threat).read(examples, y)
        net.trial(torch.from_numpy(examples[:2]).to(net.device))
        pool = Pool(net.loss).draw_from(examples, labels)
        self._monitor = Monitor(net, threat, pool, batch_size=128, tolerance=tolerance)
        self._abnormal: list[Tensor] = []
        self.steps = 0

    def step(self, clean_losses: Tensor | None = None, adversarial_losses: Tensor | None = None) -> Diagnosis | None:
        """Count an update, and return a diagnosis if it was time for a probe.

        The per-example losses before and after your attack are optional. They cost nothing, and bring a probe forward
        when attacks begin to lower the loss.
        """
        self.steps += 1
        schedule, jumped = self._monitor.schedule, False
        if clean_losses is not None and adversarial_losses is not None:
            self._abnormal.append((adversarial_losses < clean_losses).float().mean())
        if self._abnormal and self.steps % MIN_INTERVAL == 0:
            signals = {"abnormal": float(torch.stack(self._abnormal).mean())}
            jumped = any(processes.gathered(schedule.signals_jumped(signals)))
            self._abnormal.clear()
        return self.check() if jumped or self.steps >= schedule.due else None

    @plain_torch()
    def check(self) -> Diagnosis:
        """Probe now."""
        self._monitor.net.rescan()
        return self._monitor.probe(self.steps)
