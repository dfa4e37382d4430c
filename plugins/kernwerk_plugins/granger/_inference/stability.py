"""How often an edge is selected again in a window of half the rows."""

from collections.abc import Callable

import numpy as np

from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.granger._inference.regression import Regression
from kernwerk_plugins.granger._inference.significance import significance


def stability(
    design: Design, windows: int, with_products: bool, fdr: float, on_progress: Callable[[str], None]
) -> np.ndarray | None:
    """(causes, effects), or None if half the rows are too few for a test.

    The windows start at even distances and wrap round, so each row is in half of them. They keep the features
    and lags of the whole series.
    """
    rows, shares = design.rows.cpu().numpy(), np.zeros(design.allowed.shape)
    for index in range(windows):
        on_progress(f"window {index + 1} of {windows}")
        window = np.sort(np.roll(rows, -index * len(rows) // windows)[: len(rows) // 2])
        p_values = significance(Regression(design.series.design(design.lags, window), with_products)).p_values
        if p_values is None:
            return None
        shares += q_values(p_values.numpy(), possible_edges(design)) <= fdr
    return shares / windows


def possible_edges(design: Design) -> np.ndarray:
    return design.allowed.cpu().numpy() & ~np.eye(design.nodes, dtype=bool)


def q_values(p_values: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's, among the tested entries. The others get 1."""
    from scipy.stats import false_discovery_control

    found = np.ones(p_values.shape)
    found[tested] = false_discovery_control(p_values[tested])
    return found
