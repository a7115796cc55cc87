"""AutoAttack's four attacks from pyautoattack, one target class at a time so that survivors can be pooled."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import Tensor

from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.evaluation.spaces import OffsetSpace, Space, UnitSpace

TARGETS = 9
QUERIES = 5000

# Our own sanity checks report what pyautoattack would log here.
_quiet = logging.getLogger("art_flat.pyautoattack")
_quiet.disabled = True


@dataclass(frozen=True)
class AutoAttacks:
    """Each method takes a network and a batch of raw inputs with class indices, and returns raw candidates."""

    threat: Threat
    shape: tuple[int, ...]
    classes: int
    channels_first: bool

    @property
    def targets(self) -> range:
        """Target classes by rank: 2 is the runner-up."""
        return range(2, 2 + min(TARGETS, self.classes - 1))

    def changes(self, attack: str) -> list[str]:
        """How an attack differs here from its form in standard AutoAttack."""
        found = []
        if not UnitSpace.suits(self.threat):
            found.append("inputs have no single range and radius, so the attacks work on offsets from each example")
        elif attack == "square" and not self._is_image():
            found.append("Square works on the features laid out as a grid")
        if attack in ("apgd-t", "fab-t") and self.classes <= TARGETS:
            found.append(f"there are only {self.classes - 1} target classes, not {TARGETS}")
        if attack == "apgd-t" and self.classes < 4:
            found.append("APGD-T uses the logit margin, because the DLR loss needs four classes")
        return found

    def apgd_ce(self, net: Network, x: Tensor, y: Tensor) -> Tensor:
        space = self._space(net, x)
        return self._run_apgd(APGDAttack(_differentiable(space), **self._settings(space), logger=_quiet), space, y)

    def apgd_t(self, rank: int, net: Network, x: Tensor, y: Tensor) -> Tensor:
        space = self._space(net, x)
        attack = APGDAttack_targeted(_differentiable(space), **self._settings(space), logger=_quiet)
        target = attack.y_target = space(space.start).argsort(1)[:, -rank]
        if self.classes < 4:
            attack.dlr_loss_targeted = lambda s, y: (s.gather(1, target[:, None]) - s.gather(1, y[:, None]))[:, 0]
        return self._run_apgd(attack, space, y)

    def fab_t(self, rank: int, net: Network, x: Tensor, y: Tensor) -> Tensor:
        space = self._space(net, x)
        attack = FABAttack_PT(_differentiable(space), **self._settings(space), targeted=True)
        attack.target_class = rank
        attack._get_predicted_label = _first_answer(y, attack._get_predicted_label)
        return space.raw(attack.attack_single_run(space.start, y, is_targeted=True))

    def square(self, net: Network, x: Tensor, y: Tensor, queries: int = QUERIES) -> Tensor:
        space = self._space(net, x, as_image=True)
        attack = _RowSquare(space, y, **self._settings(space), n_queries=queries, resc_schedule=queries < QUERIES)
        attack.init_hyperparam(space.start)
        return space.raw(attack.attack_single_run(space.start, torch.arange(len(x), device=x.device))[1])

    def _run_apgd(self, attack: Any, space: Space, y: Tensor) -> Tensor:
        attack.init_hyperparam(space.start)
        return space.raw(attack.attack_single_run(space.start, y)[3])

    def _settings(self, space: Space) -> dict[str, Any]:
        return {"norm": f"L{self.threat.norm}", "eps": space.eps, "device": space.start.device}

    def _space(self, net: Network, x: Tensor, *, as_image: bool = False) -> Space:
        if UnitSpace.suits(self.threat) and (self._is_image() or not as_image):
            return UnitSpace(net, self.threat, x, self.channels_first)
        return OffsetSpace(net, self.threat, x)

    def _is_image(self) -> bool:
        sides = self.shape[1:] if self.channels_first else self.shape[:2]
        return len(self.shape) == 3 and min(sides) >= 5 and (self.threat.norm == "inf" or sides[0] == sides[1])


class _RowSquare(SquareAttack):
    """Square drops examples as it breaks them. Handed row numbers as labels, it tells the space which are left."""

    def __init__(self, space: Space, labels: Tensor, **settings: Any) -> None:
        super().__init__(lambda unit: space(unit, self.rows), **settings)
        self.labels = labels

    def margin_and_loss(self, x: Tensor, y: Tensor) -> Any:
        self.rows = y
        return super().margin_and_loss(x, self.labels[y])


def _differentiable(space: Space) -> Any:
    """A model that cuts its gradient gives zeros, for the sanity checks to report, and does not crash the attack."""

    def scores(unit: Tensor) -> Tensor:
        outputs = space(unit)
        if unit.requires_grad and torch.is_grad_enabled() and not outputs.requires_grad:
            return outputs + 0 * unit.flatten(1)[:, :1]
        return outputs

    return scores


def _first_answer(labels: Tensor, predict: Any) -> Any:
    """Answer FAB's opening question with the labels, which were checked in float32, so that it drops no row."""
    answers = iter([labels])
    return lambda unit: answer if (answer := next(answers, None)) is not None else predict(unit)
