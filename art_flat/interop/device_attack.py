"""Our attack in ART's clothes."""

from typing import Any

import numpy as np
import torch
from art.attacks import EvasionAttack
from art.estimators.classification import PyTorchClassifier

from art_flat.core.attacks import GradientAttack
from art_flat.data.labels import read_labels
from art_flat.errors import InputError
from art_flat.interop.classifier import network_of, threat_of
from art_flat.methods.base import AttackSpec
from art_flat.runtime.modes import plain_torch
from art_flat.settings.arguments import NormChoice, Radius


class DeviceAttack(EvasionAttack):
    """A built-in method's attack as an ART attack: what ``trainer.attacks`` holds."""

    attack_params = ["eps", "norm", "max_iter", "step_size", "random_start", "batch_size"]
    _estimator_requirements = (PyTorchClassifier,)

    def __init__(self, estimator: PyTorchClassifier, spec: AttackSpec, eps: Radius | None, norm: NormChoice) -> None:
        super().__init__(estimator=estimator)
        self.eps = eps if spec.eps is None else spec.eps
        self.norm, self.max_iter, self.step_size, self.random_start = norm, spec.steps, spec.step_size, spec.start
        self.batch_size = 128

    @plain_torch()
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        """Adversarial versions of ``x``. Without ``y``, the model's own predictions are attacked."""
        if kwargs:
            raise InputError(f"generate takes x and y only, not {', '.join(kwargs)}.")
        net, threat = network_of(self.estimator), threat_of(self.estimator, self.eps, self.norm)
        attack = GradientAttack(net, threat, steps=self.max_iter, step_size=self.step_size)
        labels = None if y is None else read_labels(y, net.loss.classes).to(net.device)
        found = []
        with net.evaluating():
            for first in range(0, len(x), self.batch_size):
                rows = slice(first, first + self.batch_size)
                batch = torch.tensor(x[rows], dtype=torch.float32, device=net.device)
                wanted = net.scores(net(batch)).argmax(1) if labels is None else labels[rows]
                found.append(attack(batch, wanted, threat.random_start(batch, self.random_start)).cpu())
        return torch.cat(found).numpy()
