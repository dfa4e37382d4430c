import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter

from kernwerk import Ranks
from kernwerk_plugins.granger._data.cleaning import clean
from kernwerk_plugins.granger._data.design import Series
from kernwerk_plugins.granger._data.panel import ColumnRoles, read_panel
from kernwerk_plugins.granger._inference.regression import Regression
from kernwerk_plugins.granger._inference.significance import significance
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._settings import Settings
from kernwerk_plugins.kernels import RBF, Linear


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


def p_values(data, lags=1, **settings):
    """(causes, effects), from the steps of `granger` that the test needs, which take a tenth of its time."""
    return significance(Regression(design_of(data, lags, **settings), True)).p_values.numpy()


def design_of(data, lags=1, groups=None, **settings):
    cleaned = clean(
        read_panel(data, ColumnRoles(groups=groups), Messages()), Settings(**settings), Messages()
    )
    allowed, kernels = np.ones((len(cleaned.panel.nodes),) * 2, bool), [Linear(), RBF(median_factor=2.0)]
    return Series.of(cleaned, kernels, allowed, torch.device("cpu"), Ranks()).design(lags)
