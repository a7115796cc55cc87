"""Triage's bookkeeping: how close each lane has come, which lanes to attack next, and when to stop."""

import numpy as np

from art_flat.evaluation.attacks.autoattack import APGD_PASSES, UNTARGETED

LADDER = (2, 10, 30, 100, 100, 100, 100, 100)
"""The steps of the attack on each rung."""
AUDIT = len(LADDER)

_PATIENCE = 20_000
"""A lane is attacked while it promises one break in so many passes."""
_SAFETY = 1.0
"""How far beyond the gains seen so far a rung is assumed to reach."""
_TRIAL = 16
"""So many lanes show what a rung gains."""
_AUDIT_SHARE = 0.25
"""The audit's passes, as a share of those that went before it."""
_LEAST_AUDITED = 4
_AUDITED_RIVALS = 3
_GAINS = np.geomspace(1e-3, 1e3, 241)
"""The edges of the bins in which gains are counted."""


class Lanes:
    """All that it knows lies in ``state``, which is saved, so a resumed triage makes the same choices.

    :param clean: Each lane's margin before any attack, one row an example.
    """

    def __init__(self, clean: np.ndarray, state: dict[str, np.ndarray]) -> None:
        self.clean, self.state = clean, state
        if not state:
            state.update(
                best=clean.copy(),
                climbed=np.zeros(clean.shape, dtype=np.uint8),
                audited=np.zeros(len(clean), dtype=bool),
                gains=np.zeros((len(LADDER), len(_GAINS) + 1), dtype=np.int64),
                queue=np.empty((0, 2), dtype=np.int64),
                rung=np.array(0),
                passes=np.array(0),
                audits=np.array(0),
                failed_audits=np.array(0),
            )
        self.best, self.climbed, self.audited, self.gains = (state[k] for k in ("best", "climbed", "audited", "gains"))

    @property
    def queue(self) -> np.ndarray:
        """The lanes to attack next, each as a row and a rival, all on one ``rung``."""
        return self.state["queue"]

    @property
    def rung(self) -> int:
        return int(self.state["rung"])

    @property
    def passes(self) -> int:
        return int(self.state["passes"])

    def plan(self, standing: np.ndarray, multiple: int) -> bool:
        """Fill the queue with a multiple of so many lanes; False if the triage is over."""
        rows = np.flatnonzero(standing)
        if not len(rows):
            return False
        rung, queue = self._next_search(rows) or (AUDIT, self._next_audit(rows))
        # Where a short batch would cost as much as a full one, lanes are attacked from several random starts.
        self.state.update(rung=np.array(rung), queue=np.resize(queue, (-(-len(queue) // multiple) * multiple, 2)))
        return len(queue) > 0

    def record(self, chosen: np.ndarray, margins: np.ndarray, broken: np.ndarray, passes: int) -> None:
        """Take note of what the attack on the head of the queue found."""
        rows, rivals = chosen.T
        if self.rung == AUDIT:
            self.audited[rows] = True
            if broken.any():
                self.state["failed_audits"] = self.state["audits"]
        else:
            lanes, first = np.unique(chosen, axis=0, return_index=True)
            first = first[self.climbed[lanes[:, 0]].any(1)]
            row, rival = rows[first], rivals[first]
            gains = (margins[first, rival] - self.best[row, rival]).clip(0, 1e6) / self._scale(row)
            np.add.at(self.gains[self.rung], np.searchsorted(_GAINS, gains), 1)
            np.maximum.at(self.best, rows, margins.clip(max=1e6))
            self.climbed[rows, rivals] = self.rung + 1
        self.state.update(queue=self.queue[len(chosen) :], passes=np.array(self.passes + len(chosen) * passes))

    def _scale(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # A class that the model rules out has a margin of minus infinity.
            return np.fmax.reduce(self.best[rows] - self.clean[rows], axis=1, initial=1e-12)

    def _gaps(self, rows: np.ndarray) -> np.ndarray:
        return -self.best[rows].astype(float) / self._scale(rows)[:, None]

    def _reach(self) -> np.ndarray:
        """For each rung, the gap below which a lane is worth attacking there."""
        reach = np.ones(len(LADDER))
        for rung, (steps, counts) in enumerate(zip(LADDER, self.gains, strict=True)):
            if counts.sum() >= _TRIAL:
                beyond = 1 - counts.cumsum() / counts.sum()
                seen = min(np.argmax(beyond <= 2 * steps / _PATIENCE), len(_GAINS) - 1)
                reach[rung] = _SAFETY * _GAINS[seen]
            elif rung:
                reach[rung] = reach[rung - 1]
        # The way to a high rung leads over all the lower ones.
        return np.maximum.accumulate(reach[::-1])[::-1] * 1.5 ** self.state["failed_audits"]

    def _next_search(self, rows: np.ndarray) -> tuple[int, np.ndarray] | None:
        """On the lowest rung that has lanes within its reach, the nearest such lane of each example."""
        climbed = self.climbed[rows]
        if (new := ~climbed.any(1)).any():
            return 0, np.column_stack([rows[new], np.zeros_like(rows[new])])
        gaps = self._gaps(rows)
        for rung, reach in enumerate(self._reach()):
            within = np.where((climbed == rung) & (gaps < reach), gaps, np.inf)
            nearest = within.min(1)
            order = np.argsort(nearest, kind="stable")[: np.isfinite(nearest).sum()]
            if len(order):
                # The reach is worked out again each time that the evidence has doubled.
                order = order[: max(_TRIAL, self.gains[rung].sum())] if rung else order
                return rung, np.column_stack([rows[order], within[order].argmin(1)])
        return None

    def _next_audit(self, rows: np.ndarray) -> np.ndarray:
        """Half of the examples are the nearest to breaking. The rest are random, in case nearness misleads."""
        rows = rows[~self.audited[rows]]
        if self.state["audits"] > self.state["failed_audits"]:
            return self.queue
        self.state["audits"] = self.state["audits"] + 1
        gaps = self._gaps(rows)
        rivals = np.column_stack([np.full(len(rows), UNTARGETED), gaps.argsort(1)[:, :_AUDITED_RIVALS]])
        count = max(_LEAST_AUDITED, int(_AUDIT_SHARE * self.passes / APGD_PASSES / rivals.shape[1]))
        nearest, others = np.split(np.argsort(gaps.min(1), kind="stable"), [count // 2])
        chosen = np.concatenate([nearest, np.random.default_rng(self.passes).permutation(others)])[:count]
        return np.column_stack([rows[chosen].repeat(rivals.shape[1]), rivals[chosen].ravel()])
