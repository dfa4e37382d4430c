"""Converts a column to dates: whether the day or the month comes first, and on which clock."""

import re
from datetime import timezone
from functools import partial
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._storage.upgrade import FORMAT_2
from kernwerk._tables.cells import TextColumn, TypedColumn
from kernwerk._tables.context import Context
from kernwerk._tables.dates import ORDERS, Dates
from kernwerk._tables.numbers import matches
from kernwerk._tables.patterns import PERIOD
from kernwerk._tables.record import ColumnFormat

_DATE_NAME = re.compile(
    r"(?i)(^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))(date(time)?|datum|fecha|timestamp|day|tag|jour|d[ií]a)($|[\W_])"
)
_SERIAL_DAYS = (20_000, 70_000)  # From 1954 to 2091, as a spreadsheet counts.
# Under any other name, the numbers must lie from 1990 to 2049, and most must be a day, a week, a month or a
# quarter after the one before.
_RECENT_DAYS, _CALENDAR_STEPS, _MIN_STEPS = (32_874, 54_788), (1, 7, 28, 29, 30, 31, 90, 91, 92), 8
_HOUR = pd.Timedelta(hours=1)


def to_dates(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> TypedColumn:
    dates = column.dates
    if known and (is_number := matches(column.values, r"[0-9]+(\.[0-9]+)?")).any():
        number = column.values[is_number.argmax()]
        raise KernwerkError(f"has the number {number} among the dates in {name!r}. Format them as dates.")
    order = _choose_order(context, name, column, known) if dates.example() else None
    clock, offsets = dates.parse(order or "dmy")
    if not known and clock.hasnans:
        return column.as_text()
    if order in ("dmy", "mdy"):
        context.habits["dates"] = str(order)
    times = _put_in_zone(context, name, clock, offsets)
    zone = context.zone or (None if known else _zone_of(clock, offsets))
    found = ColumnFormat("date", order=order and order + dates.mark, zone=zone)
    return TypedColumn(column.spread(times.array), found)


def to_zoned(context: Context, name: str, cells: pd.Series, known: ColumnFormat | None) -> TypedColumn:
    if known or context.zone:
        cells = pd.Series(_put_in_zone(context, name, *_split_offsets(cells)), cells.index)
    return TypedColumn(cells, ColumnFormat("date", zone=zone_of_column(cells)))


def _choose_order(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> str:
    dates, options = column.dates, context.options
    if options.yearfirst or options.dayfirst is not None:
        order = "ymd" if options.yearfirst else "dmy" if options.dayfirst else "mdy"
        if not dates.unreadable(order):
            return order
        option = "data.yearfirst" if options.yearfirst else "data.dayfirst"
        raise KernwerkError(f"has dates in {name!r} that cannot be read {ORDERS[order]}. Leave {option} out.")
    if known:
        return _choose_later_order(name, dates, known, context.orders)
    orders = [order for order in dates.orders() if order != "ymd" or options.yearfirst is None]
    related = context.orders or {context.habits.get("dates", "")}
    if len(related) == 1 and related <= {*orders} and "ymd" not in orders:
        orders = [*related]
    elif len(orders) > 1 and context.is_format_3:
        is_european = context.sep == ";" or "," in context.decimals
        orders = ["ymd" if "ymd" in orders else "dmy" if is_european else "mdy"]
    elif len(orders) > 1:
        orders = [order for order in column.sorting() if order in orders] or orders
    if len(orders) != 1:
        years = ", or data.yearfirst=true" if dates.has_short_years else ""
        raise KernwerkError(
            f"has dates such as {dates.example()} in column {name!r}, and nothing shows their order. Set "
            f"data.dayfirst=true or data.dayfirst=false{years}."
        )
    years = ", with years from 1969 to 2068" if dates.has_short_years else ""
    context.notes.append(f"Dates in {name!r} are read {ORDERS[orders[0]]}{years}.")
    return orders[0]


def _choose_later_order(name: str, dates: Dates, known: ColumnFormat, elsewhere: set[str]) -> str:
    recorded = known.order[:3] if known.order else None
    if dates.mark == "." and not (known.order or "").endswith("."):  # Only days come before a dot.
        recorded = "dmy"
    possible = [
        order for order in ORDERS if not dates.unreadable(order) and order in ("dmy", "mdy", recorded)
    ]
    if recorded in possible:
        return str(recorded)
    order = possible[0] if len(possible) == 1 else min(elsewhere) if len(elsewhere) == 1 else None
    first, second = (recorded, order) if recorded and order else ("dmy", "mdy")
    example = dates.example(first, second, both=True)
    if example is None or (order and not recorded):
        return order or "dmy"
    why = f"other dates are not {ORDERS[recorded]}, as in training" if recorded else "nothing shows its order"
    raise KernwerkError(
        f"has {example} in column {name!r}, and {why}. Set data.dayfirst=true or data.dayfirst=false."
    )


def warn_of_serial_days(context: Context, name: str, cells: pd.Series) -> None:
    """Amounts and ids can look the same, so such a column is not converted."""
    first, last = cells.min(), cells.max()
    if not (cells.count() and _SERIAL_DAYS[0] <= first and last <= _SERIAL_DAYS[1]):
        return
    steps = np.diff(np.unique(cells.dropna().to_numpy(float) // 1))
    is_calendar = len(steps) >= _MIN_STEPS and np.isin(steps, _CALENDAR_STEPS).mean() > 0.75
    if _DATE_NAME.search(name) or (is_calendar and _RECENT_DAYS[0] <= first and last <= _RECENT_DAYS[1]):
        advice = "They stay numbers. If they are dates, format them as such."
        context.warn(name, f"seems to hold a spreadsheet's day numbers, such as {first:g}. {advice}")


def was_text(context: Context, column: TextColumn) -> bool:
    """Whether a resumed run began with these dates or durations as text."""
    new_forms = "(?i:.*[0-9] ?[ap][.].*|.*[\u00a0\u202f\u2009][ap].*)"
    if context.options.timezone == FORMAT_2:
        new_forms += f"|(?i:{PERIOD})|.* 24:00.*|.* [A-Z]+[DES]T"
    elif not context.is_format_3:
        return False
    return column.kind == "duration" or bool(matches(column.values, new_forms).any())


def _split_offsets(times: pd.Series) -> tuple[pd.DatetimeIndex, pd.TimedeltaIndex]:
    """The clock's time and its offset from UTC, which is NaT where there is no zone."""
    index = pd.DatetimeIndex(times)
    clock = index.tz_localize(None)
    return clock, clock - (index.tz_convert(None) if index.tz else pd.NaT)


def _zone_of(clock: pd.DatetimeIndex, offsets: pd.TimedeltaIndex) -> str | None:
    """The one offset, or a zone whose summer time explains all offsets, or else UTC."""
    clock, offsets = clock[offsets.notna()], offsets[offsets.notna()]
    if offsets.nunique() < 2:
        return str(timezone(offsets[0])) if len(offsets) else None
    instants, probes = (clock - offsets).tz_localize("UTC"), np.unique(offsets, return_index=True)[1]
    places = sorted(zone for zone in available_timezones() if "/" in zone)
    # Among zones that agree on the data, those of the large cities are the likeliest.
    for zone in ["America/New_York", "Europe/Berlin", "Europe/London", *places]:
        if all(
            (instants[s].tz_convert(ZoneInfo(zone)).tz_localize(None) == clock[s]).all()
            for s in (probes, slice(None))
        ):
            return zone
    return "UTC"


def zone_of_column(times: pd.Series) -> str | None:
    return getattr(times.dt.tz, "key", None) or _zone_of(*_split_offsets(times))


def _put_in_zone(
    context: Context, name: str, clock: pd.DatetimeIndex, offsets: pd.TimedeltaIndex
) -> pd.DatetimeIndex:
    """Later times go on training's clock, which the model learnt. A given zone is for the side without."""
    known, given, warn = context.record.get(name), context.zone, partial(context.warn, name)
    has_zone, lacks_zone = offsets.notna() & clock.notna(), offsets.isna() & clock.notna()
    if known is None:
        own = _zone_of(clock, offsets) if offsets.nunique() == 1 else "UTC" if has_zone.any() else None
        zone = local = given or own
    else:
        zone = known.zone or (given if has_zone.any() else None)
        local = given or zone
    if zone is None:
        if has_zone.any():
            warn("has time zones, unlike in training, and is read by its clock. Set data.timezone.")
        return clock
    if lacks_zone.any() and not given:
        warn(
            f"has times without a zone, which are taken to be in {zone}. If they are not, set data.timezone."
        )
    assumed = clock.tz_localize(local, ambiguous=np.ones(len(clock), bool), nonexistent="shift_forward")
    times = (clock - offsets).tz_localize("UTC").where(has_zone, assumed.tz_convert("UTC")).tz_convert(zone)
    if known is not None and known.zone is None:
        return times.tz_localize(None)
    if known is not None and zone.startswith(("UTC+", "UTC-")):  # Training saw one season of some place.
        if given and has_zone.any():
            return times.tz_convert(given).tz_localize(None).tz_localize(zone)
        if ((abs(times.tz_localize(None) - clock) == _HOUR) & (offsets != 0 * _HOUR) & has_zone).any():
            warn(
                f"is an hour off training's {zone}, and is converted to that. If this is a change of summer "
                "time, set data.timezone to the place's zone, such as Europe/Berlin."
            )
    return times
