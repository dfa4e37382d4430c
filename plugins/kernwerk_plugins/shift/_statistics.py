"""Means over groups, paired intervals, and dependence between residuals and features."""

from typing import NamedTuple

import numpy as np
import torch

from kernwerk_plugins.hsic import hsic, hsic_test

LEVEL = 0.95
# Few and long stretches keep the interval honest where rows stay alike for long.
_STRETCHES = 8
_GROUPS_AS_UNITS = 10


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 unless the whole interval lies on one side of zero."""
        return (self.low > 0) - (self.high < 0)


def mean_over_groups(values: np.ndarray, groups: np.ndarray) -> float:
    """Each group counts alike, however many rows it has."""
    return float(values @ _weights(groups))


def paired_interval(first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> Interval:
    """For the mean over groups of first − second, which are (seeds, rows) errors with rows in their order.

    Neighbouring rows err alike, so the independent units are stretches of rows. The k-th stretches of all
    groups form one unit, because sites may share their weather. With many groups, each group is a unit.
    The spread over seeds is added, with Welch's degrees of freedom.
    """
    from scipy.stats import t

    weights, differences = _weights(groups), first.mean(0) - second.mean(0)
    value = float(differences @ weights)
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) >= _GROUPS_AS_UNITS:
        unit, centred = group, differences - value
    else:
        place = np.empty(len(group), dtype=int)
        place[np.argsort(group, kind="stable")] = np.concatenate([np.arange(size) for size in sizes])
        unit = place * min(_STRETCHES, sizes.max()) // sizes[group]
        centred = differences - (np.bincount(group, differences) / sizes)[group]
    sums = np.bincount(unit, weights * centred)
    if len(sums) < 2:
        return Interval(value, -np.inf, np.inf)
    parts = [(sums.var(ddof=1) * len(sums), len(sums) - 1)]
    by_seed = (first @ weights) - (second @ weights)
    if len(by_seed) > 1:
        parts.append((by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return Interval(value, value, value)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    reach = float(t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(variance))
    return Interval(value, value - reach, value + reach)


def dependence(feature: np.ndarray, residuals: np.ndarray) -> tuple[float, float]:
    """HSIC scaled to lie from 0 to 1, and a p-value that allows for neighbouring rows being alike."""
    x, y = (
        torch.from_numpy((v - v.mean(0)) / np.where(v.std(0) > 0, v.std(0), 1)) for v in (feature, residuals)
    )
    if not (x.any() and y.any()):
        return 0.0, 1.0
    test = hsic_test(x, y, time_series=True)
    own = (hsic(x, x) * hsic(y, y)).sqrt().item()
    return (max(test.statistic, 0) / own if own > 0 else 0.0), test.p_value


def _weights(groups: np.ndarray) -> np.ndarray:
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return 1 / (len(sizes) * sizes[group])
