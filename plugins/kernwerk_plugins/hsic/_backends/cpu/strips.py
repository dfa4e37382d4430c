"""Operations on a strip: six rows of a tile, which stay in the first-level cache from one to the next.

A strip is an array of (6, the tile's side), of which the columns in `Span` are in use. Only entries above the
matrix's diagonal count, and each stands for its mirror image too; the others are zero. A sum goes to its row
in float64 at once, and to its column by way of `pending`, (sums, the tile's side), in the strip's type.
"""

from typing import NamedTuple

import numpy as np

from kernwerk_plugins.hsic._backends.cpu.packing import Packed
from kernwerk_plugins.hsic._backends.cpu.simd import at, exp2, fma, helper, lanes, load, store, total, zero

#: Six vectors of sums and their operands fill the sixteen registers of AVX2.
HEIGHT = 6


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
    """The Gram matrix minus `offset`."""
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
