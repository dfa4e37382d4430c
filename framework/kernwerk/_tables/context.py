"""What the reader's steps share: the options, a training file's record, and the patterns of cells."""

import codecs
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any, Literal
from zoneinfo import available_timezones

import torch

from kernwerk._distributed.memory import free_memory
from kernwerk._errors import KernwerkError
from kernwerk._storage.upgrade import FORMAT_2, FORMAT_3
from kernwerk.utils import list_some, warn

Codes = str | float | Sequence[str | float]
#: Stands among the codes of a column that was given an empty list, for which none are inferred.
NO_CODES = ""

_SIGNS = {
    "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " ", "\\s+": " ",
    "point": ".", "apostrophe": "'", "none": "",
}  # fmt: skip

_MAX_EXCERPT_LENGTH = 50

#: These mean "missing" in every column. So does NA, except among other two-letter codes.
MISSING = frozenset(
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

SPACES = " \u00a0\u202f\u2009"
#: How a workbook's cell in percent format is written, to tell it from text with a % sign.
STORED_PERCENT = "%%"
_CURRENCY = r"(?:[€£¥₹₩₽]|(?:US|R|A|C)?\$|EUR|USD|GBP|CHF)"
UNIT_SIGN = f"(?:%%?|‰|{_CURRENCY})"
#: A number with a detection limit's sign or a statistician's flag.
FLAGGED = r"[<>≤≥] ?[0-9.,]+|[-0-9.,:]+ [a-z]{1,3}"
#: A number whose one mark may be a decimal mark or a thousands mark.
AMBIGUOUS_NUMBER = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"

_MONTH_NAMES = (
    "january januar jänner janvier enero ene", "february februar février febrero",
    "march märz mrz mars marzo", "april avril abril", "may mai mayo", "june juni juin junio",
    "july juli juillet julio", "august août agosto", "september septembre septiembre",
    "october oktober octobre octubre", "november novembre noviembre",
    "december dezember décembre diciembre",
)  # fmt: skip
MONTHS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"
}
_MONTH = f"(?:{'|'.join(MONTHS)})\\.?"
_DAY = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:[0-9]{4}|[0-9]{2})"
#: Months, quarters and weeks, which stand for their first day.
PERIOD = (
    r"(?:1[6-9]|2[01])[0-9]{2}(?:[-/](?:0[1-9]|1[0-2])|[- ]?(?:m[01]?[0-9]|q[1-4]|w[0-5]?[0-9]))"
    r"|(?:q[1-4][-/ ]|(?:0?[1-9]|1[0-2])/)(?:1[6-9]|2[01])[0-9]{2}"
)
#: Hours from UTC. IST is left out, as it names three zones.
ZONES = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2,
    "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
}  # fmt: skip
_HALF_DAY = rf"[{SPACES}]?[ap](?:m|\. ?m\.)"
DATE = (
    r"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<day>[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}|[0-9]{{1,2}}[-/][0-9]{{1,2}}[-/]{_YEAR}"
    r"|[0-9]{1,2}\. ?[0-9]{1,2}\. ?[0-9]{4}|[0-9]{2}\.[0-9]{2}\.[0-9]{2}"
    rf"|{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}|{_MONTH}[-/ ]{_DAY}[-/, ]+{_YEAR}"
    rf"|[0-9]{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}|{_MONTH}[- ][0-9]{{4}}|{PERIOD})"
    rf"(?:(?:T|,? +)(?P<time>[0-9]{{1,2}}(?:[:.][0-9]{{2}}){{1,2}}(?:[.,][0-9]+)?(?:{_HALF_DAY})?"
    rf"|[0-9]{{1,2}}{_HALF_DAY}|[0-9]{{2}})"
    rf" ?(?P<zone>(?:UTC|GMT)?[-+][01]?[0-9](?::?[0-9]{{2}})?|{'|'.join(ZONES)})?)?"
)
#: Ends a workbook's duration, to tell it from a time of day. It is invisible.
STORED_DURATION = "\u2060"
#: As spreadsheets, Python and pandas write it.
DURATION = (
    r"(?:(?P<days>-?[0-9]{1,5}) days?,? ?)?(?:(?P<sign>[-+]?)(?P<hours>[0-9]{1,6}):(?P<minutes>[0-5][0-9])"
    rf":(?P<seconds>[0-5][0-9](?:\.[0-9]+)?))?{STORED_DURATION}?"
)

Kind = Literal["empty", "missing", "number", "date", "word"]


#: Replacements that leave a number with its sign in front, and with nothing around it.
NUMBER_CLEANUP = (
    ("[−–]", "-"),
    (f"[{SPACES}]", " "),
    ("’", "'"),
    (f"^(?:{_CURRENCY} *-|- *{_CURRENCY})$", "0"),  # Zero, in accounting format.
    (f" ?{UNIT_SIGN} ?", ""),
    (r"^\(([0-9.,' ]+)\)$", r"-\1"),
    (r"^([0-9.,' ]+)-$", r"-\1"),
)
_PLACEHOLDER, _DATE = re.compile(PLACEHOLDER), re.compile(DATE)
_TIME = re.compile(rf"(?i)\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?({_HALF_DAY})?|(?=.*:){DURATION}")


