"""AutoAttack's four attacks from pyautoattack, one target class at a time so that survivors can be pooled."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from pyautoattack.autopgd_base import APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn.functional import cross_entropy

from art_flat.core.network import Network
from art_flat.core.norms import per_example
from art_flat.core.patchwork import Patchwork
from art_flat.evaluation.attacks.base import Stage, Suite, Task
from art_flat.evaluation.attacks.spaces import OffsetSpace, Space, UnitSpace

APGD_PASSES = 200
UNTARGETED = -1
_TARGETS = 9
_QUERIES = 5000
_PARTS = {"apgd": ["apgd-ce", "apgd-t"], "autoattack": ["apgd-ce", "apgd-t", "fab-t", "square"]}

# Our own sanity checks report what pyautoattack would log here.
_quiet = logging.getLogger("art_flat.pyautoattack")
_quiet.disabled = True


def autoattack_suite(name: str, task: Task) -> Suite:
    """The whole suite, its two APGD attacks, or one part."""
    parts = _PARTS.get(name, [name])
    changes = dict.fromkeys(change for part in parts for change in _changes(part, task))
    return Suite(name, [stage for part in parts for stage in _stages(part, task)], list(changes))


def square_stage(task: Task, queries: int = _QUERIES) -> Stage:
    key = "square" if queries == _QUERIES else f"square-{queries}"
    return Stage(key, "square", queries, partial(_square, task, queries))


def apgd(task: Task, net: Network, x: Tensor, y: Tensor, rivals: Tensor) -> Tensor:
    """APGD-T towards each example's rival: 0 is its likeliest wrong class. With ``UNTARGETED``, APGD-CE.

    Where it fails, it gives the point of the highest loss.
    """
    space = _space(task, net, x)
    attack = APGDAttack_targeted(_differentiable(space), **_settings(task, space), logger=_quiet)
    order = space(space.start).scatter(1, y[:, None], -torch.inf).argsort(1, descending=True)
    target = attack.y_target = order.gather(1, rivals.clamp_min(0)[:, None])[:, 0]
    dlr = attack.dlr_loss_targeted

    def loss(scores: Tensor, y: Tensor) -> Tensor:
        lead = (scores.gather(1, target[:, None]) - scores.gather(1, y[:, None]))[:, 0]
        targeted = dlr(scores, y) if task.target.classes >= 4 else lead
        return torch.where(rivals == UNTARGETED, cross_entropy(scores, y, reduction="none"), targeted)

    attack.dlr_loss_targeted = loss
    attack.init_hyperparam(space.start)
    highest, held, _, adversarial = attack.attack_single_run(space.start, y)
    return space.raw(torch.where(per_example(held, highest), highest, adversarial))


def _stages(part: str, task: Task) -> list[Stage]:
    def towards(rival: int, net: Network, x: Tensor, y: Tensor) -> Tensor:
        return apgd(task, net, x, y, torch.full_like(y, rival))

    if part == "apgd-ce":
        return [Stage(part, part, APGD_PASSES, partial(towards, UNTARGETED))]
    if part == "square":
        return [square_stage(task)]
    run, passes = (towards, APGD_PASSES) if part == "apgd-t" else (partial(_fab, task), 300)
    rivals = range(min(_TARGETS, task.target.classes - 1))
    # AutoAttack counts its targets from 2, the runner-up.
    return [Stage(f"{part}#{rival + 2}", part, passes, partial(run, rival)) for rival in rivals]


def _changes(part: str, task: Task) -> Iterator[str]:
    """How an attack differs here from its form in standard AutoAttack."""
    classes = task.target.classes
    if not UnitSpace.suits(task.threat):
        yield "inputs have no single range and radius, so the attacks work on offsets from each example"
    elif part == "square" and not _is_image(task):
        yield "Square works on the features laid out as a grid"
    if part in ("apgd-t", "fab-t") and classes <= _TARGETS:
        yield f"there are only {classes - 1} target classes, not {_TARGETS}"
    if part == "apgd-t" and classes < 4:
        yield "APGD-T uses the logit margin, because the DLR loss needs four classes"


def _fab(task: Task, rival: int, net: Network, x: Tensor, y: Tensor) -> Tensor:
    space = _space(task, net, x)
    attack = FABAttack_PT(_differentiable(space), **_settings(task, space), targeted=True)
    attack.target_class = rival + 2
    attack._get_predicted_label = _first_answer(y, attack._get_predicted_label)
    return space.raw(attack.attack_single_run(space.start, y, is_targeted=True))


def _square(task: Task, queries: int, net: Network, x: Tensor, y: Tensor) -> Tensor:
    space = _space(task, net, x, as_image=True)
    settings = _settings(task, space) | {"n_queries": queries, "resc_schedule": queries < _QUERIES}
    changes_one_window = isinstance(space, UnitSpace) and task.threat.ball.is_box
    with net.patching(x) if changes_one_window else nullcontext() as patchwork:
        attack = _RowSquare(space, y, patchwork, **settings)
        attack.init_hyperparam(space.start)
        return space.raw(attack.attack_single_run(space.start, attack.rows)[1])


def _settings(task: Task, space: Space) -> dict[str, Any]:
    return {"norm": f"L{task.threat.norm}", "eps": space.eps, "device": space.start.device}


def _space(task: Task, net: Network, x: Tensor, *, as_image: bool = False) -> Space:
    if UnitSpace.suits(task.threat) and (_is_image(task) or not as_image):
        return UnitSpace(net, task.threat, x, task.target.channels_first)
    return OffsetSpace(net, task.threat, x)


def _is_image(task: Task) -> bool:
    shape = task.target.shape
    sides = shape[1:] if task.target.channels_first else shape[:2]
    return len(shape) == 3 and min(sides) >= 5 and (task.threat.ball.is_box or sides[0] == sides[1])


class _RowSquare(SquareAttack):
    """Square drops examples as it breaks them. Handed row numbers as labels, it tells the space which are left.

    Each query varies the point with the lowest loss so far, so a ``patchwork`` is given that point as its base.
    """

    def __init__(self, space: Space, labels: Tensor, patchwork: Patchwork | None, **settings: Any) -> None:
        super().__init__(lambda unit: space(unit, self.rows), **settings)
        self.labels, self.patchwork = labels, patchwork
        self.rows: Tensor = torch.arange(len(labels), device=labels.device)
        self.lowest = torch.full_like(labels, torch.inf, dtype=torch.float32)

    def margin_and_loss(self, x: Tensor, y: Tensor) -> Any:
        if self.patchwork and len(y) < len(self.rows):
            self.patchwork.narrow(torch.searchsorted(self.rows, y))
        self.rows = y
        margin, loss = super().margin_and_loss(x, self.labels[y])
        if self.patchwork:
            better = (loss < self.lowest[y]).nonzero()[:, 0]
            self.lowest[y[better]] = loss[better]
            self.patchwork.adopt(better)
        return margin, loss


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
