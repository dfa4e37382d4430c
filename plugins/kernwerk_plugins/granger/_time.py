"""The time: which columns or levels of the index hold it, and so the order of the rows and their gaps.

Dates, however they are written, become numbers that rise evenly from one step to the next.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from kernwerk import KernwerkError, parse_dates
from kernwerk_plugins.granger._messages import Messages, format_count, format_names

if TYPE_CHECKING:
    import pandas as pd


#: The parts of a time that is spread over several columns, from coarse to fine.
_UNITS = ("date", "year", "quarter", "month", "week", "day", "time", "hour", "minute", "second")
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

# Numbers under these names are the time, provided that they are evenly spaced.
_TIME_NAMES = (*_UNITS, "t", "step", "timestep", "timestamp", "datetime", "period")
# In units of the median time step: a gap is halfway to a missed step, and a tenth more or less is jitter.
_GAP, _UNEVEN = 1.5, 0.12

# A word in the name of a level of subjects, as in `firm`, `StoreID` or `gvkey`.
_SUBJECT_WORD = re.compile(
    "(subject|participant|patient|person|individual|user|customer|household|animal|trial|run|entity|unit|firm|"
    "company|bank|ticker|stock|store|product|country|state|region|county|city|site|station|sensor|device)"
    "(s|id|no|code|name)?|id|symbol|gvkey|permno|cusip|isin"
)
# Words in names, and whole labels, that suggest a part of the time but not its order or its length.
_PERIOD_WORD = re.compile("season|shift|slot|interval|half|semester|term|weekday|dayofweek|dow|doy")
_PERIOD_LABEL = re.compile(
    r"spring|summer|autumn|fall|winter|morning|noon|afternoon|evening|day|night|early|late|am|pm|[qh][1-4]|"
    r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
)
# How many quarters, days, months, hours, half hours, weeks, minutes or quarter hours make a longer unit.
_CYCLE_LENGTHS = (4, 7, 12, 24, 48, 52, 53, 60, 96, 365, 366)
# The share of true panels that the test of neighbouring labels may refuse.
_NEIGHBOUR_LEVEL = 0.01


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


def read_clock(frame: pd.DataFrame, names: Sequence[str], trial: np.ndarray, messages: Messages) -> Clock:
    parts = frame[list(names)].reset_index(drop=True).apply(require_complete)
    times = require_complete(_join_parts(parts) if len(names) > 1 else _as_time(parts[names[0]]))
    numbers, holiday = _as_numbers(times, trial, messages)
    order = np.lexsort((numbers, trial))
    shown = times if times.dtype.kind == "M" or len(names) == 1 else parts.astype(str).agg(" ".join, axis=1)
    labels = shown.astype(str).to_numpy(str)[order]
    clock = _make_clock(order, trial[order], numbers[order], holiday, labels, names, messages)
    is_calendar = times.dtype.kind == "M" or len(names) > 1
    return clock if is_calendar and is_dense(clock.step) else replace(clock, step=clock.trial_step)


def find_clock(frame: pd.DataFrame, trial: np.ndarray, taken: Collection[str], messages: Messages) -> Clock:
    """By the columns that show themselves to be the time, or else by the order of the rows."""
    free = {name: dtype for name, dtype in frame.dtypes.items() if name not in taken}
    candidates = [name for name in free if name.casefold() in _TIME_NAMES or free[name].kind in "OmM"]
    dated = [name for name in candidates if _as_time(frame[name].dropna()).dtype.kind in "mM"]
    parts = [name for name in candidates if name in dated or name.casefold() in _UNITS]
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
            messages.notes += own.notes
            messages.warnings += own.warnings
            return clock
    if dated:
        messages.warn(f"The rows are taken as oldest first, as {dated[0]!r} cannot order them. {failure}")
    if frame.index.dtype.kind in "iuf" and (frame.index.to_series().groupby(trial).diff() < 0).mean() > 0.25:
        messages.warn(
            "The index is not increasing, but the rows are taken as oldest first. If the index is the time, "
            "call sort_index() first; if not, reset_index(drop=True)."
        )
    order = trial.argsort(kind="stable")
    labels = np.char.add("row ", (order + 1).astype(str))
    clock = _make_clock(order, trial[order], np.arange(len(order), dtype=float), 0, labels, [], messages)
    return replace(clock, step=clock.trial_step)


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
        messages.note(f"{name} has {format_count(gaps.sum(), 'gap')}. Lags do not reach across a gap.")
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


def is_dense(step: np.ndarray) -> bool:
    """Where the rows are thinly scattered over time, a grid of frequencies would be vast."""
    return bool(step.max() <= 20 * len(step))


def require_complete(column: pd.Series) -> pd.Series:
    if column.isna().any():
        row = column.isna().to_numpy().argmax() + 1
        raise KernwerkError(
            f"Column {column.name!r} is empty or invalid in data row {row}. Every row needs a value there, "
            "so fill it."
        )
    return column


def _as_time(column: pd.Series) -> pd.Series:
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


def _join_parts(parts: pd.DataFrame) -> pd.Series:
    """One time from several columns. They go from coarse to fine, unless their names say otherwise."""
    import pandas as pd

    names = list(parts)
    if all(_unit_of(name) in _UNITS for name in names):
        names.sort(key=lambda name: _UNITS.index(_unit_of(name)))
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


def _as_part(column: pd.Series) -> pd.Series:
    import pandas as pd

    if column.dtype.kind == "O":
        text = column.astype(str).str.strip().str.lower()
        if text.str[:3].isin(_MONTHS).all():
            return text.str[:3].map(_MONTHS.index) + 1
        if text.str.fullmatch("q[1-4]").all():
            return text.str[1].astype(int)
        if _is_time_of_day(column):
            clock = text.str.extract(_CLOCK)
            hour, minute, second = (clock[part].astype(float).fillna(0) for part in _SECONDS)
            hour = hour.where(clock["half"].isna(), hour % 12 + 12 * clock["half"].isin(["p"]))
            return pd.to_timedelta(3600 * hour + 60 * minute + second, "s").rename(column.name)
    column = _as_time(column)
    if column.dtype.kind not in "iufmM":
        raise _not_a_time(column)
    return column


def _as_span(part: pd.Series, unit: str) -> pd.Series | None:
    """A part that follows a date, in `unit` unless its name gives another. None if it is too large."""
    import pandas as pd

    if part.dtype.kind in "mM":  # Spreadsheets give a time of day a date of their own.
        return part if part.dtype.kind == "m" else part - part.dt.normalize()
    if _unit_of(part.name) in _SECONDS:
        unit = _unit_of(part.name)
    elif part.max() > _CYCLES[unit]:
        return None
    return pd.to_timedelta(part * _SECONDS[unit], "s")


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
    cycle = max(usual - min(fine.min(), step) + step, _CYCLES.get(_unit_of(fine.name), 0))
    return coarse * cycle + coarse.map(extra.cumsum() - extra) + fine


def _unit_of(name: object) -> str:
    """A column's name in lower case, with an abbreviation of one of the `_UNITS` spelt out."""
    folded = str(name).casefold()
    return _ABBREVIATIONS.get(folded, folded)


