"""Which columns hold the time, and so the order of the rows and the gaps between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from kernwerk import KernwerkError
from kernwerk_plugins.granger._data.calendar import UNITS, as_numbers, as_time, join_parts
from kernwerk_plugins.granger._messages import Messages, format_count, format_names

if TYPE_CHECKING:
    import pandas as pd

# Numbers under these names are the time, provided that they are evenly spaced.
_TIME_NAMES = (*UNITS, "t", "step", "timestep", "timestamp", "datetime", "period")
# In units of the median time step: a gap is halfway to a missed step, and a tenth more or less is jitter.
_GAP, _UNEVEN = 1.5, 0.12


@dataclass(frozen=True)
class Clock:
    #: The table's rows by trial and time. The other arrays are in that order.
    order: np.ndarray
    trial: np.ndarray
    #: Both count time steps, the missing ones too. Seasons follow the first, and a response the second. They
    #: differ for trials at different dates, which the second lines up by their starts.
    step: np.ndarray
    trial_step: np.ndarray
    #: The number of consecutive rows before each.
    run_length: np.ndarray
    #: What to call each row in a message.
    labels: np.ndarray
    columns: Sequence[str]
    is_even: bool


def find_clock(frame: pd.DataFrame, trial: np.ndarray, taken: Collection[str], messages: Messages) -> Clock:
    """By the columns that show themselves to be the time, or else by the order of the rows."""
    free = {name: dtype for name, dtype in frame.dtypes.items() if name not in taken}
    candidates = [name for name in free if name.casefold() in _TIME_NAMES or free[name].kind in "OmM"]
    dated = [name for name in candidates if as_time(frame[name].dropna()).dtype.kind in "mM"]
    parts = [name for name in candidates if name in dated or name.casefold() in UNITS]
    # A date is the whole time if it can be. A number such as the week may be only a part of it.
    choices = [
        *((name,) for name in dated),
        tuple(parts),
        *((name,) for name in candidates),
        tuple(candidates),
    ]
    failure = None
    for names in filter(None, dict.fromkeys(choices)):
        own = Messages()
        try:
            clock = read_clock(frame, names, trial, own)
        except KernwerkError as error:
            failure = failure or error
            continue
        if names[0] in dated or (clock.is_even and names[0].casefold() in _TIME_NAMES):
            messages.note(f"The time is taken from {format_names(names)}.")
            messages.extend(own)
            return clock
    if dated:
        messages.warn(f"The rows are taken as oldest first, as {dated[0]!r} cannot order them. {failure}")
    if frame.index.dtype.kind in "iuf" and (frame.index.to_series().groupby(trial).diff() < 0).mean() > 0.25:
        messages.warn(
            "The index does not rise, but the rows are taken as oldest first. If the index is the time, call "
            "sort_index() first; if not, reset_index(drop=True)."
        )
    order = trial.argsort(kind="stable")
    labels = np.char.add("row ", (order + 1).astype(str))
    clock = _make_clock(order, trial[order], np.arange(len(order), dtype=float), 0, labels, [], messages)
    return replace(clock, step=clock.trial_step)


def looks_like_time(name: str, column: pd.Series) -> bool:
    """Whether a column holds dates, or whole numbers under a name such as year."""
    if name.casefold() in _TIME_NAMES and not (column.dtype.kind == "f" and (column % 1).any()):
        return True
    return column.dtype.kind in "OmM" and as_time(column.dropna().drop_duplicates()).dtype.kind in "mM"


def read_clock(frame: pd.DataFrame, names: Sequence[str], trial: np.ndarray, messages: Messages) -> Clock:
    parts = frame[list(names)].reset_index(drop=True).apply(require_complete)
    times = require_complete(join_parts(parts) if len(names) > 1 else as_time(parts[names[0]]))
    numbers, holiday = as_numbers(times, trial, messages)
    order = np.lexsort((numbers, trial))
    shown = times if times.dtype.kind == "M" or len(names) == 1 else parts.astype(str).agg(" ".join, axis=1)
    labels = shown.astype(str).to_numpy(str)[order]
    clock = _make_clock(order, trial[order], numbers[order], holiday, labels, names, messages)
    is_calendar = times.dtype.kind == "M" or len(names) > 1
    return clock if is_calendar and is_dense(clock.step) else replace(clock, step=clock.trial_step)


def is_dense(step: np.ndarray) -> bool:
    """Where the rows are thinly scattered over time, a grid of frequencies would be vast."""
    return bool(step.max() <= 20 * len(step))


def require_complete(column: pd.Series) -> pd.Series:
    if column.isna().any():
        row = column.isna().to_numpy().argmax() + 1
        raise KernwerkError(
            f"Column {column.name!r} is empty or invalid in data row {row}, which needs it. Fill it."
        )
    return column


def _make_clock(
    order: np.ndarray,
    trial: np.ndarray,
    times: np.ndarray,
    holiday: int,
    labels: np.ndarray,
    names: Sequence[str],
    messages: Messages,
) -> Clock:
    continues, steps, name = np.diff(trial) == 0, np.diff(times), format_names(names)
    if not continues.any():
        raise KernwerkError("Every trial has a single row, so there is no past to predict from. Check trial.")
    repeats = continues & (steps == 0)
    if repeats.any():
        raise KernwerkError(
            f"The time column {name} repeats a value, {labels[repeats.argmax()]}. If the rows belong to "
            "several trials or subjects, name that column as the trial. If the time is in several columns, "
            "list all."
        )
    step = np.quantile(steps[continues], 0.5, method="lower")
    gaps = continues & (steps > (_GAP + holiday) * step)
    if gaps.any():
        messages.note(f"{name} has {format_count(gaps.sum(), 'gap')}, which no lag crosses.")
    multiples = steps[continues] / step
    uneven = np.abs(multiples - np.maximum(multiples.round(), 1)) > _UNEVEN * np.maximum(multiples, 1)
    is_even = not uneven.any() and gaps.sum() <= 0.25 * continues.sum()
    if not is_even:
        messages.warn(
            f"The steps of {name} are uneven, so a lag is not always the same span. Resample evenly."
        )
    index = np.arange(len(trial))
    run_length = index - np.maximum.accumulate(np.where(np.r_[False, continues & ~gaps], 0, index))
    firsts, lasts = times[np.r_[True, ~continues]], times[np.r_[~continues, True]]
    # Trials whose times overlap share a clock. Others are lined up by their starts.
    origin = times.min() if firsts.max() < lasts.min() else firsts[trial]
    overall, in_trial = (((times - start) / step).round() for start in (times.min(), origin))
    return Clock(order, trial, overall, in_trial, run_length, labels, names, is_even)
