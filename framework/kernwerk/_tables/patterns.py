"""Patterns for numbers, dates, booleans and missing values, valid in both `re` and Arrow."""

import re
import unicodedata
from collections.abc import Collection
from functools import cache
from typing import Literal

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


@cache
def number_pattern(decimal: str, thousands: str | None = None) -> str:
    marks = {",", ".", " ", "'"} - {decimal} if thousands is None else set(thousands)
    wholes = ["[0-9]+", *(f"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+" for mark in sorted(marks))]
    if "," in marks:
        wholes.append("[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")  # Lakhs and crores.
    digits = f"(?:(?:{'|'.join(wholes)})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"[-+]?(?:{digits}(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)"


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

_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")
_PLACEHOLDER, _DATE = re.compile(PLACEHOLDER), re.compile(DATE)
_TIME = re.compile(rf"(?i)\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?({_HALF_DAY})?|(?=.*:){DURATION}")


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