def _is_time_of_day(column: pd.Series) -> bool:
    text = column.drop_duplicates().astype(str).str.strip().str.lower()
    return column.dtype.kind == "O" and bool(
        text.str.fullmatch(_CLOCK).all() and not text.str.isdigit().any()
    )


def _not_a_time(column: pd.Series) -> KernwerkError:
    return KernwerkError(
        f"The time column {column.name!r} must hold finite numbers or dates such as 2024-01-31, not "
        f"{str(column.iloc[0])!r}. Convert it; or, if the rows are in order and evenly spaced, drop it."
    )


def _as_numbers(times: pd.Series, trial: np.ndarray, messages: Messages) -> tuple[np.ndarray, int]:
    """The times as numbers, and how many missing steps in a row are a holiday and no gap."""
    if times.dtype.kind == "m":
        return times.dt.total_seconds().to_numpy(), 0
    if times.dtype.kind != "M":
        if times.dtype.kind not in "iuf" or not np.isfinite(times.to_numpy(float)).all():
            raise _not_a_time(times)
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
    also = f", nor do {holidays} breaks of up to {_MAX_HOLIDAY} days, taken as holidays" if holidays else ""
    messages.note(f"{times.name!r} counts working days, so weekends do not count as gaps{also}.")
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


def split_levels(table: pd.DataFrame, levels: list[str], time: list[str]) -> tuple[list[str], list[str]]:
    """Return the columns of the time, and the levels that name the trials.

    (year, firm) is a panel, and (date, hour) is one series. Read as a panel, the second would have lags of
    whole days, and so a wrong graph. An index is therefore refused unless its names or values tell which.

    `table` has the levels as columns, and `time` is what the user has named. Both lists are empty where the
    times do not repeat, since the index then says nothing of trials.
    """
    is_named = bool(time)
    time = time or _find_time(table, levels)
    if not time:
        raise KernwerkError(
            f"It is not clear which levels of the index ({format_names(levels)}) are the time. Name them in "
            "time, and any level of subjects in trial. If the index means nothing, reset_index(drop=True)."
        )
    others = [name for name in levels if name not in time]
    if others and not table.duplicated(time).any():
        return [], []
    if not is_named:
        time = _add_time_parts(table, time, others)
        others = [name for name in others if name not in time]
    for name in others:
        # `trial` takes one level, so where there are several, `time` has to settle what is in doubt.
        is_settled = is_named and len(others) > 1 and _unit_of(name) not in _UNITS
        if not is_settled and _may_be_time_part(table, name, time, levels):
            panel = f"trial={name!r}" if len(others) == 1 else f"time={time} alone"
            raise KernwerkError(
                f"The level {name!r} of the index may be a part of the time, or may name subjects. Give "
                f"time={[*time, name]} for the first, or {panel} for the second."
            )
    return time, others


