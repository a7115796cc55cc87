"""Triage: scout every example briefly, then spend the passes on those that are closest to breaking.

A *lane* is an example and one wrong class. Lanes go up a ladder of ever longer attacks. A lane's *gap* is the margin
that it has left, as a share of what attacks gain on its example. A lane takes its next rung only if that rung has been
seen to gain as much as its gap. On a smooth model, longer attacks gain next to nothing and the search soon ends; on a
rough one, it goes on.

Then comes an audit: APGD-CE and APGD-T attack some of the examples that are left. A break there widens the search and
opens it again. If the search had overlooked that example, or there are many breaks, another audit follows.

A sweep is one triage. Each example is attacked at its own *level*, the largest radius at which it is not yet broken,
so it meets the dear outcome, holding out, only once.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from art_flat.core.norms import per_example
from art_flat.evaluation.attacks.autoattack import APGD_PASSES, apgd
from art_flat.evaluation.attacks.base import Broken, Suite, Task
from art_flat.evaluation.attacks.climb import climb
from art_flat.evaluation.attacks.lanes import AUDIT, LADDER, Lanes
from art_flat.evaluation.bench import AttackResult, Bench, running
from art_flat.evaluation.judge import Judge
from art_flat.evaluation.progress import BROKEN, HELD, UNTRIED

_KEY = "triage"
_FLOAT32_RUNG = 2
"""Every lane that half precision's error could decide comes as far as this rung."""


def _granule(bench: Bench) -> int:
    """Where each batch size has its price, there are four. A quarter of a batch still keeps a GPU busy."""
    return bench.round_size // math.gcd(bench.batch_size, 4)


def triage_suite(name: str, task: Task) -> Suite:
    return _Triage(name, [], checks_gradients=True, task=task)


@dataclass(frozen=True, kw_only=True)
class _Triage(Suite):
    task: Task

    @classmethod
    def attack(cls, suites: list[Suite], benches: list[Bench], among: list[np.ndarray]) -> list[Broken]:
        (suite, *_), attackable = suites, [bench for bench in benches if bench.judge.threat.eps.any()]
        assert isinstance(suite, _Triage)
        if attackable:
            with running(suite.name, attackable):
                _Search(suite.task, attackable).run(among[-1])
        broken = np.logical_or.accumulate([bench.outcomes(_KEY) == BROKEN for bench in benches])
        return [{_KEY: mask & among[-1]} for mask in broken]


