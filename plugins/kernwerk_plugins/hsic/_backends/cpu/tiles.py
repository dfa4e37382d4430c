"""How the CPU kernels work through a tile in strips, and share the tiles among threads.

A strip is an array of (6, the tile's side), of which the columns in `Span` are in use. Only entries above the
matrix's diagonal count, and each stands for its mirror image too; the others are zero. A sum goes to its row
in float64 at once, and to its column by way of `pending`, (sums, the tile's side), in the strip's type.

The blocks of rows meet as in a round-robin tournament: a tile is a match, and each block has one in each
round. A thread takes the next tile as soon as both blocks have finished the round before. So every row has
one writer at a time, and gets its terms in a fixed order. Ranks divide the rounds.
"""

import ctypes
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from kernwerk import Ranks
from kernwerk_plugins.hsic._backends.cpu.packing import (
    DISTANCE,
    DOT,
    GAUSSIAN,
    L1_DISTANCE,
    MISMATCHES,
    PADDING,
    SQUARED_DISTANCE,
    Packed,
)
from kernwerk_plugins.hsic._backends.cpu.simd import (
    absolute,
    at,
    at_least,
    at_most,
    atomic_advance,
    atomic_read,
    differs,
    exp2,
    fma,
    helper,
    inlined,
    lanes,
    load,
    log2,
    sign,
    sqrt,
    store,
    total,
    zero,
)

#: Six vectors of sums and their operands fill the sixteen registers of AVX2.
HEIGHT = 6
# Beyond this exponent a kernel has vanished, and its polynomial must not outgrow the least exponential.
_LARGEST_DECAY = 400.0
# The slope in a distance is divided by it. Between equal rows that meets a difference of 0.
_LEAST_DISTANCE = 1e-18

# Work is counted in multiply-adds, of which a core does about 40,000 in a microsecond. These are the measured
# cost of starting a thread's share, and 50 ms, after which a thread lets Python see an interrupt.
_WORK_TO_START, _WORK_IN_A_CALL = 3_000_000, 2_000_000_000
#: The work of an exponential and the sums around it.
ENTRY_COST = 24
# A thread that waits longer than this for a block gives way, as the block's writer may have no core.
_SPINS = 200_000
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Span(NamedTuple):
    #: The matrix's row and column at which the strip starts.
    top: int
    left: int
    #: The strip's columns that are in use, in whole vectors.
    start: int
    stop: int
    m: int


