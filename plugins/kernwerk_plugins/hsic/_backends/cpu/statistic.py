"""HSIC and its gradient for two Gaussian kernels, without any array beyond a strip.

The formulas are those of the tiled back end. With x the wider argument, there are up to three passes, and
only the second evaluates x's kernel:

1. For a gradient in x: the row sums of L, and so its shifts.
2. Both kernels: their row sums, Σ K∘L, the gradient in x, and that in y but for K's shifts.
3. For a gradient in y: the part of K's shifts.
"""

import numpy as np
import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.hsic._backends.common import (
    BASE_TWO,
    SINGLE_RANK,
    BackendResult,
    GaussianInput,
    GramSummary,
    centring_shifts,
)
from kernwerk_plugins.hsic._backends.cpu.simd import compiled, helper
from kernwerk_plugins.hsic._backends.cpu.tiles import (
    ENTRY_COST,
    HEIGHT,
    Packed,
    Schedule,
    add_gradient,
    add_sums,
    dot,
    fill_gram,
    fill_weights,
    flush,
    pack_pair,
    release,
    run,
    span_of,
    take,
)

# With fewer rows, the ranks' exchanges would cost more than the work that they share.
_MIN_ROWS_TO_DIVIDE = 1024


def numba_hsic(
    inputs: tuple[GaussianInput, GaussianInput],
    unbiased: bool,
    dtype: torch.dtype,
    ranks: Ranks,
    names: tuple[str, str],
) -> BackendResult:
    """On a small batch, a call of NumPy costs as much as a pass, so there are as few as possible."""
    arrays = [inputs[0].source.detach().numpy(), inputs[1].source.detach().numpy()]
    precision = np.float32 if dtype == torch.float32 else np.float64
    sides = pack_pair(arrays, [inputs[0].sigma, inputs[1].sigma], precision, names)
    a, b = (0, 1) if arrays[0].shape[1] >= arrays[1].shape[1] else (1, 0)
    x, y = sides[a], sides[b]
    m, (padded, x_width), y_width = x.m, x.rows.shape, y.rows.shape[1]
    ranks = ranks if m >= _MIN_ROWS_TO_DIVIDE else SINGLE_RANK
    x_gradient = np.zeros((x_width * inputs[a].needs_gradient, padded))
    y_gradient = np.zeros((y_width * inputs[b].needs_gradient, padded))
    sums, shifts = np.zeros((3, padded)), np.zeros((2, padded), x.rows.dtype)
    nothing, y_cost = sums[:0], ENTRY_COST + y_width + 3 * len(y_gradient)

    if len(x_gradient):
        run(_sweep, (x, y, shifts, own := np.zeros((1, padded)), nothing, nothing), m, y_cost, ranks)
        _fill_shifts(shifts, 1, _all_reduce(own, ranks), 0, m, y.offset, unbiased)
    cost = y_cost + ENTRY_COST + x_width + 3 * len(x_gradient)
    run(_sweep, (x, y, shifts, sums, x_gradient, y_gradient), m, cost, ranks)
    total, x_mean, y_mean = _conclude(_all_reduce(sums, ranks), shifts, m, x.offset, y.offset, unbiased)
    if len(y_gradient):
        run(_sweep, (x, y, shifts, nothing, nothing, y_gradient), m, y_cost, ranks)

    gradients: list[Tensor | None] = [None, None]
    for index, gradient in ((a, x_gradient), (b, y_gradient)):
        if len(gradient):
            scaled = np.empty(arrays[index].shape, arrays[index].dtype)
            _transpose(_all_reduce(gradient, ranks), 2 / (inputs[index].sigma * BASE_TWO), scaled)
            gradients[index] = torch.from_numpy(scaled)
    summaries = GramSummary(m, x_mean, x_mean), GramSummary(m, y_mean, y_mean)
    return BackendResult(total, [inputs[0].source, inputs[1].source], gradients, [summaries[a], summaries[b]])


def _all_reduce(sums: np.ndarray, ranks: Ranks) -> np.ndarray:
    return ranks.sum(torch.from_numpy(sums)).numpy() if ranks.count > 1 else sums


@compiled
def _transpose(sums: np.ndarray, factor: float, out: np.ndarray) -> None:
    for i in range(out.shape[0]):
        for c in range(out.shape[1]):
            out[i, c] = sums[c, i] * factor


_shift = helper(centring_shifts)


@compiled
def _fill_shifts(
    shifts: np.ndarray, into: int, sums: np.ndarray, which: int, m: int, offset: float, unbiased: bool
) -> tuple[float, float, float]:
    """Set one side's shifts from its row sums. Returns their total, Σ shifts, and Σ shifts∘`sums[0]`."""
    diagonal, total, plain, weighted = 0.0 if unbiased else 1 - offset, 0.0, 0.0, 0.0
    for i in range(m):
        total += sums[which, i]
    for i in range(m):
        shifts[into, i] = shift = _shift(sums[which, i] + diagonal, total + m * diagonal, m, unbiased)
        plain, weighted = plain + shift, weighted + shift * sums[0, i]
    return total, plain, weighted


@compiled
def _conclude(
    sums: np.ndarray, shifts: np.ndarray, m: int, x_offset: float, y_offset: float, unbiased: bool
) -> tuple[float, float, float]:
    """Set K's shifts. Returns Σ K̃∘L, and the mean entries of K and L off the diagonal."""
    k_total, plain, weighted = _fill_shifts(shifts, 0, sums, 1, m, x_offset, unbiased)
    l_total = products = 0.0
    for i in range(m):
        l_total, products = l_total + sums[0, i], products + sums[2, i]
    diagonal = 0.0 if unbiased else (1 - y_offset) * (m * (1 - x_offset) - 2 * plain)
    pairs = m * (m - 1)
    return products - 2 * weighted + diagonal, x_offset + k_total / pairs, y_offset + l_total / pairs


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

    `shifts` are K's and L's. `sums` gets L's row sums, then K's, then parts of Σ K∘L; with fewer than these
    three, K counts as 0. A gradient is (d, padded rows).
    """
    m, tile, dtype = x.m, schedule.tile, shifts.dtype
    k, other, weights = (
        np.zeros((HEIGHT, tile), dtype),
        np.zeros((HEIGHT, tile), dtype),
        np.zeros((HEIGHT, tile), dtype),
    )
    pending = np.zeros((len(sums), tile), dtype)
    x_pending, y_pending = np.zeros((len(x_gradient), tile), dtype), np.zeros((len(y_gradient), tile), dtype)
    for _ in range(schedule.tiles_in_a_call):
        top, left = take(schedule)
        if top < 0:
            return
        for row in range(top, min(top + tile, m) if left < m else top, HEIGHT):
            span = span_of(k, row, left, m)
            fill_gram(other, span, y, y.offset)
            if len(sums) > 1:
                fill_gram(k, span, x, x.offset)
                sums[2, row] += dot(k, other, span)
            for which in range(min(len(sums), 2)):
                add_sums(k if which else other, span, sums, pending, which)
            if len(x_gradient):
                fill_weights(weights, span, other, shifts[1], k, x.offset)
                add_gradient(weights, span, x, x_gradient, x_pending)
            if len(y_gradient):
                fill_weights(weights, span, k, shifts[0], other, y.offset)
                add_gradient(weights, span, y, y_gradient, y_pending)
        flush(sums, pending, left, m)
        flush(x_gradient, x_pending, left, m)
        flush(y_gradient, y_pending, left, m)
        release(schedule, top, left)
