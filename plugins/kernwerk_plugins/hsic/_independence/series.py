"""Tells from the order of the rows whether they are independent, a stationary series or a random walk."""

import math

import numpy as np
import torch

from kernwerk import as_plain
from kernwerk_plugins.hsic._independence.sides import Side, ranks_of

# Bounds on the cost: later rows are not read, and wider sides are projected at random.
_MAX_ROWS, _MAX_COLUMNS = 50_000, 32
# Σ zₓ·zᵧ / n is about how far autocorrelation moves the statistic, in the null's standard deviations.
_HARMLESS = 0.03
# Fewer rows cannot tell a walk from noise.
_MIN_WALK_ROWS = 20
# Dickey and Fuller's n(1 − ρ) is below this for 94% of random walks.
_UNIT_ROOT = 17
# In a stationary series, the two slowest cosines hold an eighth of the power of so many. In five walks of
# six they hold over a third.
_COSINES = 16
# The change from one gap to the next, over the gap: 1 in a sorted sample.
_UNEVEN = 0.7
# Over this span, a walk's bends are twice those over one step. Above the ratio, a column may be a walk.
_SPAN, _WALK_RATIO = 4, 1.35
# An exact curve lies this share of a step from the line through its neighbours, or less.
_EXACT = 0.25


def are_series(x: Side, y: Side) -> bool:
    """Whether both sides are autocorrelated at the same lags. One side of independent rows would do."""
    return _share_autocorrelation(x, y) and not (_is_sorted_by(x, y) or _is_sorted_by(y, x))


def _share_autocorrelation(x: Side, y: Side) -> bool:
    scores = [_scores(x), _scores(y)]
    n = scores[0].shape[2]
    # Each side's autocorrelations as z-values, (kinds of score, lags); and sums of them up to these lags.
    z_x, z_y = map(_autocorrelations, scores)
    lags = 2 ** np.arange(z_x.shape[1].bit_length())
    shared, own_x, own_y = (
        (a * b).cumsum(-1)[..., lags - 1] for a, b in ((z_x[:, None], z_y), (z_x, z_x), (z_y, z_y))
    )
    # Sides that depend on each other share their chance autocorrelations too, up to a χ² with 10⁻⁴ above.
    likeness = np.square(scores[0][:, None] @ scores[1].transpose(0, 2, 1)).sum((2, 3))
    chance = 5 * np.sqrt(lags) + likeness[..., None] * (lags + 10)
    # Two standard errors, if the weaker side were independent rows.
    one_sided = 2 * np.sqrt(np.maximum(own_x[:, None], own_y))
    return bool((shared > np.maximum(np.maximum(chance, one_sided), _HARMLESS * n)).any())


def _scores(side: Side) -> np.ndarray:
    """(2, columns, n): ranks, and their sizes, which show volatility. Each kind has |SSᵀ| = 1."""
    random, amounts = np.random.default_rng(0), as_plain(side.amounts[:_MAX_ROWS])
    # Codes have no order, so each category stands for a random point.
    points = [random.random((column.max() + 1, 3))[column] for column in side.codes[:_MAX_ROWS].T]
    values = np.hstack([amounts, *points]) if points else amounts
    if values.shape[1] > _MAX_COLUMNS:
        spreads = values.std(0, dtype=float)
        directions = random.normal(size=(len(spreads), _MAX_COLUMNS))
        values = values @ (directions / np.where(spreads > 0, spreads, np.inf)[:, None])
    ranks = ranks_of(values).T
    scores = np.stack([ranks, np.abs(ranks) - np.abs(ranks).mean(1, keepdims=True)])
    sizes = np.square(scores @ scores.transpose(0, 2, 1)).sum((1, 2), keepdims=True) ** 0.25
    return scores / np.where(sizes > 0, sizes, 1)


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
            return bool(_are_curves(values, key).all())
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


def _are_curves(values: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Which columns show themselves to be functions of the key: under noise, in a few steps, or exactly."""
    near, far = (_off_line(values, key, span) for span in (1, min(_SPAN, (len(key) - 1) // 2)))
    is_noisy = far <= min(_noise_limit(values), _WALK_RATIO) * near
    return is_noisy | (near <= _EXACT * _trimmed_mean(np.abs(np.diff(values, axis=0))))


def _off_line(values: np.ndarray, key: np.ndarray, span: int) -> np.ndarray:
    """How far a row usually lies from the line through the rows that are `span` before and after it."""
    before, own, after = slice(None, -2 * span), slice(span, -span), slice(2 * span, None)
    widths = key[after] - key[before]
    shares = np.divide(key[own] - key[before], widths, out=np.full_like(widths, 0.5), where=widths != 0)
    line = values[before] + shares[:, None] * (values[after] - values[before])
    return _trimmed_mean(np.abs(values[own] - line))


def _trimmed_mean(sizes: np.ndarray) -> np.ndarray:
    """Without the largest fifth, which lie in a sample's sparse tails."""
    return np.sort(sizes, 0)[: len(sizes) - len(sizes) // 5].mean(0)


def differenced(x: Side, y: Side) -> tuple[Side, Side] | None:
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
