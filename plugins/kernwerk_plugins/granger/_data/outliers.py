"""Finds the few wild values that would outweigh all other rows of a regression."""

from dataclasses import replace

import numpy as np

from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._messages import Messages, format_names

# A wild value lies so many widths of the middle 90% outside it: 8.2 standard deviations, if normal.
_FENCE = 2.0
# A column with more has spikes by nature, and they are its signal. Fewer hardly make an edge significant.
_MAX_WILD = 12
# Of all rows. Each wild row also costs those that have it as a lag.
_MAX_SHARE = 0.05


def without_outliers(panel: Panel, remove: bool, messages: Messages) -> Panel:
    """Wild values become missing. Jumps count too, or a spike would hide within the range of a trend."""
    values = panel.values[:, panel.series]
    excess = _excess(values)
    excess = np.maximum(excess, _excess(panel.differences(np.where(excess > 0, np.nan, values))))
    is_spiky = (excess > 0).sum(0) > _MAX_WILD
    wildness = (excess * ~is_spiky).max(1)
    most = max(3, int(_MAX_SHARE * len(values)))
    rows = np.argsort(-wildness, kind="stable")[: min(most, np.count_nonzero(wildness))]
    wild = np.zeros(panel.values.shape, bool)
    wild[rows, panel.series] = (excess * ~is_spiky)[rows] > 0
    if len(rows):
        times = format_names([_label(panel, row) for row in rows], quoted=False)
        columns = format_names([panel.channels[channel] for channel in np.flatnonzero(wild.any(0))])
        fate = (
            "They were left out; remove_outliers=false keeps them."
            if remove
            else "They were kept, and may hide edges."
        )
        found = (
            f"{len(rows)} rows have outliers, the wildest first" if rows[1:].size else "One row has outliers"
        )
        messages.warn(f"{found}: {times}, in {columns}. {fate}")
    _warn_of_spikes(panel, (excess > 0) & ~wild[:, panel.series], messages)
    return replace(panel, values=np.where(wild, np.nan, panel.values)) if remove else panel


def _excess(values: np.ndarray) -> np.ndarray:
    """How far beyond the fence each value is, in widths. Ties count once, so rare events are not wild."""
    excess = np.zeros(values.shape)
    for index, column in enumerate(values.T):
        distinct = np.unique(column[~np.isnan(column)])
        tail = -(-len(distinct) // 20)
        if len(distinct) > 2 * tail + 1:
            low, high = distinct[tail], distinct[-1 - tail]
            # Rounding makes distinct values of equal steps.
            width = max(high - low, 1e-6 * max(abs(low), abs(high)))
            excess[:, index] = np.fmax(np.maximum(low - column, column - high) / width - _FENCE, 0)
    return excess


def _label(panel: Panel, row: int) -> str:
    is_unique = panel.trials == 1 or panel.labels[row].startswith("row ")
    return f"{panel.labels[row]}" + ("" if is_unique else f" in trial {panel.trial_labels[row]}")


def _warn_of_spikes(panel: Panel, spikes: np.ndarray, messages: Messages) -> None:
    values = panel.values[:, panel.series]
    squares = np.nan_to_num(np.square(values - np.nanmedian(values, 0)))
    if len(ruled := np.flatnonzero((squares * spikes).sum(0) > squares.sum(0) / 2)):
        messages.warn(
            f"Most of the variance of {format_names([panel.channels[i] for i in ruled])} is in outliers, too "
            "many to leave out. If they are errors, they hide edges: try transform=rank."
        )
