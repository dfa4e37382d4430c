"""Means over groups, paired intervals, a two-sample test, and dependence between residuals and features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from kernwerk_plugins.hsic import hsic, hsic_test
from kernwerk_plugins.kernels import RBF

#: The conventional confidence level.
LEVEL = 0.95
# Heuristic limits: fewer blocks leave the t interval too wide, and more risk correlated blocks.
_MIN_BLOCKS, _MAX_BLOCKS = 3, 8
# A rule of thumb for block means to be nearly independent.
_CORRELATION_TIMES_PER_BLOCK = 10
# From this many groups on, they are also pooled into sets, each of at least two neighbours.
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
    """The mean of the groups' means, so that each group counts equally."""
    return float(values @ group_weights(groups))


def group_weights(groups: np.ndarray) -> np.ndarray:
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return 1 / (len(sizes) * sizes[group])


def random_effects_mean(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(columns,): what to expect of (rows, columns) values in a new group. They may hold NaN.

    Each group's mean counts by the inverse of its variance, between groups and within. So groups that differ
    by more than chance count alike, and others by their rows. The variances are Cochran's (1954).
    """
    return np.array([_random_effects_mean(v[~np.isnan(v)], groups[~np.isnan(v)]) for v in values.T])


def _random_effects_mean(values: np.ndarray, groups: np.ndarray) -> float:
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return values.sum() / max(len(values), 1)
    means = np.bincount(group, values) / counts
    chance = np.square(values - means[group]).sum() / max(len(values) - len(counts), 1) / counts
    variances = chance + max(means.var(ddof=1) - chance.mean(), 0)
    return float(np.average(means, weights=1 / np.where(variances > 0, variances, 1)))


def paired_interval(
    first: np.ndarray, second: np.ndarray, groups: np.ndarray, is_random: bool = False
) -> Interval:
    """A confidence interval for the mean over groups of first − second, which are (seeds, rows) errors.

    Errors of neighbouring rows are correlated, so the independent units are blocks of consecutive rows. The
    k-th blocks of all groups form one unit, because sites may share their weather. With many groups,
    neighbouring groups may be correlated too, so sets of groups are also tried as units, and the wider
    interval is used. The variance over seeds is added, with Welch's degrees of freedom. If the first
    `is_random` and has one seed, it is taken to vary as the second does.
    """
    weights, differences = group_weights(groups), first.mean(0) - second.mean(0)
    value, by_seed = float(differences @ weights), (first @ weights) - (second @ weights)
    if is_random and len(first) == 1:
        by_seed = by_seed * np.sqrt(1 + len(second))
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    centred = _centre_by_group(differences, group)
    layouts = [np.bincount(_blocks(centred, group), weights * centred)]
    if len(sizes) >= _MANY_GROUPS:
        layouts.append(np.bincount(group * _SETS_OF_GROUPS // len(sizes), weights * (differences - value)))
    seeds = [(by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1)] if len(by_seed) > 1 else []
    by_rows = [(sums.var(ddof=1) * len(sums), len(sums) - 1) for sums in layouts if len(sums) > 1]
    half_width = max((_half_width([part, *seeds], LEVEL) for part in by_rows), default=np.inf)
    return Interval(value, value - half_width, value + half_width)


def jackknife_margins(
    statistics: Callable[..., np.ndarray], samples: Sequence[tuple[np.ndarray, np.ndarray]], level: float
) -> list[float]:
    """Half the width of each statistic's confidence interval, from leaving out blocks of consecutive rows.

    Each sample has (rows, outputs) residuals in time order, and their groups. `statistics` takes a mask of
    the rows to use for each sample.
    """
    every, parts = [np.ones(len(groups), bool) for _, groups in samples], []
    for place, (residuals, groups) in enumerate(samples):
        group, values = np.unique(groups, return_inverse=True)[1], np.nan_to_num(residuals)
        # Either the residuals or their sizes may be what drifts.
        blocks = min(
            (_blocks(_centre_by_group(v.mean(1), group), group) for v in (values, values**2)), key=np.max
        )
        found = [
            statistics(*every[:place], blocks != k, *every[place + 1 :]) for k in range(blocks.max() + 1)
        ]
        parts.append([(each * blocks.max(), blocks.max()) for each in np.var(found, axis=0)])
    return [_half_width(own, level) for own in zip(*parts, strict=True)]


def two_sample_test(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> tuple[float, float]:
    """The maximum mean discrepancy of two samples' kernel features, and a p-value for autocorrelated rows.

    Each sample is a list of (rows, features) stretches in time order. The variance of its mean comes from
    the means of blocks within each stretch. The squared discrepancy over that is taken as F with one degree
    of freedom, which has the heaviest tail that it can have (Székely and Bakirov 2003).
    """
    from scipy.stats import f

    means, parts, pooled = [], [], np.concatenate([*first, *second])
    per_row = pooled.var(0).sum()
    if per_row < 1e-20:
        return 0.0, 1.0
    for sample in (first, second):
        total = sum(map(len, sample))
        means.append(sum(each.sum(0) for each in sample) / total)
        for each in (each - each.mean(0) for each in sample):
            count = min(_block_count(each, len(each)), len(each))
            sums = np.stack([block.sum(0) for block in np.array_split(each, count)]) / total
            by_blocks = np.square(sums).sum() * count / max(count - 1, 1)
            # A few rows can agree by chance, so the variance is at least that of independent ones.
            independent = per_row * len(each) / total**2
            parts.append((by_blocks, count - 1) if by_blocks > independent else (independent, len(pooled)))
    squared, variance = float(np.square(means[0] - means[1]).sum()), sum(part for part, _ in parts)
    return max(squared - variance, 0) ** 0.5, float(f.sf(squared / variance, 1, _welch_degrees(parts)))


def _centre_by_group(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    return values - (np.bincount(group, values) / np.bincount(group))[group]


def _blocks(centred: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each row, the number of its block within its group. The groups are numbered from 0."""
    sizes, order, place = np.bincount(group), np.argsort(group, kind="stable"), np.empty_like(group)
    place[order] = np.concatenate([np.arange(size) for size in sizes])
    return place * min(_block_count(centred[order], np.median(sizes)), sizes.max()) // sizes[group]


def _block_count(values: np.ndarray, rows: float) -> int:
    """Choose blocks that are several times as long as the AR(1) correlation time."""
    autocorrelation = np.clip(np.vdot(values[1:], values[:-1]) / (np.vdot(values, values) or 1), 0, 0.999)
    return int(
        np.clip(
            rows * (1 - autocorrelation) / (1 + autocorrelation) / _CORRELATION_TIMES_PER_BLOCK,
            _MIN_BLOCKS,
            _MAX_BLOCKS,
        )
    )


def _half_width(parts: Sequence[tuple[float, int]], level: float) -> float:
    """From independent variances, each with its degrees of freedom."""
    from scipy.stats import t

    variance = sum(part for part, _ in parts)
    if variance == 0:
        return 0.0
    return float(t.ppf((1 + level) / 2, _welch_degrees(parts)) * np.sqrt(variance))


def _welch_degrees(parts: Sequence[tuple[float, int]]) -> float:
    variance = sum(part for part, _ in parts)
    return 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts if part)


@torch.no_grad()
def dependence(feature: np.ndarray, residuals: np.ndarray) -> tuple[float, float]:
    """HSIC normalised to [0, 1], and a p-value that allows for autocorrelation."""
    x, y = (
        torch.from_numpy((v - v.mean(0)) / np.where(v.std(0) > 0, v.std(0), 1)) for v in (feature, residuals)
    )
    if not (x.any() and y.any()):
        return 0.0, 1.0
    # Given kernels see the values as they are, so the statistic matches the two that normalise it.
    # In evaluation mode, `hsic` compiles nothing for so few rows.
    on_x, on_y = RBF().eval(), RBF().eval()
    test = hsic_test(x, y, on_x, on_y, time_series=True)
    own = hsic(x, x, on_x, on_x).item() * hsic(y, y, on_y, on_y).item()
    return (max(test.statistic, 0) / own**0.5 if own > 0 else 0.0), test.p_value
