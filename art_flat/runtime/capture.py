"""All that replaying work from a graph needs from CUDA."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from art_flat.runtime.hardware import Hardware
from art_flat.runtime.randomness import host_state


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up[T](self, work: Callable[[], T], *, inspect: bool) -> tuple[T, str | None]:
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

    def capture[T](self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Record the work without doing it. Each replay then refills the tensors in the result."""
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even if a failed capture does not. The mode lets a prefetch thread work.
        with (
            torch.cuda.stream(self.stream),
            torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return result, graph.replay

    def release(self) -> None:
        """Call it once all graphs are dropped. A pool dies with its last graph, and cannot be used again."""
        self.pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    def recover(self) -> None:
        """Make the device usable after a failed capture, or raise ``RuntimeError``.

        Such a capture can leave the random generator in capture mode (pytorch#171263); one that succeeds takes it out.
        """
        self.release()
        self.capture(lambda: torch.zeros(1, device=self.device))
        self.release()
        torch.rand(1, device=self.device).item()


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if Hardware(device).captures_graphs else None


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection during a capture could destroy an old graph or event, which invalidates the capture."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
