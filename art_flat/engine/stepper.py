"""One weight update: augment, attack, forward and backward (captured where possible), then the optimizer."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from art_flat.core.network import BatchTransform, Network
from art_flat.core.norms import per_example
from art_flat.core.threat import Threat
from art_flat.data.sources import Batch
from art_flat.engine import distributed, graphs
from art_flat.engine.updates import Updater
from art_flat.errors import InputError
from art_flat.methods.base import Method, Plan, Step
from art_flat.runtime import processes

log = logging.getLogger("art_flat")


class _Outcome(NamedTuple):
    names: tuple[str, ...]
    values: Tensor
    gradients: list[Tensor | None]


class Stepper:
    def __init__(
        self,
        net: Network,
        threat: Threat,
        updater: Updater,
        *,
        transforms: Sequence[BatchTransform],
        state: dict[str, Tensor],
        ratio: float,
        parts: int,
        capture: bool,
    ) -> None:
        self.net, self.threat, self.updater, self.transforms = net, threat, updater, transforms
        self.state, self.ratio, self.parts = state, ratio, parts
        self.parallel = None
        if processes.world() > 1:
            self.parallel = distributed.parallel(net.model)
            if capture and net.hardware.captures_graphs:
                log.warning("Steps that exchange gradients between GPUs are not captured in CUDA graphs.")
        self.graphs = graphs.Graphs[_Outcome](net, state.values(), enabled=capture and self.parallel is None)
        self._knobs: dict[str, Tensor] = {}
        self._knob_values: dict[str, float] = {}
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._counts: dict[tuple[str, ...], int] = defaultdict(int)
        self._compiled_for: set[Hashable] = set()
        self.compile_seconds = 0.0
        """Spent in the first compiled step of each kind, which is when torch compiles."""

    def step(self, method: Method, plan: Plan, batch: Batch, strength: float) -> None:
        for name, value in {**plan.knobs, "strength": strength}.items():
            if name not in self._knobs:
                self._knobs[name] = torch.zeros((), device=self.net.device)
            if self._knob_values.get(name) != value:
                self._knobs[name].fill_(value)
                self._knob_values[name] = value
        work = partial(self._gradients, method, plan.variant, batch.weight)
        names, values, gradients = self._run((id(method), plan.variant), work, batch)
        for parameter, gradient in zip(self.net.trainable, gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        self.updater.step()
        if names not in self._sums:
            self._sums[names] = torch.zeros_like(values)
        self._sums[names].add_(values, alpha=len(batch.x))
        self._counts[names] += len(batch.x)

    def _run(self, key: Hashable, work: Callable[[Tensor, Tensor], _Outcome], batch: Batch) -> _Outcome:
        compiles, started = self.net.compiled and key not in self._compiled_for, time.perf_counter()
        try:
            return self.graphs.run(key, work, batch.x, batch.y)
        except Exception as error:
            if not self.net.compiled or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning("torch.compile failed on this model, so it runs uncompiled: %s", str(error).partition("\n")[0])
            self.net.uncompile()
            self.graphs.clear()
            return self.graphs.run(key, work, batch.x, batch.y)
        finally:
            if compiles:
                self._compiled_for.add(key)
                self.compile_seconds += time.perf_counter() - started

    def collect(self) -> dict[str, tuple[float, int]]:
        """Each metric's sum and count since the last call, over all processes. This waits for the device."""
        mine = [(names, self._sums[names].tolist(), count) for names, count in self._counts.items()]
        for names in self._counts:
            self._sums[names].zero_()
        self._counts.clear()
        totals: dict[str, tuple[float, int]] = {}
        for names, sums, count in (entry for entries in processes.gathered(mine) for entry in entries):
            add_totals(totals, {name: (value, count) for name, value in zip(names, sums, strict=True)})
        return totals

    def _gradients(self, method: Method, variant: Hashable, weight: float, x: Tensor, y: Tensor) -> _Outcome:
        for parameter in self.net.trainable:
            parameter.grad = None
        for transform in self.transforms:
            x, y = transform(x, y)
        edges = [len(x) * part // self.parts for part in range(self.parts + 1)]
        if self.parts > len(x):
            raise InputError(f"A batch of {len(x)} cannot be accumulated in {self.parts} parts. Lower accumulate.")
        means = []
        for rows in map(slice, edges, edges[1:]):
            share = (rows.stop - rows.start) / len(x)
            step = self._step_for(x[rows], y[rows], rows, variant, weight * share)
            unfinished = self.parallel.no_sync() if self.parallel and rows.stop < len(x) else nullcontext()
            with unfinished:
                loss = self.parallel(partial(method.loss, step)) if self.parallel else method.loss(step)
                if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
                    raise InputError(
                        f"{type(method).__name__}.loss must return one number that depends on the weights."
                    )
                step.backward(loss)
            values = torch.stack([loss.detach(), *step.metrics.values()])
            means.append(values if share == 1 else values * share)
        return _Outcome(("loss", *step.metrics), sum(means[1:], means[0]), [p.grad for p in self.net.trainable])

    def _step_for(self, x: Tensor, y: Tensor, rows: slice, variant: Hashable, weight: float) -> Step:
        strength, chosen = self._knobs["strength"], None
        if self.ratio < 1:
            order = torch.rand(len(x), device=x.device).argsort()
            attacked = math.ceil(self.ratio * len(x))
            chosen = order[:attacked]
            strength = strength * per_example(order.argsort() < attacked, x)
        backward = partial(self.updater.backward, weight=weight)
        threat = self.threat.scaled(strength)
        return Step(self.net, x, y, threat, strength, chosen, rows, variant, self._knobs, self.state, backward)


def add_totals(totals: dict[str, tuple[float, int]], more: dict[str, tuple[float, int]]) -> None:
    for name, (value, count) in more.items():
        so_far, counted = totals.get(name, (0.0, 0))
        totals[name] = (so_far + value, counted + count)


def means_of(totals: dict[str, tuple[float, int]]) -> dict[str, float]:
    return {name: value / count for name, (value, count) in totals.items()}
