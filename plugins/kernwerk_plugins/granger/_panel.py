"""From a table or an array to series in time order, split at gaps and between trials, and transformed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from kernwerk import (
    KernwerkError,
    as_plain,
    as_tensor,
    find_columns,
    group_columns,
    is_categorical,
    numeric_columns,
)
from kernwerk.utils import as_list, validate_settings
from kernwerk_plugins.granger._messages import Messages, format_count, format_names
from kernwerk_plugins.granger._time import find_clock, read_clock, require_complete, split_levels

if TYPE_CHECKING:
    import pandas as pd


_INDEX, _TRIAL = "the index", "the trial"
# Each category of a covariate costs a degree of freedom at each lag. More are probably identifiers.
_MAX_CATEGORIES = 60
# So that each of five folds holds out at least two rows.
_MIN_ROWS = 12


@dataclass(frozen=True)
class ColumnRoles:
    """What the user has said of the table's columns."""

    time: Any = None
    trial: str | None = None
    groups: Mapping[str, Any] | None = None
    features: Any = None
    covariates: Any = None


@dataclass(frozen=True)
class Panel:
    #: (rows, channels), with NaN where a value is missing. The covariates come last.
    values: np.ndarray
    channels: list[str]
    #: The positions of each node's channels, and of each covariate's.
    nodes: dict[str, list[int]]
    covariates: dict[str, list[int]]
    #: For each row, as in `Clock`.
    trial: np.ndarray
    step: np.ndarray
    trial_step: np.ndarray
    run_length: np.ndarray
    labels: np.ndarray
    #: For each row, what the user calls its trial.
    trial_labels: np.ndarray

    @property
    def trials(self) -> int:
        return int(self.trial.max()) + 1

    @property
    def series(self) -> slice:
        """The channels that belong to nodes."""
        return slice(len(self.channels) - sum(map(len, self.covariates.values())))

    @cached_property
    def time_index(self) -> np.ndarray:
        """Numbers the steps that occur in the trials."""
        return np.unique(self.trial_step, return_inverse=True)[1]

    def rows(self, lags: int | Sequence[int], ignore_missing: bool = False) -> np.ndarray:
        """The rows that are complete, as are those at these lags before them, or at all up to one lag."""
        if isinstance(lags, int):
            return np.flatnonzero((self.run_length if ignore_missing else self._history) >= lags)
        rows = np.flatnonzero(self.run_length >= max(lags))
        is_complete = (self._history >= 0) | ignore_missing
        return rows[is_complete[rows[:, None] - np.array([0, *lags], int)].all(1)]

    def before(self, rows: np.ndarray, lag: int) -> np.ndarray:
        """The rows so many steps earlier, or else the earliest that lead up to them without a gap."""
        earlier = np.maximum(rows - lag, 0)
        exists = (self.run_length[rows] >= lag) & (self._history[earlier] >= 0)
        return np.where(exists, earlier, rows - np.minimum(lag, self._history[rows]))

    @cached_property
    def _history(self) -> np.ndarray:
        """How many complete rows come right before each row, or −1 if it is incomplete itself."""
        rows = np.arange(len(self.values))
        last_incomplete = np.maximum.accumulate(np.where(np.isnan(self.values).any(1), rows, -1))
        return np.minimum(self.run_length, rows - last_incomplete - 1)

    def without_starts(self, count: int) -> Panel:
        """Less the first rows of each trial, and those after each gap."""
        kept = self.run_length >= count
        return replace(
            self,
            values=self.values[kept],
            trial=np.unique(self.trial[kept], return_inverse=True)[1],
            step=self.step[kept],
            trial_step=self.trial_step[kept],
            run_length=self.run_length[kept] - count,
            labels=self.labels[kept],
            trial_labels=self.trial_labels[kept],
        )

    def differences(self, values: np.ndarray) -> np.ndarray:
        """From the row before, and NaN where there is none."""
        return np.where(self.run_length[:, None] > 0, values - np.roll(values, 1, 0), np.nan)


