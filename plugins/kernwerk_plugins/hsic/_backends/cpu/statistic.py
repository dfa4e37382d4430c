"""HSIC and its gradient for two kernels in closed form, without any array beyond a strip.

The formulas are those of the tiled back end. With x the wider argument, there are up to three passes, and
only the second evaluates x's kernel:

1. For a gradient in x: the row sums of L, and so its shifts.
2. Both kernels: their row sums, Σ K∘L, the gradient in x, and that in y but for K's shifts.
3. For a gradient in y: the part of K's shifts.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.hsic._backends.common import (
    SINGLE_RANK,
    BackendResult,
    FormInput,
    GramSummary,
    centring_shifts,
)
from kernwerk_plugins.hsic._backends.cpu.packing import DOT, Packed, pack_pair
from kernwerk_plugins.hsic._backends.cpu.simd import compiled, helper
from kernwerk_plugins.hsic._backends.cpu.tiles import (
    ENTRY_COST,
    HEIGHT,
    Schedule,
    add_gradient,
    add_sums,
    dot,
    fill_gram,
    flush,
    release,
    run,
    span_of,
    take,
    weigh,
)

# With fewer rows, the ranks' exchanges would cost more than the work that they share.
_MIN_ROWS_TO_DIVIDE = 1024


def numba_hsic(
    inputs: tuple[FormInput, FormInput],
    unbiased: bool,
    dtype: torch.dtype,
    ranks: Ranks,
    names: tuple[str, str],
) -> BackendResult:
    """On a small batch, a call of NumPy costs as much as a pass, so there are as few as possible."""
    sides = pack_pair(*inputs, np.float32 if dtype == torch.float32 else np.float64, names)
    a, b = (0, 1) if sides[0].rows.shape[1] >= sides[1].rows.shape[1] else (1, 0)
    x, y = sides[a], sides[b]
    m, (padded, x_width), y_width = x.m, x.rows.shape, y.rows.shape[1]
    ranks = ranks if m >= _MIN_ROWS_TO_DIVIDE else SINGLE_RANK
    x_gradient = np.zeros((x_width * inputs[a].needs_gradient, padded))
    y_gradient = np.zeros((y_width * inputs[b].needs_gradient, padded))
    sums, shifts = np.zeros((5, padded)), np.zeros((2, padded), x.rows.dtype)
    nothing, y_cost = sums[:0], ENTRY_COST + y_width + 3 * len(y_gradient)

    if len(x_gradient):
        run(_sweep, (x, y, shifts, own := np.zeros((1, padded)), nothing, nothing), m, y_cost, ranks)
        _fill_shifts(shifts[1], y, _all_reduce(own, ranks)[0], unbiased)
    cost = y_cost + ENTRY_COST + x_width + 3 * len(x_gradient)
    run(_sweep, (x, y, shifts, sums, x_gradient, y_gradient), m, cost, ranks)
    sums = _all_reduce(sums, ranks)
    total, *statistics = _conclude(sums, shifts, x, y, unbiased)
    if len(y_gradient):
        run(_sweep, (x, y, shifts, nothing, nothing, y_gradient), m, y_cost, ranks)

    gradients: list[Tensor | None] = [None, None]
    for index, other, gradient in ((a, 1, x_gradient), (b, 0, y_gradient)):
        if len(gradient):
            finished = np.empty((m, len(gradient)), x.rows.dtype)
            sides_and_shifts = sides[index], sides[1 - index], shifts[other]
            _finish_gradient(finished, _all_reduce(gradient, ranks), *sides_and_shifts, unbiased)
            gradients[index] = torch.from_numpy(finished)
    summaries = [GramSummary(m, *statistics[a]), GramSummary(m, *statistics[b])]

    def own_total(index: int, unbiased: bool) -> float:
        row, side = int(index == a), sides[index]
        return _total(sums[3 + row], sums[row], sums[row], side, side, unbiased)

    return BackendResult(total, [inputs[0].rows, inputs[1].rows], gradients, summaries, own_total)


def _all_reduce(sums: np.ndarray, ranks: Ranks) -> np.ndarray:
    return ranks.sum(torch.from_numpy(sums)).numpy() if ranks.count > 1 else sums


@compiled
def _finish_gradient(
    out: np.ndarray, sums: np.ndarray, side: Packed, other: Packed, shifts: np.ndarray, unbiased: bool
) -> None:
    """Add the diagonal's part, scale and transpose. `shifts` are the other side's."""
    entries, slopes, rows, factor = _diagonal(other)[0], _diagonal(side)[1], side.rows, side.gradient_factor
    for i in range(side.m):
        weight = 0.0 if unbiased else slopes[i] * (entries[i] - 2 * shifts[i])
        for c in range(len(sums)):
            out[i, c] = (sums[c, i] + weight * rows[i, c]) * factor


@compiled
def _diagonal(side: Packed) -> tuple[np.ndarray, np.ndarray]:
    """Its entries minus the offset, and their slopes, which only a dot product has."""
    entries, slopes, halves, formula = np.zeros(side.m), np.zeros(side.m), side.halves, side.formula
    for n in range(2, len(formula) if side.measure == DOT else 0):
        for i in range(side.m):
            t = -2.0 * halves[i]
            entries[i], slopes[i] = entries[i] * t + formula[n], slopes[i] * t + entries[i]
    constant = (0.0 if side.measure == DOT else formula[len(formula) - 1]) - side.offset
    for i in range(side.m):
        entries[i] += constant
    return entries, slopes


_shift = helper(centring_shifts)


@compiled
def _fill_shifts(shifts: np.ndarray, side: Packed, sums: np.ndarray, unbiased: bool) -> tuple[float, ...]:
    """Set a side's shifts from its row sums. Returns the figures of its `GramSummary`."""
    m, entries, counted = side.m, _diagonal(side)[0], 0.0 if unbiased else 1.0
    off_diagonal, trace, least, most = 0.0, 0.0, math.inf, -math.inf
    for i in range(m):
        off_diagonal, trace = off_diagonal + sums[i], trace + entries[i]
        least, most = min(least, entries[i]), max(most, entries[i])
    for i in range(m):
        shifts[i] = _shift(sums[i] + counted * entries[i], off_diagonal + counted * trace, m, unbiased)
    mean = side.offset + off_diagonal / (m * (m - 1))
    # The mean of dot products says nothing of their size.
    return mean, math.inf if side.measure == DOT else abs(mean), side.offset + least, side.offset + most