@dataclass(kw_only=True, eq=False)
class ReadOptions:
    """The fields of `Reading`, which documents them."""

    missing: Codes | Mapping[str, Codes] = ()
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip: int | None = None
    units: int | None = None
    footer: int | None = None
    sheet: str | None = None
    dayfirst: bool | None = None
    yearfirst: bool | None = None
    timezone: str | None = None
    percent: str | None = None


def parse_codes(missing: Any) -> dict[str, set[str]]:
    """For each column, or "*" for all, its codes as text. A config may hand over -200 as -200.0."""
    found = defaultdict(set)
    for column, code in _list_codes("*", missing):
        found[column].add(code.strip().strip("'\"").removesuffix(".0"))
    return dict(found)


def _list_codes(column: str, given: Any) -> Iterator[tuple[str, str]]:
    if isinstance(given, str) and given.startswith("{"):  # As the command line hands a mapping over.
        pairs = re.findall(r"[{,] *(.+?) *: *(\[.*?\]|[^,}]*)", given)
        given = {name.strip("'\""): codes.strip("[]").split(",") for name, codes in pairs}
    if isinstance(given, Mapping):
        for name, each in given.items():
            yield from [*_list_codes(str(name), each)] or [(str(name), NO_CODES)]
    elif isinstance(given, str | int | float):
        yield from [(column, str(given))] if given != "" else []
    else:
        for each in () if given is None else given:
            yield from _list_codes(column, each)


def checked(given: ReadOptions) -> ReadOptions:
    """Validate the options, and return each in its canonical form."""
    options = ReadOptions(**{name: getattr(given, name) for name in ReadOptions.__dataclass_fields__})
    for name in ("sep", "decimal", "thousands", "encoding", "sheet", "timezone", "percent"):
        if getattr(options, name) == "None":  # `wandb agent` writes null as None.
            setattr(options, name, None)
    sep, decimal, thousands = (
        None if sign is None else _SIGNS.get(str(sign).lower(), str(sign))
        for sign in (options.sep, options.decimal, options.thousands)
    )

    def require(name: str, is_valid: object, what: str) -> None:
        if getattr(options, name) is not None and not is_valid:
            raise KernwerkError(f"data.{name} is {getattr(options, name)!r}, but must be {what}.")

    require("sep", re.fullmatch(r'(?!["\r\n])[\0-\x7f]', sep or ""), "one ASCII character, tab or space")
    require("decimal", decimal in (".", ","), "point or comma")
    marks = "point, comma, space, apostrophe or none, and differ from data.decimal"
    require("thousands", thousands in {".", ",", " ", "'", ""} - {decimal}, marks)
    for name in ("skip", "units", "footer"):
        require(name, type(count := getattr(options, name)) is int and count >= 0, "a whole number from 0 up")
    for name in ("header", "dayfirst", "yearfirst"):
        require(name, getattr(options, name) in (True, False), "true or false")
    require("percent", options.percent in ("whole", "fraction"), "whole or fraction")
    is_zone = options.timezone in (None, "", FORMAT_2) or options.timezone in available_timezones()
    require("timezone", is_zone, "a name such as Europe/Berlin or UTC")
    try:
        encoding = options.encoding and codecs.lookup(str(options.encoding)).name
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise KernwerkError(
            f"data.encoding is {options.encoding!r}, which is no encoding. Try utf-8, cp1252 or cp1251."
        ) from error
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    return replace(options, sep=sep, decimal=decimal, thousands=thousands, encoding=encoding)


@dataclass(frozen=True)
class ColumnFormat:
    kind: Literal["number", "boolean", "date", "duration", "text"]
    missing: tuple[str, ...] = ()
    #: The marks and the unit sign that the numbers had, and whether 80% was "whole" or a "fraction".
    decimal: str | None = None
    thousands: str | None = None
    sign: str | None = None
    percent: str | None = None
    #: "dmy", "mdy" or "ymd", followed by the mark between the parts.
    order: str | None = None
    #: The time zone whose clock the times followed.
    zone: str | None = None

    def contradicts(self, other: "ColumnFormat") -> bool:
        """Whether the same text means another date or number under the other format."""
        if self.order and other.order:
            return self.order != other.order and self.order[-1] == other.order[-1]
        return self.thousands is not None and self.thousands == other.decimal


@dataclass(frozen=True)
class Record:
    columns: dict[str, ColumnFormat] = field(default_factory=dict)
    sep: str = ","
    header: bool = True
    encoding: str | None = None

    @cached_property
    def _loose(self) -> dict[str, ColumnFormat]:
        return {fold_name(name): column for name, column in self.columns.items()}

    def get(self, name: str) -> ColumnFormat | None:
        return self.columns.get(name) or self._loose.get(fold_name(name))

    def to_json(self) -> str:
        """As one string, because pandas makes a deep copy of a frame's `attrs` in every operation."""
        columns = {
            name: {k: v for k, v in vars(column).items() if v} for name, column in self.columns.items()
        }
        return json.dumps([columns, self.sep, self.header, self.encoding])


