"""Parquet files and workbooks."""

import csv
import io
import re
from pathlib import Path
from typing import IO

import pyarrow as pa

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._tables.cells import RawTable
from kernwerk._tables.files import check_size
from kernwerk._tables.messages import ReadMessages, listing
from kernwerk._tables.patterns import AMBIGUOUS_NUMBER, folded


def read_parquet(file: IO[bytes], path: Path, text: set[str]) -> RawTable:
    from pyarrow.parquet import ParquetFile

    try:
        parquet = ParquetFile(file)
        check_size(8 * parquet.metadata.num_rows * parquet.metadata.num_columns, path)
        table = parquet.read()
    except (pa.ArrowException, OSError) as error:
        raise KernwerkError("is a damaged Parquet file. Save or download it again.") from error
    if not table.num_rows:
        raise KernwerkError("has a header but no rows.")
    raw = RawTable([], [])
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if re.fullmatch(r"__index_level_\d+__", name):  # pandas' row numbers.
            continue
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_decimal(cells.type):
            cells = cells.cast(pa.string()).cast(pa.float64())
        series = cells.to_pandas(date_as_object=False)
        if folded(name) in text or series.dtype == object:
            whole = cells.to_pandas(integer_object_nulls=True)
            series = whole.astype(object).map(str, na_action="ignore").astype(object)
        raw.names.append(name.strip())
        raw.columns.append(series)
    return raw


def sheet_as_csv(file: IO[bytes], wanted: str | None, decimal: str, messages: ReadMessages) -> IO[bytes]:
    """A sheet has the titles, footers and numbers typed as text that a CSV file has, so it is read as one."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(file)
        names = book.sheet_names
        if wanted is None:
            sheets = map(book.get_sheet_by_name, names)
            name = next((sheet.name for sheet in sheets if min(sheet.width, sheet.height) > 1), names[0])
            if len(names) > 1:
                messages.info.append(
                    f"Read the sheet {name!r} of {listing(names)}. data.sheet chooses another."
                )
        else:
            known = {str(n): name for n, name in enumerate(names, 1)} | {folded(n): n for n in names}
            if folded(wanted) not in known:
                raise KernwerkError(f"has no sheet {wanted!r} (data.sheet). {suggestion(wanted, names)}")
            name = known[folded(wanted)]
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise KernwerkError(f"could not be read as a workbook: {error}. Save it again, or as CSV.") from error
    written = io.StringIO()
    csv.writer(written).writerows([_written(cell, decimal) for cell in row] for row in rows)
    return io.BytesIO(written.getvalue().encode())


def _written(cell: object, decimal: str) -> str:
    if not isinstance(cell, float):
        return str(cell)
    # With a fourth decimal, 1.234 cannot be taken for a thousand and more.
    digits = f"{cell}0" if re.fullmatch(AMBIGUOUS_NUMBER, str(cell)) else str(cell).removesuffix(".0")
    return digits.replace(".", decimal)
