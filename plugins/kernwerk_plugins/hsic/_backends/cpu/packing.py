"""Lays out a kernel's rows and formula for the compiled code, in a type that is accurate for them."""

import math
from typing import Any, NamedTuple

import numpy as np

from kernwerk_plugins.hsic._backends.common import (
    BASE_TWO,
    ENTRY_RANGE,
    MAX_NORM,
    FormInput,
    close_gaps,
    near_origin,
    not_finite_error,
    suits_float32,
)
from kernwerk_plugins.hsic._backends.cpu.simd import VECTOR_BYTES, compiled, helper, lanes

#: Rows are padded to a multiple of this, which a strip's height and every vector's lanes divide.
PADDING = 96
# The median of so many entries is close enough to a Gram matrix's typical one.
_SAMPLED_ENTRIES = 15

#: The measures. A Gaussian kernel has its own, as only it is smooth enough to take distances from products.
GAUSSIAN, SQUARED_DISTANCE, DISTANCE, L1_DISTANCE, MISMATCHES, DOT = range(6)
_MEASURES = {
    "squared_distance": SQUARED_DISTANCE,
    "distance": DISTANCE,
    "l1_distance": L1_DISTANCE,
    "mismatches": MISMATCHES,
    "dot": DOT,
}
# The gradient of Σ W∘K in a row, over what `add_gradient` sums for it.
_GRADIENT_FACTORS = (2 * math.log(2), -4, -2, -2, 0, 2)

# Float32 holds whole numbers up to the root of this.
_EXACT_NORM = 2.0**48
# A tail's power multiplies the rounding of its base.
_MAX_FLOAT32_ALPHA = 16
# Centring cancels what dot products have in common. In float32, at least this share must be left.
_MIN_CONTRAST = 1 / 256


class Packed(NamedTuple):
    """Scaled rows u, and the kernel on them. For `GAUSSIAN` that is 2^(−|uᵢ − uⱼ|²/2)."""

    #: (padded rows, d).
    rows: np.ndarray
    #: The same, as (padded rows / lanes, d, lanes).
    panels: np.ndarray
    #: −|u|²/2 for each row.
    halves: np.ndarray
    m: int
    measure: int
    #: The rate, alpha, and the polynomial's coefficients from the highest down.
    formula: np.ndarray
    #: A typical entry. Subtracting it leaves HSIC unchanged, and avoids most of the cancellation.
    offset: float
    #: Turns the sums of `add_gradient` into the gradient in the unscaled rows.
    gradient_factor: float


def pack(form: FormInput, dtype: type, name: str) -> Packed:
    """Pack in `dtype`, or in float64 if float32 is too coarse for these rows."""
    measure = GAUSSIAN if form.is_gaussian else _MEASURES[form.measure]
    source = np.ascontiguousarray(form.rows.detach().numpy())
    scale = (BASE_TWO if measure == GAUSSIAN else 1) / float(form.sigma)
    # NumPy allocates, as it asks for huge pages. There is room for the padding, and for aligning the start.
    size = (len(source) + PADDING) * (2 * source.shape[1] + 1) + VECTOR_BYTES
    centres = form.is_shift_free and measure != MISMATCHES
    arrays, largest, typical, spread = _pack(source, scale, centres, measure, np.empty(size, dtype))
    if not largest < math.inf and not np.isfinite(source).all():
        raise not_finite_error(name)
    is_coarse = dtype is np.float32 and not _suits_float32(form, measure, largest, spread)
    # The mean may be an outlier's. And a constant must become exactly zero, if it is to be multiplied.
    is_off_centre = centres and (not largest < MAX_NORM or (measure == DOT and not spread))
    if is_coarse or is_off_centre:
        if is_off_centre:
            rows = form.rows.detach()
            rows = close_gaps(rows, 1 / scale) if measure == GAUSSIAN else near_origin(rows.double())
            source, centres = rows.contiguous().numpy(), False
        arrays, _, typical, _ = _pack(source, scale, centres, measure, np.empty(size))
    entry = 2 ** (typical / -2) if measure == GAUSSIAN else form.profile(typical)
    formula = np.array((form.rate, form.alpha, *form.polynomial[::-1]), float)
    offset = float(arrays[0].dtype.type(entry))
    rows, panels, halves = arrays
    return Packed(
        rows, panels, halves, len(source), measure, formula, offset, _GRADIENT_FACTORS[measure] * scale
    )


