"""The means of a method's metrics, summed on the device and read back only on request."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from art_flat.runtime import processes


class Meter:
    def __init__(self) -> None:
        self._unread: dict[tuple[str, ...], tuple[Tensor, int]] = {}
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    def add(self, names: tuple[str, ...], means: Tensor, examples: int) -> None:
        sums, count = self._unread.get(names) or (torch.zeros_like(means), 0)
        self._unread[names] = sums.add_(means, alpha=examples), count + examples

    def recent(self) -> dict[str, float]:
        """The means since the last call, over all processes. This waits for the device."""
        sums: dict[str, float] = {}
        counts: Counter[str] = Counter()
        for batches in processes.gathered(self.state_dict()["unread"]):
            for names, values, count in batches:
                for name, value in zip(names, values, strict=True):
                    sums[name] = sums.get(name, 0.0) + value
                    counts[name] += count
        self._unread.clear()
        self._sums |= {name: self._sums.get(name, 0.0) + value for name, value in sums.items()}
        self._counts += counts
        return {name: value / counts[name] for name, value in sums.items()}

    def close(self) -> dict[str, float]:
        """The means since the last call of this, which ends an epoch."""
        self.recent()
        means = {name: value / self._counts[name] for name, value in self._sums.items()}
        self._sums, self._counts = {}, Counter()
        return means

    def state_dict(self) -> dict[str, Any]:
        unread = [(names, sums.tolist(), count) for names, (sums, count) in self._unread.items()]
        return {"unread": unread, "sums": dict(self._sums), "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self._unread = {tuple(names): (torch.tensor(sums, device=device), n) for names, sums, n in state["unread"]}
        self._sums, self._counts = dict(state["sums"]), Counter(state["counts"])