@compiled
def _total(
    products: np.ndarray, k_sums: np.ndarray, l_sums: np.ndarray, x: Packed, y: Packed, unbiased: bool
) -> float:
    """Σ K̃∘L, from parts of Σ K∘L and the row sums. The stored shifts would be too coarse."""
    k, other, counted = _diagonal(x)[0], _diagonal(y)[0], 0.0 if unbiased else 1.0
    k_total = total = 0.0
    for i in range(x.m):
        k_total += k_sums[i] + counted * k[i]
    for i in range(x.m):
        shift = _shift(k_sums[i] + counted * k[i], k_total, x.m, unbiased)
        total += products[i] + counted * k[i] * other[i] - 2 * shift * (l_sums[i] + counted * other[i])
    return total


@compiled
def _conclude(sums: np.ndarray, shifts: np.ndarray, x: Packed, y: Packed, unbiased: bool) -> tuple[Any, ...]:
    """Set both sides' shifts. Returns Σ K̃∘L, and the figures of K's summary and of L's."""
    total = _total(sums[2], sums[1], sums[0], x, y, unbiased)
    return total, _fill_shifts(shifts[0], x, sums[1], unbiased), _fill_shifts(shifts[1], y, sums[0], unbiased)


@compiled
def _sweep(
    schedule: Schedule,
    x: Packed,
    y: Packed,
    shifts: np.ndarray,
    sums: np.ndarray,
    x_gradient: np.ndarray,
    y_gradient: np.ndarray,
) -> None:
    """One pass, which leaves out what has an empty array.

    `shifts` are K's and L's. `sums` gets L's row sums, then K's, then parts of Σ K∘L, Σ L∘L and Σ K∘K; with
    only the first of these, K counts as 0. A gradient is (d, padded rows).
    """
    m, tile, dtype = x.m, schedule.tile, shifts.dtype
    k, k_slopes = np.zeros((HEIGHT, tile), dtype), np.zeros((HEIGHT, tile), dtype)
    other, other_slopes = np.zeros((HEIGHT, tile), dtype), np.zeros((HEIGHT, tile), dtype)
    pending = np.zeros((min(len(sums), 2), tile), dtype)
    x_pending, y_pending = np.zeros((len(x_gradient), tile), dtype), np.zeros((len(y_gradient), tile), dtype)
    for _ in range(schedule.tiles_in_a_call):
        top, left = take(schedule)
        if top < 0:
            return
        for row in range(top, min(top + tile, m) if left < m else top, HEIGHT):
            span = span_of(k, row, left, m)
            fill_gram(other, other_slopes, span, y, len(y_gradient) > 0)
            if len(sums) > 1:
                fill_gram(k, k_slopes, span, x, len(x_gradient) > 0)
                sums[2, row] += dot(k, other, span)
            for which in range(len(pending)):
                squares = add_sums(k if which else other, span, sums, pending, which)
                if len(sums) > 1:
                    sums[3 + which, row] += squares
            if len(x_gradient):
                weigh(k_slopes, span, other, shifts[1])
                add_gradient(k_slopes, span, x, x_gradient, x_pending)
            if len(y_gradient):
                weigh(other_slopes, span, k, shifts[0])
                add_gradient(other_slopes, span, y, y_gradient, y_pending)
        flush(sums, pending, left, m)
        flush(x_gradient, x_pending, left, m)
        flush(y_gradient, y_pending, left, m)
        release(schedule, top, left)
