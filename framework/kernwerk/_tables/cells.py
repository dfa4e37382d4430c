"""A table's cells before they have a type: their patterns, and their readings as numbers and dates."""

import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._tables.context import AMBIGUOUS_NUMBER, OTHER_MARK, ColumnFormat

#: These mean "missing" in every column. So does NA, except among other two-letter codes.
_MISSING = frozenset(
    "|?|N/A|n/a|NaN|nan|NULL|null|<NA>|NaT|\\N|#N/A|#NV|#DIV/0!|#VALUE!|#REF!|#NUM!|#NAME?|#NULL!".split("|")  # noqa: SIM905
)
#: These mean "missing" among numbers and dates, but may be a category among words.
PLACEHOLDER = (
    r"(?i)[-–—.*_?:/…]+|#?n[./]? ?[ad]\.?|-?nan|null|none|nil|missing|unknown|k\. ?a\.|#[a-z/0]+[!?]"
)
BOOLEANS = {
    "true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False,
    "verdadero": True, "falso": False,
}  # fmt: skip
#: These mean "as in the row above".
DITTOS = frozenset(['"', "“", "”", "„", "〃", '-"-', "-„-"])
#: The start of a comment, but not of #N/A or of a name such as "# of rooms".
COMMENT = r"#(?![A-Z/0]+[!?]?$| (?i:of) )|//|```"

_SPACES = " \u00a0\u202f\u2009"
#: How a workbook's cell in percent format is written, to tell it from text with a % sign.
STORED_PERCENT = "%%"
_CURRENCY = r"(?:[€£¥₹₩₽]|(?:US|R|A|C)?\$|EUR|USD|GBP|CHF)"
_UNIT_SIGN = f"(?:%%?|‰|{_CURRENCY})"
#: A number with a detection limit's sign or a statistician's flag.
FLAGGED = r"[<>≤≥] ?[0-9.,]+|[-0-9.,:]+ [a-z]{1,3}"

_MONTH_NAMES = (
    "january januar jänner janvier enero ene", "february februar février febrero",
    "march märz mrz mars marzo", "april avril abril", "may mai mayo", "june juni juin junio",
    "july juli juillet julio", "august août agosto", "september septembre septiembre",
    "october oktober octobre octubre", "november novembre noviembre",
    "december dezember décembre diciembre",
)  # fmt: skip
_MONTHS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"
}
_MONTH = f"(?:{'|'.join(_MONTHS)})\\.?"
_DAY = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:[0-9]{4}|[0-9]{2})"
#: Months, quarters and weeks, which stand for their first day.
PERIOD = (
    r"(?:1[6-9]|2[01])[0-9]{2}(?:[-/](?:0[1-9]|1[0-2])|[- ]?(?:m[01]?[0-9]|q[1-4]|w[0-5]?[0-9]))"
    r"|(?:q[1-4][-/ ]|(?:0?[1-9]|1[0-2])/)(?:1[6-9]|2[01])[0-9]{2}"
)
#: Hours from UTC. IST is left out, as it names three zones.
_ZONES = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2,
    "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
}  # fmt: skip
_HALF_DAY = rf"[{_SPACES}]?[ap](?:m|\. ?m\.)"
DATE = (
    r"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<day>[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|[0-9]{{1,2}}[-/][0-9]{{1,2}}[-/]{_YEAR}"
    r"|[0-9]{1,2}\. ?[0-9]{1,2}\. ?[0-9]{4}|[0-9]{2}\.[0-9]{2}\.[0-9]{2}"
    rf"|{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}|{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}"
    rf"|[0-9]{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}|{_MONTH}[- ][0-9]{{4}}|{PERIOD})"
    rf"(?:(?:T|,? +)(?P<time>[0-9]{{1,2}}(?:[:.][0-9]{{2}}){{1,2}}(?:[.,][0-9]+)?(?:{_HALF_DAY})?"
    rf"|[0-9]{{1,2}}{_HALF_DAY}|[0-9]{{2}})"
    rf" ?(?P<zone>(?:UTC|GMT)?[-+][01]?[0-9](?::?[0-9]{{2}})?|{'|'.join(_ZONES)})?)?"
)
#: Ends a workbook's duration, to tell it from a time of day. It is invisible.
STORED_DURATION = "\u2060"
#: As spreadsheets, Python and pandas write it.
DURATION = (
    r"(?:(?P<days>-?[0-9]{1,5}) days?,? ?)?(?:(?P<sign>[-+]?)(?P<hours>[0-9]{1,6}):(?P<minutes>[0-5][0-9])"
    rf":(?P<seconds>[0-5][0-9](?:\.[0-9]+)?))?{STORED_DURATION}?"
)

