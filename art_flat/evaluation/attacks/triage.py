"""Triage: scout every example briefly, then spend the passes on those that are closest to breaking.

A *lane* is an example and one wrong class. Lanes go up a ladder of ever longer attacks. A lane's *gap* is the margin
that it has left, as a share of what attacks gain on its example. A lane takes its next rung only if
that rung has been seen to gain as much as its gap. On a smooth model, longer attacks gain next to nothing and the
search soon ends; on a rough one, it goes on.

Then comes an audit: APGD-CE and APGD-T attack some of the examples that are left. A break there widens the search and
opens it again. If the search had overlooked that example, or there are many breaks, another audit follows.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from art_flat.evaluation import TRIAGE_PASSES
from art_flat.evaluation.attacks.autoattack import APGD_PASSES, apgd
from art_flat.evaluation.attacks.base import Stage, Suite, Task
from art_flat.evaluation.attacks.climb import climb
from art_flat.evaluation.attacks.lanes import AUDIT, LADDER, Lanes
from art_flat.evaluation.bench import Bench, Found
from art_flat.evaluation.judge import Verdicts
from art_flat.evaluation.progress import BROKEN, HELD


def triage(name: str, task: Task) -> Suite:
    return Suite(name, [_Triage(name, name, TRIAGE_PASSES, partial(apgd, task))], thorough=True)


@dataclass(frozen=True)
class _Triage(Stage):
    """Its ``run`` is the audit's attack."""

    def attack(self, bench: Bench, waiting: np.ndarray) -> None:
        outcomes, unfinished, key = bench.outcomes(self.key), bench.progress.unfinished, bench.key(self.key)
        lanes = Lanes(**unfinished[key]) if key in unfinished else Lanes.fresh(bench.data.margins)
        unfinished[key] = vars(lanes)
        standing = np.zeros(len(outcomes), dtype=bool)
        standing[waiting] = True
        any_size = bench.judge.exact.hardware.takes_any_batch_size
        while len(lanes.queue) or lanes.plan(standing, multiple=1 if any_size else bench.round_size):
            auditing = lanes.rung == AUDIT
            passes = APGD_PASSES if auditing else 2 * LADDER[lanes.rung] + 1
            bench.expect(len(lanes.queue) * passes, f"{'audit' if auditing else 'search'}, {standing.sum():,} standing")
            chosen = lanes.queue[: bench.round_size]
            work = partial(self._audit, bench) if auditing else partial(_search, bench, lanes.rung)
            found = bench.shared(self.key, work, chosen, lanes.passes)
            broken = found.outcomes == BROKEN
            if auditing:
                lanes.record_audit(chosen, broken)
            else:
                lanes.record_search(chosen, found.margins, bench.data.margins[found.rows], broken)
            lanes.queue, lanes.passes = lanes.queue[len(chosen) :], lanes.passes + len(chosen) * passes
            standing[found.rows[broken]] = False
            bench.bar.update(len(chosen) * passes)
        outcomes[standing] = HELD
        del unfinished[key]

    def _audit(self, bench: Bench, chosen: np.ndarray) -> Found:
        rows, rivals = chosen.T
        x, y = bench.batch(rows)
        return bench.found(rows, bench.judge.attack(self.run, x, y, torch.tensor(rivals, device=y.device)))


def _search(bench: Bench, rung: int, chosen: np.ndarray) -> Found:
    """Its margins are those of all the example's lanes, since a climb towards one class passes by the others."""
    (rows, rivals), judge = chosen.T, bench.judge
    x, y = bench.batch(rows)
    classes = torch.tensor(bench.data.rivals[rows], device=y.device)
    targets = classes.gather(1, torch.tensor(rivals, device=y.device)[:, None])[:, 0]
    points, leads = climb(judge, x, y, targets, LADDER[rung])
    outcomes, claimed = torch.full_like(y, HELD), leads.amax(1) >= -judge.noise
    if bool(claimed.any()):
        checked = claimed if judge.exact.hardware.takes_any_batch_size else slice(None)
        outcomes[checked], points[checked], _ = judge.verdicts(x[checked], y[checked], points[checked])
    return bench.found(rows, Verdicts(outcomes, points, leads.gather(1, classes)))
