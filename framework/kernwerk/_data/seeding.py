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


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and that of a CUDA `device`. Their states are restored on exit."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            reseed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
