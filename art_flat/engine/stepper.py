"""A batch's gradients: augment, attack, forward and backward, captured in a graph where possible."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from art_flat.core.network import BatchTransform
from art_flat.data.sources import Batch
from art_flat.engine import distributed, graphs
from art_flat.engine.batch_loss import BatchLoss, Task
from art_flat.engine.updates import Updater
from art_flat.errors import InputError
from art_flat.runtime import processes

log = logging.getLogger("art_flat")


class _Outcome(NamedTuple):
    names: tuple[str, ...]
    values: Tensor
    gradients: list[Tensor | None]


class Stepper:
    """:param eager_transforms: They run first, and outside any graph."""

    def __init__(
        self,
        losses: BatchLoss,
        updater: Updater,
        *,
        eager_transforms: Sequence[BatchTransform] = (),
        transforms: Sequence[BatchTransform] = (),
        parts: int = 1,
        capture: bool = False,
    ) -> None:
        self.losses, self.net, self.updater, self.parts = losses, losses.net, updater, parts
        self.eager_transforms, self.transforms = eager_transforms, transforms
        self.parallel = None
        if processes.world() > 1:
            self.parallel = distributed.parallel(self.net.model)
            if capture and self.net.hardware.captures_graphs:
                log.warning("Steps that exchange gradients between GPUs are not captured in CUDA graphs.")
        self.graphs = graphs.Graphs[_Outcome](self.net, losses.state.values(), enabled=capture and not self.parallel)
        self._compiled_for: set[Hashable] = set()
        self.compile_seconds = 0.0
        """Spent in the first compiled step of each kind, which is when torch compiles."""

    def backward(self, task: Task, batch: Batch) -> tuple[tuple[str, ...], Tensor]:
        """Give each weight its gradient. Returns the metrics' names and means, which hold until the next call."""
        x, y, weight = batch
        for transform in self.eager_transforms:
            x, y = transform(x, y)
        names, values, gradients = self._run(task.key, partial(self._gradients, task, weight), x, y)
        for parameter, gradient in zip(self.net.trainable, gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return names, values

    def _run(self, key: Hashable, work: Callable[[Tensor, Tensor], _Outcome], x: Tensor, y: Tensor) -> _Outcome:
        compiles, started = self.net.compiled and key not in self._compiled_for, time.perf_counter()
        try:
            return self.graphs.run(key, work, x, y)
        except Exception as error:
            if not self.net.compiled or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning("torch.compile failed on this model, so it runs uncompiled: %s", str(error).partition("\n")[0])
            self.net.uncompile()
            self.graphs.clear()
            return self.graphs.run(key, work, x, y)
        finally:
            if compiles:
                self._compiled_for.add(key)
                self.compile_seconds += time.perf_counter() - started

    def _gradients(self, task: Task, weight: float, x: Tensor, y: Tensor) -> _Outcome:
        for parameter in self.net.trainable:
            parameter.grad = None
        for transform in self.transforms:
            x, y = transform(x, y)
        if self.parts > len(x):
            raise InputError(f"A batch of {len(x)} cannot be accumulated in {self.parts} parts. Lower `accumulate`.")
        edges = [len(x) * part // self.parts for part in range(self.parts + 1)]
        means = []
        for rows in map(slice, edges, edges[1:]):
            share = 1.0 if self.parts == 1 else self.net.loss.share(y[rows], y)
            backward = partial(self.updater.backward, weight=weight * share)
            with self.parallel.no_sync() if self.parallel and rows.stop < len(x) else nullcontext():
                compute = partial(self.losses, task, x[rows], y[rows], rows, backward)
                loss, metrics = distributed.as_one_pass(self.parallel, compute)
                backward(loss)
            values = [loss.detach(), *metrics.values()]
            if self.parts > 1:
                values = [values[0] * share, *(value * len(y[rows]) / len(y) for value in values[1:])]
            means.append(torch.stack(values))
        return _Outcome(("loss", *metrics), sum(means[1:], means[0]), [p.grad for p in self.net.trainable])