def read_panel(data: Any, roles: ColumnRoles, messages: Messages) -> Panel:
    """Find the trials, the time and the nodes among the columns, and sort the rows."""
    import pandas as pd

    frame, time, trial = _as_frame(data, _as_names(roles.time), roles.trial)
    if trial is None and frame.index.nlevels > 1:
        frame, time, trial = _read_multi_index(frame, find_columns(frame, time), messages)
    time, trials = find_columns(frame, time), find_columns(frame, _as_names(trial))
    labels, trial_labels = pd.factorize(
        require_complete(frame[trials[0]]) if trials else np.zeros(len(frame), int)
    )
    given = as_list(roles.covariates)
    covariates = _select_columns("covariates", roles.covariates, list(frame)) if given else []
    series = [name for name in frame if name not in (*time, *trials, *covariates)]
    groups = _resolve_groups(roles.groups, series) if roles.features is None else None

    if time:
        clock = read_clock(frame, time, labels, messages)
    else:
        # Any other column may be the time, unless it is named as a series.
        taken = {*trials, *_as_names(roles.features), *chain(*(groups or {}).values())}
        clock = find_clock(_with_index(frame), labels, taken, messages)

    series = [name for name in series if name not in clock.columns]
    if roles.features is not None:
        series = _select_columns("features", roles.features, series)
        groups = _resolve_groups(roles.groups, series)
    channels, nodes = _assign_nodes(series, groups, messages)
    values, channels, covariate_channels = _read_values(frame, channels, covariates)
    rows = clock.trial, clock.step, clock.trial_step, clock.run_length, clock.labels
    return Panel(
        values[clock.order], channels, nodes, covariate_channels, *rows, np.asarray(trial_labels)[clock.trial]
    )


def _as_frame(data: Any, time: list[str], trial: str | None) -> tuple[pd.DataFrame, list[str], str | None]:
    """A frame, with any level of the index that is the time or the trial as a column; and their names."""
    import pandas as pd

    data = as_plain(data)
    if not isinstance(data, pd.DataFrame):
        data = [*map(as_plain, data)] if isinstance(data, Sequence) else data
        are_frames = isinstance(data, list) and {isinstance(part, pd.DataFrame) for part in data} == {True}
        if (time and not are_frames) or trial is not None:
            raise KernwerkError(
                "time and trial name columns of a DataFrame. Give trials as (trials, time, channels)."
            )
        data, trial = _concat_trials(data) if are_frames else _frame_from_arrays(data), _TRIAL
    if len(data) == 0:
        raise KernwerkError("The data has no rows.")
    frame = data.set_axis([str(label) for label in data.columns], axis=1)
    if not time and isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return frame.assign(**{_INDEX: data.index}), [_INDEX], trial
    named = [name for name in (*time, trial) if name in _levels(frame) and name not in frame]
    return frame.assign(**{name: _levels(frame)[name] for name in named}), time, trial


def _concat_trials(trials: list[pd.DataFrame]) -> pd.DataFrame:
    import pandas as pd

    if len({frozenset(part.columns) for part in trials}) > 1:
        raise KernwerkError("The trials must have the same columns.")
    return pd.concat([part.assign(**{_TRIAL: number}) for number, part in enumerate(trials)])


def _frame_from_arrays(data: Any) -> pd.DataFrame:
    import pandas as pd

    wanted = (
        "Give a DataFrame, an array of (time, channels) or (trials, time, channels), or a list of trials."
    )
    several = isinstance(data, list) and len(data) > 0 and np.ndim(data[0]) == 2
    if several and any(isinstance(part, pd.DataFrame) for part in data):
        raise KernwerkError(
            "Only some of the trials have named columns. Give all as frames, or all as arrays."
        )
    try:
        trials = [
            as_tensor(part).double().numpy() for part in (data if several or np.ndim(data) == 3 else [data])
        ]
        values = np.concatenate(trials)
    except (TypeError, ValueError) as error:
        raise KernwerkError(wanted) from error
    if values.ndim != 2:
        raise KernwerkError(wanted)
    frame = pd.DataFrame(values, columns=[f"x{i}" for i in range(values.shape[1])])
    return frame.assign(**{_TRIAL: np.repeat(np.arange(len(trials)), [len(part) for part in trials])})


