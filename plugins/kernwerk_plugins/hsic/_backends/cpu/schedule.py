"""Shares the tiles of a symmetric matrix among threads, so that no sum depends on their number or timing.

The blocks of rows meet as in a round-robin tournament: a tile is a match, and each block has one in each
round. A thread takes the next tile as soon as both blocks have finished the round before. So every row has
one writer at a time, and gets its terms in a fixed order. Ranks divide the rounds.
"""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from kernwerk import Ranks
from kernwerk_plugins.hsic._backends.cpu.packing import PADDING
from kernwerk_plugins.hsic._backends.cpu.simd import atomic_advance, atomic_read, helper

# Work is counted in multiply-adds, of which a core does about 40,000 in a microsecond. These are the measured
# cost of starting a thread's share, and 50 ms, after which a thread lets Python see an interrupt.
_WORK_TO_START, _WORK_IN_A_CALL = 3_000_000, 2_000_000_000
#: The work of an exponential and the sums around it.
ENTRY_COST = 24
# A thread that waits longer than this for a block gives way, as the block's writer may have no core.
_SPINS = 200_000
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Schedule(NamedTuple):
    #: Each block's finished rounds, and then the number of tiles that were taken.
    counters: np.ndarray
    tile: int
    tiles: int
    tiles_in_a_call: int
    rank: int
    ranks: int


@helper
def take(schedule: Schedule) -> tuple[int, int]:
    """The first row and column of the next tile, or −1 if none is free."""
    counters = schedule.counters
    blocks = len(counters) - 1
    for _ in range(_SPINS):
        number = atomic_read(counters, blocks)
        if number >= schedule.tiles:
            break
        own_round, match = number // (blocks // 2 + 1), number % (blocks // 2 + 1)
        middle = own_round * schedule.ranks + schedule.rank
        a, b = (middle + match) % blocks, (middle + blocks - match) % blocks
        is_free = atomic_read(counters, a) == own_round and atomic_read(counters, b) == own_round
        if is_free and atomic_advance(counters, blocks, number):
            return min(a, b) * schedule.tile, max(a, b) * schedule.tile
    return -1, -1


@helper
def release(schedule: Schedule, top: int, left: int) -> None:
    a, b = top // schedule.tile, left // schedule.tile
    finished = atomic_read(schedule.counters, a)
    atomic_advance(schedule.counters, a, finished)
    atomic_advance(schedule.counters, b, finished)


def run(kernel: Callable[..., None], arguments: tuple[Any, ...], m: int, cost: int, ranks: Ranks) -> None:
    """Call `kernel(schedule, *arguments)` until this rank's tiles are done. `cost` is an entry's work."""
    # Large tiles have less overhead, up to where strips leave the cache. Small ones keep more threads busy.
    tile = m + -m % PADDING if m <= 3 * PADDING else PADDING * min(max(m // 1280, 2), 4)
    blocks = -(-m // tile) | 1  # A tournament needs an odd number, so the last may be empty.
    tiles = len(range(ranks.index, blocks, ranks.count)) * (blocks // 2 + 1)
    counters = np.zeros(blocks + 1, np.int64)
    schedule = Schedule(
        counters, tile, tiles, 1 + _WORK_IN_A_CALL // (tile * tile * cost), ranks.index, ranks.count
    )
    threads = torch.get_num_threads()
    if threads == 1 or m * m * cost < 2 * _WORK_TO_START * threads * ranks.count:
        while counters[-1] < tiles:
            kernel(schedule, *arguments)
        return
    arrivals, errors = count(), list[BaseException]()

    def work(_: object = None) -> None:
        try:
            if next(arrivals) <= blocks // 2:
                kernel(schedule, *arguments)
                while counters[-1] < tiles and not errors:
                    time.sleep(0)
                    kernel(schedule, *arguments)
        except BaseException as error:
            errors.append(error)

    _on_threads(work, threads)
    if errors:
        raise errors[0]


def _on_threads(work: Callable[..., None], threads: int) -> None:
    """Borrow torch's own threads, which spin for a while after each operation and would slow any others."""
    if (openmp := _torch_openmp()) is None:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(work)
            return work()
    callback = _CALLBACK(work)
    try:
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
        openmp.GOMP_parallel_start(callback, None, threads)
        work()
    finally:
        openmp.GOMP_parallel_end()


@cache
def _torch_openmp() -> ctypes.CDLL | None:
    """A handle on torch finds the symbols of the very OpenMP library that it uses, if that has GNU's."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel_start") else None
