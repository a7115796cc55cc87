"""Triage's bookkeeping: how close each lane has come, which lanes to attack next, and when to stop."""

from dataclasses import dataclass, field

import numpy as np

from art_flat.evaluation.attacks.autoattack import APGD_PASSES, UNTARGETED

LADDER = (3, 10, 30, 100, 100, 100)
"""The steps of the attack on each rung. A rung that only repeats the last is taken if that one broke something."""
AUDIT = len(LADDER)

_LEAST_YIELD = 1e-5
"""The breaks a pass for which a lane is still worth attacking."""
_RELATIVE_YIELD = 1e-2
"""Times the share of examples that took more than a scout to break, this is added to it. On a rough model every
attack, APGD too, leaves some breaks unfound, and the search would have no end."""
_SAFETY = (1.3, 1.8, 1.2, 1.0, 1.0, 1.0)
"""How far beyond what it was seen to gain each rung is assumed to reach. On the low ones, caution is cheap."""
_TRIAL = 16
"""So many lanes give a first idea of what a rung gains."""
_FEW = 128
"""So few lanes are attacked together, as small batches are slow."""
_WIDENING = 1.3
"""What an audit that breaks something does to the reach of every rung."""
_AUDIT_SHARE = 0.1
"""An audit's passes, as a share of those that went before it."""
_LEAST_AUDITED = 4
_AUDITED_RIVALS = 3
_GAINS = np.geomspace(1e-3, 1e3, 241)
"""The edges of the bins in which gains are counted."""
_LARGEST = 1e9


