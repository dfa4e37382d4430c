"""Series with known Granger graphs."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from kernwerk_plugins.granger import granger


def chain(seed, trials=10, steps=50, tails=False):
    """Four series of (trials, steps): x0 drives x1 linearly, and x1 drives x2 by its square."""
    random = np.random.default_rng(seed)
    shape = (trials, steps + 30, 4)
    x = random.standard_t(4, shape) if tails else random.normal(size=shape)
    for t in range(1, shape[1]):
        x[:, t] += 0.4 * x[:, t - 1]
        x[:, t, 1] += 0.5 * x[:, t - 1, 0]
        x[:, t, 2] += 0.4 * (x[:, t - 1, 1] ** 2 - 1.6)
    return x[:, 30:]


CHAIN = {("x0", "x1"), ("x1", "x2")}


def selected(edges):
    return set(edges.loc[edges["selected"], ["cause", "effect"]].itertuples(index=False, name=None))


def significant(edges):
    return selected(edges.assign(selected=edges["significant"]))


def path(nodes, length, weight, memory=0.5):
    """The weights of a VAR(1), by cause and effect, in which each of the first nodes drives the next."""
    weights = memory * np.eye(nodes)
    weights[range(length - 1), range(1, length)] = weight
    return weights


def var(seed, weights, steps):
    x = np.random.default_rng(seed).normal(size=(steps + 50, len(weights)))
    for t in range(1, len(x)):
        x[t] += x[t - 1] @ weights
    return x[50:]


def noisy_mediator(seed):
    """x0 drives x1 and x1 drives x2, but x1 is measured with noise."""
    x = var(seed, path(4, 3, 0.7), 2500)
    x[:, 1] += np.random.default_rng(seed + 999).normal(size=len(x))
    return x


def best(edges, count):
    return set(edges[["cause", "effect"]].head(count).itertuples(index=False, name=None))


def slow(seed, steps=300, columns=5, memory=0.5):
    """Independent AR(1) series."""
    noise = np.random.default_rng(seed).normal(size=(steps + 50, columns))
    return lfilter([1], [1, -memory], noise, axis=0)[50:]


def pair(steps=300, lag=1, seed=0):
    """A frame of white series, in which a drives b."""
    x = np.random.default_rng(seed).normal(size=(steps, 3))
    x[lag:, 1] += 0.6 * x[:-lag, 0]
    return pd.DataFrame(x, columns=list("abc"))


def quickly(data, **settings):
    """The cheapest analysis, for tests of how the data are read."""
    switches = dict.fromkeys(["seasons", "trends", "remove_offsets", "remove_evoked"], False)
    return granger(data, lags=1, kernels="linear", **switches, **settings)


def assert_same_rows(found, expected):
    """Any other order of the rows, or any other gap between them, would give other p-values."""
    assert found.choices["rows"] == expected.choices["rows"]
    np.testing.assert_allclose(np.sort(found.edges["p_value"]), np.sort(expected.edges["p_value"]), rtol=1e-7)
    np.testing.assert_allclose(np.sort(found.edges["slope"]), np.sort(expected.edges["slope"]), rtol=1e-7)


def least_squares(y, *columns):
    x = np.column_stack([np.ones(len(y)), *columns])
    weights = np.linalg.lstsq(x, y, rcond=None)[0]
    return weights[1:], y - x @ weights