def _read_multi_index(
    frame: pd.DataFrame, time: list[str], messages: Messages
) -> tuple[pd.DataFrame, list[str], str | None]:
    """As `_as_frame`, for an index of several levels, such as (year, firm) or (date, hour)."""
    whole, levels = _with_index(frame).reset_index(drop=True), [*_levels(frame)]
    timed, rest = split_levels(whole, levels, time)
    if timed and not time and set(timed) <= set(levels):
        time = timed
        messages.note(f"The time is taken from {format_names(time)}.")
    if not rest:
        return frame.assign(**{name: whole[name].array for name in time}), time, None
    messages.note(f"The trials are taken from {format_names(rest)} in the index.")
    labels = whole[rest].apply(require_complete).astype(str)
    trials = labels[rest[0]].str.cat(labels[rest[1:]], sep=" ") if rest[1:] else labels[rest[0]]
    columns = {name: whole[name].array for name in time} | {_TRIAL: trials.array}
    return frame.drop(columns=rest, errors="ignore").assign(**columns), time, _TRIAL


def _levels(frame: pd.DataFrame) -> dict[str, pd.Index]:
    unnamed = _INDEX if frame.index.nlevels == 1 else "level_{}"
    return {
        unnamed.format(level) if name is None else str(name): frame.index.get_level_values(level)
        for level, name in enumerate(frame.index.names)
    }


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The levels of the index as the first columns."""
    new = {name: values for name, values in _levels(frame).items() if name not in frame}
    return frame.assign(**new)[[*new, *frame]]


def _as_names(given: Any) -> list[str]:
    return [str(name) for name in as_list(given)]


def _select_columns(setting: str, given: Any, names: list[str]) -> list[str]:
    return [names[position] for position in match_columns(setting, given, names)]


def match_columns(setting: str, given: Any, names: Sequence[str]) -> list[int]:
    """The positions that a setting's names, patterns or positions stand for."""
    try:
        return group_columns(setting, given, names, numbers_name=True)
    except KernwerkError as error:
        raise KernwerkError(re.sub(f"(?i)the group '{setting}'", setting, str(error))) from None


def _resolve_groups(groups: Mapping[str, Any] | None, names: list[str]) -> dict[str, list[str]] | None:
    if groups is None:
        return None
    if not isinstance(groups, Mapping):
        raise KernwerkError("groups must map each node's name to a list of its columns.")
    return {
        str(label): [names[i] for i in group_columns(label, given, names, numbers_name=True)]
        for label, given in groups.items()
    }


def _assign_nodes(
    names: list[str], groups: dict[str, list[str]] | None, messages: Messages
) -> tuple[list[str], dict[str, list[int]]]:
    members = {name: [name] for name in names} if groups is None else groups
    if len(members) < 2:
        raise KernwerkError(f"A graph needs at least two nodes, but there is {len(members)}. Add series.")
    used = {name for group in members.values() for name in group}
    if unused := [name for name in names if name not in used]:
        messages.warn(f"Left out {format_count(len(unused), 'column')} in no group: {format_names(unused)}.")
    position = {name: index for index, name in enumerate(name for name in names if name in used)}
    return list(position), {label: [position[name] for name in group] for label, group in members.items()}


def _read_values(
    frame: pd.DataFrame, series: list[str], covariates: list[str]
) -> tuple[np.ndarray, list[str], dict[str, list[int]]]:
    """Return the (rows, channels) values, each channel's name, and the positions of each covariate's."""
    if coded := [name for name in series if is_categorical(frame[name])]:
        raise KernwerkError(
            f"Column {coded[0]!r} holds categories. Name it as the trial or as a covariate, or leave it out."
        )
    try:
        values = numeric_columns(frame, series, allow_missing=True).numpy()
    except KernwerkError as error:
        raise KernwerkError(f"{error} If it gives the time or the trial, name it as such.") from error
    channels, positions = series, {}
    for name in covariates:
        own = _encode_covariate(frame, name)
        positions[name] = list(range(len(channels), len(channels) + own.shape[1]))
        values, channels = np.c_[values, own], channels + [name] * own.shape[1]
    if empty := [name for name, column in zip(channels, values.T, strict=True) if np.isnan(column).all()]:
        raise KernwerkError(f"These columns are empty: {format_names(empty)}. Leave them out.")
    return values, channels, positions