def _find_time(table: pd.DataFrame, levels: list[str]) -> list[str]:
    """The columns that look like the time. Failing those, the numbers beside a level of text or subjects."""
    subjects = [name for name in levels if _names_subjects(name)]
    dated = [name for name in table if name not in subjects and _looks_like_time(name, table[name])]
    numeric = [name for name in levels if name not in subjects and table[name].dtype.kind in "iuf"]
    units = [name for name in levels if _unit_of(name) in _UNITS]
    return dated or units or (numeric if len(levels) == 2 and len(numeric) == 1 else [])


def _looks_like_time(name: str, column: pd.Series) -> bool:
    """Whether a column holds dates, or whole numbers under a name such as year."""
    if name.casefold() in _TIME_NAMES and not (column.dtype.kind == "f" and (column % 1).any()):
        return True
    return column.dtype.kind in "OmM" and _as_time(column.dropna().drop_duplicates()).dtype.kind in "mM"


def _add_time_parts(table: pd.DataFrame, time: list[str], others: list[str]) -> list[str]:
    """Add the levels that can only be parts of the time, and order all parts from coarse to fine."""
    dates = [name for name in time if _unit_of(name) == "date" or table[name].dtype.kind == "M"]
    # Beside a date, a month is no finer part of the time: it may be that of a futures contract.
    has_years = all(table[name].dtype.kind in "iuf" for name in time)
    parts = [
        name
        for name in others
        if _unit_of(name) in _UNITS
        or _is_time_of_day(table[name])
        or (has_years and _is_month_name(table[name]))
    ]
    return list(dict.fromkeys([*dates, *time, *parts]))


