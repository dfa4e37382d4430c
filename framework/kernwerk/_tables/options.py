"""The options of the table reader, and their checks."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from zoneinfo import available_timezones

from kernwerk._errors import KernwerkError
from kernwerk._storage.upgrade import FORMAT_2

Codes = str | float | Sequence[str | float]
#: Stands among the codes of a column that was given an empty list, for which none are inferred.
NO_CODES = ""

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
