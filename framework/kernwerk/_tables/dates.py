"""Dates from text, and the orders of day and month that a column allows."""

import re
from contextlib import suppress
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._tables.numbers import matches
from kernwerk._tables.patterns import DATE, DURATION, MONTHS, PERIOD, ZONES

ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

_ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ](?:[01][0-9]|2[0-3])(?::[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)?)?"
_PIVOT = 69  # As in POSIX: 68 is 2068, and 69 is 1969.
_TELLING_DAYS = 7  # So many are in order by chance once in 2,520 times.


class Dates:
    """A column's distinct cells, taken apart into day, time and zone."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells, self.parts, days = cells, list[pa.Array](), []
        if not matches(cells, _ISO).all():
            parts = pc.extract_regex(cells, f"^(?:{DATE})$").flatten()
            self.parts = [part.fill_null("").dictionary_encode() for part in parts]
            days = self.parts[0].dictionary.to_pylist()
        #: The distinct days under each order, with NaT where it makes no date.
        self.days = {
            order: np.array([_parse_day(day, order) for day in days], "datetime64[D]") for order in ORDERS
        }
        self.mark = "." if any(re.match(r"\d+\. ?\d+\.", day) for day in days) else "/"
        self.has_short_years = not all(re.search(r"\d{4}", day) for day in days)

    def orders(self) -> list[str]:
        """The orders that make dates of all cells, and that their pattern does not rule out."""
        days = {order: found for order, found in self.days.items() if not np.isnat(found).any()}
        if not days or self.example() is None:
            return [*days][:1]
        if "dmy" in days and self.mark == ".":
            return ["dmy"]
        # Read the wrong way round, a daily or monthly series has leaps.
        others = [order for order in days if order != "ymd"]
        if len(even := [order for order in others if _is_even(days[order])]) == 1:
            return even
        is_closest = "ymd" in days and all(4 * np.ptp(days["ymd"]) < np.ptp(days[order]) for order in others)
        return ["ymd", *others] if is_closest else others

    def sorting(self, rows: np.ndarray) -> list[str]:
        """The possible orders under which the rows, as positions among the cells, rise or fall throughout."""
        days = self.parts[0].indices.to_numpy()[rows]
        # The dates of a panel start again with each subject. Among enough, their first appearances tell.
        days = pd.unique(days) if len(self.days["dmy"]) >= _TELLING_DAYS else days
        steps = {order: np.diff(self.days[order][days]).astype(np.int64) for order in self.orders()}
        return [order for order, step in steps.items() if (step >= 0).all() or (step <= 0).all()]

    def unreadable(self, order: str) -> bool:
        """Whether some cell is a date only in another order."""
        return any((np.isnat(self.days[order]) & ~np.isnat(other)).any() for other in self.days.values())

    def example(self, first: str = "dmy", second: str = "mdy", both: bool = False) -> str | None:
        """A cell on which the orders disagree. With `both`, one of which each makes a date."""
        a, b, c = self.days[first], self.days[second], self.days["ymd"]
        differ = (a.view(np.int64) != b.view(np.int64)) | (not both and ~np.isnat(c) & (a != c))
        differ &= ~(np.isnat(a) | np.isnat(b)) | (not both)
        return self.parts[0].dictionary[differ.argmax()].as_py() if self.parts and differ.any() else None

    def parse(self, order: str) -> tuple[pd.DatetimeIndex, pd.TimedeltaIndex]:
        """The clock's time and its offset from UTC. A day that needs another order gets it."""
        if not self.parts:
            clock = pd.to_datetime(
                self.cells.to_numpy(zero_copy_only=False), format="ISO8601", errors="coerce"
            )
            return clock, pd.to_timedelta(np.full(len(clock), np.nan))
        days = self.days[order]
        for other in ("dmy", "mdy"):
            days = np.where(np.isnat(days), self.days[other], days)
        times, offsets = (
            np.array([*map(read, part.dictionary.to_pylist())], "timedelta64[us]")[part.indices.to_numpy()]
            for read, part in zip((_parse_time, _parse_offset), self.parts[1:], strict=True)
        )
        return pd.DatetimeIndex(days[self.parts[0].indices.to_numpy()] + times), pd.TimedeltaIndex(offsets)


def are_durations(cells: pa.Array) -> bool:
    """Cells that could all be times of day are not."""
    return bool(matches(cells, DURATION).all() and not matches(cells, "([01]?[0-9]|2[0-4]):[0-9:.]*").all())


def durations(cells: pa.Array) -> np.ndarray:
    parts = pc.extract_regex(cells, f"^{DURATION}$").flatten()
    is_negative = matches(parts.pop(1), "-")
    days, hours, minutes, seconds = (pc.utf8_lpad(part, 1, "0").cast("float64").to_numpy() for part in parts)
    total = 86400 * days + np.where(is_negative, -1, 1) * (3600 * hours + 60 * minutes + seconds)
    return (total * 1e6).round().astype("timedelta64[us]")


def _parse_day(text: str, order: str) -> date | None:
    numbers, letters = re.findall(r"\d+", text), re.findall(r"[^\W\d]+", text.lower())
    names = [MONTHS[word] for word in letters if word in MONTHS]
    with suppress(ValueError, IndexError):
        if re.fullmatch(f"(?i){PERIOD}", text):
            number, year = map(int, sorted(numbers, key=len))
            if letters == ["w"]:
                return date.fromisocalendar(year, number, 1)
            return date(year, 3 * number - 2 if letters == ["q"] else number, 1)
        if names:
            day, last = ["1", *numbers][-2:]
            day, month, digits = (last, str(names[0]), day) if len(day) == 4 else (day, str(names[0]), last)
        else:
            order = "ymd" if len(numbers[0]) == 4 else order
            day, month, digits = (numbers[order.index(part)] for part in "dmy")
        if len(digits) in (2, 4):
            century = 0 if len(digits) == 4 else 1900 if int(digits) >= _PIVOT else 2000
            return date(century + int(digits), int(month), int(day))
    return None


def _parse_time(text: str) -> int | None:
    """Microseconds since midnight. 24:00 is the end of the day."""
    hour, minute, second, fraction = [*re.findall(r"\d+", text), "0", "0", "0", "0"][:4]
    hours = int(hour) % 12 + 12 * ("p" in text.lower()) if "m" in text.lower() else int(hour)
    total = ((hours * 60 + int(minute)) * 60 + int(second)) * 10**6 + int(f"{fraction:0<6.6}")
    return total if total <= 86400 * 10**6 and int(minute) < 60 else None


def _parse_offset(text: str) -> int | None:
    if found := re.search(r"([-+])(\d\d?):?(\d\d)?$", text):
        return int(f"{found[1]}{60 * int(found[2]) + int(found[3] or 0)}") * 60 * 10**6
    return int(ZONES[text.upper()] * 3600) * 10**6 if text else None


def _is_even(days: np.ndarray) -> bool:
    steps = np.diff(np.unique(days)).astype(int)
    return len(steps) > 2 and steps.max() <= max(4, 1.2 * steps.min()) and steps.min() < 100
