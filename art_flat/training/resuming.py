"""Whether a checkpoint belongs to the run that is about to start."""

from typing import Any

from art.estimators.classification import PyTorchClassifier
from torch import nn

from art_flat.core.threat import Threat
from art_flat.data.augment import Augmentation
from art_flat.data.sources import Source
from art_flat.engine.checkpoints import Checkpoints
from art_flat.engine.schedule import Schedule
from art_flat.errors import brief, refuse
from art_flat.interop import classifier as adapter
from art_flat.methods import Method
from art_flat.runtime import processes
from art_flat.runtime.weights import tensors_of
from art_flat.settings.augment import augment_text
from art_flat.settings.training import FitOptions, TrainerSettings
from art_flat.training.identity import changes, defaults_of, plain

_FREE = ("compile", "cuda_graphs")
_FREE_WHEN_EXTENDING = ("nb_epochs", "eps_ramp_epochs", "the scheduler", "the learning rates")


def identity_of(
    classifier: PyTorchClassifier,
    threat: Threat,
    method: Method,
    options: TrainerSettings,
    fit: FitOptions,
    source: Source,
    schedule: Schedule,
    augment: Augmentation | None,
) -> dict[str, Any]:
    """What must stay the same for a checkpoint to continue this run. Checkpoints hold it by these names."""
    optimizer, model = classifier.optimizer, classifier.model
    settings = {name: value for name, value in optimizer.defaults.items() if name not in ("lr", "fused", "foreach")}
    parameters = [(name, value.shape, value.requires_grad) for name, value in model.named_parameters()]
    rates = [float(group.get("initial_lr", optimizer.defaults.get("lr", 0))) for group in optimizer.param_groups]
    identity = {
        **{name: value for name, value in options if name not in _FREE},
        "augment": augment.describe() if augment and callable(options.augment) else augment_text(options.augment),
        "the threat model": {"restrictions": None, **threat.describe()},
        "the method": method,
        "the data": processes.from_leader(source.identity()),
        "the model": {"parameters": parameters, "layers": adapter.layer_summary(classifier)},
        "the preprocessing": adapter.preprocessing_summary(classifier),
        "the loss": adapter.loss_summary(classifier),
        "the optimizer": {"name": type(optimizer).__name__, **settings},
        "the learning rates": rates,
        "the scheduler": schedule.identity(),
        "the number of processes": processes.world(),
        "batch_size": source.batch_size,
        "nb_epochs": fit.nb_epochs,
        "shuffle": fit.shuffle,
    }
    return plain(identity)


class Resumption:
    """A checkpoint that has been found to fit the run."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        state: dict[str, Any],
        model: nn.Module,
        threat: Threat,
        method: Method,
        options: TrainerSettings,
    ) -> None:
        saved, now = dict(state["identity"]), dict(checkpoints.identity)
        self.state = state
        self.extending = len(state["history"]) == saved["nb_epochs"] < now["nb_epochs"] and not state["stopped"]
        """Whether the checkpoint's run is finished, and this one gives it more epochs."""
        now["the threat model's text"] = brief(threat.describe())  # All that format 1 kept of a long one.
        if options.precision in ("auto", state["precision"]):  # Either way, the run keeps the one that it began with.
            saved["precision"] = options.precision
        if "the model" not in saved:
            saved["the model"] = plain([tensor.shape for tensor in state["snapshot"]["weights"]])
            now["the model"] = plain([tensor.shape for tensor in tensors_of(model)])
        defaults = defaults_of(options) | {"guard": defaults_of(options.guard), "the method": defaults_of(method)}
        defaults |= {"the threat model": {"restrictions": None}, "augment": {"cutmix": False}}
        refuse(
            f"Cannot resume {checkpoints.latest.parent}: {change}. Restore that, or train into a new folder."
            for name, change in changes(saved, now, defaults)
            if not (self.extending and name in _FREE_WHEN_EXTENDING)
        )
