"""Combines tests at several bandwidths into one.

A wide kernel sees smooth dependence best, such as a weak linear signal, and a narrow one local structure.
A narrow kernel on one side with a wide one on the other sees a mean that oscillates.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from kernwerk_plugins.hsic._backends.gaussian import POWERS
from kernwerk_plugins.hsic._backends.nystrom import BoundKernel
from kernwerk_plugins.hsic._independence.gamma import GramStatistics
from kernwerk_plugins.hsic._independence.resampling import orders_of

_WIDE, _MEDIAN, _NARROW = range(3)
# On the median bandwidth: √6, 1 and ½.
_FACTORS = tuple(math.sqrt(POWERS[_MEDIAN] / power) for power in POWERS)
# Each pair's share of the level. A signal that a narrow kernel sees is usually far beyond its threshold, so
# a small share costs it little, while weak smooth signals gain from every bit.
_WEIGHTS = {
    (_MEDIAN, _MEDIAN): 0.1,
    (_WIDE, _WIDE): 0.7,
    (_NARROW, _NARROW): 0.1,
    (_NARROW, _WIDE): 0.05,
    (_WIDE, _NARROW): 0.05,
}
# The classical least expected count for a chi-square approximation.
_MIN_EXPECTED_COUNT = 5
# Permutations that are scored at a time.
_BLOCK = 25


class CombinedTest:
    """The test at the kernels' own bandwidths, or with `several` at the five pairs."""

    def __init__(self, kernels: Sequence[BoundKernel], several: bool, permutes: bool) -> None:
        factors, weights = (_FACTORS, _WEIGHTS) if several else ((1.0,), {(0, 0): 1.0})
        self._statistics, self._rows = GramStatistics(kernels, factors, [*weights], permutes), kernels[0].rows
        self._weights = np.array([*weights.values()])
        #: Those of the kernels' own bandwidths.
        self.total, self.moments = float(self._statistics.totals[0]), self._statistics.moments[0]

    def gamma_p_value(self) -> float:
        """Pairs that too few rows carry give their share to the rest. How x and y are paired has no say."""
        trusted = [
            index == 0 or each.carrying_rows >= _MIN_EXPECTED_COUNT
            for index, each in enumerate(self._statistics.moments)
        ]
        return float(self._combined(self._statistics.totals[None], self._weights * trusted)[0])

    def reached(self, count: int, seed: int) -> Iterator[bool]:
        """Whether each permutation's combined p-value is as small as the data's. Ties count."""
        slack = [
            1e-9 * (abs(each.mean) + len(self._rows) * math.sqrt(each.variance))
            for each in self._statistics.moments
        ]
        bar = self._combined((self._statistics.totals - slack)[None], self._weights)[0]
        orders = islice(orders_of(self._rows, count, seed), 1, None)
        while block := [*islice(orders, _BLOCK)]:
            yield from (self._combined(self._statistics.reordered(block), self._weights) <= bar).tolist()

    def _combined(self, totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        p_values = np.stack(
            [each.p_value(total) for each, total in zip(self._statistics.moments, totals.T, strict=True)], 1
        )
        return simes(p_values[:, weights > 0], weights[weights > 0])


def simes(p_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Simes's weighted combination of each row (Benjamini and Hochberg, 1997)."""
    order = p_values.argsort(1)
    shares = weights[order].cumsum(1)
    return (np.take_along_axis(p_values, order, 1) / (shares / shares[:, -1:])).min(1)
