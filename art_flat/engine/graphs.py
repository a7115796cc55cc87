"""Replaying a training step as one CUDA graph, so that its hundreds of kernels cost one launch."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from art_flat.runtime.hardware import Hardware
from art_flat.runtime.randomness import host_state

log = logging.getLogger("art_flat")

T = TypeVar("T")
_WARM_UPS = 3
_MOST_GRAPHS = 16


class CudaRecorder:
    """All that graph replay needs from CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], T], *, inspect: bool) -> tuple[T, str | None]:
        """Do the work for real on the capture stream. With ``inspect``, also report what would break a capture."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        mode, streams = torch.cuda.get_sync_debug_mode(), host_state()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if inspect else mode)
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        main.wait_stream(self.stream)
        if any("called a synchronizing CUDA operation" in str(warning.message) for warning in caught):
            return result, "it moves values between the GPU and the host"
        return result, "it draws random numbers on the host" if inspect and host_state() != streams else None

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Record the work without doing it. Each replay then refills the tensors in the result."""
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even if a failed capture does not. The mode lets a prefetch thread work.
        with (
            torch.cuda.stream(self.stream),
            torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return result, graph.replay

    def renew(self) -> None:
        """A pool dies with its last graph, and cannot be used again."""
        self.pool = torch.cuda.graph_pool_handle()


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if Hardware(device).captures_graphs else None


class _Graph(NamedTuple):
    x: Tensor
    y: Tensor
    result: Any
    replay: Callable[[], None]


class Graphs(Generic[T]):
    """Runs ``work(x, y)`` eagerly for its first few calls with a key and shape, and from a graph after that.

    The warm-up calls are real training steps, so no state has to be saved and restored around them. Graphs share
    their memory, so a result holds only until the next call.
    """

    def __init__(self, recorder: CudaRecorder | None) -> None:
        self.recorder = recorder
        self.captured: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._eager: set[Hashable] = set()

    def clear(self) -> None:
        self.captured.clear()
        self._calls.clear()
        if self.recorder is not None:
            self.recorder.renew()

    def run(self, key: Hashable, work: Callable[[Tensor, Tensor], T], x: Tensor, y: Tensor) -> T:
        shaped = (key, x.shape, y.shape)
        graph = self.captured.get(shaped)
        if graph is not None:
            graph.x.copy_(x)
            graph.y.copy_(y)
        elif self.recorder is None or key in self._eager or len(self.captured) >= _MOST_GRAPHS:
            return work(x, y)
        elif self._calls[shaped] < _WARM_UPS:
            self._calls[shaped] += 1
            result, obstacle = self.recorder.warm_up(lambda: work(x, y), inspect=self._calls[shaped] == _WARM_UPS)
            if obstacle:
                self._stay_eager(key, obstacle)
            return result
        else:
            held_x, held_y = x.clone(), y.clone()
            try:
                graph = self.captured[shaped] = _Graph(
                    held_x, held_y, *self.recorder.capture(lambda: work(held_x, held_y))
                )
            except RuntimeError as error:
                self._stay_eager(key, str(error).partition("\n")[0])
                return work(x, y)
        graph.replay()
        return graph.result

    def _stay_eager(self, key: Hashable, obstacle: str) -> None:
        if not self._eager:
            log.warning("The training step cannot be captured in a CUDA graph, so it runs eagerly: %s.", obstacle)
        self._eager.add(key)