def _may_be_time_part(table: pd.DataFrame, name: str, time: list[str], levels: list[str]) -> bool:
    import pandas as pd

    labels = table[name].drop_duplicates()
    text = labels.astype(str).str.strip().str.lower()
    if len(labels) == 1 or _names_subjects(name):
        return False
    if _names_period(name) or text.str.fullmatch(_PERIOD_LABEL).all():
        return True
    if _is_time_of_day(labels) or _is_month_name(labels):
        return True
    if all(map(_names_subjects, text.dropna())):  # As in "firm 1" and "firm 2".
        return False
    numbers = pd.to_numeric(text, errors="coerce")
    # Large numbers are identifiers, unless they are round, as times such as 930 and 1015 are.
    if numbers.min() > max(_CYCLE_LENGTHS) and (numbers % 5).any():
        return _neighbours_depend(table, name, time, levels)
    # A panel's usual layout has all the times of one subject, and then those of the next.
    keys = [level for level in levels if level not in time]
    is_by_subject = (
        table.groupby(keys, sort=False, observed=True, dropna=False).ngroup().is_monotonic_increasing
    )
    is_numeric, is_cycle = numbers.notna().all(), len(labels) in _CYCLE_LENGTHS
    if (is_numeric or is_cycle) and not is_by_subject:
        return True
    if is_numeric and is_cycle and numbers.max() <= len(labels):
        return True
    return _neighbours_depend(table, name, time, levels)


def _names_subjects(name: str) -> bool:
    """`store_id` does, but `slot_id` and `trial_day` do not."""
    return any(map(_SUBJECT_WORD.fullmatch, _words(name))) and not _names_period(name)


def _names_period(name: str) -> bool:
    return any(_unit_of(word) in _UNITS or _PERIOD_WORD.fullmatch(word) for word in _words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def _is_month_name(column: pd.Series) -> bool:
    """Whether all labels are English names of months, or their first three letters or more."""
    text = column.drop_duplicates().astype(str).str.strip().str.lower()
    return all(
        len(label) >= 3 and any(month.startswith(label) for month in _MONTH_NAMES)
        for label in text.fillna("")
    )


def _neighbours_depend(table: pd.DataFrame, name: str, time: list[str], levels: list[str]) -> bool:
    """Whether the series at one label go with those at the label before it more than with a distant one.

    Consecutive steps of one series do. Subjects, whose order means nothing, do not, even under common shocks.
    """
    from scipy.special import ndtri

    series = table.drop(columns=[*time, *levels]).select_dtypes("number")
    keys = [*time, *(level for level in levels if level not in (*time, name))]
    label = table.groupby(name, sort=False, observed=True, dropna=False).ngroup().to_numpy()
    moment = table.groupby(keys[::-1], observed=True, dropna=False).ngroup().to_numpy()
    count = label.max() + 1
    # A table that fills so little of the grid has no labels that recur at each time.
    if count < 3 or series.empty or (moment.max() + 1) * count > 10 * len(table):
        return False
    grid = np.full((moment.max() + 1, count, series.shape[1]), np.nan)
    grid[moment, label] = series.rank(pct=True).to_numpy(float, na_value=np.nan)
    # Changes from one time to the next are free of each label's offset, and of most persistence.
    changes = np.diff(grid, axis=0)
    before, distant = np.roll(changes, 1, axis=1), np.roll(changes, count // 2 + 1, axis=1)
    now, contrast = (
        np.nan_to_num(v[:, 1:]).reshape(-1, series.shape[1]) for v in (changes, before - distant)
    )
    # Differencing white noise makes the variance of these sums 1.5 times that of independent terms.
    errors = np.sqrt(1.5 * np.square(now).T @ np.square(contrast))
    z = np.abs(now.T @ contrast) / np.maximum(errors, 1e-12)
    return bool(z.max() > -ndtri(_NEIGHBOUR_LEVEL / (2 * z.size)))
