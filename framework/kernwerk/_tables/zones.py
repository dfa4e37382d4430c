"""Time zones: which one a column of dates is in, and how later files get onto training's clock."""

from datetime import timezone
from functools import partial
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from kernwerk._tables.cells import (
    TypedColumn,
)
from kernwerk._tables.context import (
    ColumnFormat,
    Context,
)

_HOUR = pd.Timedelta(hours=1)


def to_zoned(context: Context, name: str, cells: pd.Series, known: ColumnFormat | None) -> TypedColumn:
    if known or context.zone:
        cells = pd.Series(put_in_zone(context, name, *_split_offsets(cells)), cells.index)
    return TypedColumn(cells, ColumnFormat("date", zone=zone_of_column(cells)))


def put_in_zone(
    context: Context, name: str, clock: pd.DatetimeIndex, offsets: pd.TimedeltaIndex
) -> pd.DatetimeIndex:
    """Later times go on training's clock, which the model learnt. A given zone is for the side without."""
    known, given, warn = context.record.get(name), context.zone, partial(context.warn, name)
    has_zone, lacks_zone = offsets.notna() & clock.notna(), offsets.isna() & clock.notna()
    if known is None:
        own = zone_of(clock, offsets) if offsets.nunique() == 1 else "UTC" if has_zone.any() else None
        zone = local = given or own
    else:
        zone = known.zone or (given if has_zone.any() else None)
        local = given or zone
    if zone is None:
        if has_zone.any():
            warn(
                "has time zones, unlike in training, so its local times are used and the zones ignored. Set "
                "data.timezone."
            )
        return clock
    if lacks_zone.any() and not given:
        warn(f"has times without a zone, which are taken to be in {zone}. If not, set data.timezone.")
    assumed = clock.tz_localize(local, ambiguous=np.ones(len(clock), bool), nonexistent="shift_forward")
    times = (clock - offsets).tz_localize("UTC").where(has_zone, assumed.tz_convert("UTC")).tz_convert(zone)
    if known is not None and known.zone is None:
        return times.tz_localize(None)
    if known is not None and zone.startswith(("UTC+", "UTC-")):  # Training saw one season of some place.
        if given and has_zone.any():
            return times.tz_convert(given).tz_localize(None).tz_localize(zone)
        if ((abs(times.tz_localize(None) - clock) == _HOUR) & (offsets != 0 * _HOUR) & has_zone).any():
            warn(
                f"has a time zone that is an hour away from the training data's, {zone}, and is converted to "
                "that. If this is a change of summer time, set data.timezone to the place's zone, such as "
                "Europe/Berlin."
            )
    return times


def zone_of_column(times: pd.Series) -> str | None:
    zone = times.dt.tz
    return None if zone is None else getattr(zone, "key", None) or zone_of(*_split_offsets(times))


def zone_of(clock: pd.DatetimeIndex, offsets: pd.TimedeltaIndex) -> str | None:
    """The one offset, or a zone whose summer time explains all offsets, or else UTC."""
    clock, offsets = clock[offsets.notna()], offsets[offsets.notna()]
    if offsets.nunique() < 2:
        return str(timezone(offsets[0])) if len(offsets) else None
    instants, probes = (clock - offsets).tz_localize("UTC"), np.unique(offsets, return_index=True)[1]
    places = sorted(zone for zone in available_timezones() if "/" in zone)
    # Among zones that agree on the data, those of the large cities are the likeliest.
    for zone in ["America/New_York", "Europe/Berlin", "Europe/London", *places]:
        parts = (probes, slice(None))  # A time for each offset rules out most zones at once.
        if all((instants[s].tz_convert(ZoneInfo(zone)).tz_localize(None) == clock[s]).all() for s in parts):
            return zone
    return "UTC"


def _split_offsets(times: pd.Series) -> tuple[pd.DatetimeIndex, pd.TimedeltaIndex]:
    """The clock's time and its offset from UTC, which is NaT where there is no zone."""
    index = pd.DatetimeIndex(times)
    clock = index.tz_localize(None)
    return clock, clock - (index.tz_convert(None) if index.tz else pd.NaT)