#: Replacements that leave a number with its sign in front, and with nothing around it.
_NUMBER_CLEANUP = (
    ("[−–]", "-"),
    (f"[{_SPACES}]", " "),
    ("’", "'"),
    (f"^(?:{_CURRENCY} *-|- *{_CURRENCY})$", "0"),  # Zero, in accounting format.
    (f" ?{_UNIT_SIGN} ?", ""),
    (r"^\(([0-9.,' ]+)\)$", r"-\1"),
    (r"^([0-9.,' ]+)-$", r"-\1"),
)
_HAS_MARKS = re.compile("|".join(pattern for pattern, _ in _NUMBER_CLEANUP))
_PLACEHOLDER, _DATE = re.compile(PLACEHOLDER), re.compile(DATE)
_TIME = re.compile(rf"(?i)\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?({_HALF_DAY})?|(?=.*:){DURATION}")

PROBED_CELLS, _PROBED_ROWS = 50, 32
ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ](?:[01][0-9]|2[0-3])(?::[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)?)?"
_TIME_OF_DAY = "([01]?[0-9]|2[0-4]):[0-9:.]*"
FIRST_YEAR = 1969  # As in POSIX: 68 is 2068, and 69 is 1969.
_CAPS_AND_CODES = ("99", "100", "999")
_TELLING_DAYS = 7  # So many are in order by chance once in 2,520 times.

TEXT = pa.large_string()
_MAX_LABELS = 10_000  # More are identifiers or free text.

Kind = Literal["empty", "missing", "number", "date", "word"]
_Row = TypeVar("_Row")


@dataclass
class RawTable:
    names: list[str]
    #: Arrow text, or pandas columns from a format that has types.
    columns: list[Any]
    #: Each row's line in the file.
    lines: np.ndarray
    has_header: bool = True


@dataclass
class TypedColumn:
    """A column that has its type, and how it was read."""

    cells: pd.Series
    format: ColumnFormat
    #: For plain numbers and dates, which get their type at once: their text, and how their gaps are spelt.
    written: pa.Array | None = None
    gaps: Collection[str] = ()


