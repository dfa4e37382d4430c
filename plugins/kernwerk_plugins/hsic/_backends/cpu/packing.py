"""Centres and scales an argument's rows, and lays them out as the strips read them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from kernwerk_plugins.hsic._backends.cpu.simd import VECTOR_BYTES, compiled, helper, lanes
from kernwerk_plugins.hsic._backends.gaussian import (
    BASE_TWO,
    MAX_NORM,
    close_gaps,
    not_finite_error,
    suits_float32,
)

#: Rows are padded to a multiple of this, which a strip's height and every vector's lanes divide.
PADDING = 96
# The median of so many entries is close enough to a Gram matrix's typical one.
_SAMPLED_ENTRIES = 15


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
