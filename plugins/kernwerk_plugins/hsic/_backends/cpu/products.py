"""The sums that a test of independence needs of Gaussian Gram matrices, at one bandwidth or three.

A single column takes time linear in the rows.
A Gaussian is a convolution of narrower ones, and a sum over a grid gives that integral up to rounding. So a
Gram matrix is Φ·T·Φᵀ, where each row of Φ is a short bump around one value, and T is small.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernwerk_plugins.hsic._backends.common import POWERS, SINGLE_RANK
from kernwerk_plugins.hsic._backends.cpu.packing import Packed
from kernwerk_plugins.hsic._backends.cpu.simd import (
    at,
    at_least,
    compiled,
    exp2,
    helper,
    lanes,
    load,
    store,
    total,
    zero,
)
from kernwerk_plugins.hsic._backends.cpu.tiles import (
    ENTRY_COST,
    HEIGHT,
    Schedule,
    Span,
    add_sums,
    clear_edges,
    dot,
    fill_gaussian,
    flush,
    release,
    run,
    span_of,
    take,
)

# The grid's step, in standard deviations of a bump, and the nodes under one. Both leave errors of 10⁻⁸.
_STEP, _SPAN = 0.76, 16
# The place of a value that is more steps than this from zero is too coarse.
_FARTHEST = 1e6


def offsets_of(x: Packed, y: Packed, count: int) -> np.ndarray:
    """The constants to subtract from each side's first `count` powers."""
    offsets = np.array([[side.offset**power for power in POWERS[:count]] for side in (x, y)])
    return np.where(offsets > 2.0**-60, offsets, 0).astype(x.rows.dtype)


