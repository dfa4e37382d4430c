"""Convert a table or an array to series in time order, split at gaps and between trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk import KernwerkError, as_plain, as_tensor, find_columns, group_columns, numeric_columns
from kernwerk_plugins.granger._data.clock import complete, find_clock, read_clock
from kernwerk_plugins.granger._data.index import split_levels
from kernwerk_plugins.granger._messages import Messages, counted, format_names
from kernwerk_plugins.granger._settings import as_names, exhaust_iterators, matching

if TYPE_CHECKING:
    import pandas as pd

_INDEX, _TRIAL = "the index", "the trial"
# Each category of a covariate costs a degree of freedom at each lag. More are probably identifiers.
_MAX_CATEGORIES = 60


@dataclass(frozen=True)
class ColumnRoles:
    """What the user has said of the table's columns."""

    time: Any = None
    trial: str | None = None
    groups: Mapping[str, Any] | None = None
    features: Any = None
    covariates: Any = None

    def __post_init__(self) -> None:
        exhaust_iterators(self)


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

    def rows(self, lags: int, ignore_missing: bool = False) -> np.ndarray:
        """The rows that are complete, with as many complete rows right before them."""
        return np.flatnonzero((self.run_length if ignore_missing else self._history) >= lags)

    def before(self, rows: np.ndarray, lag: int) -> np.ndarray:
        """The rows so many steps earlier, or the earliest that lead up to them without a gap."""
        return rows - np.minimum(lag, self._history[rows])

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
    import pandas as pd

    frame, time, trial = _table(data, as_names(roles.time), roles.trial)
    if trial is None and frame.index.nlevels > 1:
        frame, time, trial = _as_panel(frame, find_columns(frame, time), messages)
    time, trials = find_columns(frame, time), find_columns(frame, [] if trial is None else [str(trial)])
    labels, trial_labels = pd.factorize(complete(frame[trials[0]]) if trials else np.zeros(len(frame), int))
    covariates = _chosen("covariates", roles.covariates, list(frame)) if as_names(roles.covariates) else []
    series = [name for name in frame if name not in (*time, *trials, *covariates)]
    groups = _members(roles.groups, series) if roles.features is None else None
    if time:
        clock = read_clock(frame, time, labels, messages)
    else:
        # Any other column may be the time, unless it is named as a series.
        taken = {*trials, *as_names(roles.features), *chain(*(groups or {}).values())}
        clock = find_clock(_with_index(frame), labels, taken, messages)
    series = [name for name in series if name not in clock.columns]
    if roles.features is not None:
        groups = _members(roles.groups, series := _chosen("features", roles.features, series))
    channels, nodes = _nodes(series, groups, messages)
    if coded := [name for name in channels if frame[name].dtype.name == "category"]:
        raise KernwerkError(
            f"Column {coded[0]!r} holds categories. Name it as the trial or as a covariate, or leave it out."
        )
    try:
        values = numeric_columns(frame, channels, allow_missing=True).numpy()
    except KernwerkError as error:
        raise KernwerkError(f"{error} If it gives the time or the trial, name it as such.") from error
    positions = {}
    for name in covariates:
        own = _encoded(frame, name)
        positions[name] = list(range(len(channels), len(channels) + own.shape[1]))
        values, channels = np.c_[values, own], channels + [name] * own.shape[1]
    if empty := [name for name, column in zip(channels, values.T, strict=True) if np.isnan(column).all()]:
        raise KernwerkError(f"No value at all is in {format_names(empty)}. Leave such columns out.")
    rows = clock.trial, clock.step, clock.trial_step, clock.run_length, clock.labels
    return Panel(
        values[clock.order], channels, nodes, positions, *rows, np.asarray(trial_labels)[clock.trial]
    )


def _chosen(setting: str, given: Any, names: list[str]) -> list[str]:
    return [names[position] for position in matching(setting, given, names)]


def _table(data: Any, time: list[str], trial: str | None) -> tuple[pd.DataFrame, list[str], str | None]:
    """A frame, with any level of the index that is the time or the trial as a column; and their names."""
    import pandas as pd

    if not isinstance(data := as_plain(data), pd.DataFrame):
        data = [*map(as_plain, data)] if isinstance(data, Sequence) else data
        are_frames = isinstance(data, list) and {isinstance(part, pd.DataFrame) for part in data} == {True}
        if (time and not are_frames) or trial is not None:
            raise KernwerkError(
                "time and trial name columns of a DataFrame. Give trials as (trials, time, channels)."
            )
        data, trial = _stacked(data) if are_frames else _frame_of(data), _TRIAL
    if len(data) == 0:
        raise KernwerkError("The data has no rows.")
    frame = data.set_axis([str(label) for label in data.columns], axis=1)
    if not time and isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return frame.assign(**{_INDEX: data.index}), [_INDEX], trial
    named = [name for name in (*time, trial) if name in _levels(frame) and name not in frame]
    return frame.assign(**{name: _levels(frame)[name] for name in named}), time, trial


def _as_panel(
    frame: pd.DataFrame, time: list[str], messages: Messages
) -> tuple[pd.DataFrame, list[str], str | None]:
    """As `_table`, for an index of several levels, such as (year, firm) or (date, hour)."""
    whole, levels = _with_index(frame).reset_index(drop=True), [*_levels(frame)]
    timed, rest = split_levels(whole, levels, time)
    if timed and not time and set(timed) <= set(levels):
        time = timed
        messages.note(f"The time is taken from {format_names(time)}.")
    if not rest:
        return frame.assign(**{name: whole[name].array for name in time}), time, None
    messages.note(f"The trials are taken from {format_names(rest)} in the index.")
    labels = whole[rest].apply(complete).astype(str)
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


def _stacked(trials: list[pd.DataFrame]) -> pd.DataFrame:
    import pandas as pd

    if len({frozenset(part.columns) for part in trials}) > 1:
        raise KernwerkError("The trials must have the same columns.")
    return pd.concat([part.assign(**{_TRIAL: number}) for number, part in enumerate(trials)])


def _frame_of(data: Any) -> pd.DataFrame:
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


def _members(groups: Mapping[str, Any] | None, names: list[str]) -> dict[str, list[str]] | None:
    if groups is None:
        return None
    if not isinstance(groups, Mapping):
        raise KernwerkError("groups must map each node's name to a list of its columns.")
    return {
        str(label): [names[i] for i in group_columns(label, given, names, numbers_name=True)]
        for label, given in groups.items()
    }


def _nodes(
    names: list[str], groups: dict[str, list[str]] | None, messages: Messages
) -> tuple[list[str], dict[str, list[int]]]:
    members = {name: [name] for name in names} if groups is None else groups
    if len(members) < 2:
        raise KernwerkError(f"A graph needs at least two nodes, but there is {len(members)}. Add series.")
    used = {name for group in members.values() for name in group}
    if unused := [name for name in names if name not in used]:
        messages.warn(f"Left out {counted(len(unused), 'column')} in no group: {format_names(unused)}.")
    position = {name: index for index, name in enumerate(name for name in names if name in used)}
    return list(position), {label: [position[name] for name in group] for label, group in members.items()}


def _encoded(frame: pd.DataFrame, name: str) -> np.ndarray:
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


def means_by(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the mean of the rows with its label."""
    sums, counts = np.zeros((2, labels.max() + 1, values.shape[1]))
    np.add.at(sums, labels, np.nan_to_num(values))
    np.add.at(counts, labels, ~np.isnan(values))
    return (sums / np.maximum(counts, 1))[labels]
