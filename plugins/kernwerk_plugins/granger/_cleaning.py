"""Take out of the series what would make false edges or hide true ones.

That is outliers, columns that are linear combinations of others, and the offsets and the evoked response of
trials. Seasons and trends have a module of their own.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch

from kernwerk import KernwerkError, Scaler
from kernwerk.utils import as_list
from kernwerk_plugins.granger._messages import Messages, format_names
from kernwerk_plugins.granger._panel import Panel, means_by, normal_scores
from kernwerk_plugins.granger._seasons import (
    TimeTerm,
    centred_columns,
    find_terms,
    harmonics,
    note_terms,
    subtract_terms,
    term_columns,
)

# A period that the user gives gets all its harmonics up to this many, and one for every 20 rows at most.
_MAX_HARMONICS, _ROWS_PER_HARMONIC = 12, 20

# An outlier lies so many widths of the middle 90% outside it: 8.2 standard deviations, if normal.
_FENCE = 2.0
# A column with more has spikes by nature, and they are its signal. Fewer hardly make an edge significant.
_MAX_OUTLIERS = 12
# Of all rows. Each row with an outlier also costs those that have it as a lag.
_MAX_OUTLIER_SHARE = 0.05
# Outliers are events if another series answers so many of them, at one delay of up to so many steps, at this
# level. Outliers no further apart than the gap are one event.
_MIN_EVENTS, _EVENT_REACH, _EVENT_LEVEL, _EVENT_GAP = 3, 8, 0.01, 3

# A series is differenced if Dickey and Fuller's n(1 − ρ) is as low as in half of all random walks, and its
# steps are this persistent.
_UNIT_ROOT, _PERSISTENT_STEPS, _MAX_DIFFERENCES = 5, 0.7, 2
_MIN_INTEGRATED_ROWS = 20
# The correlation from which one series counts as following another's level.
_FOLLOWING = 0.5

# The variance that a combination of standardised columns may have, which allows for a total that was rounded.
_COLLINEAR_TOLERANCE = 1e-4
# A column with less weight than this share of the largest is in a combination only by rounding.
_MIN_WEIGHT = 0.02

# The significance level of the tests for offsets and for an evoked response.
_TRIAL_LEVEL = 0.01
# The least F ratio that counts as drift: that of AR(0.9) over 50 steps.
_SLOW_SERIES_RATIO = 2.0
# A level that does not fade by e to this power within a trial is as good as an offset.
_FORGETTING = 2.0


@dataclass(frozen=True)
class CleanedPanel:
    #: Standardised, with outliers as missing values.
    panel: Panel
    #: For each channel, what turns a standardised value back into the data's units.
    means: np.ndarray
    scales: np.ndarray
    offsets_removed: bool
    evoked_removed: bool
    terms: list[TimeTerm]
    #: The channels that are no causes, because they are combinations of others.
    redundant: list[int]

    @property
    def inputs(self) -> dict[str, list[int]]:
        """Each node's channels that are not redundant."""
        return {name: [c for c in own if c not in self.redundant] for name, own in self.panel.nodes.items()}

    @cached_property
    def term_columns(self) -> np.ndarray:
        return term_columns(self.terms, self.panel)

    @property
    def leverage(self) -> np.ndarray:
        """For each row, the fraction of its noise that was removed with the evoked response."""
        shared = np.bincount(self.panel.time_index)[self.panel.time_index]
        return np.where(shared > 1, 1 / shared, 0) * self.evoked_removed


def clean(
    panel: Panel,
    allowed: np.ndarray,
    messages: Messages,
    *,
    remove_outliers: int | str,
    remove_offsets: int | str,
    remove_evoked: int | str,
    seasons: Any,
    trends: int | str,
) -> CleanedPanel:
    """Deal with outliers, collinear columns, trial effects, and seasons and trends, in that order.

    `allowed` is from `allowed_edges`, and the settings are those of `granger`.
    """
    given_seasons = _given_seasons(seasons, len(panel.values))
    panel = _mask_outliers(panel, bool(remove_outliers), messages)
    values, means, scales = _standardise(panel.values)
    panel = replace(panel, values=values)
    redundant = _redundant_channels(panel, allowed.sum(1) > 1, messages)
    values, offsets_removed, evoked_removed = _remove_trial_effects(
        panel, remove_offsets, remove_evoked, messages
    )
    panel = replace(panel, values=values)

    # An evoked response holds every function of time that the trials share, whether it is removed or kept.
    terms = []
    if not (evoked_removed and np.array_equal(panel.step, panel.trial_step)):
        may_search = bool(remove_evoked) or panel.trials == 1
        find_seasons, find_trends = may_search and seasons in ("auto", True), may_search and bool(trends)
        terms = find_terms(panel, given_seasons, find_seasons, find_trends, offsets_removed)
    if terms:
        values = values.copy()
        x, series = centred_columns(terms, panel, offsets_removed), panel.series
        values[:, series], has_term = subtract_terms(values[:, series], terms, x, panel, selective=True)
        note_terms(terms, has_term, panel, messages)

    # What is left of a series that was all offset, response or season is rounding, and must not be scaled up.
    values, _, remaining_scales = _standardise(np.where(np.nanstd(values, 0) > 1e-7, values, 0 * values))
    panel = replace(panel, values=values)
    return CleanedPanel(
        panel, means, scales * remaining_scales, offsets_removed, evoked_removed, terms, redundant
    )