@dataclass
class Lanes:
    """Its fields are saved with the progress, so that a resumed triage makes the same choices."""

    best: np.ndarray
    """Each lane's best margin so far, one row an example."""
    gained: np.ndarray
    """The most that any of an example's lanes has gained."""
    climbed: np.ndarray
    """How many rungs each lane has taken."""
    audited: np.ndarray
    size: np.ndarray
    """The radius at which each example is attacked."""
    first: np.ndarray
    """The lane that each example scouts first."""
    gains: np.ndarray = field(default_factory=lambda: np.zeros((len(LADDER), len(_GAINS) + 1), dtype=np.int64))
    """For each rung, a histogram of what it gained."""
    breaks: np.ndarray = field(default_factory=lambda: np.zeros(len(LADDER), dtype=np.int64))
    queue: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.int64))
    """The lanes to attack next, each as a row and a rival, all on one ``rung``."""
    dilution: float = 1.0
    """About how many times as much a sweep finds and spends as its dearest radius would alone."""
    rung: int = 0
    passes: int = 0
    typical_gain: float = 0.0
    """For each unit of radius."""
    widening: float = 1.0
    audit_due: bool = True
    audit_breaks: int = 0
    audit_size: int = 0

    @classmethod
    def fresh(cls, clean: np.ndarray) -> "Lanes":
        """``clean`` holds each lane's margin before any attack."""
        gained, audited, size, first = (np.zeros(len(clean), dtype) for dtype in (float, bool, float, np.int64))
        return cls(clean.copy(), gained, np.zeros(clean.shape, dtype=np.uint8), audited, size, first)

    def resize(self, rows: np.ndarray, sizes: np.ndarray, clean: np.ndarray) -> None:
        """Set these examples' radii. A lane that was far from breaking at a larger one keeps its scout, to scale."""
        changed = self.size[rows] != sizes
        rows, sizes = rows[changed], sizes[changed]
        start, best = clean[rows].clip(-_LARGEST, _LARGEST), self.best[rows]
        first = np.where(self.gained[rows], best.argmax(1), 0)
        far = (best < 0) & (self.climbed[rows] == 1) & (np.arange(best.shape[1]) != first[:, None])
        share = sizes / np.maximum(sizes, self.size[rows])
        self.best[rows], self.climbed[rows] = start + far * share[:, None] * (best.clip(start) - start), far
        self.size[rows], self.first[rows], self.gained[rows], self.audited[rows] = sizes, first, 0, False

    def plan(self, standing: np.ndarray, multiple: int) -> bool:
        """Fill the queue with a multiple of so many lanes; False if the triage is over."""
        rows = np.flatnonzero(standing)
        if not len(rows):
            return False
        self.rung, queue = self._next_search(rows) or (AUDIT, self._next_audit(rows))
        # Where a short batch would cost as much as a full one, lanes are attacked from several random starts.
        self.queue = np.resize(queue, (-(-len(queue) // multiple) * multiple, 2))
        return len(queue) > 0

    def record(self, chosen: np.ndarray, margins: np.ndarray, clean: np.ndarray, broken: np.ndarray, cost: int) -> None:
        """Take the head of the queue off it, given the margins of its examples' lanes after and before the attack."""
        if self.rung == AUDIT:
            self._record_audit(chosen, broken)
        else:
            self._record_search(chosen, margins, clean, broken)
        self.queue, self.passes = self.queue[len(chosen) :], self.passes + len(chosen) * cost

    def _record_search(self, chosen: np.ndarray, margins: np.ndarray, clean: np.ndarray, broken: np.ndarray) -> None:
        # A lead that the judge did not confirm is half precision's error.
        (rows, rivals), margins = chosen.T, margins.clip(-_LARGEST, _LARGEST * broken[:, None])
        gains = (margins[np.arange(len(rows)), rivals] - self.best[rows, rivals]) / self._scale(rows)
        # An example's first scout sets its scale, and has nothing to be measured against.
        np.add.at(self.gains[self.rung], np.searchsorted(_GAINS, gains[self._scouted(rows)]), 1)
        np.maximum.at(self.best, rows, margins)
        np.fmax.at(self.gained, rows, np.fmax.reduce(margins - clean.clip(-_LARGEST), axis=1))
        self.climbed[rows, rivals] = self.rung + 1
        self.breaks[self.rung] += len(np.unique(rows[broken]))

    def _record_audit(self, chosen: np.ndarray, broken: np.ndarray) -> None:
        """A break widens the search. Unless it looks like luck, it also calls for another audit."""
        rows = np.unique(chosen[broken, 0])
        self.audited[chosen[:, 0]] = True
        if len(rows) and not self.audit_breaks:
            self.widening *= _WIDENING
        self.audit_breaks += len(rows)
        # Each shows how much the rung that its nearest lane had come to would have had to gain.
        gaps = self._gaps(rows)
        rungs = self.climbed[rows, gaps.argmin(1)].clip(max=len(LADDER) - 1)
        np.add.at(self.gains, (rungs, np.searchsorted(_GAINS, gaps.min(1))), 1)
        overlooked = self.climbed[rows].max(1) <= LADDER.index(max(LADDER))
        self.audit_due |= bool(overlooked.any() or 4 * self.audit_breaks >= self.audit_size)

    def _scouted(self, rows: np.ndarray) -> np.ndarray:
        return self.climbed[rows, self.first[rows]] > 0

    def _scale(self, rows: np.ndarray) -> np.ndarray:
        """An example on which little was gained may only have been unlucky, so the typical gain counts too."""
        return np.sqrt(self.gained[rows] * self.typical_gain * self.size[rows]).clip(1e-12)

    def _gaps(self, rows: np.ndarray) -> np.ndarray:
        return -self.best[rows] / self._scale(rows)[:, None]

    def _reach(self) -> np.ndarray:
        """For each rung, the gap below which a lane is worth attacking there."""
        least_yield = (
            _LEAST_YIELD + _RELATIVE_YIELD * self.breaks[1:].sum() / np.count_nonzero(self.size) / self.dilution
        )
        reach = np.ones(len(LADDER))
        for rung, (steps, counts) in enumerate(zip(LADDER, self.gains, strict=True)):
            if rung > 1 and self.breaks[rung] + 1 < least_yield / 2 * counts.sum() * 2 * steps:
                reach[rung] = 0  # It has broken far less than it promised.
            elif counts.any():
                share_beyond = 1 - counts.cumsum() / counts.sum()
                edge = min(int(np.argmax(share_beyond <= 2 * steps * least_yield)), len(_GAINS) - 1)
                reach[rung] = _SAFETY[rung] * _GAINS[edge] * (1 + _TRIAL / counts.sum())
            elif rung:
                reach[rung] = reach[rung - 1] if steps > LADDER[rung - 1] or self.breaks[rung - 1] else 0
        # The way to a high rung leads over all the lower ones.
        return self.widening * np.maximum.accumulate(reach[::-1])[::-1]

    def _next_search(self, rows: np.ndarray) -> tuple[int, np.ndarray] | None:
        """The nearest lanes on the lowest rung that has many within its reach, or else any."""
        climbed = self.climbed[rows]
        new = ~self._scouted(rows)
        if not self.typical_gain and not new.any():
            self.typical_gain = max(1e-12, float(np.median(self.gained[rows] / self.size[rows])))
        gaps = self._gaps(rows) if self.typical_gain else np.full(climbed.shape, np.inf)
        gaps[new] = np.inf
        gaps[new, self.first[rows[new]]] = -1
        waiting = [(climbed == rung) & (gaps < reach) for rung, reach in enumerate(self._reach())]
        # A sweep keeps sending a few examples back to the first rung, where they can wait to fill a batch.
        for rung, within in sorted(enumerate(waiting), key=lambda pair: pair[1].sum() <= _FEW):
            if within.sum() > _FEW:
                # One lane of each example at a time, since a break spares its others.
                within &= np.arange(gaps.shape[1]) == np.where(within, gaps, np.inf).argmin(1, keepdims=True)
            if within.any():
                at, rivals = np.nonzero(within)
                order = np.argsort(gaps[at, rivals], kind="stable")
                # The reach is worked out again each time that the evidence has doubled.
                order = order[: max(_TRIAL, self.gains[rung].sum())] if rung else order
                return rung, np.column_stack([rows[at], rivals])[order]
        return None

    def _next_audit(self, rows: np.ndarray) -> np.ndarray:
        """Half of the examples are the nearest to breaking. The rest are random, in case nearness misleads."""
        rows = rows[~self.audited[rows]]
        if not self.audit_due:
            return self.queue
        gaps = self._gaps(rows)
        rivals = np.column_stack([np.full(len(rows), UNTARGETED), gaps.argsort(1)[:, :_AUDITED_RIVALS]])
        affordable = int(_AUDIT_SHARE * self.passes / self.dilution / APGD_PASSES / rivals.shape[1])
        count = max(_LEAST_AUDITED, len(rows) // 64, affordable, 4 * self.audit_breaks)
        self.audit_due, self.audit_breaks, self.audit_size = False, 0, count
        nearest, others = np.split(np.argsort(gaps.min(1), kind="stable"), [count // 2])
        chosen = np.concatenate([nearest, np.random.default_rng(self.passes).permutation(others)])[:count]
        return np.column_stack([rows[chosen].repeat(rivals.shape[1]), rivals[chosen].ravel()])
