"""Tells from the order of the rows whether they are independent, clustered, a series or a random walk."""

import math
from typing import NamedTuple

import numpy as np
import torch

from kernwerk import KernwerkError, as_plain
from kernwerk_plugins.hsic._independence.sides import MIN_TEST_ROWS, Side, ranks_of

# Bounds on the cost: later rows are not read, and wider sides are projected at random.
_MAX_ROWS, _MAX_COLUMNS = 50_000, 32
# Σ zₓ·zᵧ / n is about how far autocorrelation moves the statistic, in the null's standard deviations.
_HARMLESS = 0.03
# Fewer rows cannot tell a walk from noise.
_MIN_WALK_ROWS = 10
# With fewer rows than this, it is enough that both sides' first autocorrelations have such a z-value.
_SHORT_ROWS, _SHORT_Z = 30, 1.65
# Dickey and Fuller's n(1 − ρ) is below this for 94% of random walks.
_UNIT_ROOT = 17
# In a stationary series, the two slowest cosines hold an eighth of the power of so many. In five walks of
# six they hold over a third.
_COSINES = 16
# The change from one gap to the next, over the gap: 1 in a sorted sample.
_UNEVEN = 0.7
# The highest degree of a curve through sorted rows.
_MAX_DEGREE = 24
# A share of the variance that only rounding leaves unexplained.
_EXACT_FIT = 1e-12
# A walk needs one round of differences, and a walk's running total two.
_MAX_DIFFERENCES = 2
# Consecutive steps of noise have the correlation −0.5, and those of a walk 0. Noise must be nearer the first,
# and so many standard errors from the second.
_NOISY_STEPS, _NOISY_Z = -0.25, 4


class Sample(NamedTuple):
    """Rows that one null distribution suits."""

    x: Side
    y: Side
    is_series: bool = False
    #: How often the columns that wander were replaced by their steps.
    differences: int = 0


def arrange_rows(x: Side, y: Side, time_series: bool | None, has_kernel: bool) -> tuple[list[Sample], int]:
    """The samples to test, and the number of clusters.

    Clusters give a sample between them, or all rows if they are too few for that, and then one within them.
    """
    if time_series and not has_kernel:
        return [_make_stationary(Sample(x, y, True), has_kernel, always_shift=True)], 0
    if time_series is not None:
        return [Sample(x, y, time_series)], 0
    if not are_series(x, y):
        return [Sample(x, y)], 0

    from kernwerk_plugins.hsic._independence.clusters import find_clusters  # Numba is slow to import.

    starts = find_clusters(_rank_columns(x), _rank_columns(y))
    # A few short runs are what a short walk looks like.
    if starts is None or len(x.codes) / _MIN_WALK_ROWS < len(starts) < MIN_TEST_ROWS:
        return [_make_stationary(Sample(x, y, True), has_kernel)], 0
    if len(starts) < MIN_TEST_ROWS:
        samples = [Sample(x, y)]
    else:
        between = _between_clusters(x, starts, has_kernel), _between_clusters(y, starts, has_kernel)
        samples = [_make_stationary(Sample(*between, are_series(*between)), has_kernel)]
    if not has_kernel:  # A given kernel was chosen for the values, and not for their differences.
        within = _within_clusters(x, starts), _within_clusters(y, starts)
        if all(
            len(side.codes) >= MIN_TEST_ROWS and (side.amounts.any() or side.codes.size) for side in within
        ):
            samples.append(_make_stationary(Sample(*within, are_series(*within)), has_kernel))
    return samples, len(starts)


def _make_stationary(sample: Sample, has_kernel: bool, always_shift: bool = False) -> Sample:
    """Take differences for as long as both sides of a series wander."""
    while sample.is_series and sample.differences < _MAX_DIFFERENCES:
        steps = _take_differences(sample.x, sample.y)
        if steps is None:
            break
        if has_kernel:  # It was chosen for the levels.
            raise KernwerkError(
                "x and y wander like random walks, which look dependent by chance. Give their differences, "
                "or leave out the kernels so that the test can take differences itself. If they are "
                "stationary, set time_series=True."
            )
        sample = Sample(*steps, always_shift or are_series(*steps), sample.differences + 1)
    return sample