@helper
def span_of(strip: np.ndarray, top: int, left: int, m: int) -> Span:
    step = lanes(strip)
    stop = min(strip.shape[1], (m - left + step - 1) // step * step)
    return Span(top, left, max(top - left, 0) // step * step, stop, m)


@helper
def fill_gram(strip: np.ndarray, slopes: np.ndarray, span: Span, side: Packed, has_slopes: bool) -> None:
    """The Gram matrix minus its offset, and its slopes in the measure, as `add_gradient` needs them."""
    if side.measure == GAUSSIAN:
        return fill_gaussian(strip, slopes if has_slopes else strip, span, side, side.offset)
    # Each call is a copy of the loop, with its own instructions for a column.
    if side.measure == DOT:
        _sum_columns(strip, span, side, np.int64(DOT))
    elif side.measure == L1_DISTANCE:
        _sum_columns(strip, span, side, np.int64(L1_DISTANCE))
    elif side.measure == MISMATCHES:
        _sum_columns(strip, span, side, np.int64(MISMATCHES))
    else:
        _sum_columns(strip, span, side, np.int64(SQUARED_DISTANCE))
    _apply_formula(strip, slopes, span, side, has_slopes)
    return clear_edges(strip, span)


@helper
def fill_gaussian(strip: np.ndarray, plain: np.ndarray, span: Span, side: Packed, offset: float) -> None:
    """2^(u·v − |u|²/2 − |v|²/2) into `plain`, and then that minus `offset` into `strip`."""
    _sum_columns(strip, span, side, np.int64(DOT))
    halves, width = side.halves, strip.shape[1]
    for r in range(HEIGHT):
        half = at(halves, span.top + r)
        for j in range(span.start, span.stop, lanes(strip)):
            entry = exp2(load(strip, r * width + j) + load(halves, span.left + j) + half)
            store(plain, r * width + j, entry)
            store(strip, r * width + j, entry - offset)
    clear_edges(strip, span)


@inlined
def _sum_columns(strip: np.ndarray, span: Span, side: Packed, measure: int) -> None:
    rows, panels = side.rows, side.panels
    d, width = rows.shape[1], strip.shape[1]
    first = span.top * d
    for j in range(span.start, span.stop, lanes(strip)):
        a0 = a1 = a2 = a3 = a4 = a5 = zero(strip)
        for c in range(d):
            column = load(panels, (span.left + j) * d + c * lanes(strip))
            a0 = _add_column(a0, column, at(rows, first + c), measure)
            a1 = _add_column(a1, column, at(rows, first + d + c), measure)
            a2 = _add_column(a2, column, at(rows, first + 2 * d + c), measure)
            a3 = _add_column(a3, column, at(rows, first + 3 * d + c), measure)
            a4 = _add_column(a4, column, at(rows, first + 4 * d + c), measure)
            a5 = _add_column(a5, column, at(rows, first + 5 * d + c), measure)
        store(strip, j, a0)
        store(strip, j + width, a1)
        store(strip, j + 2 * width, a2)
        store(strip, j + 3 * width, a3)
        store(strip, j + 4 * width, a4)
        store(strip, j + 5 * width, a5)


@inlined
def _add_column(sums: Any, u: Any, v: Any, measure: int) -> Any:
    if measure == DOT:
        return fma(u, v, sums)
    if measure == MISMATCHES:
        return sums + differs(u, v)
    difference = u - v
    return sums + absolute(difference) if measure == L1_DISTANCE else fma(difference, difference, sums)


@helper
def _apply_formula(strip: np.ndarray, slopes: np.ndarray, span: Span, side: Packed, has_slopes: bool) -> None:
    """From the sums over the columns to the entries, by `ClosedForm.profile` and its derivative."""
    formula, width, is_root = side.formula, strip.shape[1], side.measure == DISTANCE
    rate, alpha, highest, nothing = formula[0], formula[1], formula[2], zero(strip)
    bound = _LARGEST_DECAY / rate if alpha == math.inf else math.inf
    for start in range(0, HEIGHT * width, width):
        for j in range(start + span.start, start + span.stop, lanes(strip)):
            measured = sqrt(load(strip, j)) if is_root else load(strip, j)
            t, value, slope = at_most(measured, bound), nothing + highest, nothing
            for n in range(3, len(formula)):
                value, slope = value * t + formula[n], fma(slope, t, value)
            if rate:
                if alpha == math.inf:
                    exponent, slope = t * (-rate / math.log(2)), slope - value * rate
                else:
                    base = t * (rate / alpha) + 1.0
                    exponent, slope = log2(base) * -alpha, slope - value * rate / base
                decay = exp2(exponent)
                value, slope = value * decay, slope * decay
            store(strip, j, value - side.offset)
            if has_slopes:
                store(slopes, j, slope / at_least(measured, _LEAST_DISTANCE) if is_root else slope)


@helper
def clear_edges(strip: np.ndarray, span: Span) -> None:
    """Zero the entries on and below the diagonal, and those of the padding."""
    if span.top >= span.left or span.left + span.stop > span.m:
        for r in range(HEIGHT):
            # From the diagonal, whole vectors of zeros go leftwards, as they cost no call of memset.
            end = min(span.top + r + 1 - span.left, span.stop)
            while end > span.start and end >= lanes(strip):
                end -= lanes(strip)
                store(strip, r * strip.shape[1] + end, zero(strip))
            for j in range(span.start, end):
                strip[r, j] = 0
            for j in range(span.m - span.left, span.stop):
                strip[r, j] = 0


@helper
def add_sums(strip: np.ndarray, span: Span, sums: np.ndarray, pending: np.ndarray, which: int) -> float:
    """Also returns `dot(strip, strip)`, which comes at no cost while the entries are loaded."""
    width, squares = strip.shape[1], zero(strip)
    for r in range(0, HEIGHT, 3):
        a0 = a1 = a2 = zero(strip)
        for j in range(span.start, span.stop, lanes(strip)):
            k0 = load(strip, r * width + j)
            k1 = load(strip, (r + 1) * width + j)
            k2 = load(strip, (r + 2) * width + j)
            a0, a1, a2 = a0 + k0, a1 + k1, a2 + k2
            squares += k0 * k0 + k1 * k1 + k2 * k2
            store(pending, which * width + j, load(pending, which * width + j) + (k0 + k1 + k2))
        sums[which, span.top + r] += total(a0)
        sums[which, span.top + r + 1] += total(a1)
        sums[which, span.top + r + 2] += total(a2)
    return 2.0 * total(squares)


@helper
def dot(first: np.ndarray, second: np.ndarray, span: Span) -> float:
    """The sum of the products of two strips' entries, with their mirror images."""
    width = first.shape[1]
    a0 = a1 = a2 = zero(first)
    for r in range(0, HEIGHT * width, 3 * width):
        for j in range(r + span.start, r + span.stop, lanes(first)):
            a0 += load(first, j) * load(second, j)
            a1 += load(first, j + width) * load(second, j + width)
            a2 += load(first, j + 2 * width) * load(second, j + 2 * width)
    return 2.0 * total(a0 + a1 + a2)


@helper
def weigh(slopes: np.ndarray, span: Span, other: np.ndarray, shifts: np.ndarray) -> None:
    """Multiply the slopes by other − shiftᵢ − shiftⱼ."""
    width = slopes.shape[1]
    for r in range(HEIGHT):
        shift = at(shifts, span.top + r)
        for j in range(span.start, span.stop, lanes(slopes)):
            centred = load(other, r * width + j) - (load(shifts, span.left + j) + shift)
            store(slopes, r * width + j, centred * load(slopes, r * width + j))
    clear_edges(slopes, span)


@helper
def add_gradient(
    weights: np.ndarray, span: Span, side: Packed, sums: np.ndarray, pending: np.ndarray
) -> None:
    """Σⱼ Wᵢⱼ(uⱼ − uᵢ), from the differences themselves, which do not cancel.

    The l₁ distance takes their signs, and a dot product takes uⱼ.
    """
    if side.measure == DOT:
        _add_directions(weights, span, side, sums, pending, np.int64(DOT))
    elif side.measure == L1_DISTANCE:
        _add_directions(weights, span, side, sums, pending, np.int64(L1_DISTANCE))
    else:
        _add_directions(weights, span, side, sums, pending, np.int64(DISTANCE))


@inlined
def _add_directions(
    weights: np.ndarray, span: Span, side: Packed, sums: np.ndarray, pending: np.ndarray, measure: int
) -> None:
    rows, panels = side.rows, side.panels
    d, width = rows.shape[1], weights.shape[1]
    for c in range(d):
        for r in range(0, HEIGHT, 3):
            first = (span.top + r) * d + c
            u0, u1, u2 = at(rows, first), at(rows, first + d), at(rows, first + 2 * d)
            a0 = a1 = a2 = zero(weights)
            for j in range(span.start, span.stop, lanes(weights)):
                v = load(panels, (span.left + j) * d + c * lanes(weights))
                b = load(pending, c * width + j)
                a0, b = _add_pair(a0, b, load(weights, r * width + j), u0, v, measure)
                a1, b = _add_pair(a1, b, load(weights, (r + 1) * width + j), u1, v, measure)
                a2, b = _add_pair(a2, b, load(weights, (r + 2) * width + j), u2, v, measure)
                store(pending, c * width + j, b)
            sums[c, span.top + r] += total(a0)
            sums[c, span.top + r + 1] += total(a1)
            sums[c, span.top + r + 2] += total(a2)


@inlined
def _add_pair(u_sums: Any, v_sums: Any, weight: Any, u: Any, v: Any, measure: int) -> tuple[Any, Any]:
    if measure == DOT:
        return fma(weight, v, u_sums), fma(weight, u, v_sums)
    direction = sign(v - u) if measure == L1_DISTANCE else v - u
    return fma(weight, direction, u_sums), fma(-weight, direction, v_sums)


@helper
def flush(sums: np.ndarray, pending: np.ndarray, left: int, m: int) -> None:
    """Add a finished tile's sums to its columns."""
    for c in range(len(pending)):
        into, part = sums[c, left:], pending[c]
        for j in range(min(len(part), m - left)):
            into[j] += part[j]
            part[j] = 0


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
    openmp = _torch_openmp()
    if openmp is None:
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
