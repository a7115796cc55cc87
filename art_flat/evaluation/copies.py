"""The networks that attacks run on: a fast copy of the model, and the model itself behind the threat's rounding."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from art_flat.core.attacks import slope
from art_flat.core.criterion import margin
from art_flat.core.network import Network
from art_flat.core.threat import Threat

log = logging.getLogger("art_flat")


@contextmanager
def attackable(exact: Network, threat: Threat, model: nn.Module | None = None) -> Iterator[Network]:
    """Like ``exact``, but it sees whole numbers where the threat allows only those."""
    steps = [threat.snap, *exact.predict_steps]
    net = Network(exact.model if model is None else model, exact.loss, exact.device, predict_steps=steps)
    with net.evaluating():
        yield net


@contextmanager
def fast_copy(exact: Network, threat: Threat, x: Tensor, y: Tensor, dtype: torch.dtype) -> Iterator[Network]:
    """The network in channels-last and ``dtype``, with BatchNorm folded into its convolutions where that is exact.

    Call it while ``exact`` is evaluating. A model that cannot be copied is used as it is.
    """
    model = None
    if dtype != torch.float32 or any(isinstance(layer, nn.Conv2d) for layer in exact.modules):
        try:
            model = copy.deepcopy(exact.model)
            model = _folded(exact, x, y) or model
        except Exception as error:  # Copying and tracing run the user's code, which may raise anything.
            log.debug("The model could not be copied or traced: %s", error)
    with ExitStack() as stack:
        fast = stack.enter_context(attackable(exact, threat, model))
        if model is not None:
            stack.enter_context(fast.accelerated(x, dtype))
            stack.enter_context(fast.repeating())
        yield fast


def _folded(exact: Network, x: Tensor, y: Tensor) -> nn.Module | None:
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in exact.modules):
        return None
    from torch.fx.experimental.optimization import fuse

    folded = Network(fuse(exact.model).eval(), exact.loss, exact.device, predict_steps=exact.predict_steps)
    # Tracing can drop hooks and custom gradients, so both outputs and gradients must agree.
    one, other = (slope(net, x, y, lambda out, y: margin(exact.scores(out), y)) for net in (exact, folded))
    pairs = ((one.outputs, other.outputs, 5e-3), (one.gradient, other.gradient, 0.1))
    return folded.model if all(bool((a - b).norm() <= allowed * a.norm()) for a, b, allowed in pairs) else None