def _between_clusters(side: Side, starts: np.ndarray, has_kernel: bool) -> Side:
    """One row for each cluster: its mean amounts, and its middle row's codes. A kernel may take no means."""
    sizes = np.diff(starts, append=len(side.codes))
    middles = starts + sizes // 2
    if has_kernel:
        return Side(side.amounts[middles], side.codes[middles])
    means = torch.stack([run.mean(0) for run in side.amounts.split(sizes.tolist())])
    return Side(means, side.codes[middles])


def _within_clusters(side: Side, starts: np.ndarray) -> Side:
    """The differences of the amounts in disjoint pairs of neighbours, from which a cluster's level drops."""
    rows = np.arange(len(side.codes))
    seconds = rows[(rows - starts[starts.searchsorted(rows, "right") - 1]) % 2 == 1]
    # Codes have no differences, so both count, in the columns that change within clusters.
    codes = side.codes[:, 10 * (side.codes[seconds] != side.codes[seconds - 1]).sum(0) > len(seconds)]
    return Side(
        side.amounts[seconds] - side.amounts[seconds - 1], np.hstack([codes[seconds], codes[seconds - 1]])
    )


def are_series(x: Side, y: Side) -> bool:
    """Whether both sides are autocorrelated at the same lags. One side of independent rows would do."""
    return _share_autocorrelation([_scores(x), _scores(y)]) and not _are_sorted(x, y)


def residuals_are_series(x: Side, y: Side, *residuals: torch.Tensor) -> bool:
    """The same for each side's bounded (n, r) residuals. Their ranks and sizes may follow the regressors."""
    scores = [_normalised(each[:_MAX_ROWS].T[None].numpy()) for each in residuals]
    # A false alarm refuses the test, where elsewhere it only changes the null. So it needs more evidence.
    return _share_autocorrelation(scores, errors=3) and not _are_sorted(x, y)


def _are_sorted(x: Side, y: Side) -> bool:
    return _is_sorted_by(x, y) or _is_sorted_by(y, x)


def _share_autocorrelation(scores: list[np.ndarray], errors: int = 2) -> bool:
    n = scores[0].shape[2]
    # Each side's autocorrelations as z-values, (kinds of score, lags); and sums of them up to these lags.
    z_x, z_y = map(_autocorrelations, scores)
    # A short walk never passes the strict bounds below. Its steps still show a strong dependence.
    if _MIN_WALK_ROWS <= n < _SHORT_ROWS and min(z_x[0, 0], z_y[0, 0]) > _SHORT_Z:
        return True
    lags = 2 ** np.arange(z_x.shape[1].bit_length())
    shared, own_x, own_y = (
        (a * b).cumsum(-1)[..., lags - 1] for a, b in ((z_x[:, None], z_y), (z_x, z_x), (z_y, z_y))
    )
    # Sides that depend on each other share their chance autocorrelations too, up to a χ² with 10⁻⁴ above.
    likeness = np.square(scores[0][:, None] @ scores[1].transpose(0, 2, 1)).sum((2, 3))
    chance = 5 * np.sqrt(lags) + likeness[..., None] * (lags + 10)
    # So many standard errors, if the weaker side were independent rows.
    one_sided = errors * np.sqrt(np.maximum(own_x[:, None], own_y))
    return bool((shared > np.maximum(np.maximum(chance, one_sided), _HARMLESS * n)).any())


def _scores(side: Side) -> np.ndarray:
    """(2, columns, n): ranks, and their sizes, which show volatility."""
    ranks = _rank_columns(Side(side.amounts[:_MAX_ROWS], side.codes[:_MAX_ROWS])).T
    return _normalised(np.stack([ranks, np.abs(ranks) - np.abs(ranks).mean(1, keepdims=True)]))