def _suits_float32(form: FormInput, measure: int, largest: float, spread: float) -> bool:
    """`largest` is a row's squared norm, and `spread` a typical squared distance between unequal rows."""
    if measure == GAUSSIAN:
        return suits_float32(largest)
    level = form.profile(0.0)
    if measure == DOT:
        varies = spread > _MIN_CONTRAST * largest and form.profile(spread) - level > _MIN_CONTRAST * level
        return varies and form.profile(spread) > 1 / ENTRY_RANGE and form.profile(largest) < ENTRY_RANGE
    if not (1 / ENTRY_RANGE < level < ENTRY_RANGE) or _MAX_FLOAT32_ALPHA < form.alpha < math.inf:
        return False
    if measure == MISMATCHES:
        return largest < _EXACT_NORM and abs(level - form.profile(1.0)) > level * _MIN_CONTRAST**2
    return suits_float32(largest * form.rate * (2 if measure == SQUARED_DISTANCE else form.rate))


def pack_pair(x: FormInput, y: FormInput, dtype: type, names: tuple[str, str]) -> tuple[Packed, Packed]:
    """If either needs float64, both do. The second is usually the narrower, and cheaper to pack twice."""
    second = pack(y, dtype, names[1])
    first = pack(x, second.rows.dtype.type, names[0])
    return first, second if first.rows.dtype == second.rows.dtype else pack(y, np.float64, names[1])


@compiled
def _pack(
    source: np.ndarray, scale: float, centres: bool, measure: int, memory: np.ndarray
) -> tuple[Any, ...]:
    """The arrays of `Packed` within `memory`, and three figures of the scaled rows.

    These are the largest squared norm, which is NaN if any is, and in l₁ for that distance; a typical pair's
    measure; and a typical squared distance between rows that differ, or 0 if none were found.
    """
    (m, d), step, largest = source.shape, lanes(memory), 0.0
    padded = m + -m % PADDING
    centre, norms = np.empty(d), np.empty(step)
    start, size = -np.int64(memory.ctypes.data) % VECTOR_BYTES // memory.itemsize, padded * d
    rows = memory[start : start + size].reshape(padded, d)
    panels = memory[start + size : start + 2 * size].reshape(padded // step, d, step)
    halves = memory[start + 2 * size :]
    for c in range(d):
        centre[c] = 0
    for i in range(m * centres):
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
                norms[lane] += abs(value) if measure == L1_DISTANCE else np.float64(value) * value
        for lane in range(step):
            norm = norms[lane] * norms[lane] if measure == L1_DISTANCE else norms[lane]
            if norm > largest or norm != norm:
                largest = norm
            halves[top + lane] = norm / -2
    sample, middle = np.empty(_SAMPLED_ENTRIES), _SAMPLED_ENTRIES // 2
    _sample_pairs(sample, rows, m, measure)
    typical = sample[middle]
    if measure == DOT:
        _sample_pairs(sample, rows, m, np.int64(SQUARED_DISTANCE))
    while middle + 1 < len(sample) and sample[middle] == 0:
        middle += 1
    return (rows, panels, halves), largest, typical, sample[middle]


@helper
def _sample_pairs(sample: np.ndarray, rows: np.ndarray, m: int, measure: int) -> None:
    """The measure between a few pairs of rows, in ascending order."""
    for number in range(len(sample)):
        i = number * m // len(sample)
        j, t = (i + 1 + number * 7919 % (m - 1)) % m, 0.0
        for c in range(rows.shape[1]):
            u, v = np.float64(rows[i, c]), np.float64(rows[j, c])
            if measure == DOT:
                t += u * v
            elif measure == MISMATCHES:
                t += u != v
            else:
                t += abs(u - v) if measure == L1_DISTANCE else (u - v) * (u - v)
        t, place = math.sqrt(t) if measure == DISTANCE else t, number
        while place and sample[place - 1] > t:
            sample[place] = sample[place - 1]
            place -= 1
        sample[place] = t
