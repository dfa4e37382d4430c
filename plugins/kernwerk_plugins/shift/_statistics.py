"""Means over groups, paired intervals, and dependence between residuals and features."""

from typing import NamedTuple

import numpy as np
import torch

from kernwerk_plugins.hsic import hsic, hsic_test

LEVEL = 0.95
_MIN_BLOCKS, _MAX_BLOCKS = 3, 8
_CORRELATION_TIMES_PER_BLOCK = 10
_MANY_GROUPS, _SETS_OF_GROUPS = 10, 5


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
    groups form one unit, because sites may share their weather. Many groups may be short and alike their
    neighbours, so then sets of groups are tried as units too, and the wider interval holds. The spread over
    seeds is added, with Welch's degrees of freedom.
    """
    weights, differences = _weights(groups), first.mean(0) - second.mean(0)
    value, by_seed = float(differences @ weights), (first @ weights) - (second @ weights)
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, place = np.argsort(group, kind="stable"), np.empty(len(group), dtype=int)
    place[order] = np.concatenate([np.arange(size) for size in sizes])
    centred = differences - (np.bincount(group, differences) / sizes)[group]
    blocks = min(_block_count(centred[order], np.median(sizes)), sizes.max())
    layouts = [np.bincount(place * blocks // sizes[group], weights * centred)]
    if len(sizes) >= _MANY_GROUPS:
        layouts.append(np.bincount(group * _SETS_OF_GROUPS // len(sizes), weights * (differences - value)))
    half_width = max((_half_width(sums, by_seed) for sums in layouts if len(sums) > 1), default=np.inf)
    return Interval(value, value - half_width, value + half_width)


def _block_count(values: np.ndarray, rows: float) -> int:
    """Each should be several times as long as the rows remember each other."""
    autocorrelation = np.clip(values[1:] @ values[:-1] / (values @ values or 1), 0, 0.999)
    return int(
        np.clip(
            rows * (1 - autocorrelation) / (1 + autocorrelation) / _CORRELATION_TIMES_PER_BLOCK,
            _MIN_BLOCKS,
            _MAX_BLOCKS,
        )
    )


def _half_width(sums: np.ndarray, by_seed: np.ndarray) -> float:
    from scipy.stats import t

    parts = [(sums.var(ddof=1) * len(sums), len(sums) - 1)]
    if len(by_seed) > 1:
        parts.append((by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return 0.0
    welch_df = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(t.ppf((1 + LEVEL) / 2, welch_df) * np.sqrt(variance))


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
