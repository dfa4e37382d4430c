"""Finds clusters in the order of the rows: runs in which both x and y keep a level, with shared borders.

Such rows are autocorrelated, but shifts are no null for them, since a shift moves the borders apart. Three
models of the ranks compete by their evidence: shared runs, separate runs for each side, and a series.
"""

import math

import numpy as np

from kernwerk_plugins.hsic._backends.cpu.simd import compiled

# The principal components of each side that are modelled.
_COMPONENTS = 3
# The mean lengths of a run that are tried, beside a third of the rows.
_LENGTHS = (4, 16, 64)
# The starts of the current run that the recursion keeps.
_BEAM = 32
# Shared runs may lose by this log Bayes factor: a series that is tested as clusters only loses power.
_ALLOWANCE = 1.0
# A side is plainly a series if runs lose this much log evidence on it for each row.
_MAX_LOSS = 0.25
# The probability below which borders that coincide, or lie on a grid, are no accident.
_CHANCE = 0.003
# The series model's memories: the last row, and moving averages that forget at these rates.
_DECAYS = (0.0, 0.5, 0.8, 0.95)
# The least variance of the noise, in columns of variance 1.
_MIN_NOISE = 1e-3
# The median size of a step in standard normal noise.
_MEDIAN_STEP = 0.954


def find_clusters(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """The first row of each cluster, or None if there are none. `x` and `y` are centred ranks, (n, d)."""
    n, x, y = len(x), _components(x), _components(y)
    # What y shares with x must not count twice as evidence for a border.
    rest = _components(y - x @ (x.T @ y) / n)
    if not (x.size and rest.size):
        return None
    both = np.hstack([x, rest])
    evidence, starts = max([_uneven_runs(both), *_even_runs(both)], key=lambda found: found[0])
    series = _series_evidence(x), _series_evidence(rest)
    if len(starts) < 2 or evidence < sum(series) - _ALLOWANCE:
        return None
    (x_evidence, x_starts), (y_evidence, y_starts) = _uneven_runs(x), _uneven_runs(y)
    # Where two trends nearly agree, the rest is a few spikes, which runs fit well although neither side does.
    if min(x_evidence - series[0], y_evidence - _series_evidence(y)) < -_MAX_LOSS * n:
        return None
    if evidence > max(series[0], x_evidence) + max(series[1], _uneven_runs(rest)[0]) - _ALLOWANCE:
        return starts
    # A side may lack many borders, as where neighbouring subjects have one treatment.
    for own in (x_starts, y_starts):
        if (size := int(np.gcd.reduce(own))) > 1 and float(size) ** (1 - len(own)) < _CHANCE:
            return np.arange(0, n, size)
    return starts if _share_borders(x_starts, y_starts, n) else None


def _share_borders(x_starts: np.ndarray, y_starts: np.ndarray, n: int) -> bool:
    """Whether borders coincide beyond chance."""
    from scipy.special import pdtrc

    shared = np.intersect1d(x_starts[1:], y_starts[1:]).size
    return bool(shared and pdtrc(shared - 1, (len(x_starts) - 1) * (len(y_starts) - 1) / n) < _CHANCE)


def _components(values: np.ndarray) -> np.ndarray:
    """The leading principal components, each with variance 1."""
    left, sizes, _ = np.linalg.svd(values, full_matrices=False)
    return left[:, sizes > 1e-6][:, :_COMPONENTS] * math.sqrt(len(values))


def _series_evidence(values: np.ndarray) -> float:
    """The log-likelihood of a linear prediction from each column's past and a trend, less its optimism."""
    from scipy.signal import lfilter

    n, evidence = len(values), 0.0
    for column in values.T:
        memories = [lfilter([0, 1], [1, -decay], column) for decay in _DECAYS]
        design = np.stack([*memories, np.linspace(-1, 1, n)], 1)
        residuals = column - design @ np.linalg.lstsq(design, column, rcond=None)[0]
        evidence -= n * (math.log(max(residuals.var(), _MIN_NOISE)) + 1) / 2 + design.shape[1] / 2
    return evidence


def _even_runs(values: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """The evidence for runs of each size that divides the rows, as in a balanced panel, and their starts."""
    n, found = len(values), []
    sizes = [size for size in range(2, n // 2 + 1) if n % size == 0]
    for size in sizes:
        runs = values.reshape(-1, size, values.shape[1])
        within = np.maximum(runs.var(1, ddof=1).mean(0), _MIN_NOISE)
        between = np.maximum(size * np.square(runs.mean(1)).mean(0), within)
        likelihood = -((n - len(runs)) * np.log(within) + len(runs) * np.log(between) + n).sum() / 2
        found.append((likelihood - values.shape[1] - math.log(len(sizes)), np.arange(0, n, size)))
    return found


def _uneven_runs(values: np.ndarray) -> tuple[float, np.ndarray]:
    """The evidence for runs that may end at any row, and their likeliest starts."""
    noise = np.square(np.median(np.abs(np.diff(values, axis=0)), 0) / _MEDIAN_STEP)
    # The ranks of tight clusters have uneven noise. Allow for more, since a split cluster would count twice.
    noise = np.clip(noise + np.minimum(noise, 0.1), _MIN_NOISE, 0.9)
    n, values = len(values), np.ascontiguousarray(values)
    trials = [_filter_runs(values, noise, 1 / length) for length in (*_LENGTHS, n / 3) if length <= n / 3]
    evidence, run_starts = max(trials, key=lambda trial: trial[0])
    starts = [n]
    while starts[-1]:
        starts.append(run_starts[starts[-1] - 1])
    return evidence, np.array(starts[:0:-1])


@compiled
def _filter_runs(values: np.ndarray, noise: np.ndarray, hazard: float) -> tuple[float, np.ndarray]:
    """Barry and Hartigan's product partition model: each run has a normal level, and ends with `hazard`.

    Returns the log evidence, and for each row the likeliest start of a run that ends there.
    """
    n, d = values.shape
    starts, weights, sums = np.zeros(_BEAM, np.int64), np.zeros(_BEAM), np.zeros((_BEAM, d))
    evidence, likeliest = 0.0, np.zeros(n, np.int64)
    for row in range(n):
        new = weights.argmin()
        weights *= 1 - hazard
        starts[new], weights[new], sums[new] = row, hazard if row else 1.0, 0.0
        for run in range(_BEAM):
            exponent, variances = 0.0, 1.0
            for column in range(d):
                shrinkage = 1 / (row - starts[run] + noise[column] / (1 - noise[column]))
                variance = noise[column] * (1 + shrinkage)
                exponent += (values[row, column] - shrinkage * sums[run, column]) ** 2 / variance
                variances *= variance
                sums[run, column] += values[row, column]
            weights[run] *= math.exp(-min(exponent, 600.0) / 2) / math.sqrt(variances)
        evidence += math.log(weights.sum())
        weights /= weights.sum()
        likeliest[row] = starts[weights.argmax()]
    return evidence, likeliest
