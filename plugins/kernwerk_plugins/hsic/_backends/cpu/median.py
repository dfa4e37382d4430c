"""The median distance between rows, without storing the distances."""

import math

import numpy as np

from kernwerk_plugins.hsic._backends.cpu.simd import compiled

# The margin is four standard errors of the sample's median.
_SAMPLED_PAIRS, _MARGIN = 4096, 2 / 64


def median_distance(rows: np.ndarray) -> float | None:
    """Among the non-zero distances. None if a sample of pairs fails to bracket it, as where most are 0."""
    columns = np.ascontiguousarray(rows.T, float)
    sample = _sample(columns).ravel()
    sample = np.sort(sample[sample > 0])
    if len(sample) < _SAMPLED_PAIRS / 2 or not np.isfinite(columns).all():
        return None
    low, high = (sample[int(len(sample) * (0.5 + side * _MARGIN))] for side in (-1, 1))
    between, below, zeros = (
        _bracketed(columns, low, high)
        if len(columns) > 1
        else _bracketed_on_line(np.sort(columns[0]), low, high)
    )
    count = len(rows) * (len(rows) - 1) // 2 - zeros
    middle = [(count - 1) // 2 + zeros - below, count // 2 + zeros - below]
    if middle[0] < 0 or middle[1] >= len(between):
        return None
    between.partition(middle[1])
    upper = between[middle[1]]
    return (math.sqrt(upper) + math.sqrt(upper if count % 2 else between[: middle[1]].max())) / 2


@compiled
def _sample(columns: np.ndarray) -> np.ndarray:
    """The squared distances of each row to its next few, as the rows are in random order."""
    d, m = columns.shape
    squares = np.zeros((_SAMPLED_PAIRS // m + 1, m))
    for lag in range(len(squares)):
        for c in range(d):
            for i in range(m):
                j = i + lag + 1
                difference = columns[c, i] - columns[c, j if j < m else j % m]
                squares[lag, i] += difference * difference
    return squares


@compiled
def _bracketed(columns: np.ndarray, low: float, high: float) -> tuple[np.ndarray, int, int]:
    """The squared distances from `low` to `high`, and the number of those below and of the zeros."""
    d, m = columns.shape
    between, squares, kept, below, zeros = np.empty(m * m // 2 + 1), np.empty(m), 0, 0, 0
    for i in range(m):
        for j in range(i):
            squares[j] = 0
        for c in range(d):
            column, own = columns[c], columns[c, i]
            for j in range(i):
                squares[j] += (column[j] - own) * (column[j] - own)
        for j in range(i):
            below += squares[j] < low
            zeros += squares[j] == 0
        for j in range(i):
            between[kept] = squares[j]
            kept += (squares[j] >= low) & (squares[j] <= high)
    return between[:kept], below, zeros


@compiled
def _bracketed_on_line(values: np.ndarray, low: float, high: float) -> tuple[np.ndarray, int, int]:
    """The same for sorted numbers, where each kind of pair is a range that only moves forward."""
    m = len(values)
    between, kept, below, zeros = np.empty(m * m // 2 + 1), 0, 0, 0
    far = near = equal = 0
    for i in range(m):
        own = values[i]
        while (values[far] - own) ** 2 > high:
            far += 1
        while (values[near] - own) ** 2 >= low:
            near += 1
        while (values[equal] - own) ** 2 > 0:
            equal += 1
        for j in range(far, near):
            between[kept + j - far] = (values[j] - own) ** 2
        kept, below, zeros = kept + near - far, below + i - near, zeros + i - equal
    return between[:kept], below, zeros
