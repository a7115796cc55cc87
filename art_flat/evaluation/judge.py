"""Running attacks on a fast copy of the model, and counting only what the model itself confirms."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from art_flat.core.attacks import slope
from art_flat.core.criterion import margin
from art_flat.core.network import Network
from art_flat.core.norms import per_example
from art_flat.core.threat import Threat
from art_flat.evaluation.ledger import BROKEN, HELD, OUTSIDE
from art_flat.evaluation.suites import Stage

log = logging.getLogger("art_flat")


@dataclass
class Judge:
    exact: Network
    fast: Network
    threat: Threat

    def outputs(self, x: Tensor) -> Tensor:
        """The user's own model in strict float32, which on a GPU means without TF32."""
        with torch.no_grad(), self.exact.hardware.strict_float32():
            return self.exact(x)

    @torch.no_grad()
    def attack(self, stage: Stage, x: Tensor, y: Tensor) -> np.ndarray:
        """Each example's outcome under one stage."""
        candidates = stage.run(self.fast, x, y)
        outcomes = self._verdicts(x, y, candidates)
        if self.fast.dtype != torch.float32:
            # FAB and Square stop on the decision boundary, where rounding can claim a success that is none.
            disputed = (outcomes == HELD) & ~self.fast.correct(self.fast(candidates), y)
            if bool(disputed.any()):
                x, y = x[disputed], y[disputed]
                outcomes[disputed] = self._verdicts(x, y, stage.run(self.exact, x, y))
        return outcomes.cpu().numpy()

    def _verdicts(self, x: Tensor, y: Tensor, candidates: Tensor) -> Tensor:
        """A point that rounding left just outside is moved in; one that is well outside does not count."""
        near = self.threat.contains(x, candidates, slack=1e-3)
        points = torch.where(per_example(near, x), self.threat.project(x, candidates), candidates.nan_to_num())
        wrong = ~self.exact.correct(self.outputs(points), y)
        return torch.where(wrong, torch.where(near & self.threat.contains(x, points), BROKEN, OUTSIDE), HELD)


@contextmanager
def fast_copy(exact: Network, x: Tensor, y: Tensor, dtype: torch.dtype, *, fold: bool) -> Iterator[Network]:
    """The network in channels-last and ``dtype``, with BatchNorm folded into its convolutions where that is exact.

    Call it while ``exact`` is evaluating. A model that cannot be copied is used as it is.
    """

    def around(model: nn.Module) -> Network:
        return Network(model, exact.loss, exact.device, predict_steps=exact.predict_steps)

    if dtype == torch.float32 and not any(isinstance(layer, nn.Conv2d) for layer in exact.modules):
        yield exact
        return
    fast = exact
    try:
        fast = around(copy.deepcopy(exact.model))
        if fold and any(isinstance(layer, nn.BatchNorm2d) for layer in exact.modules):
            from torch.fx.experimental.optimization import fuse

            folded = around(fuse(exact.model).eval())
            fast = folded if _alike(exact, folded, x, y) else fast
    except Exception as error:  # Copying and tracing run the user's code, which may raise anything.
        log.debug("The model could not be copied or traced: %s", error)
    with fast.evaluating(), ExitStack() as stack:
        if fast is not exact:
            stack.enter_context(fast.accelerated(x, dtype))
        yield fast


def _alike(first: Network, second: Network, x: Tensor, y: Tensor) -> bool:
    """Tracing can drop hooks and custom gradients, so both outputs and gradients must agree."""
    one, other = (slope(net, x, y, lambda out, y: margin(first.scores(out), y)) for net in (first, second))
    pairs = ((one.outputs, other.outputs, 5e-3), (one.gradient, other.gradient, 0.1))
    return all(bool((a - b).norm() <= allowed * a.norm()) for a, b, allowed in pairs)
