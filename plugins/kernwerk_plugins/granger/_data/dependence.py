"""Finds columns that are linear combinations of others. The test could credit none of them with an effect."""

from itertools import compress

import numpy as np

from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._messages import Messages, format_names

# The variance that a combination of standardised columns may have, which allows for a total that was rounded.
_COLLINEAR_TOLERANCE = 1e-4
# A column with less weight than this share of the largest is in a combination only by rounding.
_MIN_WEIGHT = 0.02


def redundant_channels(panel: Panel, is_cause: np.ndarray, messages: Messages) -> list[int]:
    """One channel of each combination that spans several nodes: that of most weight, as a total has.

    Only the nodes that may be causes count. Differences are compared, because series that merely share a
    trend would pass for dependent.
    """
    steps = panel.differences(panel.values[:, panel.series])[panel.rows(1)]
    channels = np.unique(np.concatenate([*compress(panel.nodes.values(), is_cause)]))
    channels = channels[(steps.std(0) > 1e-9 * np.abs(steps).max(0))[channels]]
    if not len(channels):
        return []
    steps = (steps - steps.mean(0))[:, channels]
    steps /= np.linalg.norm(steps, axis=0)
    correlations = steps.T @ steps
    if len(steps) >= 1.5 * len(channels) + 10:
        sizes, vectors = np.linalg.eigh(correlations)
        combinations = _row_reduce(vectors[:, sizes < _COLLINEAR_TOLERANCE].T)
    else:  # With few rows every column is a combination of the others, and only duplicates can be told.
        first = (np.abs(correlations) > 1 - _COLLINEAR_TOLERANCE / 100).argmax(0)
        combinations = {j: [int(i)] for j, i in enumerate(first) if i != j}
    redundant, texts = [], []
    for channel, others in combinations.items():
        members = {*channels[[channel, *others]].tolist()}
        if not any(members <= {*own} for own in panel.nodes.values()):
            redundant.append(int(channels[channel]))
            sources = format_names([panel.channels[i] for i in channels[others]])
            texts.append(f"{panel.channels[redundant[-1]]!r} (of {sources})")
    if texts:
        messages.warn(
            "These columns are linear combinations of others, so their effects cannot be told apart: "
            f"{format_names(texts, quoted=False)}. They are not tested as causes; to test one, drop another."
        )
    return redundant


def _row_reduce(vectors: np.ndarray) -> dict[int, list[int]]:
    """By Gauss-Jordan elimination, each redundant column and the columns that it is made of."""
    vectors, pivots = vectors.copy(), []
    for index, vector in enumerate(vectors):
        # Of equal weights, the later column goes.
        weights = np.abs(vector)
        pivot = int(np.flatnonzero(weights > 0.99 * weights.max())[-1])
        pivots.append(pivot)
        others = np.arange(len(vectors)) != index
        vectors[others] -= np.outer(vectors[others, pivot] / vector[pivot], vector)
    return {
        pivot: [int(i) for i in np.flatnonzero(weights > _MIN_WEIGHT * weights[pivot]) if i != pivot]
        for pivot, weights in sorted(zip(pivots, np.abs(vectors), strict=True), key=lambda pair: pair[0])
    }