def _normalised(scores: np.ndarray) -> np.ndarray:
    """Scale each kind of score S, (columns, n), to |SSᵀ| = 1."""
    sizes = np.square(scores @ scores.transpose(0, 2, 1)).sum((1, 2), keepdims=True) ** 0.25
    return scores / np.where(sizes > 0, sizes, 1)


def _rank_columns(side: Side) -> np.ndarray:
    """A side as at most 32 columns of centred ranks."""
    random, amounts = np.random.default_rng(0), as_plain(side.amounts)
    # Codes have no order, so each category stands for a random point.
    points = [random.random((column.max() + 1, 3))[column] for column in side.codes.T]
    values = np.hstack([amounts, *points]) if points else amounts
    if values.shape[1] > _MAX_COLUMNS:
        spreads = values.std(0, dtype=float)
        directions = random.normal(size=(len(spreads), _MAX_COLUMNS))
        values = values @ (directions / np.where(spreads > 0, spreads, np.inf)[:, None])
    return ranks_of(values)


def _autocorrelations(scores: np.ndarray) -> np.ndarray:
    """Summed over the columns, at lags up to n/4. They are standard normal for independent rows."""
    n, lags = scores.shape[2], scores.shape[2] // 4
    size = 1 << (n + lags).bit_length()
    spectra = torch.view_as_real(torch.fft.rfft(torch.from_numpy(scores).float(), size))
    sums = torch.fft.irfft(spectra.square_().sum(1).sum(-1), size)[:, 1 : lags + 1].numpy()
    # Centring leaves each product a small negative mean, which adds up over many columns.
    bias = np.square(scores).sum((1, 2))[:, None] * (1 - np.arange(1, lags + 1) / n) / (n - 1)
    return (sums + bias) * math.sqrt(n)


def _is_sorted_by(side: Side, other: Side) -> bool:
    """Independent rows that are sorted by a column look like series, but are noise around smooth curves."""
    own, others = (np.hstack([as_plain(each.amounts.double()), each.codes]) for each in (side, other))
    for place, key in enumerate(own.T):
        steps = np.diff(key)
        if (steps >= 0).all() == (steps <= 0).all():
            continue
        # A column that is sorted alongside, as a function of the key is, is judged like any other.
        values = np.hstack([np.delete(own, place, 1), others])
        if _is_grid(key):
            return not _are_walks(values).any()
        # The gaps in a sorted sample vary wildly. The steps of a growing series are alike.
        if np.abs(np.diff(steps)).mean() > _UNEVEN * np.abs(steps).mean():
            return _are_curves(values, key)
    return False


def _is_grid(key: np.ndarray) -> bool:
    """Even on a linear or a logarithmic scale."""
    steps = (np.diff(each) for each in ([key, np.log(key)] if key.min() > 0 else [key]))
    return any(each.std() < 0.01 * abs(each.mean()) for each in steps)


def _bends(values: np.ndarray, span: int) -> np.ndarray:
    """The mean size of the second differences. In a walk it grows with the root of the span."""
    return np.abs(values[2 * span :] - 2 * values[span:-span] + values[: -2 * span]).mean(0)


def _noise_limit(values: np.ndarray) -> float:
    """What chance allows the ratio of two spans' bends, in any column of noise."""
    return 1 + (3 + math.log(values.shape[1]) / 2) / math.sqrt(len(values))


def _are_walks(values: np.ndarray) -> np.ndarray:
    # The ratio is 1 for noise, √2 for a walk, 2 for steps and 4 for a smooth curve.
    near, far = _bends(values, 1), _bends(values, 2)
    is_rounding = near < 1e-6 * np.abs(values).max(0)
    return (_noise_limit(values) * near < far) & (far < 1.75 * near) & ~is_rounding


