"""The sums that a test of independence needs of Gaussian Gram matrices, at one bandwidth or three."""

import numpy as np

from kernwerk_plugins.hsic._backends.cpu.packing import Packed
from kernwerk_plugins.hsic._backends.cpu.schedule import ENTRY_COST, Schedule, release, run, take
from kernwerk_plugins.hsic._backends.cpu.simd import at_least, compiled, helper, lanes, load, store
from kernwerk_plugins.hsic._backends.cpu.strips import (
    HEIGHT,
    Span,
    add_sums,
    clear_edges,
    dot,
    fill_gram,
    flush,
    span_of,
)
from kernwerk_plugins.hsic._backends.gaussian import POWERS
from kernwerk_plugins.hsic._options import SINGLE_RANK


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
            fill_gram(
                strips[side * count], span, y if side else x, np.float64(offsets[side, 0]) * (count == 1)
            )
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
