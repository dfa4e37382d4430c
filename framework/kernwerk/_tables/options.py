"""The options of the table reader, and their checks."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernwerk._errors import KernwerkError

_SIGNS = {
    "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " ", "\\s+": " ",
    "point": ".", "apostrophe": "'", "none": "",
}  # fmt: skip


@dataclass(kw_only=True, eq=False)
class ReadOptions:
    """The fields of `Reading`, which documents them."""

    missing: str | float | Sequence[str | float] = ()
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


def checked(given: ReadOptions) -> ReadOptions:
    """Validate the options, and return a plain `ReadOptions` with each in its canonical form."""
    options = ReadOptions(**{name: getattr(given, name) for name in ReadOptions.__dataclass_fields__})
    for name in ("sep", "decimal", "thousands", "encoding", "sheet"):
        if getattr(options, name) == "None":  # `wandb agent` writes null as None.
            setattr(options, name, None)
    sep, decimal, thousands = (
        None if sign is None else _SIGNS.get(str(sign).lower(), str(sign))
        for sign in (options.sep, options.decimal, options.thousands)
    )
    if sep is not None and (len(sep) != 1 or sep in '"\r\n' or not sep.isascii()):
        raise KernwerkError(f"data.sep is {options.sep!r}, but must be one ASCII character, tab or space.")
    if decimal not in (None, ".", ","):
        raise KernwerkError(f"data.decimal is {options.decimal!r}, but must be point or comma.")
    if thousands not in (None, ".", ",", " ", "'", "") or (decimal and thousands == decimal):
        raise KernwerkError(
            f"data.thousands is {options.thousands!r}, but must be point, comma, space, apostrophe or none, "
            "and differ from data.decimal."
        )
    for name in ("skip", "units", "footer"):
        if (count := getattr(options, name)) is not None and (type(count) is not int or count < 0):
            raise KernwerkError(f"data.{name} is {count!r}, but must be a whole number from 0 up.")
    for name in ("header", "dayfirst"):
        if getattr(options, name) not in (None, True, False):
            raise KernwerkError(f"data.{name} is {getattr(options, name)!r}, but must be true or false.")
    try:
        encoding = options.encoding and codecs.lookup(str(options.encoding)).name
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise KernwerkError(
            f"data.encoding is {options.encoding!r}, which is no encoding. Try utf-8, cp1252 or cp1251."
        ) from error
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    return replace(options, sep=sep, decimal=decimal, thousands=thousands, encoding=encoding)