class TextColumn:
    """A column of text, of which each distinct cell is looked at once.

    `distinct[rows]` are the cells. Of the distinct ones, `absent` marks those that are missing in any column,
    and `present` those that are not missing among numbers or dates either; these are the `values`.
    """

    def __init__(self, written: pa.Array, codes: set[str], kind: str | None = None, was_text: bool = False):
        self.written, self._kind = written, kind
        self.rows, self.distinct = _encode(pa.chunked_array(written.cast(TEXT)).combine_chunks())
        self.absent, is_na = among(self.distinct, _MISSING | codes), among(self.distinct, ["NA"])
        if is_na.any() and not was_text:
            others = self.distinct.filter(~self.absent & ~is_na)
            if not (matches(others, "[A-Z]{2}|[A-Z]{4}").all() and matches(others, "..").any()):
                self.absent |= is_na
        self.na_is_label = bool((is_na & ~self.absent).any())
        self.present = ~self.absent & ~matches(self.distinct, PLACEHOLDER)
        self.values = self.distinct.filter(self.present)
        if self._kind == "number":  # Training had 1 and 0.
            places = pc.index_in(pc.utf8_lower(self.values), pa.array([*BOOLEANS], TEXT))
            digits = pa.array([f"{truth:d}" for truth in BOOLEANS.values()], TEXT)
            self.values = pc.coalesce(digits.take(places), self.values)

    @cached_property
    def numbers(self) -> "NumberCells":
        return NumberCells(self.values, np.bincount(self.rows, minlength=len(self.distinct))[self.present])

    @cached_property
    def dates(self) -> "Dates":
        return Dates(self.values)

    def sorted_orders(self) -> list[str]:
        """The possible orders of day and month under which the rows rise or fall throughout."""
        dates, places = self.dates, (self.present.cumsum() - 1)[self.rows[self.present[self.rows]]]
        days = dates.parts[0].indices.to_numpy()[places]
        # The dates of a panel start again with each subject. Among enough, their first appearances tell.
        days = pd.unique(days) if len(dates.days["dmy"]) >= _TELLING_DAYS else days
        steps = {order: np.diff(dates.days[order][days]).astype(np.int64) for order in dates.orders()}
        return [order for order, step in steps.items() if (step >= 0).all() or (step <= 0).all()]

    @cached_property
    def kind(self) -> str:
        if self._kind or self.absent.all():
            return self._kind or "number"
        kinds = {kind_of(cell) for cell in self.values[:PROBED_CELLS].to_pylist()}
        if kinds == {"date"} and among(pc.utf8_lower(self.values), BOOLEANS).all():
            return "boolean"
        if len(self.values) > 1 and all(map(_is_season, self.values[:PROBED_CELLS].to_pylist())):
            return "text"
        if kinds == {"date"} and matches(self.values, DURATION).all():
            return "text" if matches(self.values, _TIME_OF_DAY).all() else "duration"
        if "date" in kinds and "number" not in kinds and self.dates.orders():
            return "date"
        may_be_numbers = "number" in kinds or matches(self.values[:1], "[-０-９．]+").any()
        return "number" if may_be_numbers and self.numbers.are_most() else "text"

    def unify_labels(self) -> bool:
        """Give Ulm, ULM and Ulm. their commonest spelling, and say whether there were such labels."""
        if self._kind or len(self.distinct) > _MAX_LABELS:  # A column that was named as text stays as it is.
            return False
        keys = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(self.distinct, "NFKC")), ".")
        labels = keys.dictionary_encode().indices.to_numpy()
        labels = np.where(self.absent, len(labels) + np.arange(len(labels)), labels)
        varies = np.bincount(labels)[labels] > 1
        if not varies.any() or any(map(_case_matters, self.distinct.filter(varies).to_pylist())):
            return False
        usual = pd.Series(np.bincount(self.rows)).groupby(labels).transform("idxmax").to_numpy()
        self.rows = usual[self.rows]
        return True

    def gaps(self, kind: str) -> list[str]:
        """The cells that are missing, in a column of this kind."""
        return self.distinct.filter(self.absent if kind == "text" else ~self.present).to_pylist()

    def spread(self, values: Any, present: np.ndarray | None = None) -> pd.Series:
        """A row for each cell, from a value for each distinct cell that is present."""
        present = self.present if present is None else present
        places = np.where(present, present.cumsum() - 1, -1)[self.rows]
        return pd.Series(pd.api.extensions.take(values, places, allow_fill=True), copy=False)

    def as_text(self, values: pa.Array | None = None) -> TypedColumn:
        """With `values`, these stand for the cells that are present, and all others are missing."""
        cells = self.distinct.filter(~self.absent) if values is None else values
        is_accented = pc.invert(pc.string_is_ascii(cells))
        accented = cells.filter(is_accented).to_pylist()
        composed = [unicodedata.normalize("NFC", cell).removesuffix(STORED_DURATION) for cell in accented]
        words = pc.replace_with_mask(cells, is_accented, pa.array(composed, cells.type)).to_pandas().array
        return TypedColumn(self.spread(words, ~self.absent if values is None else None), ColumnFormat("text"))


Column = TextColumn | TypedColumn


