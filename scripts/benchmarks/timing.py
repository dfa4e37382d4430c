"""Clocks, memory and the machine's limits."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

# Long enough to outlast the last candidate's idle threads, which spin for about a tenth of a second.
_TURN = 0.25


def median_seconds(
    work: Mapping[str, Callable[[], object]], budget: float, least: int = 3
) -> dict[str, float]:
    """The candidates take turns, so that a busy moment slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in work}
    deadline = time.perf_counter() + budget
    while time.perf_counter() < deadline or min(map(len, times.values())) < least:
        for name, call in work.items():
            turn_ends = time.perf_counter() + _TURN
            while (start := time.perf_counter()) < turn_ends:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def agree(name: str, found: Any, wanted: Any, tolerance: float) -> None:
    found, wanted = (torch.as_tensor(value).double().cpu() for value in (found, wanted))
    if not (error := (found - wanted).norm() / wanted.norm()) <= tolerance:
        raise SystemExit(f"{name} is off by {error:.2g}, which is more than {tolerance:g}.")


class Cost(NamedTuple):
    result: Any
    seconds: float
    #: The peak of resident memory, above what the process held when the work began.
    megabytes: float


def cost_of(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Cost:
    """In a fresh process, `prepare(*arguments)` makes the inputs and returns the work. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, prepare, *arguments).result()


def _measured(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Cost:
    work = prepare(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _megabytes("VmRSS"), time.perf_counter()
    result = work()
    return Cost(result, time.perf_counter() - start, _megabytes("VmHWM") - before)


def _megabytes(field: str) -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


class Rates(NamedTuple):
    """For each second, on the present threads: the best that torch reaches here."""

    flops: float
    exponentials: float
    #: Read from main memory.
    bytes: float


@cache
def rates(dtype: torch.dtype = torch.float32) -> Rates:
    square, small = torch.randn(1024, 1024, dtype=dtype), -torch.rand(2**17, dtype=dtype)
    large, out = torch.ones(2**26, dtype=dtype), torch.empty_like(small)
    work = {"flops": lambda: square @ square, "exp": lambda: torch.exp2(small, out=out), "read": large.sum}
    seconds = median_seconds(work, budget=1.5)
    return Rates(2 * 1024**3 / seconds["flops"], len(small) / seconds["exp"], large.nbytes / seconds["read"])
