"""Dates from text. The whole column decides whether the day or the month comes first."""

import re
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._tables.numbers import matches
from kernwerk._tables.patterns import DATE, MONTHS

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

_ISO = (
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}(?::[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)?(?:Z|[-+][0-9:]+)?)?"
)
_PIVOT = 69  # As in POSIX: 68 is 2068, and 69 is 1969.


@dataclass
class Dates:
    """A column's distinct cells, taken apart."""

    cells: pa.Array
    #: The day, the time and the zone of each cell. None where all are ISO dates.
    parts: pa.StructArray | None
    #: The distinct days under each order that makes dates of them all.
    readings: dict[str, list[date]]

    @classmethod
    def of(cls, cells: pa.Array) -> "Dates | None":
        if matches(cells, _ISO).all():
            return cls(cells, None, {})
        parts = pc.extract_regex(cells, f"^(?:{DATE})$")
        if parts.null_count:
            return None
        days = pc.unique(parts.field("day")).to_pylist()
        readings = {}
        for order in ORDERS:
            try:
                readings[order] = [_day(day, order) for day in days]
            except ValueError:
                continue
        return cls(cells, parts, readings) if readings else None

    def orders(self) -> list[str]:
        """The orders that the column leaves open. There are none where the order makes no difference."""
        readings = self.readings
        if len(readings) != 1 and all(days == next(iter(readings.values())) for days in readings.values()):
            return [] if len(readings) != 2 or "ymd" not in readings else [next(iter(readings))]
        if "dmy" in readings and matches(self.cells, r"[0-9]+\..*").all():
            return ["dmy"]
        # Read the wrong way round, a daily or monthly series has leaps.
        even = [order for order, days in readings.items() if _is_even(days)]
        if len(even) == 1:
            return even
        return [order for order in readings if order != "ymd"] or ["ymd"]

    def has_short_years(self) -> bool:
        return self.parts is not None and not matches(self.parts.field("day"), ".*[0-9]{4}.*").all()

    def parse(self, order: str | None) -> pd.DatetimeIndex | None:
        written = self.cells
        if self.parts is not None:
            days = self.readings.get(order or "") or next(iter(self.readings.values()))
            times = self.parts.field("time").dictionary_encode()
            written = pc.binary_join_element_wise(
                pa.array(map(str, days)).take(self.parts.field("day").dictionary_encode().indices),
                pa.array(map(_time, times.dictionary.to_pylist())).take(times.indices),
                pc.replace_substring_regex(self.parts.field("zone").cast(pa.string()), "(?i)UTC|GMT|z", "Z"),
                "",
            )
        for utc in (False, True):  # Offsets that differ, as over summer time, need a common zone.
            try:
                parsed = pd.to_datetime(written.to_numpy(zero_copy_only=False), format="ISO8601", utc=utc)
            except ValueError:
                continue
            if isinstance(parsed, pd.DatetimeIndex):
                return parsed
        return None


def _day(text: str, order: str) -> date:
    numbers = re.findall(r"\d+", text)
    names = [MONTHS[word] for word in re.findall(r"[^\W\d]+", text.lower()) if word in MONTHS]
    if names:
        day, year = ["1", *numbers][-2:]
        if len(day) == 4:
            day, year = year, day
        month = str(names[0])
    else:
        order = "ymd" if len(numbers[0]) == 4 else order
        day, month, year = (numbers[order.index(part)] for part in "dmy")
    if len(year) not in (2, 4):
        raise ValueError(text)
    century = 0 if len(year) == 4 else 1900 if int(year) >= _PIVOT else 2000
    return date(century + int(year), int(month), int(day))


def _time(text: str) -> str:
    if not text:
        return ""
    hour, minute, second, fraction = [*re.findall(r"\d+", text), "", "", ""][:4]
    if text[-1] in "mM":
        hour = str(int(hour) % 12 + 12 * (text[-2] in "pP"))
    return f"T{hour:0>2}:{minute:0>2}:{second:0>2}{'.' if fraction else ''}{fraction}"


def _is_even(days: list[date]) -> bool:
    steps = np.diff(sorted({day.toordinal() for day in days}))
    return len(steps) > 2 and steps.max() <= max(4, 1.2 * steps.min()) and steps.min() < 100
