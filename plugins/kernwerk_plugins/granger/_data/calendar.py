"""From dates, however they are written, to numbers that rise evenly from one step to the next."""

from __future__ import annotations

from contextlib import suppress
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from kernwerk import KernwerkError, parse_dates
from kernwerk_plugins.granger._messages import Messages

if TYPE_CHECKING:
    import pandas as pd

#: The parts of a time that is spread over several columns, from coarse to fine.
UNITS = ("date", "year", "quarter", "month", "week", "day", "time", "hour", "minute", "second")
_ABBREVIATIONS = {"yr": "year", "qtr": "quarter", "mon": "month", "mth": "month", "wk": "week", "hr": "hour"}

_DAY = 86400
# How many of each unit make the next, for data that never have the last ones.
_CYCLES = {"quarter": 4, "month": 12, "week": 52, "hour": 24, "minute": 60, "second": 60}
_SECONDS = {"hour": 3600, "minute": 60, "second": 1}
# A day of the week that occurs in fewer of the weeks is no working day.
_MIN_WEEK_SHARE = 0.1
# In working days. A longer break is a gap, and so are breaks that come more often than the share.
_MAX_HOLIDAY, _MAX_HOLIDAY_SHARE = 4, 0.1
# One for each rule of summer time that is in wide use.
_ZONES = ("Europe/Berlin", "America/New_York", "Europe/London", "Europe/Athens", "Australia/Sydney")
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:\.\d+)?))?)?"
    "(?:[ \u00a0\u202f]?(?P<half>[ap])[.]? ?m[.]?)?"
)
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTHS = tuple(name[:3] for name in _MONTH_NAMES)


def as_time(column: pd.Series) -> pd.Series:
    """Dates for periods, text and digits such as 199001, where they are dates. Anything else is unchanged."""
    import pandas as pd

    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind in "iuf":
        for digits, form in ((6, "%Y%m"), (8, "%Y%m%d")):
            if column.between(10 ** (digits - 1), 3 * 10 ** (digits - 1)).all() and not (column % 1).any():
                with suppress(ValueError):
                    return pd.to_datetime(column.astype("int64").astype(str), format=form)
    dates = parse_dates(column) if column.dtype.kind == "O" else None
    return column if dates is None else dates


def join_parts(parts: pd.DataFrame) -> pd.Series:
    """One time from several columns. They go from coarse to fine, unless their names say otherwise."""
    import pandas as pd

    names = list(parts)
    if all(unit_of(name) in UNITS for name in names):
        names.sort(key=lambda name: UNITS.index(unit_of(name)))
    columns = [_as_part(parts[name]) for name in names]
    if len(columns) > 2 and _are_days(*columns[:3]):
        days = pd.DataFrame(dict(zip(("year", "month", "day"), columns, strict=False)))
        columns[:3] = [pd.to_datetime(days, errors="coerce")]
    if columns[0].dtype.kind == "M":
        spans = [_as_span(part, unit) for part, unit in zip(columns[1:], _SECONDS, strict=False)]
        if all(span is not None for span in spans):
            return reduce(add, spans, columns[0]).rename(", ".join(names))
        columns[0] = (columns[0] - columns[0].min()).dt.days
    return reduce(_count_in_finer_unit, columns).rename(", ".join(names))


def _as_span(part: pd.Series, unit: str) -> pd.Series | None:
    """A part that follows a date, in `unit` unless its name gives another. None if it is too large."""
    import pandas as pd

    if part.dtype.kind in "mM":  # Spreadsheets give a time of day a date of their own.
        return part if part.dtype.kind == "m" else part - part.dt.normalize()
    if unit_of(part.name) in _SECONDS:
        unit = unit_of(part.name)
    elif part.max() > _CYCLES[unit]:
        return None
    return pd.to_timedelta(part * _SECONDS[unit], "s")


def _as_part(column: pd.Series) -> pd.Series:
    import pandas as pd

    if column.dtype.kind == "O":
        text = column.astype(str).str.strip().str.lower()
        if text.str[:3].isin(_MONTHS).all():
            return text.str[:3].map(_MONTHS.index) + 1
        if text.str.fullmatch("q[1-4]").all():
            return text.str[1].astype(int)
        if is_time_of_day(column):
            clock = text.str.extract(_CLOCK)
            hour, minute, second = (clock[part].astype(float).fillna(0) for part in _SECONDS)
            hour = hour.where(clock["half"].isna(), hour % 12 + 12 * clock["half"].isin(["p"]))
            return pd.to_timedelta(3600 * hour + 60 * minute + second, "s").rename(column.name)
    column = as_time(column)
    if column.dtype.kind not in "iufmM":
        raise not_a_time(column)
    return column


def unit_of(name: object) -> str:
    """A column's name in lower case, with an abbreviation of one of the `UNITS` spelt out."""
    folded = str(name).casefold()
    return _ABBREVIATIONS.get(folded, folded)


def is_time_of_day(column: pd.Series) -> bool:
    text = column.drop_duplicates().astype(str).str.strip().str.lower()
    return column.dtype.kind == "O" and bool(
        text.str.fullmatch(_CLOCK).all() and not text.str.isdigit().any()
    )


