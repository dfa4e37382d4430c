"""Split the levels of a MultiIndex into the time and the trials."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from kernwerk import KernwerkError
from kernwerk_plugins.granger._data.calendar import UNITS, is_month_name, is_time_of_day, unit_of
from kernwerk_plugins.granger._data.clock import looks_like_time
from kernwerk_plugins.granger._messages import format_names

if TYPE_CHECKING:
    import pandas as pd

# The last word of a level's name, if the level names subjects.
_SUBJECT_NAME = re.compile(
    "id|subject|participant|patient|person|individual|user|customer|household|animal|trial|run|entity|unit|"
    "firm|company|bank|ticker|stock|store|product|country|state|region|county|city|site|station|sensor|device"
)
# Names of levels, and labels in them, that suggest a part of the time but not its order or its length.
_PERIOD_NAME = re.compile("season|shift|slot|interval|half|semester|term|weekday|dayofweek|dow|doy")
_PERIOD_LABEL = re.compile(
    r"spring|summer|autumn|fall|winter|morning|noon|afternoon|evening|day|night|early|late|am|pm|[qh][1-4]|"
    r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
)
# How many quarters, days, months, hours, half hours, weeks, minutes or quarter hours make a longer unit.
_CYCLE_LENGTHS = (4, 7, 12, 24, 48, 52, 53, 60, 96, 365, 366)
# The share of true panels that the test of neighbouring labels may refuse.
_NEIGHBOUR_LEVEL = 0.01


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
        is_settled = is_named and len(others) > 1 and unit_of(name) not in UNITS
        if not is_settled and _may_be_time_part(table, name, time, levels):
            panel = f"trial={name!r}" if len(others) == 1 else f"time={time} alone"
            raise KernwerkError(
                f"The level {name!r} of the index may be a part of the time, or may name subjects. Give "
                f"time={[*time, name]} for the first, or {panel} for the second."
            )
    return time, others


def _find_time(table: pd.DataFrame, levels: list[str]) -> list[str]:
    """The columns that look like the time. Failing those, the numbers in an index of text and numbers."""
    if time := [name for name in table if looks_like_time(name, table[name])]:
        return time
    if time := [name for name in levels if unit_of(name) in UNITS]:
        return time
    numeric = [name for name in levels if table[name].dtype.kind in "iuf"]
    return numeric if len(levels) == 2 and len(numeric) == 1 else []


def _add_time_parts(table: pd.DataFrame, time: list[str], others: list[str]) -> list[str]:
    """Add the levels that can only be parts of the time, and order all parts from coarse to fine."""
    dates = [name for name in time if unit_of(name) == "date" or table[name].dtype.kind == "M"]
    # Beside a date, a month is no finer part of the time: it may be that of a futures contract.
    has_years = all(table[name].dtype.kind in "iuf" for name in time)
    parts = [
        name
        for name in others
        if unit_of(name) in UNITS or is_time_of_day(table[name]) or (has_years and is_month_name(table[name]))
    ]
    return list(dict.fromkeys([*dates, *time, *parts]))


def _may_be_time_part(table: pd.DataFrame, name: str, time: list[str], levels: list[str]) -> bool:
    import pandas as pd

    last_word = ["", *re.findall("[a-z]+", name.casefold())][-1]
    if _SUBJECT_NAME.fullmatch(last_word) or table[name].nunique() == 1:
        return False
    labels = table[name].drop_duplicates()
    text = labels.astype(str).str.strip().str.lower()
    if unit_of(name) in UNITS or _PERIOD_NAME.fullmatch(last_word) or text.str.fullmatch(_PERIOD_LABEL).all():
        return True
    if is_time_of_day(labels) or is_month_name(labels):
        return True
    # A panel's usual layout has all the times of one subject, and then those of the next.
    keys = [level for level in levels if level not in time]
    is_by_subject = (
        table.groupby(keys, sort=False, observed=True, dropna=False).ngroup().is_monotonic_increasing
    )
    numbers = pd.to_numeric(text, errors="coerce")
    is_numeric, is_cycle = numbers.notna().all(), len(labels) in _CYCLE_LENGTHS
    if (is_numeric or is_cycle) and not is_by_subject:
        return True
    if is_numeric and is_cycle and numbers.max() <= len(labels):
        return True
    return _neighbours_depend(table, name, time, levels)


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
