"""What the reader's steps share: the options, a training file's record, and the messages."""

import codecs
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal
from zoneinfo import available_timezones

import torch
from pydantic import NonNegativeInt

from kernwerk._distributed.memory import free_memory
from kernwerk._errors import KernwerkError
from kernwerk._storage.upgrade import FORMAT_2, FORMAT_3
from kernwerk.utils import as_list, check_settings, list_some, warn

Codes = str | float | Sequence[str | float]
#: Stands among the codes of a column that was given an empty list, for which none are inferred.
NO_CODES = ""
#: A number whose one mark may be a decimal mark or a thousands mark.
AMBIGUOUS_NUMBER = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
OTHER_MARK = {".": ",", ",": "."}

# Asking for the free memory takes longer than reading a table of this size.
_BYTES_THAT_FIT = 1 << 20
_SIGNS = {
    "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " ", "\\s+": " ",
    "point": ".", "apostrophe": "'", "none": "",
}  # fmt: skip


@dataclass(kw_only=True, eq=False)
class ReadOptions:
    """The fields of `Reading`, which documents them."""

    missing: Codes | Mapping[str, Codes] = ()
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip: NonNegativeInt | None = None
    units: NonNegativeInt | None = None
    footer: NonNegativeInt | None = None
    sheet: str | None = None
    dayfirst: bool | None = None
    yearfirst: bool | None = None
    timezone: str | None = None
    percent: Literal["whole", "fraction"] | None = None


def check_options(given: ReadOptions) -> ReadOptions:
    """Validate the options, and return each in its canonical form."""
    values = {name: getattr(given, name) for name in ReadOptions.__dataclass_fields__}
    for name in ("sep", "decimal", "thousands", "encoding", "sheet", "timezone", "percent"):
        if values[name] == "None":  # `wandb agent` writes null as None.
            values[name] = None
    check_settings(ReadOptions, values)
    options = ReadOptions(**values)
    sep, decimal, thousands = (
        None if sign is None else _SIGNS.get(str(sign).lower(), str(sign))
        for sign in (options.sep, options.decimal, options.thousands)
    )

    def require(name: str, is_valid: object, what: str) -> None:
        if values[name] is not None and not is_valid:
            raise KernwerkError(f"data.{name} is {values[name]!r}, but must be {what}.")

    require("sep", re.fullmatch(r'(?!["\r\n])[\0-\x7f]', sep or ""), "one ASCII character, tab or space")
    require("decimal", decimal in (".", ","), "point or comma")
    marks = "point, comma, space, apostrophe or none, and differ from data.decimal"
    require("thousands", thousands in {".", ",", " ", "'", ""} - {decimal}, marks)
    for name in ("header", "dayfirst", "yearfirst"):  # 0 and 1 do too, which a strict annotation refuses.
        require(name, values[name] in (True, False), "true or false")
    is_zone = options.timezone in (None, "", FORMAT_2) or options.timezone in available_timezones()
    require("timezone", is_zone, "a name such as Europe/Berlin or UTC")
    try:
        "".encode(str(options.encoding or "utf-8"))
    except LookupError:
        require("encoding", False, "an encoding such as utf-8, cp1252 or cp1251")
    decimal = decimal or OTHER_MARK.get(thousands or "")
    encoding = options.encoding and codecs.lookup(str(options.encoding)).name
    return replace(options, sep=sep, decimal=decimal, thousands=thousands, encoding=encoding)


def _list_codes(given: Any, column: str = "*") -> Iterator[tuple[str, str]]:
    """Each code for missing values as text, with its column or "*" for all."""
    if isinstance(given, str) and given.startswith("{"):  # As the command line hands a mapping over.
        pairs = re.findall(r"[{,] *(.+?) *: *(\[.*?\]|[^,}]*)", given)
        given = {name.strip("'\""): codes.strip("[]").split(",") for name, codes in pairs}
    if isinstance(given, Mapping):
        for name, each in given.items():
            yield from [*_list_codes(each, str(name))] or [(str(name), NO_CODES)]
    elif isinstance(given, Iterable | None) and not isinstance(given, str):
        for each in as_list(given):
            yield from _list_codes(each, column)
    elif given != "":  # A config may hand over -200 as -200.0.
        yield column, str(given).strip().strip("'\"").removesuffix(".0")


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
    #: The first of the hundred years that two digits stand for.
    first_year: int | None = None
    #: The least and the greatest number, rounded outwards to one digit so that they are no row's.
    bounds: Sequence[float] = ()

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
        self.codes = list(_list_codes(self.options.missing))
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
        if size > _BYTES_THAT_FIT and size > self.max_size:
            raise KernwerkError(
                f"holds more than {self.max_size / 1e9:.1f} GB, a quarter of the memory that is free for "
                "this process. Save fewer rows or columns, or allow more memory."
            )

    def is_used(self, name: str) -> bool:
        return self.inputs is None or fold_name(name) in self._input_names

    def codes_of(self, name: str) -> set[str]:
        """The column's codes for missing values: the user's, and training's."""
        known = self.record.get(name)
        given = {code for column, code in self.codes if fold_name(column) in ("*", fold_name(name))}
        return given.union(known.missing if known else ())

    def warn(self, name: str, what: str) -> None:
        self.warnings.append(f"Column {name!r} {what}")

    def publish(self, file: str) -> list[str]:
        self.notes += [what.format(listing(sorted(items))) for what, items in self.shared.items()]
        for sentence in self.notes:
            logging.getLogger("kernwerk").info("%s: %s", file, sentence)
        for sentence in self.warnings:
            warn(f"{file}: {sentence}")
        return self.notes + self.warnings


def listing(items: Iterable[object]) -> str:
    return list_some(map(repr, items), limit=4)


def fold_name(name: object) -> str:
    """Normalise a column name's case, spacing and Unicode form. A leading # may or may not be part of it."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split()).removeprefix("# ")