@dataclass(frozen=True)
class _Search:
    task: Task
    benches: list[Bench]
    """One for each level, from the smallest radius up."""

    def run(self, among: np.ndarray) -> None:
        top, levels = self.benches[-1], self._levels()
        outcomes = np.array([bench.outcomes(_KEY) for bench in self.benches])
        standing = among & (levels >= 0) & (outcomes[levels, np.arange(len(levels))] == UNTRIED)
        saved, key, clean = top.progress.unfinished, top.key(_KEY), top.data.margins
        lanes = Lanes(**saved[key]) if key in saved else Lanes.fresh(clean)
        saved[key], lanes.dilution = vars(lanes), len(self.benches) ** 0.5
        multiple = 1 if top.judge.exact.hardware.takes_any_batch_size else _granule(top)
        lanes.resize(np.flatnonzero(standing), self._sizes[levels[standing]], clean)
        while len(lanes.queue) or lanes.plan(standing, multiple):
            chosen, auditing = lanes.queue[: top.round_size], lanes.rung == AUDIT
            passes = APGD_PASSES if auditing else 2 * LADDER[lanes.rung] + 1
            top.expect(len(lanes.queue) * passes, f"{'audit' if auditing else 'search'}, {standing.sum():,} standing")
            work = partial(self._attack, lanes.rung, levels.clip(0))
            found, seconds = top.shared(_KEY, work, chosen, lanes.passes)
            for level, bench in enumerate(self.benches):
                bench.note(_KEY, found, seconds, found.levels == level)
            broken = found.outcomes == BROKEN
            lanes.record(chosen, found.margins, clean[found.rows], broken, passes)
            moved = found.rows[broken]
            np.minimum.at(levels, moved, found.levels[broken] - 1)
            standing[moved] = levels[moved] >= 0
            moved = moved[standing[moved]]
            lanes.resize(moved, self._sizes[levels[moved]], clean)
            top.bar.update(len(chosen) * passes)
            for bench in self.benches:
                bench.progress.save_if_due()
        for level, bench in enumerate(self.benches):
            bench.outcomes(_KEY)[standing & (levels == level)] = HELD
        del saved[key]

    def _levels(self) -> np.ndarray:
        """-1 for an example that is broken at every radius."""
        broken = np.logical_or.accumulate([bench.outcomes(_KEY) == BROKEN for bench in self.benches])
        return (~broken).sum(0) - 1

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([float(bench.judge.threat.eps.max()) for bench in self.benches])

    def _judge_at(self, levels: Tensor) -> Judge:
        """With each example's own radius."""
        judge = self.benches[-1].judge
        if len(self.benches) == 1:
            return judge
        rank = len(self.task.target.shape)
        radii = torch.stack(torch.broadcast_tensors(*(bench.judge.threat.eps for bench in self.benches)))
        one = (1,) * rank + radii.shape[1:]
        return replace(judge, threat=replace(judge.threat, eps=radii[levels].reshape(-1, *one[-rank:])))

    @torch.no_grad()
    def _attack(self, rung: int, levels_by_row: np.ndarray, chosen: np.ndarray) -> AttackResult:
        """The margins are those of all an example's lanes, since a climb towards one class passes by the others."""
        top, rows = self.benches[-1], chosen[:, 0]
        x, y = top.batch(rows)
        rivals, classes, levels = (
            torch.tensor(values, device=y.device)
            for values in (chosen[:, 1], top.data.rivals[rows], levels_by_row[rows])
        )
        judge = self._judge_at(levels)
        if rung == AUDIT:
            points = apgd(replace(self.task, threat=judge.threat), judge.fast, x, y, rivals)
            margins, claimed = torch.zeros(classes.shape), torch.ones_like(y, dtype=torch.bool)
        else:
            judge = judge.in_float32() if rung == _FLOAT32_RUNG else judge
            with judge.exact.hardware.strict_float32() if rung == _FLOAT32_RUNG else nullcontext():
                points, leads = climb(judge, x, y, classes.gather(1, rivals[:, None])[:, 0], LADDER[rung])
            margins, claimed = leads.gather(1, classes), leads.amax(1) >= -judge.noise
        outcomes, points, levels = self._confirm(x, y, points, levels, claimed)
        return top.found(rows, outcomes, points)._replace(margins=margins.cpu().numpy(), levels=levels.cpu().numpy())

    def _confirm(self, x: Tensor, y: Tensor, points: Tensor, levels: Tensor, claimed: Tensor) -> tuple[Tensor, ...]:
        """Judge the claimed points, and shrink each towards its example for as many levels as it stays adversarial."""
        sizes = torch.tensor(self._sizes, dtype=x.dtype, device=x.device)
        outcomes, candidates, trying = torch.full_like(y, HELD), points, levels.clone()
        any_size = self.benches[-1].judge.exact.hardware.takes_any_batch_size
        while bool(claimed.any()):
            part = claimed if any_size else torch.ones_like(claimed)
            found = self._judge_at(trying[part]).verdicts(x[part], y[part], candidates[part])
            confirmed = claimed[part] & (found.outcomes == BROKEN)
            claimed = torch.zeros_like(part).masked_scatter(part, confirmed)
            outcomes[claimed], points[claimed], levels[claimed] = BROKEN, found.points[confirmed], trying[claimed]
            claimed, trying = claimed & (levels > 0), (levels - 1).clamp_min(0)
            candidates = x.lerp(points, per_example(sizes[trying] / sizes[levels], x))
        return outcomes, points, levels