def is_month_name(column: pd.Series) -> bool:
    """Whether all labels are English names of months, or their first three letters or more."""
    text = column.drop_duplicates().astype(str).str.strip().str.lower()
    return all(
        len(label) >= 3 and any(month.startswith(label) for month in _MONTH_NAMES)
        for label in text.fillna("")
    )


def _are_days(*columns: pd.Series) -> bool:
    limits = ((1000, 2999), (1, 12), (1, 31))
    return all(
        column.dtype.kind in "iuf" and column.between(*ends).all()
        for column, ends in zip(columns, limits, strict=True)
    )


def _count_in_finer_unit(coarse: pd.Series, fine: pd.Series) -> pd.Series:
    """Count on in the finer unit. Only some years have a 53rd week or a 366th day."""
    if fine.dtype.kind == "m":
        return fine + (coarse * _DAY).astype("timedelta64[s]")
    if fine.dtype.kind == "M":
        raise KernwerkError(f"The date {fine.name!r} must come first among the time columns.")
    lengths = fine.groupby(coarse).max()
    usual = {53: 52, 366: 365}.get(fine.max(), fine.max())
    extra = (lengths - usual).clip(lower=0)
    step = np.diff(np.unique(fine)).min() if fine.nunique() > 1 else 1
    # A count starts at 0 or at its first step, so data that start later have a gap.
    cycle = max(usual - min(fine.min(), step) + step, _CYCLES.get(unit_of(fine.name), 0))
    return coarse * cycle + coarse.map(extra.cumsum() - extra) + fine


def not_a_time(column: pd.Series) -> KernwerkError:
    return KernwerkError(
        f"The time column {column.name!r} must hold finite numbers or dates such as 2024-01-31, not "
        f"{str(column.iloc[0])!r}. Convert it; or, if the rows are in order and evenly spaced, drop it."
    )


def as_numbers(times: pd.Series, trial: np.ndarray, messages: Messages) -> tuple[np.ndarray, int]:
    """The times as numbers, and how many missing steps in a row are a holiday and no gap."""
    if times.dtype.kind == "m":
        return times.dt.total_seconds().to_numpy(), 0
    if times.dtype.kind != "M":
        if times.dtype.kind not in "iuf" or not np.isfinite(times.to_numpy(float)).all():
            raise not_a_time(times)
        return (times - times.min()).to_numpy(float), 0
    seconds = _seconds(times)
    steps = _steps(seconds, trial)
    usual = np.median(steps[steps > 0]) if steps.any() else 0
    if usual >= 27 * _DAY:
        months = (12 * times.dt.year + times.dt.month).to_numpy()
        if _steps(months, trial).all():
            return months.astype(float), 0
    if 0.9 * _DAY < usual < 1.1 * _DAY:
        return _working_days(times, trial, messages) or (seconds, 0)
    if usual <= 3600 and times.dt.tz is None and (steps != usual).any():
        return _without_clock_changes(times, trial, usual, messages), 0
    return seconds, 0


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - times.min()).dt.total_seconds().to_numpy()


def _steps(clock: np.ndarray, trial: np.ndarray) -> np.ndarray:
    order = np.lexsort((clock, trial))
    return np.diff(clock[order])[np.diff(trial[order]) == 0]


def _working_days(times: pd.Series, trial: np.ndarray, messages: Messages) -> tuple[np.ndarray, int] | None:
    """None unless some day of the week hardly occurs."""
    days = times.dt.tz_localize(None).to_numpy().astype("datetime64[D]")
    counts = np.bincount(times.dt.day_of_week, minlength=7)
    week = counts > _MIN_WEEK_SHARE * counts.max()
    if week.all() or np.ptp(days).astype(int) < 14:
        return None
    extra = np.unique(days[~week[times.dt.day_of_week]])
    clock = np.busday_count(days.min(), days, week.tolist()) + extra.searchsorted(days)
    steps = _steps(clock, trial)
    if not steps.all():
        return None
    breaks = ((steps > 1) & (steps <= _MAX_HOLIDAY + 1)).sum()
    holidays = int(breaks) if breaks <= _MAX_HOLIDAY_SHARE * len(steps) else 0
    also = f", nor are {holidays} breaks of up to {_MAX_HOLIDAY} days, taken as holidays" if holidays else ""
    messages.note(f"{times.name!r} counts working days, so weekends are no gaps{also}.")
    return clock.astype(float), _MAX_HOLIDAY if holidays else 0


def _without_clock_changes(
    times: pd.Series, trial: np.ndarray, usual: float, messages: Messages
) -> np.ndarray:
    """Seconds in the zone, if any, whose summer time makes the steps more even."""
    seconds = _seconds(times)
    is_newest_first = np.median(np.diff(seconds)) < 0
    # Of an hour that comes twice, the first is in summer time.
    repeated = (
        times.to_frame("time").assign(trial=trial).duplicated(keep="last" if is_newest_first else "first")
    )
    options = [seconds]
    for zone in _ZONES:
        zoned = times.dt.tz_localize(zone, ambiguous=~repeated.to_numpy(), nonexistent="NaT")
        if zoned.notna().all():
            options.append(_seconds(zoned))
    best = min(options, key=lambda option: (_steps(option, trial) != usual).sum())
    if best is not seconds:
        messages.note(f"The clock of {times.name!r} changes to or from summer time, which is allowed for.")
    return best
