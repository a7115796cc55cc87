"""The trainers that ours are timed beside, each set up as fast as it allows."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import (
    AdversarialTrainerFBFPyTorch,
    AdversarialTrainerMadryPGD,
    AdversarialTrainerTRADESPyTorch,
)
from art.estimators.classification import PyTorchClassifier
from torch.nn.functional import cross_entropy

EPS = 8 / 255
Fit = Callable[[np.ndarray, np.ndarray, int, int], None]


def art_trainer(method: str, classifier: PyTorchClassifier, batch_size: int) -> object:
    """ART's trainer for a method. Its attacks' batch, 32 as shipped, is raised to the training batch."""
    if method in ("fgsm", "fast"):
        return AdversarialTrainerFBFPyTorch(classifier, eps=EPS)
    if method == "pgd":
        trainer = AdversarialTrainerMadryPGD(classifier, eps=EPS, eps_step=EPS / 4, max_iter=10)
        trainer.attack.set_params(batch_size=batch_size, verbose=False)
        return trainer
    attack = ProjectedGradientDescent(
        classifier, eps=EPS, eps_step=EPS / 4, max_iter=10, num_random_init=1, batch_size=batch_size, verbose=False
    )
    return AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)


def art_fit(method: str, classifier: PyTorchClassifier) -> Fit:
    def fit(x: np.ndarray, y: np.ndarray, batch_size: int, epochs: int) -> None:
        trainer = art_trainer(method, classifier, batch_size)
        trainer.fit(x, np.eye(10, dtype=np.float32)[y], batch_size=batch_size, nb_epochs=epochs)

    return fit


def torchattacks_fit(method: str, classifier: PyTorchClassifier, *, tuned: bool) -> Fit:
    """The loop that torchattacks' users write. ``tuned`` adds channels-last and, on a GPU, float16."""
    import torchattacks  # Not at the top, where ART's timed scripts would pay for it.

    model, optimizer, device = classifier.model, classifier.optimizer, classifier.device
    half = tuned and device.type == "cuda"
    if tuned:
        model.to(memory_format=torch.channels_last)
    attack = torchattacks.PGD(model, EPS, EPS / 4, 10) if method == "pgd" else torchattacks.FGSM(model, EPS)
    scaler = torch.amp.GradScaler(device.type, enabled=half)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        adversarial = attack(x, y)
        if method != "flat":
            return cross_entropy(model(adversarial), y)
        outputs = model(torch.cat([x, x.lerp(adversarial, 0.1), adversarial]))
        clean, inner, end = cross_entropy(outputs, y.repeat(3), reduction="none").chunk(3)
        return end.mean() + 1.5 * ((inner - clean) / 0.1 - (end - clean)).relu().mean()

    def fit(x: np.ndarray, y: np.ndarray, batch_size: int, epochs: int) -> None:
        inputs, labels = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
        model.train()
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=device).split(batch_size):
                with torch.autocast("cuda") if half else nullcontext():
                    loss = loss_of(inputs[rows], labels[rows])
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()

    return fit
