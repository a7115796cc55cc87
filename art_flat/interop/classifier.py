"""The one place that knows how an ART ``PyTorchClassifier`` is put together."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor import LabelSmoothing
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from art.preprocessing.standardisation_mean_std import StandardisationMeanStd, StandardisationMeanStdPyTorch
from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
from torch import Tensor, nn

from art_flat.core.criterion import Criterion, probabilities
from art_flat.core.network import BatchTransform, Network, Transform
from art_flat.core.threat import Threat
from art_flat.errors import InputError

_STANDARDISERS = (StandardisationMeanStd, StandardisationMeanStdPyTorch)


def network_of(classifier: PyTorchClassifier) -> Network:
    """The classifier's own model, behind its preprocessing and with its loss."""
    require_classifier(classifier)
    steps = [
        (operation, step)
        for operation in classifier.preprocessing_operations
        if not _changes_batches(operation) and (step := _as_step(operation, classifier))
    ]
    # ART's Hugging Face classifier applies its processor after all other preprocessing.
    last = [processor] if (processor := getattr(classifier, "processor", None)) is not None else []
    return Network(
        classifier.model,
        Criterion(classifier.loss, classifier.nb_classes, classifier.device),
        classifier.device,
        fit_steps=[step for operation, step in steps if operation.apply_fit] + last,
        predict_steps=[step for operation, step in steps if operation.apply_predict] + last,
    )


def threat_of(classifier: PyTorchClassifier, eps: Any, norm: Any) -> Threat:
    require_classifier(classifier)
    return Threat.build(eps, norm, classifier.clip_values, tuple(classifier.input_shape), classifier.device)


def batch_defences(classifier: PyTorchClassifier) -> list[BatchTransform]:
    """Training-only defences, such as Mixup. They may change labels and batch size, so they run before the attack."""

    def wrap(operation: Any) -> BatchTransform:
        def apply(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            soft = probabilities(y, classifier.nb_classes)
            if isinstance(operation, PreprocessorPyTorch):
                changed = operation.forward(x.clone(), soft)
            else:
                changed = operation(x.cpu().numpy().copy(), soft.cpu().numpy().copy())
            new_x, new_y = (torch.as_tensor(part, dtype=torch.float32, device=x.device) for part in changed)
            return new_x, new_y

        return apply

    return [wrap(op) for op in classifier.preprocessing_operations if _changes_batches(op) and op.apply_fit]


def preprocessing_summary(classifier: PyTorchClassifier) -> list[str]:
    """Text that changes whenever the preprocessing does."""
    return [
        f"{type(operation).__name__}{[getattr(operation, name, None) for name in operation.params]}"
        for operation in classifier.preprocessing_operations
    ]


def layer_summary(classifier: PyTorchClassifier) -> list[str]:
    """The kinds of layer in the model, which its weights alone do not tell."""
    return [type(layer).__name__ for layer in classifier.model.modules()]


def loss_summary(classifier: PyTorchClassifier) -> Any:
    """Plain values that change whenever the loss does."""
    loss = classifier.loss
    if not isinstance(loss, nn.Module):
        return getattr(loss, "__qualname__", type(loss).__name__)
    plain = {name: value for name, value in vars(loss).items() if isinstance(value, int | float | str)}
    return type(loss).__name__, plain | {"training": None}, [buffer.tolist() for buffer in loss.buffers()]


def require_classifier(classifier: object) -> None:
    if not isinstance(classifier, PyTorchClassifier):
        raise InputError(
            f"Expected an ART PyTorchClassifier, not {type(classifier).__name__}. "
            "Wrap a torch model in art.estimators.classification.PyTorchClassifier."
        )


def training_problems(classifier: PyTorchClassifier) -> Iterator[str]:
    """Reasons why this classifier cannot be trained."""
    optimizer = classifier.optimizer
    if optimizer is None:
        yield "The classifier has no optimizer. Pass optimizer= to PyTorchClassifier."
        return
    if isinstance(optimizer, torch.optim.LBFGS):
        yield "LBFGS re-evaluates the loss, which adversarial training cannot afford. Use SGD, AdamW or Muon."
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not any(parameter.requires_grad and parameter in held for parameter in classifier.model.parameters()):
        yield "The optimizer holds no trainable parameter of this model. Build it from model.parameters()."
    if classifier.use_amp:
        yield "use_amp=True is NVIDIA apex. Leave it off: the trainer's precision= does that job."


def classifier_for(
    model: nn.Module,
    shape: tuple[int, ...],
    classes: int,
    *,
    bounds: Any,
    device: str = "auto",
    optimizer: torch.optim.Optimizer | None = None,
    loss: nn.Module | None = None,
) -> PyTorchClassifier:
    """Wrap a model that takes raw inputs and returns logits: one a class, or one in all for two classes."""
    one_logit = classes == 1
    return PyTorchClassifier(
        model=model,
        loss=loss or (nn.BCEWithLogitsLoss() if one_logit else nn.CrossEntropyLoss()),
        optimizer=optimizer,
        input_shape=shape,
        nb_classes=max(classes, 2),
        clip_values=bounds,
        preprocessing=None,
        device_type="cpu" if device == "cpu" else "gpu",
    )


def _changes_batches(operation: Any) -> bool:
    training_only = not operation.apply_predict and not isinstance(operation, _STANDARDISERS)
    return training_only or isinstance(operation, LabelSmoothing)


def _as_step(operation: Any, classifier: PyTorchClassifier) -> Transform | None:
    """A differentiable tensor function for one preprocessing operation, or None if it does nothing."""
    if isinstance(operation, _STANDARDISERS):
        if not np.any(operation.mean) and np.all(operation.std == 1):
            return None
        # ART uploads these constants on every call, which a CUDA graph cannot hold.
        constants = broadcastable_mean_std(np.empty((0, *classifier.input_shape)), operation.mean, operation.std)
        mean, std = (torch.tensor(values, dtype=torch.float32, device=classifier.device) for values in constants)
        return lambda x: (x - mean) / std
    if isinstance(operation, PreprocessorPyTorch):
        return lambda x: operation.forward(x, None)[0]
    return lambda x: _ThroughNumpy.apply(x, operation)


class _ThroughNumpy(torch.autograd.Function):
    """A NumPy defence, with the gradient estimate that ART's own attacks use for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operation: Any) -> Tensor:
        ctx.operation, ctx.x = operation, x.detach().cpu().numpy()
        return torch.as_tensor(operation(ctx.x.copy(), None)[0], dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        estimate = ctx.operation.estimate_gradient(ctx.x, gradient.detach().cpu().numpy())
        return torch.as_tensor(estimate, dtype=gradient.dtype, device=gradient.device), None
