"""Attacking at one or more radii of one threat model, and passing what is found from one radius to the next."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from art_flat.errors import Caveat
from art_flat.evaluation.attacks import Suite, Task
from art_flat.evaluation.attacks.autoattack import square_stage
from art_flat.evaluation.attacks.base import Broken
from art_flat.evaluation.bench import Bench
from art_flat.evaluation.caveats import OUTSIDE_THREAT
from art_flat.evaluation.progress import OUTSIDE
from art_flat.evaluation.sanity import Checks
from art_flat.runtime import processes
from art_flat.runtime.randomness import derive, seed_all

_PROBE_QUERIES = 100
_FALLBACK_QUERIES = 1000


@dataclass
class Radius:
    """One point of the curve."""

    task: Task
    suites: list[Suite]
    bench: Bench
    broken: dict[str, Broken] = field(default_factory=dict)
    """By the suite's name."""
    caveats: list[Caveat] = field(default_factory=list)

    @property
    def robust(self) -> np.ndarray:
        broken = [mask for parts in self.broken.values() for mask in parts.values()]
        return self.bench.data.right & ~np.any(broken, axis=0)


def attack_curve(radii: list[Radius], attacked: np.ndarray, *, checks: bool) -> None:
    """Run every suite at every radius, given from the smallest up, on the examples marked in ``attacked``.

    The sanity checks are about the model, so they run once, at the middle radius. If they find that gradients cannot
    be trusted, all attacks run in float32, and a black-box attack follows them.
    """
    middle = radii[len(radii) // 2]
    bench, suites = middle.bench, middle.suites
    attackable = bool(attacked.any() and middle.task.threat.eps.any())

    def check(find: Callable[[Checks], Iterable[Caveat]]) -> list[Caveat]:
        seed_all(derive(bench.seed), bench.judge.exact.device)
        return processes.on_leader(lambda: list(find(Checks(bench.judge, bench.data, bench.batch_size))))

    masking = []
    if attackable and (checks or any(suite.checks_gradients for suite in suites)):
        masking = check(lambda checks: checks.gradients(attacked))
    for radius in radii if masking else ():
        radius.bench.judge = radius.bench.judge.in_float32()
    for index in range(len(suites)):
        _run_suite(radii, [radius.suites[index] for radius in radii], [attacked] * len(radii))

    found = check(Checks.outputs) if checks else []
    if checks and attackable:
        found += check(lambda checks: checks.huge_radius(bench.data.right))
    if not any(stage.key == "square" for suite in suites for stage in suite.stages):
        survivors = middle.robust & attacked
        if checks and attackable and survivors.any() and not masking:
            masking = check(lambda checks: checks.black_box(square_stage(middle.task, _PROBE_QUERIES), survivors))
        if masking:
            fallbacks = [Suite("black-box", [square_stage(radius.task, _FALLBACK_QUERIES)]) for radius in radii]
            _run_suite(radii, fallbacks, [radius.robust & attacked for radius in radii])
    for radius in radii:
        radius.caveats += [*masking, *found, *_overreach(radius)]


def _run_suite(radii: list[Radius], suites: list[Suite], among: list[np.ndarray]) -> None:
    results = suites[0].attack(suites, [radius.bench for radius in radii], among)
    for radius, broken in zip(radii, results, strict=True):
        radius.broken[suites[0].name] = broken


def _overreach(radius: Radius) -> Iterator[Caveat]:
    """FAB reports its nearest point however far that is; in any other attack, leaving the ball is a mistake."""
    for suite in radius.suites:
        *_, broken = radius.broken[suite.name].values()
        outside = [radius.bench.outcomes(stage.key) == OUTSIDE for stage in suite.stages if stage.part != "fab-t"]
        if count := int((np.any(outside, axis=0) & ~broken).sum()):
            message = f"{suite.name} went outside the threat model on {count} examples, which do not count as broken."
            yield Caveat(OUTSIDE_THREAT, message)
