"""The table reader's public face. pandas is imported only when a file is read."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._errors import KernwerkError

if TYPE_CHECKING:
    import pandas as pd

_SIGNS = {
    "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " ", "\\s+": " ",
    "point": ".", "apostrophe": "'", "none": "",
}  # fmt: skip


@dataclass(kw_only=True, eq=False)
class Reading:
    """How a table is written. What is left at None is inferred from the file.

    `missing` adds one code for missing values, or several. `skip` counts the lines above the header,
    `units` the rows between the header and the data, and `footer` the rows below the data.
    """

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

    def read(
        self, path: str | Path, text: Iterable[str] = (), like: Mapping[str, str] | None = None
    ) -> pd.DataFrame:
        """See `read_table`. `like` is a related table's `attrs["habits"]`, to settle ambiguity."""
        from kernwerk._tables.assembly import read

        names = [text] if isinstance(text, str) else list(text)
        return read(Path(path).expanduser(), _checked(self), names, dict(like or {}))


def read_table(
    path: str | Path,
    missing: str | float | Sequence[str | float] = (),
    *,
    text: Iterable[str] = (),
    **how: Any,
) -> pd.DataFrame:
    """A CSV, TSV, Parquet or Excel file, with numbers as numbers, dates as dates and missing cells as NaN.

    The columns named in `text` stay as written. The other keywords are the fields of `Reading`.
    `frame.attrs["notes"]` lists what was inferred, and every row that was skipped.
    """
    return Reading(missing=missing, **how).read(path, text)


def _checked(given: Reading) -> Reading:
    """A plain Reading, in which each setting has one spelling."""
    how = Reading(**{name: getattr(given, name) for name in Reading.__dataclass_fields__})
    for name in ("sep", "decimal", "thousands", "encoding", "sheet"):
        if getattr(how, name) == "None":  # As `wandb agent` spells null.
            setattr(how, name, None)
    sep, decimal, thousands = (
        None if sign is None else _SIGNS.get(str(sign).lower(), str(sign))
        for sign in (how.sep, how.decimal, how.thousands)
    )
    if sep is not None and (len(sep) != 1 or sep in '"\r\n' or not sep.isascii()):
        raise KernwerkError(f"data.sep is {how.sep!r}, but must be one ASCII character, tab or space.")
    if decimal not in (None, ".", ","):
        raise KernwerkError(f"data.decimal is {how.decimal!r}, but must be point or comma.")
    if thousands not in (None, ".", ",", " ", "'", "") or (decimal and thousands == decimal):
        raise KernwerkError(
            f"data.thousands is {how.thousands!r}, but must be point, comma, space, apostrophe or none, "
            "and differ from data.decimal."
        )
    for name in ("skip", "units", "footer"):
        if (count := getattr(how, name)) is not None and (type(count) is not int or count < 0):
            raise KernwerkError(f"data.{name} is {count!r}, but must be a whole number from 0 up.")
    for name in ("header", "dayfirst"):
        if getattr(how, name) not in (None, True, False):
            raise KernwerkError(f"data.{name} is {getattr(how, name)!r}, but must be true or false.")
    try:
        encoding = how.encoding and codecs.lookup(str(how.encoding)).name
        "".encode(encoding or "utf-8")
    except LookupError as error:
        raise KernwerkError(
            f"data.encoding is {how.encoding!r}, which is no encoding. Try utf-8, cp1252 or cp1251."
        ) from error
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    return replace(how, sep=sep, decimal=decimal, thousands=thousands, encoding=encoding)
