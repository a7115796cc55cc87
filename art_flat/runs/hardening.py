"""What a run that starts from weights does before and after training."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from art_flat.core.criterion import margin
from art_flat.data.reading import Split
from art_flat.errors import Caveat, InputError
from art_flat.evaluation.result import Report
from art_flat.report.outcome import leading_figures
from art_flat.runs.config import Config
from art_flat.runs.optimizers import optimizer_for
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.weights import assign, cloned
from art_flat.settings.names import OBJECT

State = Mapping[str, Tensor]

_HEAD_EXAMPLES = 10_000
_TRIAL_BATCH = 32
_FIRST_CHANGE = 0.3
"""The trial finds the step that changes the outputs by this share of their spread over examples."""
_PEAK = {"adam": 7.0, "adamw": 7.0, "sgd": 0.5, "muon": 1.0}
"""The peak rate as a multiple of that step. Adam's later steps are smaller than its first, and SGD's larger."""


def unknown_training_data(config: Config) -> Iterator[Caveat]:
    """For data with no test split. Only a run of ours says which examples its weights have seen."""
    if config.model == OBJECT or (config.weights_path and not config.starting_run):
        yield Caveat(
            "unknown-training-data",
            "The test examples were held out of this run, but the starting weights may have been trained on them. "
            "If they were, the figures are too high: give data with a test split that the model has never seen.",
        )


def fit_new_head(model: nn.Module, train: Split, outputs: int, *, balanced: bool) -> bool:
    """Fit a fresh last layer to the clean features of the rest; return whether the model has such a layer.

    That gives the starting model a meaning on these classes. It also spares the features a random head's gradients.
    """
    heads = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.out_features == outputs]
    if not heads:
        return False
    head, (x, y), batches = heads[-1], train.sample(_HEAD_EXAMPLES), []
    hook = head.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].float().cpu()))
    with hook, modes_kept(model), torch.no_grad():
        for first in range(0, len(y), 64):
            model.eval()(torch.from_numpy(x[first : first + 64]).to(head.weight.device))
    features = torch.cat(batches).numpy() if batches else np.empty(0)
    if features.shape != (len(y), head.in_features):
        return False
    centre, spread = features.mean(0) * (head.bias is not None), features.std() + 1e-12
    # A strong penalty keeps the logits small, which adversarial training would otherwise spend its first epochs on.
    # It is set through the examples' weights, because its own keyword differs between releases of scikit-learn.
    regression = LogisticRegression(
        fit_intercept=head.bias is not None, class_weight="balanced" if balanced else None, max_iter=200
    ).fit((features - centre) / spread, y, sample_weight=np.full(len(y), 0.02))
    weight = regression.coef_ / spread
    layer = np.column_stack([weight, regression.intercept_ - weight @ centre])
    if outputs > 1:
        seen, layer = (
            layer if len(layer) > 1 else np.concatenate([-layer, layer]) / 2,
            np.zeros((outputs, layer.shape[1])),
        )
        layer[regression.classes_] = seen
    with torch.no_grad():
        head.weight.copy_(torch.from_numpy(layer[:, :-1]))
        if head.bias is not None:
            head.bias.copy_(torch.from_numpy(layer[:, -1]))
    return True


def fine_tuning_rate(model: nn.Module, train: Split, config: Config) -> float:
    """A peak rate that moves these weights far enough to gain robustness, and not so far that they forget.

    Good rates differ a hundredfold between pretrained models, but their first steps change the outputs about as
    much. So this takes the optimizer's first step on one batch, and finds the size at which it does so on another.
    """
    trial, (x, y) = copy.deepcopy(model).eval(), train.sample(2 * _TRIAL_BATCH)
    # Dropout stays off, or its noise would pass for change. cuDNN differentiates an RNN only in train mode.
    for layer in trial.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.RNNBase):
            layer.training = len(y) >= 4
    weights = [weight for weight in trial.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("The model has no weights that can be trained.")
    first, second = (torch.from_numpy(x[half::2]).to(weights[0].device) for half in (0, 1))
    outputs = trial(first).reshape(len(first), -1)
    scores = outputs if outputs.shape[1] > 1 else torch.cat([torch.zeros_like(outputs), outputs], 1)
    # Unlike the loss, the margin has a gradient however well the model fits its training data.
    margin(scores, torch.from_numpy(y[::2]).to(outputs.device)).mean().backward()
    nn.utils.clip_grad_norm_(weights, config.clip_norm or math.inf)
    start = cloned(weights)
    with torch.no_grad():
        before = trial(second)
        optimizer_for(config.changed(lr=1.0, weight_decay=0.0), trial).step()
        direction = [moved - was for moved, was in zip(weights, start, strict=True)]
        rate = 1e-4
        for _ in range(4):
            assign(weights, [was + rate * step for was, step in zip(start, direction, strict=True)])
            change = float((trial(second) - before).norm() / (before - before.mean(0)).norm())
            if not 0 < change < math.inf:
                return config.lr
            rate *= min(30, _FIRST_CHANGE / change)
    return float(f"{min(_PEAK[config.optimizer] * rate, 20 * config.lr):.1e}")


def keep_no_worse(model: nn.Module, start: State, best: State | None, measure: Callable[[], Report]) -> Caveat | None:
    """Leave in the model the last weights; or, if they are worse than ``start``, the best epoch's or else ``start``.

    :param measure: Evaluates the model as it is, on data other than the test set.
    """
    last = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(start)
    before = measure()
    for state in [last] if best is None else [last, best]:
        model.load_state_dict(state)
        if not is_worse(measure(), before):
            message = "The last weights were worse than the starting model, so the best epoch's are returned."
            return None if state is last else Caveat("kept-best", message)
    model.load_state_dict(start)
    return Caveat(
        "kept-start",
        "Training made the model worse without making it more robust, so the starting model is returned unchanged. "
        "Try a lower `lr` or `eps`, or more `epochs`.",
    )


def is_worse(after: Report, before: Report) -> bool:
    """Whether something was lost, and neither clean nor robust accuracy rose by more than sampling noise might give."""
    changes = np.subtract(leading_figures(after), leading_figures(before))
    return bool(changes.min() < 0 and changes.max() <= 0.25 / after.examples**0.5)