def _encode(cells: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each cell's place among the distinct ones. If a sample has hardly any twice, all count as such."""
    if len(cells) > 2 * _MAX_LABELS:
        sample = cells.take(np.random.default_rng(0).choice(len(cells), _MAX_LABELS + 10, replace=False))
        if len(pc.unique(sample)) > _MAX_LABELS:
            return np.arange(len(cells)), cells
    encoded = cells.dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary


def _is_season(cell: str) -> bool:
    """2009-10 among its like is two years, and no month."""
    return bool(re.fullmatch(r"\d{4}[-/]\d\d", cell)) and (int(cell[:4]) + 1) % 100 == int(cell[-2:])


def _case_matters(label: str) -> bool:
    """As in the grades a and A, the genotype AaBb, the units mW and MW, and keys such as 5000Gv7qJ."""
    is_usual = label in (label.lower(), label.upper(), label.title())
    is_key = len(label) > 5 and " " not in label and bool(re.search(r"(?i)\d[a-z]+\d|\d\d[a-z]{3}", label))
    return is_key or len(set(label.lower())) == 1 or (len(label) <= 4 and not is_usual)


class NumberCells:
    """A column's distinct cells, without what stands around a number, and how often each occurs."""

    def __init__(self, cells: pa.Array, counts: np.ndarray) -> None:
        self.written, self.counts, self.signs = cells, counts, list[str]()
        if not matches(cells, "[-+]?[0-9.,eE]*[0-9]").all():
            signs = pc.unique(pc.extract_regex(cells, f"(?P<s>{_UNIT_SIGN})").drop_null().field(0))
            self.signs = sorted({sign.replace(STORED_PERCENT, "%") for sign in signs.to_pylist()})
            if pc.any(pc.match_substring_regex(cells, "[０-９]")).as_py():
                cells = pc.utf8_normalize(cells, "NFKC")
            for pattern, replacement in _NUMBER_CLEANUP:
                cells = pc.replace_substring_regex(cells, pattern, replacement)
        self.bare, fits = cells, pc.binary_length(cells).to_numpy() <= sys.float_info.max_10_exp
        #: For each decimal mark, which cells are numbers if it is the one.
        self.valid = {mark: matches(cells, number_pattern(mark)) & fits for mark in ".,"}
        point, comma = (counts[self.valid[mark]].sum() for mark in ".,")
        #: The decimal mark under which more cells are numbers.
        self.decimal = None if point == comma else "." if point > comma else ","

    def are_most(self) -> bool:
        """Whether most cells are numbers, flagged or not, in no more than one currency."""
        count = self.counts[self.valid[self.decimal or "."] | matches(self.written, FLAGGED)].sum()
        return 2 * count >= self.counts.sum() and len(self.signs) < 2

    def ambiguous(self) -> list[str]:
        """A cell such as 1.234, and one such as 1,234, if there are any."""
        cells = self.bare.filter(matches(self.bare, AMBIGUOUS_NUMBER))
        return [
            cell for mark in ".," for cell in cells.filter(pc.match_substring(cells, mark))[:1].to_pylist()
        ]

    def may_be_thousands(self) -> bool:
        """Whether whole numbers tower over those with a mark, as 980 does if 1.234 is a fraction."""
        is_whole = matches(self.bare, "[1-9][0-9]{1,2}") & ~among(self.bare, _CAPS_AND_CODES)
        if not is_whole.any():
            return False
        marked = self.plain(".").filter(matches(self.bare, AMBIGUOUS_NUMBER))
        sizes = (np.median(np.abs(as_numbers(each, False))) for each in (self.bare.filter(is_whole), marked))
        return bool(next(sizes) > 3 * next(sizes))

    def plain(self, decimal: str) -> pa.Array:
        """The cells as Python writes numbers."""
        digits = pc.replace_substring_regex(self.bare, rf"^\+|[ '{OTHER_MARK[decimal]}]", "")
        return pc.replace_substring(digits, ",", ".")

    def mark_among(self, marks: str, decimal: str) -> str | None:
        cells = self.bare.filter(self.valid[decimal])
        return next((mark for mark in marks if pc.any(pc.match_substring(cells, mark)).as_py()), None)


def as_numbers(plain: pa.Array, has_gaps: bool) -> np.ndarray:
    values = plain.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    if not (len(plain) and matches(plain, "-?[0-9]+").all()):
        return values
    if np.abs(values).max() < 2**53:
        return values.astype(np.int64)
    whole = np.array([int(cell) for cell in plain.to_pylist()], object)
    return whole if has_gaps or np.abs(values).max() >= 2**63 else whole.astype(np.int64)


class Dates:
    """A column's distinct cells, taken apart into day, time and zone."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells, self.parts, days = cells, list[pa.Array](), []
        if not matches(cells, ISO).all():
            parts = pc.extract_regex(cells, f"^(?:{DATE})$").flatten()
            self.parts = [part.fill_null("").dictionary_encode() for part in parts]
            days = self.parts[0].dictionary.to_pylist()
        #: The distinct days under each order, with NaT where it makes no date.
        self.days = {
            order: np.array([_parse_day(day, order) for day in days], "datetime64[D]") for order in ORDERS
        }
        self.mark = "." if any(re.match(r"\d+\. ?\d+\.", day) for day in days) else "/"
        #: Which of those days have a year of two digits.
        self.is_short = np.array([not re.search(r"\d{4}", day) for day in days], bool)

    def orders(self) -> list[str]:
        """The orders that make dates of all cells, and that their pattern does not rule out."""
        days = {order: found for order, found in self.days.items() if not np.isnat(found).any()}
        if not days or self.example() is None:
            return [*days][:1]
        if "dmy" in days and self.mark == ".":
            return ["dmy"]
        # Read the wrong way round, a daily or monthly series has leaps.
        others = [order for order in days if order != "ymd"]
        even = [order for order in others if _is_even(days[order])]
        if len(even) == 1:
            return even
        is_closest = "ymd" in days and all(4 * np.ptp(days["ymd"]) < np.ptp(days[order]) for order in others)
        return ["ymd", *others] if is_closest else others

    def unreadable(self, order: str) -> bool:
        """Whether some cell is a date only in another order."""
        return any((np.isnat(self.days[order]) & ~np.isnat(other)).any() for other in self.days.values())

    def example(self, first: str = "dmy", second: str = "mdy", both: bool = False) -> str | None:
        """A cell on which the orders disagree. With `both`, one of which each makes a date."""
        a, b, c = self.days[first], self.days[second], self.days["ymd"]
        differ = (a.view(np.int64) != b.view(np.int64)) | (not both and ~np.isnat(c) & (a != c))
        differ &= ~(np.isnat(a) | np.isnat(b)) | (not both)
        return self.parts[0].dictionary[differ.argmax()].as_py() if self.parts and differ.any() else None

    def parse(self, order: str, first_year: int) -> tuple[pd.DatetimeIndex, pd.TimedeltaIndex]:
        """The clock's time and its offset from UTC. A day that needs another order gets it."""
        if not self.parts:
            clock = pd.to_datetime(np.asarray(self.cells), format="ISO8601", errors="coerce")
            return clock, pd.to_timedelta(np.full(len(clock), np.nan))
        days = self.days[order]
        for other in ("dmy", "mdy"):
            days = np.where(np.isnat(days), self.days[other], days)
        months, centuries = days.astype("datetime64[M]"), (years_of(days) - first_year) // 100
        days = np.where(self.is_short & ~np.isnat(days), months - 1200 * centuries + (days - months), days)
        times, offsets = (
            np.array([*map(read, part.dictionary.to_pylist())], "timedelta64[us]")[part.indices.to_numpy()]
            for read, part in zip((_parse_time, _parse_offset), self.parts[1:], strict=True)
        )
        return pd.DatetimeIndex(days[self.parts[0].indices.to_numpy()] + times), pd.TimedeltaIndex(offsets)


def years_of(days: np.ndarray) -> np.ndarray:
    return days.astype("datetime64[Y]").astype(np.int64) + 1970


def _parse_day(text: str, order: str) -> date | None:
    numbers, letters = re.findall(r"\d+", text), re.findall(r"[^\W\d]+", text.lower())
    names = [_MONTHS[word] for word in letters if word in _MONTHS]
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
            year = int(digits) if len(digits) == 4 else FIRST_YEAR + (int(digits) - FIRST_YEAR) % 100
            return date(year, int(month), int(day))
    return None


def _parse_time(text: str) -> int | None:
    """Microseconds since midnight. 24:00 is the end of the day."""
    hour, minute, second, fraction = [*re.findall(r"\d+", text), "0", "0", "0", "0"][:4]
    hours = int(hour) % 12 + 12 * ("p" in text.lower()) if "m" in text.lower() else int(hour)
    total = ((hours * 60 + int(minute)) * 60 + int(second)) * 10**6 + int(f"{fraction:0<6.6}")
    return total if total <= 86400 * 10**6 and int(minute) < 60 else None


def _parse_offset(text: str) -> int | None:
    found = re.search(r"([-+])(\d\d?):?(\d\d)?$", text)
    if found:
        return int(f"{found[1]}{60 * int(found[2]) + int(found[3] or 0)}") * 60 * 10**6
    return int(_ZONES[text.upper()] * 3600) * 10**6 if text else None


def _is_even(days: np.ndarray) -> bool:
    steps = np.diff(np.unique(days)).astype(int)
    return len(steps) > 2 and steps.max() <= max(4, 1.2 * steps.min()) and steps.min() < 100


def as_durations(cells: pa.Array) -> np.ndarray:
    """`pandas.to_timedelta` is slower, and fails on some of these."""
    parts = pc.extract_regex(cells, f"^{DURATION}$").flatten()
    is_negative = matches(parts.pop(1), "-")
    days, hours, minutes, seconds = (pc.utf8_lpad(part, 1, "0").cast("float64").to_numpy() for part in parts)
    total = 86400 * days + np.where(is_negative, -1, 1) * (3600 * hours + 60 * minutes + seconds)
    return (total * 1e6).round().astype("timedelta64[us]")


@cache
def number_pattern(decimal: str, thousands: str | None = None) -> str:
    marks = {",", ".", " ", "'"} - {decimal} if thousands is None else set(thousands)
    wholes = ["[0-9]+", *(f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+" for mark in sorted(marks))]
    if "," in marks:
        wholes.append("[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")  # Lakhs and crores.
    digits = f"(?:(?:{'|'.join(wholes)})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"[-+]?(?:{digits}(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)"


_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")
_PLAIN_NUMBERS = re.compile(r"-?[0-9]++(?:\.[0-9]++)?+(?:\n-?[0-9]++(?:\.[0-9]++)?+)*+")


def kind_of(cell: str, codes: Collection[str] = ()) -> Kind:
    """Classify a stripped cell. Booleans and times count as "date", meaning a value and not a word."""
    if _NUMBER.fullmatch(cell):
        return "number"
    if not cell.strip(",;"):
        return "empty"
    if cell in _MISSING or cell in codes or _PLACEHOLDER.fullmatch(cell):
        return "missing"
    if cell.lower() in BOOLEANS or _DATE.fullmatch(cell) or _TIME.fullmatch(cell):
        return "date"
    for pattern, replacement in _NUMBER_CLEANUP if _HAS_MARKS.search(cell) else ():
        cell = re.sub(pattern, replacement, cell)
    return "number" if _NUMBER.fullmatch(cell) else "word"


def kinds_of(cells: list[str], codes: Collection[str] = ()) -> list[Kind]:
    """The kind of each cell. Most rows have only plain numbers, which one search shows."""
    if _PLAIN_NUMBERS.fullmatch(row := "\n".join(cells)) and row.count("\n") < len(cells):
        return ["number"] * len(cells)
    return [kind_of(cell, codes) for cell in cells]


def spaced(rows: Sequence[_Row]) -> Sequence[_Row]:
    """Enough rows to show what kinds of cells most have. The steps are uneven, as tables have cycles."""
    if len(rows) <= _PROBED_ROWS:
        return rows
    return [rows[int((k + k * k * 0.618 % 1) * len(rows) / _PROBED_ROWS)] for k in range(_PROBED_ROWS)]


def format_cell(cell: object, decimal: str = ".") -> str:
    if not isinstance(cell, float | Decimal):
        return f"{cell}{STORED_DURATION}" if isinstance(cell, timedelta) else str(cell)
    # With a fourth decimal, 1.234 cannot be taken for a thousand and more.
    digits = f"{cell}0" if re.fullmatch(AMBIGUOUS_NUMBER, str(cell)) else str(cell).removesuffix(".0")
    return digits.replace(".", decimal)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def among(cells: pa.Array, words: Collection[str]) -> np.ndarray:
    return pc.is_in(cells, pa.array([*words], cells.type)).to_numpy(zero_copy_only=False)


def is_bare(cells: pa.Array, above: str = " ") -> bool:
    """Whether all is ASCII above a character. The bytes tell far sooner than a search of each cell."""
    return all(each.min(initial=127) > ord(above) for each in bytes_of(cells))


def holds(cells: pa.Array, characters: str) -> bool:
    """Whether any cell may have one of these ASCII characters."""
    return any((each == code).any() for each in bytes_of(cells) for code in characters.encode())


def bytes_of(cells: pa.Array) -> list[np.ndarray]:
    """Of each chunk. Those of a slice include the cells that were cut off."""
    return [np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in getattr(cells, "chunks", [cells])]


def trim(cells: pa.Array) -> pa.Array:
    return cells if is_bare(cells) else pc.utf8_trim(cells, f"{_SPACES}\t\n\0\x1a\u3000\u200b\ufeff")