def difference_integrated(panel: Panel, messages: Messages) -> tuple[Panel, dict[str, int]]:
    """Replace series by their steps for as long as those wander too. Also return how often, by name.

    A plain random walk stays. The test copes with it, and its level may be what acts.
    """
    counts = Counter[str]()
    for _ in range(_MAX_DIFFERENCES):
        channels = _integrated_channels(panel)
        if not len(channels):
            break
        values = panel.values.copy()
        values[:, channels] = panel.differences(values[:, channels])
        panel = replace(panel, values=values).without_starts(1)
        counts.update(panel.channels[channel] for channel in channels)
    if counts:
        names = [repr(name) + (" (twice)" if count > 1 else "") for name, count in counts.items()]
        messages.note(
            f"Smooth drifts make false edges, so differences were taken of {format_names(names, False)}. "
            "All results are about those differences. trends=false turns that off."
        )
    return panel, dict(counts)


def _integrated_channels(panel: Panel) -> np.ndarray:
    values, rows = panel.values[:, panel.series], panel.rows(2)
    if len(rows) < _MIN_INTEGRATED_ROWS:
        return np.empty(0, int)
    level_variance, level_loss = _memory(values, panel)
    step_variance, step_loss = _memory(panel.differences(values), panel)
    # A clock's steps are constant.
    wanders = (level_loss * len(rows) / panel.trials < _UNIT_ROOT) & (step_variance > 1e-12 * level_variance)
    is_integrated = wanders & (step_loss < 1 - _PERSISTENT_STEPS)
    if wanders.sum() < 2:  # It takes two to look related by chance.
        return np.empty(0, int)
    # A series that follows such a level would seem to drive its steps, so it is differenced too.
    levels = (values - means_by(values, panel.trial))[rows] / np.sqrt(np.maximum(level_variance, 1e-300))
    follows = (np.abs(levels.T @ levels[:, is_integrated]) > _FOLLOWING * len(rows)).any(1)
    return np.flatnonzero(follows & (step_variance > 1e-12 * level_variance))


def _memory(values: np.ndarray, panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """Each column's variance within the trials, and 1 − ρ, from its squared steps."""
    rows = panel.rows(2)
    variance = np.square(values - means_by(values, panel.trial))[rows].mean(0)
    return variance, np.square(values[rows] - values[rows - 1]).mean(0) / np.maximum(2 * variance, 1e-300)


def _given_seasons(seasons: Any, rows: int) -> list[TimeTerm]:
    """The harmonics of the periods that the setting gives, if any."""
    periods = [] if isinstance(seasons, str | bool) else as_list(seasons)
    if not all(2 <= period < np.inf for period in periods):
        raise KernwerkError(f"seasons is {seasons}, but must be auto, false, or periods of 2 steps or more.")
    most = max(1, min(_MAX_HARMONICS, rows // _ROWS_PER_HARMONIC))
    return list(dict.fromkeys(term for period in periods for term in harmonics(period, most)))


def _standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the means and the scales. A constant column becomes exactly 0."""
    tensor = torch.tensor(values)
    scaler = Scaler.of(tensor)
    varies = np.nanmax(values, 0) > np.nanmin(values, 0)
    scaled = np.where(varies, scaler.apply(tensor, torch.float64).numpy(), 0 * values)
    return scaled, scaler.mean.numpy(), scaler.scale.numpy()


def _mask_outliers(panel: Panel, remove: bool, messages: Messages) -> Panel:
    """Outliers become missing. Jumps count too, or a spike would hide within the range of a trend."""
    values = panel.values[:, panel.series]
    excess = _excess(values)
    excess = np.maximum(excess, _excess(panel.differences(np.where(excess > 0, np.nan, values))))
    excess *= ~_find_events(panel, excess > 0, messages)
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


def _find_events(panel: Panel, is_far: np.ndarray, messages: Messages) -> np.ndarray:
    """Which of the far cells belong to events that another series repeatedly follows, or announces."""
    from scipy.special import ndtr

    is_event, counts = np.zeros(is_far.shape, bool), is_far.sum(0)
    columns = np.flatnonzero((counts >= _MIN_EVENTS) & (counts <= _MAX_OUTLIERS))
    if not len(columns):
        return is_event
    values = panel.values[:, panel.series]
    # From a median, so that the way back from a spike is no second jump.
    jumps = values - np.median([np.roll(values, lag, 0) for lag in (1, 2, 3)], 0)
    # Ranks, so that one coincidence counts for little.
    sizes = np.nan_to_num(normal_scores(np.abs(jumps - np.nanmedian(jumps, 0))))
    runs, offsets = np.cumsum(panel.run_length == 0), np.arange(-_EVENT_REACH, _EVENT_REACH + 1)
    for column in columns:
        rows = np.flatnonzero(is_far[:, column])
        starts = rows[np.diff(rows, prepend=-np.inf) > _EVENT_GAP]
        near = (starts[:, None] + offsets).clip(0, len(runs) - 1)
        # (offsets, series): Stouffer's sum over the events.
        z = (sizes[near] * (runs[near] == runs[starts, None])[..., None]).sum(0) / np.sqrt(len(starts))
        # A series that jumps in the same row may share a glitch.
        is_other = z[_EVENT_REACH] < z.max(0) - 1
        is_other[column] = False
        if len(starts) >= _MIN_EVENTS and ndtr(-(z * is_other).max()) * z.size < _EVENT_LEVEL:
            is_event[rows, column] = True
    if is_event.any():
        names = format_names([panel.channels[column] for column in np.flatnonzero(is_event.any(0))])
        messages.note(f"The rare large values of {names} were kept, since other series move with them.")
    return is_event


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


def _redundant_channels(panel: Panel, is_cause: np.ndarray, messages: Messages) -> list[int]:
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


def _remove_trial_effects(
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
        messages.note("The mean response that all trials share was removed. remove_evoked=false keeps it.")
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
