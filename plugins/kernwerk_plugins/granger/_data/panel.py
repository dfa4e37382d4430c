"""Convert a table or an array to series in time order, split at gaps and between trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk import KernwerkError, find_columns, group_columns, numeric_columns
from kernwerk_plugins.granger._messages import Messages, format_names

if TYPE_CHECKING:
    import pandas as pd

# In units of the median time step: a gap is halfway to a missed step, and months differ by a tenth.
_GAP, _UNEVEN = 1.5, 0.12


@dataclass(frozen=True)
class Panel:
    #: (rows, channels), with NaN where a value is missing.
    values: np.ndarray
    channels: list[str]
    #: The positions of each node's channels.
    nodes: dict[str, list[int]]
    #: For each row: its trial, its time step across trials, and the number of consecutive rows before it.
    trial: np.ndarray
    time_index: np.ndarray
    run_length: np.ndarray

    @property
    def trials(self) -> int:
        return int(self.trial.max()) + 1

    def rows(self, lags: int, ignore_missing: bool = False) -> np.ndarray:
        """The rows that are complete, with as many complete rows right before them."""
        usable = self.run_length >= lags
        if not ignore_missing:
            incomplete = np.isnan(self.values).any(1)
            for lag in range(lags + 1):
                usable &= ~np.roll(incomplete, lag)
        return np.flatnonzero(usable)


def read_panel(
    data: Any, time: str | None, trial: str | None, groups: Mapping[str, Any] | None, messages: Messages
) -> Panel:
    import pandas as pd

    if isinstance(data, pd.DataFrame):
        frame = data.set_axis([str(label) for label in data.columns], axis=1)
        # An index can be the clock or the trial too, and one of dates is the clock unless another is named.
        if time is None and isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
            time = "the index"
            frame = frame.assign(**{time: data.index})
        in_index = [name for name in (time, trial) if name and name in data.index.names and name not in frame]
        frame = frame.reset_index(in_index) if in_index else frame
    elif time is not None or trial is not None:
        raise KernwerkError(
            "time and trial name columns of a DataFrame. Give trials as (trials, time, channels)."
        )
    else:
        frame, trial = _frame_of(data), "trial"
    if len(frame) == 0:
        raise KernwerkError("The data has no rows.")
    time, trial = (None if name is None else find_columns(frame, [str(name)])[0] for name in (time, trial))
    series = [name for name in frame.columns if name not in (time, trial)]
    channels, nodes = _nodes(frame[series], groups, messages)
    try:
        values = numeric_columns(frame, channels, allow_missing=True).numpy()
    except KernwerkError as error:
        raise KernwerkError(f"{error} If it gives the time or the trial, name it as such.") from error
    if empty := [name for name, column in zip(channels, values.T, strict=True) if np.isnan(column).all()]:
        raise KernwerkError(f"No value at all is in {format_names(empty)}. Leave such columns out.")
    labels = np.zeros(len(frame), int) if trial is None else pd.factorize(_complete(frame[trial]))[0]
    clock = np.arange(len(frame), dtype=float) if time is None else _clock(_complete(frame[time]))
    order = np.lexsort((clock, labels))
    labels, clock = labels[order], clock[order] if time else np.arange(len(frame), dtype=float)
    return Panel(values[order], channels, nodes, labels, *_time_indices(labels, clock, time, messages))


def _frame_of(data: Any) -> pd.DataFrame:
    import pandas as pd

    wanted = (
        "Give a DataFrame, an array of (time, channels) or (trials, time, channels), or a list of trials."
    )
    several = isinstance(data, Sequence) and len(data) > 0 and np.ndim(data[0]) == 2
    headers = {tuple(map(str, getattr(part, "columns", ()))) for part in data} if several else {()}
    if len(headers) > 1:
        raise KernwerkError("The trials must have the same columns, in the same order.")
    names = list(headers.pop())
    try:
        trials = [np.asarray(part, float) for part in (data if several or np.ndim(data) == 3 else [data])]
        values = np.concatenate(trials)
    except (TypeError, ValueError) as error:
        raise KernwerkError(wanted) from error
    if values.ndim != 2:
        raise KernwerkError(wanted)
    frame = pd.DataFrame(values, columns=names or [f"x{i}" for i in range(values.shape[1])])
    return frame.assign(trial=np.repeat(np.arange(len(trials)), [len(part) for part in trials]))


def _nodes(
    series: pd.DataFrame, groups: Mapping[str, Any] | None, messages: Messages
) -> tuple[list[str], dict[str, list[int]]]:
    names = list(series.columns)
    if groups is not None and not isinstance(groups, Mapping):
        raise KernwerkError("groups must map each node's name to a list of its columns.")
    members = {name: [name] for name in names} if groups is None else {}
    for label, given in (groups or {}).items():
        members[str(label)] = [names[i] for i in group_columns(label, given, names, numbers_name=True)]
    if len(members) < 2:
        raise KernwerkError(f"A graph needs at least two nodes, but there is {len(members)}. Add series.")
    used = {name for group in members.values() for name in group}
    if unused := [name for name in names if name not in used]:
        messages.warn(f"{len(unused)} columns are in no group and were left out: {format_names(unused)}.")
    position = {name: index for index, name in enumerate(name for name in names if name in used)}
    return list(position), {label: [position[name] for name in group] for label, group in members.items()}


def _complete(column: pd.Series) -> pd.Series:
    if column.isna().any():
        row = column.isna().to_numpy().argmax() + 1
        raise KernwerkError(
            f"Column {column.name!r} is empty in data row {row}, which so has no place. Fill it."
        )
    return column


def _clock(column: pd.Series) -> np.ndarray:
    import pandas as pd

    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind in "mM":
        return (column - column.min()).dt.total_seconds().to_numpy()
    if column.dtype.kind not in "iuf" or not np.isfinite(column.to_numpy(float)).all():
        raise KernwerkError(
            f"The time column {column.name!r} must hold finite numbers or dates such as 2024-01-31, not "
            f"{str(column.iloc[0])!r}. Convert it; or, if the rows are in order and evenly spaced, drop it."
        )
    return column.to_numpy(float)


def _time_indices(
    trial: np.ndarray, clock: np.ndarray, time: str | None, messages: Messages
) -> tuple[np.ndarray, np.ndarray]:
    continues, steps = np.diff(trial) == 0, np.diff(clock)
    if not continues.any():
        raise KernwerkError("Every trial has a single row, so there is no past to predict from. Check trial.")
    if (steps[continues] == 0).any():
        raise KernwerkError(
            f"The time column {time!r} repeats a value. If the rows belong to several trials or subjects, "
            "name that column as the trial."
        )
    step = np.quantile(steps[continues], 0.5, method="lower")
    gaps = continues & (steps > _GAP * step)
    if gaps.any():
        messages.note(f"{time!r} has {gaps.sum()} gaps. No lag crosses them.")
    multiples = steps[continues] / step
    uneven = np.abs(multiples - np.maximum(multiples.round(), 1)) > _UNEVEN * np.maximum(multiples, 1)
    if uneven.any() or gaps.sum() > 0.25 * continues.sum():
        messages.warn(
            f"The steps of {time!r} are uneven, so a lag is not always the same span. Resample evenly."
        )
    index = np.arange(len(trial))
    run_length = index - np.maximum.accumulate(np.where(np.r_[False, continues & ~gaps], 0, index))
    firsts, lasts = clock[np.r_[True, ~continues]], clock[np.r_[~continues, True]]
    # Trials whose times overlap share a clock. Others are lined up by their starts.
    origin = clock.min() if firsts.max() < lasts.min() else firsts[trial]
    return np.unique(((clock - origin) / step).round(), return_inverse=True)[1], run_length


def means_by(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the mean of the rows with its label."""
    sums, counts = np.zeros((2, labels.max() + 1, values.shape[1]))
    np.add.at(sums, labels, np.nan_to_num(values))
    np.add.at(counts, labels, ~np.isnan(values))
    return (sums / np.maximum(counts, 1))[labels]
