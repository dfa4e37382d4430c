"""How the CPU kernels pack the rows, work through a tile in strips, and share the tiles among threads.

A strip is an array of (6, the tile's side), of which the columns in `Span` are in use. Only entries above the
matrix's diagonal count, and each stands for its mirror image too; the others are zero. A sum goes to its row
in float64 at once, and to its column by way of `pending`, (sums, the tile's side), in the strip's type.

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
from kernwerk_plugins.hsic._backends.common import (
    BASE_TWO,
    MAX_NORM,
    close_gaps,
    not_finite_error,
    suits_float32,
)
from kernwerk_plugins.hsic._backends.cpu.simd import (
    VECTOR_BYTES,
    at,
    atomic_advance,
    atomic_read,
    compiled,
    exp2,
    fma,
    helper,
    lanes,
    load,
    store,
    total,
    zero,
)

#: Rows are padded to a multiple of this, which a strip's height and every vector's lanes divide.
PADDING = 96
# The median of so many entries is close enough to a Gram matrix's typical one.
_SAMPLED_ENTRIES = 15

#: Six vectors of sums and their operands fill the sixteen registers of AVX2.
HEIGHT = 6

# Work is counted in multiply-adds, of which a core does about 40,000 in a microsecond. These are the measured
# cost of starting a thread's share, and 50 ms, after which a thread lets Python see an interrupt.
_WORK_TO_START, _WORK_IN_A_CALL = 3_000_000, 2_000_000_000
#: The work of an exponential and the sums around it.
ENTRY_COST = 24
# A thread that waits longer than this for a block gives way, as the block's writer may have no core.
_SPINS = 200_000
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Packed(NamedTuple):
    """Rows u for which the kernel is 2^(−|uᵢ − uⱼ|²/2)."""

    #: (padded rows, d).
    rows: np.ndarray
    #: The same, as (padded rows / lanes, d, lanes).
    panels: np.ndarray
    #: −|u|²/2 for each row.
    halves: np.ndarray
    m: int
    #: A typical entry. Subtracting it leaves HSIC unchanged, and avoids most of the cancellation.
    offset: float


def pack(source: np.ndarray, sigma: float, dtype: type, name: str) -> Packed:
    """Pack in `dtype`, or in float64 if float32 is too coarse for these rows."""
    source, scale = np.ascontiguousarray(source), BASE_TWO / sigma
    # NumPy allocates, as it asks for huge pages. There is room for the padding, and for aligning the start.
    size = (len(source) + PADDING) * (2 * source.shape[1] + 1) + VECTOR_BYTES
    *parts, largest = _pack(source, scale, np.empty(size, dtype))
    if not largest < MAX_NORM:
        if not np.isfinite(source).all():
            raise not_finite_error(name)
        *parts, _ = _pack(
            close_gaps(torch.from_numpy(source), sigma).contiguous().numpy(), scale, np.empty(size)
        )
    elif dtype is np.float32 and not suits_float32(largest):
        return pack(source, sigma, np.float64, name)
    return Packed(*parts)


def pack_pair(
    sources: list[np.ndarray], sigmas: list[float], dtype: type, names: tuple[str, str]
) -> tuple[Packed, Packed]:
    """If either needs float64, both do. The second is usually the narrower, and cheaper to pack twice."""
    y = pack(sources[1], sigmas[1], dtype, names[1])
    x = pack(sources[0], sigmas[0], y.rows.dtype.type, names[0])
    return x, y if x.rows.dtype == y.rows.dtype else pack(sources[1], sigmas[1], np.float64, names[1])


@compiled
def _pack(source: np.ndarray, scale: float, memory: np.ndarray) -> tuple[Any, ...]:
    """The fields of `Packed` within `memory`, and the largest squared norm, which is NaN if any is."""
    (m, d), step, largest = source.shape, lanes(memory), 0.0
    padded = m + -m % PADDING
    centre, norms = np.empty(d), np.empty(step)
    start, size = -np.int64(memory.ctypes.data) % VECTOR_BYTES // memory.itemsize, padded * d
    rows = memory[start : start + size].reshape(padded, d)
    panels = memory[start + size : start + 2 * size].reshape(padded // step, d, step)
    halves = memory[start + 2 * size :]
    for c in range(d):
        centre[c] = 0
    for i in range(m):
        for c in range(d):
            centre[c] += source[i, c] * (1 / m)
    for panel in range(len(panels)):
        top = panel * step
        for lane in range(step):
            norms[lane] = 0
            for c in range(d):
                rows[top + lane, c] = (source[top + lane, c] - centre[c]) * scale if top + lane < m else 0
        for c in range(d):
            for lane in range(step):
                panels[panel, c, lane] = value = rows[top + lane, c]
                norms[lane] += np.float64(value) * value
        for lane in range(step):
            if norms[lane] > largest or norms[lane] != norms[lane]:
                largest = norms[lane]
            halves[top + lane] = norms[lane] / -2
    return rows, panels, halves, m, _typical_entry(rows, m, np.empty(_SAMPLED_ENTRIES)), largest


@helper
def _typical_entry(rows: np.ndarray, m: int, sample: np.ndarray) -> float:
    """The median of a few entries, rounded so that either type holds it exactly."""
    for number in range(len(sample)):
        i = number * m // len(sample)
        j, distance = (i + 1 + number * 7919 % (m - 1)) % m, 0.0
        for c in range(rows.shape[1]):
            difference = np.float64(rows[i, c] - rows[j, c])
            distance += difference * difference
        place = number
        while place and sample[place - 1] > distance:
            sample[place] = sample[place - 1]
            place -= 1
        sample[place] = distance
    return np.float64(np.float32(2.0 ** (sample[len(sample) // 2] / -2)))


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
def fill_gram(strip: np.ndarray, span: Span, side: Packed, offset: float) -> None:
    """The Gram matrix, 2^(u·v − |u|²/2 − |v|²/2), minus `offset`."""
    rows, panels, halves = side.rows, side.panels, side.halves
    d, width = rows.shape[1], strip.shape[1]
    first = span.top * d
    for j in range(span.start, span.stop, lanes(strip)):
        a0 = a1 = a2 = a3 = a4 = a5 = zero(strip)
        for c in range(d):
            column = load(panels, (span.left + j) * d + c * lanes(strip))
            a0 += column * at(rows, first + c)
            a1 += column * at(rows, first + d + c)
            a2 += column * at(rows, first + 2 * d + c)
            a3 += column * at(rows, first + 3 * d + c)
            a4 += column * at(rows, first + 4 * d + c)
            a5 += column * at(rows, first + 5 * d + c)
        half = load(halves, span.left + j)
        store(strip, j, a0 + half)
        store(strip, j + width, a1 + half)
        store(strip, j + 2 * width, a2 + half)
        store(strip, j + 3 * width, a3 + half)
        store(strip, j + 4 * width, a4 + half)
        store(strip, j + 5 * width, a5 + half)
    for r in range(HEIGHT):
        half = at(halves, span.top + r)
        for j in range(r * width + span.start, r * width + span.stop, lanes(strip)):
            store(strip, j, exp2(load(strip, j) + half) - offset)
    clear_edges(strip, span)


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
def fill_weights(
    weights: np.ndarray, span: Span, other: np.ndarray, shifts: np.ndarray, own: np.ndarray, offset: float
) -> None:
    """(other − shiftᵢ − shiftⱼ)∘(own + offset)."""
    width = weights.shape[1]
    for r in range(HEIGHT):
        shift = at(shifts, span.top + r)
        for j in range(span.start, span.stop, lanes(weights)):
            centred = load(other, r * width + j) - (load(shifts, span.left + j) + shift)
            store(weights, r * width + j, centred * (load(own, r * width + j) + offset))
    clear_edges(weights, span)


@helper
def add_gradient(
    weights: np.ndarray, span: Span, side: Packed, sums: np.ndarray, pending: np.ndarray
) -> None:
    """Σⱼ Wᵢⱼ(uⱼ − uᵢ), from the differences themselves, which do not cancel."""
    rows, panels = side.rows, side.panels
    d, width = rows.shape[1], weights.shape[1]
    for c in range(d):
        for r in range(0, HEIGHT, 3):
            first = (span.top + r) * d + c
            u0, u1, u2 = at(rows, first), at(rows, first + d), at(rows, first + 2 * d)
            a0 = a1 = a2 = zero(weights)
            for j in range(span.start, span.stop, lanes(weights)):
                column = load(panels, (span.left + j) * d + c * lanes(weights))
                w0, d0 = load(weights, r * width + j), column - u0
                w1, d1 = load(weights, (r + 1) * width + j), column - u1
                w2, d2 = load(weights, (r + 2) * width + j), column - u2
                a0, a1, a2 = fma(w0, d0, a0), fma(w1, d1, a1), fma(w2, d2, a2)
                store(
                    pending,
                    c * width + j,
                    fma(-w2, d2, fma(-w1, d1, fma(-w0, d0, load(pending, c * width + j)))),
                )
            sums[c, span.top + r] += total(a0)
            sums[c, span.top + r + 1] += total(a1)
            sums[c, span.top + r + 2] += total(a2)


@helper
def flush(sums: np.ndarray, pending: np.ndarray, left: int, m: int) -> None:
    """Add a finished tile's sums to its columns."""
    for c in range(len(sums)):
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
