"""Detect and remove per-trial offsets and evoked responses, which cause false edges."""

import numpy as np

from kernwerk_plugins.granger._data.panel import Panel, means_by
from kernwerk_plugins.granger._messages import Messages

# The significance level of the tests for offsets and for an evoked response.
_TRIAL_LEVEL = 0.01
# The least F ratio that counts as drift: that of AR(0.9) over 50 steps.
_SLOW_SERIES_RATIO = 2.0
# A level that does not fade by e to this power within a trial is as good as an offset.
_FORGETTING = 2.0


def remove_trial_effects(
    panel: Panel, offsets: int | str, evoked: int | str, messages: Messages
) -> tuple[np.ndarray, bool, bool]:
    """The values of a standardised panel, and whether offsets and an evoked response were removed."""
    values = panel.values
    shared = np.bincount(panel.time_index)[panel.time_index]
    several = panel.trials > 1
    if evoked == "auto":
        evoked = several and _has_evoked_response(values[:, panel.series], panel, shared)
    if evoked and several:
        # Subtract each trial's mean first, or the response would jump where a short trial ends.
        response = means_by(values - means_by(values, panel.trial), panel.time_index)
        values = values - np.where(shared[:, None] > 1, response, 0)
        messages.note("A response that the trials share was removed. remove_evoked=false keeps it.")
    if offsets == "auto":
        offsets = several and _has_offsets(values[:, panel.series], panel)
    if offsets and several:
        values = values - means_by(values, panel.trial)
        messages.note("Each trial's own offset was removed. remove_offsets=false keeps it.")
    return values, bool(offsets) and several, bool(evoked) and several


def _has_evoked_response(values: np.ndarray, panel: Panel, shared: np.ndarray) -> bool:
    """An analysis of variance over time, with fewer degrees of freedom for autocorrelated series."""
    values = np.where(shared[:, None] > 1, values - means_by(values, panel.trial), np.nan)
    times, rows = len(np.unique(panel.time_index[shared > 1])), (shared > 1).sum()
    if times < 3:
        return False
    rest = np.nan_to_num(values - means_by(values, panel.time_index))
    within = np.square(rest).sum(0)
    inflation = np.ones_like(within)
    for lag in range(1, min(times // 3, 50) + 1):
        pairs = np.flatnonzero(panel.run_length >= lag)
        inflation += 2 * np.square((rest[pairs] * rest[pairs - lag]).sum(0) / np.maximum(within, 1e-12))
    between = np.nansum(np.square(values), 0) - within
    return _f_test(between, within, times - 1, rows - times - panel.trials + 1, inflation)


def _has_offsets(values: np.ndarray, panel: Panel) -> bool:
    """Whether trials differ from each other far more than the thirds of one trial do."""
    lengths = np.bincount(panel.trial)
    position = np.arange(len(values)) - (lengths.cumsum() - lengths)[panel.trial]
    third = 3 * panel.trial + 3 * position // lengths[panel.trial]
    means = means_by(values, panel.trial)
    between, within = (
        np.square(means - means.mean(0)).sum(0),
        np.square(means_by(values, third) - means).sum(0),
    )
    ratios = np.maximum(_drift_ratios(values, panel, int(np.median(lengths))), _SLOW_SERIES_RATIO)
    return _f_test(between / ratios, within, panel.trials - 1, len(np.unique(third)) - panel.trials)


def _drift_ratios(values: np.ndarray, panel: Panel, length: int) -> np.ndarray:
    """For each channel, the F ratio of an AR(1) series that forgets as slowly, and has no offsets.

    Its slope is the ratio of the second autocovariance to the first, which measurement noise leaves alone.
    """
    rows = panel.rows(2)
    now, last, second = (values[rows - lag] - np.nanmean(values, 0) for lag in range(3))
    # Covariances from squared differences do not depend on the ends of the trials.
    first_loss, second_loss = np.square(now - last).sum(0) / 2, np.square(now - second).sum(0) / 2
    covariances = np.maximum(np.square(last).sum(0) - first_loss, 1e-12)
    slopes = (1 - (second_loss - first_loss) / covariances).clip(0, np.exp(-_FORGETTING / length))

    def variance(steps: int) -> np.ndarray:
        """Of the mean of so many steps, times their number. The noise is white."""
        lags = np.arange(1, steps)[:, None]
        return np.square(last).sum(0) + 2 * covariances * ((1 - lags / steps) * slopes ** (lags - 1)).sum(0)

    whole, third = variance(length), variance(max(length // 3, 1))
    return 2 * whole / np.maximum(length / max(length // 3, 1) * third - whole, 1e-12)


def _f_test(
    between: np.ndarray,
    within: np.ndarray,
    between_df: int,
    within_df: int,
    inflation: np.ndarray | float = 1.0,
) -> bool:
    """Whether the F ratio is significantly above 1, in any one channel or pooled over all."""
    from scipy.special import fdtrc

    varies = between + within > 1e-9
    if within_df < 1 or not varies.any():
        return False
    ratios = (between / between_df / (np.maximum(within, 1e-12) / within_df))[varies]
    shares = (np.ones(len(between)) / inflation)[varies]
    each = fdtrc(between_df * shares, within_df * shares, np.maximum(ratios, 0))
    pooled = between[varies].sum() / between_df / (max(within[varies].sum(), 1e-12) / within_df)
    together = fdtrc(between_df * shares.sum(), within_df * shares.sum(), max(pooled, 0))
    return bool(min(each.min() * len(each), together) < _TRIAL_LEVEL)
