"""The check that we train and measure the model that the user serves."""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.randomness import private_streams


def disagreements(classifier: PyTorchClassifier, net: Network, x: Tensor, *, training: bool = False) -> Iterator[str]:
    """A problem if ``classifier.predict`` and the network give different outputs for these few inputs.

    A model whose outputs are random cannot be compared, and passes if ``predict`` is ART's own. Postprocessing
    defences may rescale or round the outputs, but not change the predicted class; in ``training`` they play no part.
    """
    ours, defences = net.trial(x).cpu().numpy(), classifier.postprocessing_defences
    with net.evaluating():
        if not _has_own_predict(classifier) and net.draws_random_numbers(x):
            return
    try:
        with patch.object(classifier, "postprocessing_defences", []):
            raw = _predicted(classifier, net, x)
    except (AttributeError, ValueError):  # ART cannot serve outputs in a wrapper, so there is nothing to differ from.
        return
    size = np.abs(np.nan_to_num(ours)).max()
    if raw.shape != ours.shape or not np.allclose(raw, ours, 1e-2, 1e-2 * size, equal_nan=True):
        yield f"classifier.predict gives other outputs than the model behind its preprocessing: {_cause(classifier)}"
    elif defences and not training and (_predicted(classifier, net, x).argmax(1) != raw.argmax(1)).any():
        yield "The classifier's postprocessing defences change its predictions. Move them into the model, or drop them."


def _predicted(classifier: PyTorchClassifier, net: Network, x: Tensor) -> np.ndarray:
    with modes_kept(classifier.model), private_streams(0, net.device):
        return np.asarray(classifier.predict(x.cpu().numpy().copy())).reshape(len(x), -1)


def _has_own_predict(classifier: PyTorchClassifier) -> bool:
    return type(classifier).predict is not PyTorchClassifier.predict or "predict" in vars(classifier)


def _cause(classifier: PyTorchClassifier) -> str:
    model = classifier.model
    if _has_own_predict(classifier):
        return (
            f"{type(classifier).__name__} has a predict of its own (randomised smoothing, perhaps), which attacks "
            "cannot follow. Move that step into the model, or wrap the base model in a plain PyTorchClassifier."
        )
    if isinstance(model, nn.Sequential) and type(model).forward is not nn.Sequential.forward:
        return "ART runs an nn.Sequential layer by layer, and skips its own forward. Put it inside a plain nn.Module."
    return "the model's outputs change from call to call, or the classifier adds a step that is not in the model."
