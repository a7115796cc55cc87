"""The loop that ours is timed beside."""

from collections.abc import Callable

import numpy as np
import torch
import torchattacks
from art.estimators.classification import PyTorchClassifier
from torch.nn.functional import cross_entropy

EPS = 8 / 255


def torchattacks_fit(
    method: str, classifier: PyTorchClassifier, *, channels_last: bool, half: bool
) -> Callable[[np.ndarray, np.ndarray, int], None]:
    """One epoch of the loop that torchattacks' users write. ``half`` is float16 on a GPU, and bfloat16 on a CPU."""
    model, optimizer, device = classifier.model, classifier.optimizer, classifier.device
    if channels_last:
        model.to(memory_format=torch.channels_last)
    attack = torchattacks.PGD(model, EPS, EPS / 4, 10) if method == "pgd" else torchattacks.FGSM(model, EPS)
    scaler = torch.amp.GradScaler(device.type, enabled=half and device.type == "cuda")

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        adversarial = attack(x, y)
        if method != "flat":
            return cross_entropy(model(adversarial), y)
        outputs = model(torch.cat([x, x.lerp(adversarial, 0.1), adversarial]))
        clean, inner, end = cross_entropy(outputs, y.repeat(3), reduction="none").chunk(3)
        return end.mean() + 1.5 * ((inner - clean) / 0.1 - (end - clean)).relu().mean()

    def fit(x: np.ndarray, y: np.ndarray, batch_size: int) -> None:
        inputs, labels = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
        model.train()
        for rows in torch.randperm(len(x), device=device).split(batch_size):
            with torch.autocast(device.type, enabled=half):
                loss = loss_of(inputs[rows], labels[rows])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return fit
