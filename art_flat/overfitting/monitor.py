"""Deciding when to probe a model, and on how many examples."""

import math
from dataclasses import asdict, dataclass
from functools import reduce
from operator import add
from typing import Any

from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.overfitting.diagnosis import Diagnosis, Reading, diagnose
from art_flat.overfitting.pool import Pool
from art_flat.overfitting.probe import Probe, over_batches
from art_flat.runtime import processes

BUDGET = 0.05
"""A routine probe attacks this share of the examples trained on since the last one, within ``_PROBE_SIZES``.

It goes beyond that only while its answer is in doubt. The final check is outside the budget.
"""
_PROBE_SIZES = (32, 128)
MIN_INTERVAL = 20
"""Steps between probes at their closest, and between looks at the free signals."""
MAX_INTERVAL = 500


@dataclass
class ProbeSchedule:
    """Probes come twice as far apart after each clearly healthy one, and close together after a doubtful one."""

    interval: int = MIN_INTERVAL
    due: int = MIN_INTERVAL
    ceiling: int = MAX_INTERVAL
    baseline: dict[str, float] | None = None
    """The free signals when they were first read after the last probe."""

    def after_probe(self, step: int, *, healthy: bool, alarm: bool) -> None:
        # A run that has collapsed once will again, so long intervals must be earned back.
        self.ceiling = 2 * MIN_INTERVAL if alarm else min(MAX_INTERVAL, self.ceiling + MIN_INTERVAL * healthy)
        self.interval = min(2 * self.interval, self.ceiling) if healthy else MIN_INTERVAL
        self.wait(step)

    def wait(self, step: int) -> None:
        self.due, self.baseline = step + self.interval, None

    def signals_jumped(self, signals: dict[str, float]) -> bool:
        """Whether, since the last probe, more attacks lower the loss or accuracy under attack has leapt."""
        if self.baseline is None:
            self.baseline = signals
        before = self.baseline
        return (
            signals.get("abnormal", 0.0) > 1.5 * before.get("abnormal", 1.0) + 0.02
            or signals.get("accuracy", 0.0) > before.get("accuracy", 1.0) + 0.12
            or not math.isfinite(signals.get("loss", 0.0))
        )


class Monitor:
    """Probes a network on a pool of examples. All processes get the first one's readings, and so decide alike."""

    def __init__(self, net: Network, threat: Threat, pool: Pool, *, batch_size: int, tolerance: float) -> None:
        self.net, self.threat, self.pool = net, threat, pool
        self.batch_size, self.tolerance = batch_size, tolerance
        self.schedule = ProbeSchedule()
        self.best: Reading | None = None
        self.probes = 0

    @property
    def available(self) -> int:
        return processes.from_leader(len(self.pool))

    def read(self, first: int, count: int, strength: float = 1.0) -> Reading:
        """Attack part of the pool at ``strength`` times the radius."""

        def measure() -> Reading:
            threat, (x, y) = self.threat.scaled(strength), self.pool.sample(first, count)
            settings: dict[str, Any] = {"batch_size": self.batch_size, "attacking": self.pool.attacking}
            return reduce(add, over_batches(Probe.reading, self.net, threat, x, y, seed=self.probes, **settings))

        return processes.on_leader(measure)

    def judge(self, reading: Reading) -> Diagnosis:
        return diagnose(reading, self.best, tolerance=self.tolerance)

    def probe(self, step: int, strength: float = 1.0) -> Diagnosis:
        """Judge the network at ``strength`` times the radius, and time the next probe."""
        available, (fewest, most) = self.available, _PROBE_SIZES
        size = min(available, most, max(fewest, round(BUDGET * self.schedule.interval * self.batch_size)))
        first = self.probes * size
        reading = self.read(first, size, strength)
        while reading.examples < available and self._in_doubt(reading):
            reading += self.read(first + reading.examples, min(size, available - reading.examples), strength)
        self.probes += 1
        verdict = self.judge(reading)
        alarm, narrow = verdict.kind == "overfitting", reading.gap <= self.tolerance
        if alarm or narrow or reading.has_learnt:
            self.schedule.after_probe(step, healthy=narrow and not alarm, alarm=alarm)
        else:  # A gap in a model that has learnt nothing yet is no alarm, but earns no longer interval.
            self.schedule.wait(step)
        if verdict.healthy and strength == 1 and (self.best is None or reading.pgd >= self.best.pgd):
            self.best = reading
        return verdict

    def _in_doubt(self, reading: Reading) -> bool:
        """Whether the gap is too wide, but by no more than sampling noise."""
        return reading.has_learnt and reading.gap_range()[0] <= self.tolerance < reading.gap

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedule": asdict(self.schedule),
            "best": self.best and asdict(self.best),
            "probes": self.probes,
            "tolerance": self.tolerance,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedule = ProbeSchedule(**state["schedule"])
        self.best = state["best"] and Reading(**state["best"])
        self.probes, self.tolerance = state["probes"], state["tolerance"]
