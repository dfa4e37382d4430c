"""Finds the few outliers that would outweigh all other rows of a regression."""

from dataclasses import replace

import numpy as np

from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._messages import Messages, format_names

# An outlier lies so many widths of the middle 90% outside it: 8.2 standard deviations, if normal.
_FENCE = 2.0
# A column with more has spikes by nature, and they are its signal. Fewer hardly make an edge significant.
_MAX_OUTLIERS = 12
# Of all rows. Each row with an outlier also costs those that have it as a lag.
_MAX_OUTLIER_SHARE = 0.05


def mask_outliers(panel: Panel, remove: bool, messages: Messages) -> Panel:
    """Outliers become missing. Jumps count too, or a spike would hide within the range of a trend."""
    values = panel.values[:, panel.series]
    excess = _excess(values)
    excess = np.maximum(excess, _excess(panel.differences(np.where(excess > 0, np.nan, values))))
    is_spiky = (excess > 0).sum(0) > _MAX_OUTLIERS
    severity = (excess * ~is_spiky).max(1)
    most = max(3, int(_MAX_OUTLIER_SHARE * len(values)))
    rows = np.argsort(-severity, kind="stable")[: min(most, np.count_nonzero(severity))]
    is_outlier = np.zeros(panel.values.shape, bool)
    is_outlier[rows, panel.series] = (excess * ~is_spiky)[rows] > 0
    if len(rows):
        times = format_names([_row_label(panel, row) for row in rows], quoted=False)
        columns = format_names([panel.channels[channel] for channel in np.flatnonzero(is_outlier.any(0))])
        found = (
            f"{len(rows)} rows have outliers, the largest first" if len(rows) > 1 else "One row has outliers"
        )
        action = (
            "They were left out; remove_outliers=false keeps them."
            if remove
            else "They were kept, and may hide edges."
        )
        messages.warn(f"{found}: {times}, in {columns}. {action}")
    _warn_of_spikes(panel, (excess > 0) & ~is_outlier[:, panel.series], messages)
    return replace(panel, values=np.where(is_outlier, np.nan, panel.values)) if remove else panel


def _excess(values: np.ndarray) -> np.ndarray:
    """How far beyond the fence each value is, in widths. Ties count once, so rare events are no outliers."""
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


def _row_label(panel: Panel, row: int) -> str:
    is_unique = panel.trials == 1 or panel.labels[row].startswith("row ")
    return f"{panel.labels[row]}" + ("" if is_unique else f" in trial {panel.trial_labels[row]}")


def _warn_of_spikes(panel: Panel, spikes: np.ndarray, messages: Messages) -> None:
    values = panel.values[:, panel.series]
    squares = np.nan_to_num(np.square(values - np.nanmedian(values, 0)))
    dominated = np.flatnonzero((squares * spikes).sum(0) > squares.sum(0) / 2)
    if len(dominated):
        messages.warn(
            f"Most of the variance of {format_names([panel.channels[i] for i in dominated])} is in outliers, "
            "too many to leave out. If they are errors, they hide edges: try transform=rank."
        )
