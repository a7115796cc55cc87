"""Seeding a run without disturbing the caller's random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from art_flat.runtime.hardware import Hardware


def derive(*parts: int) -> int:
    """One 32-bit seed from several numbers."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and this device, and no other GPU."""
    for generator in Hardware(device).generators:
        generator.manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    """Users' transforms and ART's attacks draw from Python and NumPy as well."""
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed, device)


@contextmanager
def private_streams(seed: int, device: torch.device) -> Iterator[None]:
    """Seed every global stream for the block, and put each back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in Hardware(device).generators]
    try:
        seed_all(derive(seed), device)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)


def host_state() -> int:
    """A value that changes when anything draws from a random stream on the host."""
    _, keys, position, *_ = np.random.get_state()
    return hash((random.getstate(), np.asarray(keys).tobytes(), position, torch.get_rng_state().numpy().tobytes()))


def device_state(device: torch.device) -> bytes:
    """A value that changes when anything draws from a GPU's own stream."""
    return b"".join(generator.get_state().numpy().tobytes() for generator in Hardware(device).generators[1:])