def sums_and_products(
    x: Packed, y: Packed, offsets: np.ndarray, pairs: np.ndarray, with_sums: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Sums off the diagonal, over x's matrices and then y's, each less its offset.

    Returns the row sums, (matrices or 0, m), and Σ A∘B for each pair of the matrices' numbers. With the sums,
    the pairs must start with each matrix and itself.
    """
    count = offsets.shape[1]
    sums, products = np.zeros((2 * count * with_sums, len(x.rows))), np.zeros((len(pairs), len(x.rows)))
    cost = (1 + count) * ENTRY_COST + x.rows.shape[1] + y.rows.shape[1]
    run(_sweep_products, (x, y, offsets, pairs, sums, products), x.m, cost, SINGLE_RANK)
    return sums[:, : x.m], products.sum(1)


@compiled
def _sweep_products(
    schedule: Schedule,
    x: Packed,
    y: Packed,
    offsets: np.ndarray,
    pairs: np.ndarray,
    sums: np.ndarray,
    products: np.ndarray,
) -> None:
    m, tile, count = x.m, schedule.tile, offsets.shape[1]
    strips = np.zeros((2 * count, HEIGHT, tile), offsets.dtype)
    pending = np.zeros((len(sums), tile), offsets.dtype)
    for _ in range(schedule.tiles_in_a_call):
        top, left = take(schedule)
        if top < 0:
            return
        _add_tile(top, left, x, y, offsets, pairs, sums, products, strips, pending)
        flush(sums, pending, left, m)
        release(schedule, top, left)


@helper
def _add_tile(
    top: int,
    left: int,
    x: Packed,
    y: Packed,
    offsets: np.ndarray,
    pairs: np.ndarray,
    sums: np.ndarray,
    products: np.ndarray,
    strips: np.ndarray,
    pending: np.ndarray,
) -> None:
    count = offsets.shape[1]
    for row in range(top, min(top + strips.shape[2], x.m) if left < x.m else top, HEIGHT):
        span = span_of(strips[0], row, left, x.m)
        for side in range(2):
            strip, offset = strips[side * count], np.float64(offsets[side, 0]) * (count == 1)
            fill_gaussian(strip, strip, span, y if side else x, offset)
            if count > 1:
                _fill_powers(
                    strips[3 * side], strips[3 * side + 1], strips[3 * side + 2], span, offsets[side]
                )
        for which in range(len(sums)):
            products[which, row] += add_sums(strips[which], span, sums, pending, which)
        for pair in range(len(sums), len(pairs)):
            products[pair, row] += dot(strips[pairs[pair, 0]], strips[pairs[pair, 1]], span)


@helper
def _fill_powers(
    wide: np.ndarray, middle: np.ndarray, narrow: np.ndarray, span: Span, offsets: np.ndarray
) -> None:
    """From the Gram matrix in `wide`, its `POWERS` less their offsets. They stop at 2⁻⁶⁰, to stay normal."""
    width, first, second, third = wide.shape[1], offsets[0], offsets[1], offsets[2]
    for start in range(0, HEIGHT * width, width):
        for j in range(start + span.start, start + span.stop, lanes(wide)):
            k = load(wide, j)
            store(wide, j, k - first)
            k = at_least(k, 2.0**-10)
            k *= k * k
            k *= k
            store(middle, j, k - second)
            k = at_least(k, 2.0**-15)
            k *= k
            store(narrow, j, k * k - third)
    clear_edges(wide, span)
    clear_edges(middle, span)
    clear_edges(narrow, span)


class Bumps(NamedTuple):
    #: (m, 16): each row of Φ, from the node in `starts` on.
    heights: np.ndarray
    starts: np.ndarray
    #: T for each bandwidth, (bandwidths, nodes, nodes).
    middles: np.ndarray


def bumps(values: np.ndarray, sigmas: Sequence[float], most_nodes: float) -> Bumps | None:
    """None if the values are spread over too many nodes. Stretches that hold no value get none."""
    width = min(sigmas) / math.sqrt(2)
    places = values / (width * _STEP)
    firsts = np.floor(places) - (_SPAN // 2 - 1)
    used = np.unique(firsts)
    if len(used) > most_nodes or max(-used[0], used[-1]) > _FARTHEST:
        return None
    nodes = np.unique(used[:, None] + np.arange(_SPAN))
    if len(nodes) > most_nodes:
        return None
    squares = np.square((nodes[:, None] - nodes) * _STEP)
    middles = np.stack([_middle(squares, sigma / width) for sigma in sigmas])
    return Bumps(_heights(places - firsts, np.arange(float(_SPAN))), nodes.searchsorted(firsts), middles)


def _middle(squares: np.ndarray, sigma: float) -> np.ndarray:
    """T for a kernel of this bandwidth, of which two bumps already make √2."""
    rest = sigma**2 - 2
    if rest < 1e-9:
        return np.eye(len(squares)) * (_STEP / math.sqrt(math.pi))
    scale = _STEP**2 * sigma / (2 * math.pi * math.sqrt(rest))
    return np.exp(np.maximum(squares / (-2 * rest), -140)) * scale


@compiled
def _heights(places: np.ndarray, steps: np.ndarray) -> np.ndarray:
    heights = np.empty((len(places), _SPAN))
    for i in range(len(places)):
        for j in range(0, _SPAN, lanes(steps)):
            distance = load(steps, j) - places[i]
            store(heights, i * _SPAN + j, exp2(distance * distance * (_STEP**2 / -2 / math.log(2))))
    return heights


@compiled
def moments(x: Bumps, y: Bumps, order: np.ndarray) -> np.ndarray:
    """ΦₓᵀΦᵧ, with y's rows in this order."""
    width = y.middles.shape[1]
    sums = np.zeros((x.middles.shape[1], width))
    for i in range(len(order)):
        corner = x.starts[i] * width + y.starts[order[i]]
        for j in range(0, _SPAN, lanes(sums)):
            heights = load(y.heights, order[i] * _SPAN + j)
            for r in range(_SPAN):
                place = corner + r * width + j
                store(sums, place, load(sums, place) + heights * at(x.heights, i * _SPAN + r))
    return sums


@compiled
def row_sums(side: Bumps) -> np.ndarray:
    """Φ·T·Φᵀ·1 for each bandwidth, without the diagonal."""
    heights, starts, middles = side
    count, width, _ = middles.shape
    masses, weights, sums = np.zeros(width), np.zeros((count, width)), np.empty((count, len(starts)))
    for i in range(len(starts)):
        for j in range(0, _SPAN, lanes(masses)):
            store(masses, starts[i] + j, load(masses, starts[i] + j) + load(heights, i * _SPAN + j))
    for b in range(count):
        for r in range(width):
            for c in range(width):
                weights[b, c] += middles[b, r, c] * masses[r]
        for i in range(len(starts)):
            parts = zero(masses)
            for j in range(0, _SPAN, lanes(masses)):
                parts += load(heights, i * _SPAN + j) * load(weights, b * width + starts[i] + j)
            sums[b, i] = total(parts) - 1
    return sums