def _encode_covariate(frame: pd.DataFrame, name: str) -> np.ndarray:
    """A covariate's numbers, or a column of 0 and 1 for each of its categories."""
    import pandas as pd

    if frame[name].dtype.kind != "O":
        return numeric_columns(frame, [name], allow_missing=True).numpy()
    codes, categories = pd.factorize(frame[name])
    if len(categories) > _MAX_CATEGORIES:
        raise KernwerkError(
            f"The covariate {name!r} has {len(categories):,} categories, and {_MAX_CATEGORIES} is the limit. "
            "Merge some, or make it numeric."
        )
    return np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(max(len(categories), 1)))


def check_rows(panel: Panel, lags: int) -> None:
    """Refuse series that are too short for so many lags, or that are all constant."""
    rows, needed = len(panel.rows(lags)), _MIN_ROWS + 4 * (lags - 1)
    if rows < needed:
        advice = "Give longer series."
        if len(panel.rows(lags, ignore_missing=True)) >= needed:
            emptiest = panel.channels[np.isnan(panel.values).sum(0).argmax()]
            advice = f"Leave out columns with many empty cells, such as {emptiest!r}."
        raise KernwerkError(
            f"Only {rows} rows have {lags} complete rows before them, and {needed} are needed. {advice}"
        )
    series = panel.values[:, panel.series]
    if not (np.nanmax(series, 0) > np.nanmin(series, 0)).any():
        raise KernwerkError("No column varies, so there is nothing to predict.")


def apply_transforms(panel: Panel, transform: Any, messages: Messages) -> Panel:
    """A mapping may name numeric covariates too, and a later key overrides an earlier one."""
    if isinstance(transform, Mapping):
        numeric = [*range(panel.series.stop), *(own[0] for own in panel.covariates.values() if not own[1:])]
        steps: dict[int, tuple[Any, ...]] = {
            numeric[place]: tuple(map(str, as_list(given)))
            for key, given in transform.items()
            for place in match_columns("transform", key, [panel.channels[channel] for channel in numeric])
        }
    else:
        steps = dict.fromkeys(range(panel.series.stop), tuple(map(str, as_list(transform))))
    values = panel.values.copy()
    for sequence in dict.fromkeys(filter(None, steps.values())):
        channels = sorted(channel for channel, own in steps.items() if own == sequence)
        names = [panel.channels[channel] for channel in channels]
        for step in sequence:
            values[:, channels] = _apply_transform(step, values[:, channels], panel, names)
        messages.note(f"Transformed by {', then '.join(sequence)}: {format_names(names)}.")
    lost = max((sequence.count("diff") for sequence in steps.values()), default=0)
    if not (panel.run_length >= lost).any():
        raise KernwerkError("The series are too short for so many differences. Give longer ones.")
    return replace(panel, values=values).without_starts(lost)


@validate_settings
def _apply_transform(
    transform: Literal["log", "diff", "rank"], values: np.ndarray, panel: Panel, names: list[str]
) -> np.ndarray:
    if transform == "diff":
        return panel.differences(values)
    if transform == "rank":
        return normal_scores(values)
    if (values <= 0).any():
        row, column = np.argwhere(values <= 0)[0]
        raise KernwerkError(
            f"{names[column]!r} is {values[row, column]:g} at {panel.labels[row]}, which has no logarithm. "
            "Give that column another transform, such as rank."
        )
    return np.log(values)


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, as quantiles of the standard normal distribution. NaN stays NaN."""
    import pandas as pd
    from scipy.special import ndtri

    return ndtri(pd.DataFrame(values).rank().to_numpy() / ((~np.isnan(values)).sum(0) + 1))


def means_by(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the mean of the rows with its label."""
    from scipy.sparse import csr_array

    members = csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    is_missing = np.isnan(values)
    sums, counts = members @ np.where(is_missing, 0, values), members @ ~is_missing
    return (sums / np.maximum(counts, 1))[labels]
