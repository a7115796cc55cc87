"""An attack is a suite of stages, which run in turn on the examples still standing."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from art_flat.core.threat import Threat
from art_flat.evaluation.bench import Bench, Found
from art_flat.evaluation.judge import Run
from art_flat.evaluation.progress import BROKEN, UNTRIED
from art_flat.evaluation.targets import Target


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

        def work(rows: np.ndarray) -> Found:
            return bench.found(rows, bench.judge.attack(self.run, *bench.batch(rows)))

        for first in range(0, len(waiting), bench.round_size):
            rows = waiting[first : first + bench.round_size]
            bench.outcomes(self.key)[rows] = bench.shared(self.key, work, rows, int(rows[0])).outcomes
            bench.bar.update(len(rows) * self.passes)


@dataclass(frozen=True)
class Suite:
    name: str
    stages: list[Stage]
    changes: list[str] = field(default_factory=list)
    """How it differs from the published attack of that name."""
    thorough: bool = False
    """Whether a sweep may take an example that it could not break as safe at smaller radii too."""

    def broken(self, bench: Bench, among: np.ndarray) -> dict[str, np.ndarray]:
        """Attack the examples marked in ``among``. For each part, which were broken by the end of it."""
        broken, after = np.zeros_like(among), {}
        with bench.running(self.name):
            for index, stage in enumerate(self.stages):
                standing, outcomes = among & ~broken, bench.outcomes(stage.key)
                waiting = np.flatnonzero(standing & (outcomes == UNTRIED))
                if len(waiting) and bool(bench.judge.threat.eps.any()):
                    later = int(standing.sum()) * sum(other.passes for other in self.stages[index + 1 :])
                    bench.expect(len(waiting) * stage.passes + later, f"{stage.part}, {standing.sum():,} standing")
                    stage.attack(bench, waiting)
                broken = after[stage.part] = broken | (among & (outcomes == BROKEN))
        return after


Builder = Callable[[str, Task], Suite]
"""From the name that the user gave, and the task."""
