"""Agreement among the processes of a ``torchrun`` launch. With one process, every call here does nothing."""

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from art_flat.errors import InputError, TrainingError
from art_flat.runtime.hardware import Hardware, local_gpu

_PATIENCE = timedelta(hours=24)
"""The others wait while the first process downloads or validates. If it dies, torchrun ends them all."""


def join(device: torch.device) -> None:
    """Join the launch's process group, if there is a launch and the user has not joined it already."""
    hardware = Hardware(device).checked()
    if launch_size() == 1 or dist.is_initialized():
        return
    if hardware.is_gpu and device.index != local_gpu():
        raise InputError("Under torchrun, call art_flat.engine.distributed.claim_gpu() before building the classifier.")
    # Imported later, as torch does, it would keep the group in default arguments. The group's threads would then
    # outlive Python's shutdown, and now and then abort it.
    import_module("torch.distributed.nn")
    dist.init_process_group(hardware.collective_backend, timeout=_PATIENCE)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def world() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world() > 1 else 0


def gathered[T](value: T) -> list[T]:
    """Every process's value, by rank."""
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value)
    return values


def from_leader[T](value: T) -> T:
    return gathered(value)[0]


def on_leader[T](action: Callable[[], T]) -> T:
    """Run an action in the first process alone. All get its result, or its error, so that none is left waiting."""
    if world() == 1:
        return action()
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = action()
        except (InputError, TrainingError, OSError) as error:
            outcome = error
    outcome = from_leader(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def leader_first[T](action: Callable[[], T]) -> T:
    """Run an action in every process, the first one ahead: it downloads what the others then find."""
    results: list[T] = []
    on_leader(lambda: results.append(action()))
    return results[0] if results else action()


def copy_from_leader(tensors: Iterable[Tensor]) -> None:
    if world() > 1:
        for tensor in tensors:
            shared = tensor.detach().contiguous()
            dist.broadcast(shared, 0)
            tensor.detach().copy_(shared)


def launch_rank() -> int:
    """This process's rank, known even before it has joined the group."""
    return rank() if world() > 1 else int(os.environ.get("RANK", "0"))


def launch_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))