def _are_curves(values: np.ndarray, key: np.ndarray) -> bool:
    """Whether polynomials in the key, or in its ranks, explain the columns as well as their own past does."""
    n = len(key)
    # A column that seldom changes is a step function of the key, which no polynomial fits.
    values = values[:, np.count_nonzero(np.diff(values, axis=0), axis=0) > n / 10]
    as_series = 0.0
    for column in values.T:
        past = np.stack([np.ones(n - 2), column[1:-1], column[:-2]], 1)
        steps = np.diff(column)
        as_walk = -n * math.log(max(steps.var() / column.var(), _EXACT_FIT)) / 2
        if (steps >= 0).all() or (steps <= 0).all():  # A running total also foretells each step's sign.
            as_walk += n * math.log(2)
        as_series += max(_best_fit(past, column[2:, None]).item(), as_walk)
    as_curves = []
    for points in (key, ranks_of(key[:, None])[:, 0]):
        points = np.interp(points[2:], (points.min(), points.max()), (-1, 1))
        degree = min(n // 4, len(np.unique(points)) - 1, _MAX_DEGREE)
        as_curves.append(_best_fit(np.polynomial.chebyshev.chebvander(points, degree), values[2:]))
    # Noise fits neither, and is independent rows. Where a series fits well, a curve must fit clearly better.
    return bool(np.maximum(*as_curves).sum() > as_series - 1 + min(as_series / 4, 4))


def _best_fit(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each column, the log evidence of its regression on the best number of leading terms."""
    n, values = len(values), values - values.mean(0)
    explained = np.square(np.linalg.qr(design)[0].T @ values).cumsum(0)
    shares = np.maximum(1 - explained / np.maximum(np.square(values).sum(0), 1e-300), _EXACT_FIT)
    terms = np.arange(design.shape[1])[:, None]
    return (-(n - terms) * np.log(shares) - terms * math.log(n)).max(0) / 2


def _take_differences(x: Side, y: Side) -> tuple[Side, Side] | None:
    """Both sides with steps in place of the columns that wander, or None if either has no such column."""
    if len(x.codes) < _MIN_WALK_ROWS:
        return None
    values = [as_plain(side.amounts.double()) for side in (x, y)]
    wandering = [*map(_wander, values)]
    if not all(each.any() for each in wandering):
        return None
    sides = []
    for side, own, columns in zip((x, y), values, wandering, strict=True):
        steps = own[1:].copy()
        steps[:, columns] = np.stack([*map(_steps, own.T[columns])], 1)
        sides.append(Side(torch.from_numpy(steps).to(side.amounts.device), side.codes[1:]))
    return sides[0], sides[1]


def may_be_sorted(x: Side, y: Side) -> bool:
    """Whether what wanders is noise around slow levels, as in a table that is sorted by some other column."""
    correlations = []
    for side in (x, y):
        values = as_plain(side.amounts.double())
        steps = ranks_of(np.diff(values[:, _wander(values)], axis=0))
        correlations.append((steps[1:] * steps[:-1]).sum() / np.square(steps).sum())
    z = np.mean(correlations) * math.sqrt(2 * len(x.codes))
    return bool(max(correlations) < _NOISY_STEPS and z < -_NOISY_Z)


def _wander(values: np.ndarray) -> np.ndarray:
    """Which columns are random walks or trends, perhaps under noise. A clock has no steps to test."""
    from scipy.fft import dct

    ranks, steps = ranks_of(values), np.diff(values, axis=0)
    variation, roughness = np.square(ranks).sum(0), np.square(np.diff(ranks, axis=0)).sum(0)
    power = np.square(dct(ranks, axis=0)[1 : _COSINES + 1])
    wanders = (len(ranks) * roughness < 2 * _UNIT_ROOT * variation) | (3 * power[:2].sum(0) > power.sum(0))
    return wanders & (steps.std(0) > 0.01 * np.abs(steps.mean(0)))


def _steps(column: np.ndarray) -> np.ndarray:
    """Those of the logarithm, if their size depends less on the level, as for prices."""
    if column.min() <= 0:
        return np.diff(column)
    choices = np.diff([column, np.log(column)])
    sizes = ranks_of(np.abs(choices - np.median(choices, 1, keepdims=True)).T)
    return choices[np.abs(ranks_of(column[:-1, None]).T @ sizes).argmin()]