def record_in(habits: Mapping[str, str]) -> Record:
    """It is empty for a run of format 1 or 2."""
    return _from_json(habits.get("record", "[{}]"))


@lru_cache(4)
def _from_json(text: str) -> Record:
    columns, *rest = json.loads(text)
    return Record({name: ColumnFormat(**column) for name, column in columns.items()}, *rest)


@dataclass
class Context:
    options: ReadOptions
    #: The "record", "decimal" mark and order of "dates": a related table's, and in the end this one's.
    habits: dict[str, str]
    #: For a prediction, the model's columns with their categories.
    inputs: Mapping[str, Collection[str]] | None = None
    sep: str = ","
    #: The decimal marks and date orders that the table's own cells show.
    decimals: set[str] = field(default_factory=set)
    orders: set[str] = field(default_factory=set)
    #: What was inferred: `notes` are logged, and `warnings` are issued as warnings.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Notes that hold for several columns or cells, with those to list in place of {}.
    shared: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def __post_init__(self) -> None:
        #: How the training table was read. It has no columns if there is none.
        self.record = record_in(self.habits)
        self._input_names = set(map(fold_name, self.inputs or ()))
        self.codes = parse_codes(self.options.missing)
        self.zone = None if self.options.timezone == FORMAT_2 else self.options.timezone
        #: Whether this is the table of a resumed run, which must get the rows that it began with.
        self.is_format_3 = self.habits.get("rules") == FORMAT_3 and not self.record.columns
        #: Whether the other rows may change what a cell means. In a later file, they must not.
        self.is_first = self.inputs is None and not self.record.columns and not self.is_format_3

    @cached_property
    def max_size(self) -> int:
        """The most bytes that a table may have. Reading holds it up to four times."""
        return int(free_memory(torch.device("cpu")) / 4)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise KernwerkError(
                f"holds more than {self.max_size / 1e9:.1f} GB, a quarter of the memory that is free for "
                "this process. Save fewer rows or columns, or allow more memory."
            )

    def is_used(self, name: str) -> bool:
        return self.inputs is None or fold_name(name) in self._input_names

    def codes_of(self, name: str) -> set[str]:
        """The column's codes for missing values: the user's, and training's."""
        known = self.record.get(name)
        given = (codes for column, codes in self.codes.items() if fold_name(column) in ("*", fold_name(name)))
        return set(known.missing if known else ()).union(*given)

    def warn(self, name: str, what: str) -> None:
        self.warnings.append(f"Column {name!r} {what}")

    def report_skip(self, lines: Collection[int], what: str, advice: str = "", warn: bool = True) -> None:
        """Rows are skipped without a warning only if they are blank, or the user asked for it."""
        if len(lines):
            rows = "1 row (line" if len(lines) == 1 else f"{len(lines):,} rows (lines"
            sentence = f"Skipped {rows} {listing([int(n) for n in lines])}): {what}. {advice}"
            (self.warnings if warn else self.notes).append(sentence.strip())

    def publish(self, file: str) -> list[str]:
        self.notes += [what.format(listing(sorted(items))) for what, items in self.shared.items()]
        for sentence in self.notes:
            logging.getLogger("kernwerk").info("%s: %s", file, sentence)
        for sentence in self.warnings:
            warn(f"{file}: {sentence}")
        return self.notes + self.warnings


def listing(items: Iterable[object]) -> str:
    return list_some(map(repr, items), limit=4)


def excerpt(cells: Sequence[str]) -> str:
    text = " ".join(cell for cell in cells if cell)
    return repr(text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}…")


@cache
def number_pattern(decimal: str, thousands: str | None = None) -> str:
    marks = {",", ".", " ", "'"} - {decimal} if thousands is None else set(thousands)
    wholes = ["[0-9]+", *(f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+" for mark in sorted(marks))]
    if "," in marks:
        wholes.append("[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")  # Lakhs and crores.
    digits = f"(?:(?:{'|'.join(wholes)})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"[-+]?(?:{digits}(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)"


_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")


def kind_of(cell: str, codes: Collection[str] = ()) -> Kind:
    """Classify a stripped cell. Booleans and times count as "date", meaning a value and not a word."""
    if _NUMBER.fullmatch(cell):
        return "number"
    if not cell.strip(",;"):
        return "empty"
    if cell in MISSING or cell in codes or _PLACEHOLDER.fullmatch(cell):
        return "missing"
    if cell.lower() in BOOLEANS or _DATE.fullmatch(cell) or _TIME.fullmatch(cell):
        return "date"
    for pattern, replacement in NUMBER_CLEANUP:
        cell = re.sub(pattern, replacement, cell)
    return "number" if _NUMBER.fullmatch(cell) else "word"


def fold_name(name: object) -> str:
    """Normalise a column name's case, spacing and Unicode form. A leading # may or may not be part of it."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split()).removeprefix("# ")
