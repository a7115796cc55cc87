"""Where attacks run at one radius: it serves them batches, shares those among processes, and keeps their results."""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from art_flat.core.criterion import look_like_probabilities
from art_flat.core.network import Network
from art_flat.data.examples import Examples
from art_flat.evaluation.judge import Judge
from art_flat.evaluation.progress import BROKEN, Progress
from art_flat.runtime import processes
from art_flat.runtime.bars import progress_bar
from art_flat.runtime.randomness import derive, seed_all

_RIVALS = 20
"""How many of each example's likeliest wrong classes are noted."""


@dataclass(frozen=True)
class Scored:
    """The examples, with the model's answers before any attack."""

    x: Examples
    y: np.ndarray
    predicted: np.ndarray
    """-1 where the output is NaN."""
    rivals: np.ndarray
    """Each example's wrong classes, the likeliest first."""
    margins: np.ndarray
    """How far each of those is ahead of the right class."""
    probabilities: bool
    """Whether the model ends in a softmax."""

    @classmethod
    def by(cls, net: Network, x: Examples, y: np.ndarray, batch_size: int) -> "Scored":
        parts, probabilities = [], True
        for first in range(0, len(x), batch_size):
            with torch.no_grad(), net.hardware.strict_float32():
                outputs = net(torch.from_numpy(x[first : first + batch_size]).to(net.device))
            probabilities &= look_like_probabilities(outputs)
            scores, right = net.scores(outputs).cpu(), torch.from_numpy(y[first : first + batch_size, None])
            best, predicted = scores.max(1)
            wrong, rivals = scores.scatter(1, right, -torch.inf).topk(min(_RIVALS, scores.shape[1] - 1))
            parts.append((predicted.where(~best.isnan(), -1), rivals, wrong, scores.gather(1, right)))
        predicted, rivals, wrong, own = map(torch.cat, zip(*parts, strict=True))
        margins = (wrong.clamp_min(1e-38) / own.clamp_min(1e-38)).log() if probabilities else wrong - own
        return cls(x, y, *processes.from_leader((predicted.numpy(), rivals.numpy(), margins.numpy(), probabilities)))

    @property
    def right(self) -> np.ndarray:
        return self.predicted == self.y

    def batch(self, rows: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.x[rows]).to(device), torch.from_numpy(self.y[rows]).to(device)


class AttackResult(NamedTuple):
    """What one round of an attack found, on the host."""

    rows: np.ndarray
    outcomes: np.ndarray
    points: np.ndarray
    """Without features, unless the adversarial examples are kept."""
    margins: np.ndarray = np.empty(0)
    levels: np.ndarray = np.empty(0)
    """These two are triage's."""


Work = Callable[[np.ndarray], AttackResult]


@dataclass
class Bench:
    judge: Judge
    data: Scored
    progress: Progress
    seed: int
    batch_size: int
    verbose: bool
    bar: Any = None

    @property
    def round_size(self) -> int:
        """Enough examples for one full batch in each process."""
        return self.batch_size * processes.world()

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.data.batch(rows, self.judge.exact.device)

    def key(self, stage: str) -> str:
        """The name of a stage's saved work. Work in one precision does not stand in for work in another."""
        return stage if self.judge.fast.dtype == torch.float32 else f"{stage} in {self.judge.fast.dtype}"

    def outcomes(self, stage: str) -> np.ndarray:
        return self.progress.of(self.key(stage))

    def found(self, rows: np.ndarray, outcomes: Tensor, points: Tensor) -> AttackResult:
        kept = points[:, :0] if self.progress.points is None else points
        return AttackResult(rows, outcomes.cpu().numpy(), kept.cpu().numpy())

    def shared(self, stage: str, work: Work, items: np.ndarray, turn: int) -> tuple[AttackResult, float]:
        """Do one round of work, a share of the items in each process; give what it found, and the seconds it took.

        The random numbers follow from the seed, the stage and ``turn``, so that a resumed run repeats them.
        """
        started, rank = time.perf_counter(), processes.rank()
        share = np.array_split(items, processes.world())[rank]
        seed_all(derive(self.seed, zlib.crc32(stage.encode()), turn, rank), self.judge.exact.device)
        parts = [part for part in processes.gathered(work(share) if len(share) else None) if part is not None]
        return AttackResult(*map(np.concatenate, zip(*parts, strict=True))), time.perf_counter() - started

    def note(self, stage: str, found: AttackResult, seconds: float, own: np.ndarray) -> None:
        """Keep the breaks among the part of a round that was attacked at this radius."""
        broken = own & (found.outcomes == BROKEN)
        if self.progress.points is not None:
            self.progress.points.update(zip(found.rows[broken].tolist(), found.points[broken], strict=True))
        self.outcomes(stage)[found.rows[broken]] = BROKEN
        self.progress.seconds += seconds * float(own.mean())

    def expect(self, passes: int, doing: str) -> None:
        """Tell the progress bar how many passes are still to come."""
        self.bar.total = max(1, self.bar.n + passes)
        self.bar.set_postfix_str(doing, refresh=False)


@contextmanager
def running(name: str, benches: list[Bench]) -> Iterator[None]:
    """Give the last bench a progress bar for the block, and save the progress of all however the block ends."""
    layout, last = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]", benches[-1]
    try:
        with progress_bar(name, 1, last.verbose, bar_format=layout, leave=False) as last.bar:
            yield
    finally:
        for bench in benches:
            bench.progress.save()
