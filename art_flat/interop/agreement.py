"""The check that we train and measure the model that the user serves."""

from collections.abc import Iterator

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.randomness import private_streams


def disagreements(classifier: PyTorchClassifier, net: Network, x: Tensor) -> Iterator[str]:
    """A problem if ``classifier.predict`` and the network give different outputs for these few inputs.

    Both draw the same random numbers, so a model that is merely random passes.
    """
    ours = net.trial(x).cpu().numpy()
    with modes_kept(classifier.model), private_streams(0, net.device):
        try:
            served = np.asarray(classifier.predict(x.cpu().numpy().copy())).reshape(len(x), -1)
        except (AttributeError, ValueError):  # ART cannot serve outputs in a wrapper; there is nothing to differ from.
            return
    if classifier.postprocessing_defences:
        # They may rescale or round the outputs, so long as the class that we count stays among the likeliest.
        agrees = served.shape == ours.shape and (served[np.arange(len(x)), ours.argmax(1)] >= served.max(1)).all()
    else:
        size = np.abs(np.nan_to_num(ours)).max()
        agrees = served.shape == ours.shape and np.allclose(served, ours, 1e-2, 1e-2 * size, equal_nan=True)
    if not agrees:
        yield f"classifier.predict gives other outputs than the model behind its preprocessing: {_cause(classifier)}"


def _cause(classifier: PyTorchClassifier) -> str:
    model = classifier.model
    if type(classifier).predict is not PyTorchClassifier.predict or "predict" in vars(classifier):
        return (
            f"{type(classifier).__name__} has a predict of its own (randomised smoothing, perhaps), which attacks "
            "cannot follow. Move that step into the model, or wrap the base model in a plain PyTorchClassifier."
        )
    if classifier.postprocessing_defences:
        return "its postprocessing defences change the predicted class. Move them into the model, or remove them."
    if isinstance(model, nn.Sequential) and type(model).forward is not nn.Sequential.forward:
        return "ART runs an nn.Sequential layer by layer, and skips its own forward. Put it inside a plain nn.Module."
    return "the model's outputs change from call to call, or the classifier adds a step that is not in the model."
