"""Replaying a training step as one CUDA graph, so that its hundreds of kernels cost one launch."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from art_flat.core.network import Network
from art_flat.errors import TrainingError
from art_flat.runtime import capture, internals
from art_flat.runtime.weights import assign, cloned

log = logging.getLogger("art_flat")

_WARM_UPS = 3
_MOST_GRAPHS = 16
_ALIKE, _NOISIEST = 0.01, 0.3
"""Relative distances: what always counts as rounding, and the most that kernels' own randomness may excuse."""


class _Graph(NamedTuple):
    x: Tensor
    y: Tensor
    result: Any
    replay: Callable[[], None]


class _Moment(NamedTuple):
    """Everything that a step changes as it runs."""

    tensors: list[Tensor]
    streams: list[Tensor]


class Graphs[T: tuple[Any, ...]]:
    """Runs ``work(x, y)`` eagerly for its first few calls with a key and shape, and from a graph after that.

    No graph is trusted until it has repeated an eager step. Graphs share their memory, so a result holds only until
    the next call. A result is a tuple whose fields are tensors, lists of them, or constants.

    :param state: The tensors that the work changes in place, other than the model's buffers.
    """

    def __init__(self, net: Network, state: Iterable[Tensor], *, enabled: bool) -> None:
        self.net, self.state = net, list(state)
        self.recorder = capture.recorder_for(net.device) if enabled else None
        self.captured: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._eager: set[Hashable] = set()

    def clear(self) -> None:
        self.captured.clear()
        self._calls.clear()
        if self.recorder is not None:
            self.net.model.zero_grad()  # The gradients lie in the graphs' memory.
            self.recorder.release()

    def run(self, key: Hashable, work: Callable[[Tensor, Tensor], T], x: Tensor, y: Tensor) -> T:
        if self.recorder is None:
            return work(x, y)
        if (graph := self.captured.get((key, x.shape, y.shape))) is not None:
            graph.x.copy_(x)
            graph.y.copy_(y)
            graph.replay()
            return graph.result
        before = self._moment()
        try:
            return self._run_uncaptured(self.recorder, key, work, x, y, before)
        except torch.OutOfMemoryError:
            if not self.captured:
                raise
        # Outside the handler, whose traceback would keep the failed step's memory.
        self._give_up("the GPU has no room for the graphs beside this step")
        self._return_to(before)
        return work(x, y)

    def _run_uncaptured(
        self,
        recorder: capture.CudaRecorder,
        key: Hashable,
        work: Callable[[Tensor, Tensor], T],
        x: Tensor,
        y: Tensor,
        before: _Moment,
    ) -> T:
        if key in self._eager or len(self.captured) >= _MOST_GRAPHS:
            return work(x, y)
        shaped = (key, x.shape, y.shape)
        self._calls[shaped] += 1
        internals.renew_gradient_nodes(self.net.trainable)
        result, obstacle = recorder.warm_up(partial(work, x, y), inspect=self._calls[shaped] == _WARM_UPS)
        if obstacle:
            self._warn(obstacle)
            self._eager.add(key)
        elif self._calls[shaped] > _WARM_UPS:
            after = self._moment()
            self._capture(recorder, shaped, partial(work, *(held := (x.clone(), y.clone()))), held, before, result)
            self._return_to(after)
        return result

    def _capture(
        self,
        recorder: capture.CudaRecorder,
        shaped: Hashable,
        work: Callable[[], T],
        held: tuple[Tensor, Tensor],
        before: _Moment,
        eager: T,
    ) -> None:
        """Keep a graph of the step that has just run eagerly from ``before``, if it gives that step's result."""
        expected = [*_tensor_groups(eager), self._moment().tensors]

        def distance(result: T) -> float:
            found = [*_tensor_groups(result), self._changing()]
            return max(_distance(*groups) for groups in zip(expected, found, strict=True))

        try:
            with capture.collector_paused():
                self.captured[shaped] = _Graph(*held, *recorder.capture(work))
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
        else:
            self._return_to(before)
            self.captured[shaped].replay()
            if (off := distance(self.captured[shaped].result)) > _ALIKE:
                # Some kernels add in a random order, and an attack's signs magnify that.
                self._return_to(before)
                if not off <= 2 * distance(recorder.warm_up(work, inspect=False)[0]) <= 2 * _NOISIEST:
                    self._give_up("its replay differs from the eager step, as when the model keeps state in Python")
            return
        # Outside the handler, so that the failed graph is destroyed first. That frees cuBLAS workspaces which the other
        # graphs use (pytorch#193402), so they must all go.
        try:
            self._give_up(failure)
            recorder.recover()
        except RuntimeError as error:
            raise TrainingError(
                f"Capturing the step in a CUDA graph failed ({failure}), and left the GPU unusable in this process. "
                "Start again in a new process with `cuda_graphs=False`; a saved run resumes where it stopped."
            ) from error

    def _give_up(self, reason: str) -> None:
        self._warn(reason)
        self.clear()
        self.recorder = None

    def _warn(self, reason: str) -> None:
        if not self._eager:
            log.warning("The training step is not replayed from a CUDA graph, so it runs eagerly: %s.", reason)

    def _changing(self) -> list[Tensor]:
        return [*self.net.model.buffers(), *self.state]

    def _moment(self) -> _Moment:
        return _Moment(cloned(self._changing()), [stream.get_state() for stream in self.net.hardware.generators])

    def _return_to(self, moment: _Moment) -> None:
        assign(self._changing(), moment.tensors)
        for stream, state in zip(self.net.hardware.generators, moment.streams, strict=True):
            stream.set_state(state)


def _tensor_groups(result: tuple[Any, ...]) -> list[list[Tensor]]:
    fields = [field if isinstance(field, list) else [field] for field in result]
    return [[value for value in field if isinstance(value, Tensor)] for field in fields]


def _distance(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float:
    """Relative to the first group's size. Under loss scaling both may have overflowed alike."""
    if not expected or len(expected) != len(found):
        return 0.0 if len(expected) == len(found) else float("inf")
    first, second = (
        torch.cat([value.detach().flatten().double() for value in group]).nan_to_num(0.0, 0.0, 0.0)
        for group in (expected, found)
    )
    return float((first - second).norm() / first.norm().clamp_min(1e-12))
