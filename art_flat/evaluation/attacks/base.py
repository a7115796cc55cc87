"""An attack is a suite of stages, which run in turn on the examples still standing."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from art_flat.core.threat import Threat
from art_flat.evaluation.bench import AttackResult, Bench, running
from art_flat.evaluation.judge import Run
from art_flat.evaluation.progress import BROKEN, UNTRIED
from art_flat.evaluation.targets import Target

Broken = dict[str, np.ndarray]
"""For each part of a suite, which examples were broken by the end of it."""


@dataclass(frozen=True)
class Task:
    """What an attack is built for."""

    target: Target
    threat: Threat


@dataclass(frozen=True)
class Stage:
    key: str
    """Names the work, so that suites and sittings share it."""
    part: str
    """Names it in the report."""
    passes: int
    """Roughly how many passes it costs an example."""
    run: Run

    def attack(self, bench: Bench, waiting: np.ndarray) -> None:
        """Give each of these rows an outcome."""

        def work(rows: np.ndarray) -> AttackResult:
            outcomes, points, _ = bench.judge.attack(self.run, *bench.batch(rows))
            return bench.found(rows, outcomes, points)

        for first in range(0, len(waiting), bench.round_size):
            rows = waiting[first : first + bench.round_size]
            found, seconds = bench.shared(self.key, work, rows, int(rows[0]))
            bench.note(self.key, found, seconds, np.ones(len(rows), dtype=bool))
            bench.outcomes(self.key)[rows] = found.outcomes
            bench.bar.update(len(rows) * self.passes)
            bench.progress.save_if_due()


@dataclass(frozen=True)
class Suite:
    name: str
    stages: list[Stage]
    changes: list[str] = field(default_factory=list)
    """How it differs from the published attack of that name."""
    checks_gradients: bool = False
    """Whether the check for masked gradients is part of the attack, and so runs even with ``checks=False``."""

    @classmethod
    def attack(cls, suites: list["Suite"], benches: list[Bench], among: list[np.ndarray]) -> list[Broken]:
        """Attack the examples marked in ``among``. Each list has one entry a radius, from the smallest up.

        An example that is broken at one radius is broken at all larger ones, and is not attacked there.
        """
        results, broken = [], np.zeros_like(among[0])
        for suite, bench, marked in zip(suites, benches, among, strict=True):
            after = {}
            with running(suite.name, [bench]):
                for index, stage in enumerate(suite.stages):
                    standing, outcomes = marked & ~broken, bench.outcomes(stage.key)
                    waiting = np.flatnonzero(standing & (outcomes == UNTRIED))
                    if bool(bench.judge.threat.eps.any()):
                        later = int(standing.sum()) * sum(other.passes for other in suite.stages[index + 1 :])
                        bench.expect(len(waiting) * stage.passes + later, f"{stage.part}, {standing.sum():,} standing")
                        stage.attack(bench, waiting)
                    broken = after[stage.part] = broken | (marked & (outcomes == BROKEN))
            results.append(after)
        return results


Builder = Callable[[str, Task], Suite]
"""From the name that the user gave, and the task."""
