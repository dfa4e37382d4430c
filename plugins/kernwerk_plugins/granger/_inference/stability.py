"""How often an edge is selected again in a window of half the rows."""

from collections.abc import Callable

import numpy as np

from kernwerk_plugins.granger._data.design import Design, possible_edges
from kernwerk_plugins.granger._inference.regression import Regression
from kernwerk_plugins.granger._inference.significance import edge_tests
from kernwerk_plugins.granger._messages import Messages


def edge_stability(
    design: Design,
    windows: int,
    with_products: bool,
    fdr: float,
    progress: Callable[[str], None],
    messages: Messages,
) -> np.ndarray:
    """(causes, effects): the share of the windows, each of half the rows, in which an edge is significant.

    The windows start at even distances and wrap round, so each row is in half of them. They keep the features
    and lags of the whole series.
    """
    rows, shares = design.rows.cpu().numpy(), np.zeros(design.allowed.shape)
    for index in range(windows):
        progress(f"window {index + 1} of {windows}")
        window = np.sort(np.roll(rows, -index * len(rows) // windows)[: len(rows) // 2])
        p_values = edge_tests(Regression(design.series.design(design.lags, window), with_products)).p_values
        if p_values is None:
            messages.warn("Half the rows are too few for a test, so the edges have no stability.")
            return np.full(shares.shape, np.nan)
        shares += q_values(p_values.numpy(), possible_edges(design)) <= fdr
    return shares / windows


def q_values(p_values: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's, among the tested entries. The others get 1."""
    from scipy.stats import false_discovery_control

    found = np.ones(p_values.shape)
    found[tested] = false_discovery_control(p_values[tested])
    return found
