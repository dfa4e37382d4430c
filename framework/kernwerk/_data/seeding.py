"""Repeatable random numbers for code that draws from the global streams, as transforms and samplers do."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derived_seeds(count: int, *keys: int) -> np.ndarray:
    """Independent seeds that depend on the keys alone. A longer array begins with the shorter one."""
    return np.random.SeedSequence(keys[0], spawn_key=keys[1:]).generate_state(count)


def reseed(seed: int) -> None:
    """Seed the streams of Python, NumPy and torch's CPU. Call it inside `seeded`, which restores them."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_torch(seed: int, device: torch.device | None) -> None:
    """Seed the CPU and a CUDA `device`. `torch.manual_seed` would also reset the caller's other GPUs."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and that of a CUDA `device`. Their states are restored on exit."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            reseed(seed)
            if gpus:
                seed_torch(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
