"""The table reader's public interface. pandas is imported only when a file is read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._tables.context import Codes, ReadOptions, check_options
from kernwerk.utils import as_list

if TYPE_CHECKING:
    import pandas as pd


@dataclass(kw_only=True, eq=False)
class Reading(ReadOptions):
    """Options for reading a table. Those left at None are inferred from the file.

    Attributes:
        missing: Further codes for missing values, such as −200: one, a list, or a mapping by column.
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
        yearfirst: Whether a two-digit year comes first, as in 24-01-15.
        timezone: The zone of times that name none, such as "Europe/Berlin". Hours follow its clock.
        percent: "whole" reads 80% as 80, and "fraction" as 0.8.
    """

    def read(
        self, path: str | Path, text: Iterable[str] = (), like: Mapping[str, str] | None = None
    ) -> pd.DataFrame:
        """Read a table with these options, as `read_table` does.

        `like` is another table's `frame.attrs["habits"]`, the record of how it was read. Columns of the same
        name are then read the same way.
        """
        from kernwerk._tables.files import read

        return read(path, self, as_list(text), like or {})


def read_table(
    path: str | Path, missing: Codes | Mapping[str, Codes] = (), *, text: Iterable[str] = (), **how: Any
) -> pd.DataFrame:
    """Read a table, and infer its layout, its locale and the type of each column.

    The content decides the format, whatever the suffix. What was inferred goes to the logger `kernwerk`.

    - **Layout.** Blank rows, comments and repeated headers are skipped. So are titles, units, footnotes,
      totals and means, with a warning. A header of several rows is joined, and a column without a name is
      `Unnamed: N`. A Parquet file's index becomes a column, unless it only numbers the rows.
    - **Numbers** may be written as `1.234,5`, `1 234.5`, `(3)`, `3-` or `$ -`. Whole numbers stay exact. A
      column with a typo, or with a flagged value such as `<0.1`, stays text.
    - **Dates** such as `2024-01`, `2024M01`, `2024-Q1` and `2024-W05` are the period's first day. `45296` and
      `20240105` stay numbers, and times without a date stay text. A column of several offsets comes in UTC.
    - **Durations** may be written as `26:30:00` or `1 day, 2:30:00`.
    - **Booleans** are `true` and `false` in any case, while `yes` and `no` stay text.
    - **Missing** are empty cells, `?`, `N/A`, `NaN`, `NULL`, spreadsheet errors, and `NA` except among
      two-letter codes. Among numbers and dates, so are `None`, `-`, `.` and the like.
    - **Text** is trimmed and normalised to NFC. Variants get the commonest spelling, unless case has a
      meaning in the column, as in `mW` and `MW`.

    Args:
        path: A CSV, TSV, Parquet or Excel file, which may be compressed.
        missing: Further codes for missing values, such as −200: one, a list, or a mapping by column.
        text: The columns to keep as text.
        **how: Further fields of `Reading`, such as `sep` or `decimal`.

    Returns:
        The table, with numbers and dates parsed and missing cells as NaN. `frame.attrs["notes"]` lists what
            was inferred and which rows were skipped.

    Raises:
        KernwerkError: If the file is missing, is not a table, is too large, or has ambiguous cells.
    """
    return Reading(missing=missing, **how).read(path, text)


def parse_dates(
    values: pd.Series,
    *,
    dayfirst: bool | None = None,
    yearfirst: bool | None = None,
    first_year: int | None = None,
) -> pd.Series | None:
    """Convert a column to dates by the rules that `read_table` applies to a file.

    Args:
        values: Text, date objects or periods. Dates are returned as they are, and numbers are never dates.
        dayfirst: Whether the day comes before the month. By default, the cells and their order decide.
        yearfirst: Whether a two-digit year comes first, as in 24-01-15.
        first_year: The first of the hundred years that two digits stand for. By default, the cells decide.

    Returns:
        The dates, with the same index and name and with NaT for missing cells; or None if the cells are not
            dates. Its `attrs` hold the order and the first year, so `parse_dates(later, **dates.attrs)` reads
            further rows in the same way.

    Raises:
        KernwerkError: If nothing shows whether the day or the month comes first, or the given order fails.

    Examples:
        >>> import pandas as pd
        >>> parse_dates(pd.Series(["31/01/2024", "01/02/2024"])).dt.month.tolist()
        [1, 2]
    """
    from kernwerk._tables.conversion import series_to_dates

    return series_to_dates(values, check_options(Reading(dayfirst=dayfirst, yearfirst=yearfirst)), first_year)
