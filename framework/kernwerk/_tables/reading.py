"""The table reader's public interface. pandas is imported only when a file is read."""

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
    """Options for reading a table. Those left at None are inferred from the file.

    Attributes:
        missing: One or several further codes for missing values, such as −200.
        sep: The separator: one character, "tab", or "space" for any run of blanks.
        decimal: The decimal mark: "point" or "comma", or the character itself.
        thousands: The thousands mark: "point", "comma", "space", "apostrophe" or "none".
        encoding: The text encoding, by any name that Python knows.
        header: Whether there is a header. Without one, the columns are `column_1`, `column_2` and so on.
        skip: The number of lines above the header.
        units: The number of rows between the header and the data.
        footer: The number of rows below the data.
        sheet: A workbook's sheet, by name or by position from 1.
        dayfirst: Whether the day comes before the month in dates.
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
        """Read a table with these options.

        Args:
            path: A CSV, TSV, Parquet or Excel file.
            text: The columns to keep as text.
            like: A related table's locale, `frame.attrs["habits"]`. It decides the decimal mark and the date
                order where this file is ambiguous.

        Returns:
            The table, as from `read_table`.
        """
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
    """Read a table, and infer its layout, its locale and the type of each column.

    Args:
        path: A CSV, TSV, Parquet or Excel file, which may be compressed.
        missing: One or several further codes for missing values, such as −200.
        text: The columns to keep as text.
        **how: Further fields of `Reading`, such as `sep` or `decimal`.

    Returns:
        The table, with numbers and dates parsed and missing cells as NaN. `frame.attrs["notes"]` lists what
            was inferred and which rows were skipped.

    Raises:
        KernwerkError: If the file is missing, is not a table, is too large, or has ambiguous numbers.
    """
    return Reading(missing=missing, **how).read(path, text)


def _checked(given: Reading) -> Reading:
    """Validate the options, and return a plain `Reading` with each in its canonical form."""
    options = Reading(**{name: getattr(given, name) for name in Reading.__dataclass_fields__})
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
