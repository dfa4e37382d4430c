"""Parquet files and workbooks."""

import csv
import io
import re
import zipfile
from decimal import Decimal
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._tables.cells import RawTable, format_cell
from kernwerk._tables.context import Context, listing
from kernwerk._tables.delimited import read_delimited
from kernwerk._tables.files import ZIP
from kernwerk._tables.patterns import STORED_PERCENT, fold_name

_PERCENT_STYLE = re.compile(rb'numFmtId="(9|10)"|formatCode="[^"]*%')
_UNCOMPUTED = re.compile(rb'<c (?:(?!t="str")[^>])*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_parquet(data: bytes, context: Context) -> RawTable:
    from pyarrow.parquet import read_metadata

    try:
        metadata = read_metadata(io.BytesIO(data))
        context.check_size(8 * metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(io.BytesIO(data), dtype_backend="numpy_nullable")
    except (pa.ArrowException, OSError) as error:
        raise KernwerkError("is a damaged Parquet file. Save or download it again.") from error
    if frame.empty:
        raise KernwerkError("has a header but no rows.")
    named = [(str(name).strip(), cells) for name, cells in frame.items()]
    for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
        if not isinstance(level, pd.RangeIndex) and (level.name or level.dtype.kind not in "iu"):
            named.append((str(level.name or "index"), pd.Series(level)))
    return RawTable([name for name, _ in named], [cells for _, cells in named], np.arange(len(frame)) + 1)


def read_workbook(data: bytes, context: Context) -> RawTable:
    """A sheet has the titles, footers and numbers typed as text that a CSV file has, so it is read as one."""
    has_merges = not context.is_format_3
    if data.startswith(ZIP) and (ods := zipfile.Path(io.BytesIO(data), "content.xml")).exists():
        if has_merges and re.search(rb'number-rows-spanned="(?!1")', ods.read_bytes()):
            raise KernwerkError("has cells merged over several rows. Split them, or save it as xlsx.")
        has_merges = False  # Calamine does not report them for this format.
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        name = _choose_sheet(book, context)
        chosen = book.get_sheet_by_name(name, load_merged_cells=has_merges)
        rows = chosen.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise KernwerkError(f"could not be read as a workbook: {error}. Save it again, or as CSV.") from error
    decimal, text = context.options.decimal or ".", io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    if data.startswith(ZIP):
        _apply_formats(data, name, rows, decimal, context)
    _fill_merged(rows, chosen.merged_cell_ranges if has_merges else [])
    csv.writer(text).writerows([format_cell(cell, decimal) for cell in row] for row in rows)
    text.reconfigure(newline=None)  # Windows would have doubled the line ends in writing.
    return read_delimited(text, context, ",")


def _choose_sheet(book: CalamineWorkbook, context: Context) -> str:
    names, wanted = book.sheet_names, context.options.sheet
    if wanted is not None:
        known = {str(n): name for n, name in enumerate(names, 1)} | {fold_name(name): name for name in names}
        if fold_name(wanted) not in known:
            raise KernwerkError(f"has no sheet {wanted!r} (data.sheet). {suggestion(wanted, names)}")
        return known[fold_name(wanted)]
    names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible] or names
    sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    name = next((sheet.name for sheet in sheets if min(sheet.width, sheet.height) > 1), names[0])
    if len(names) > 1:
        context.notes.append(f"Read the sheet {name!r} of {listing(names)}. data.sheet chooses another.")
    return name


def _fill_merged(rows: list[list[Any]], ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A merged cell holds its value throughout, unless it is a title or only makes a column wider."""
    used = {index for row in rows for index, cell in enumerate(row) if cell != ""} if ranges else set()
    for (top, left), (bottom, right) in sorted(ranges):  # A row that is filled from above is no title.
        if top < len(rows) and left in used and (left == right or len(rows[top]) - rows[top].count("") > 1):
            for row, index in product(rows[top : bottom + 1], used.intersection(range(left, right + 1))):
                row[index] = rows[top][left]


def _apply_formats(data: bytes, sheet: str, rows: list[list[Any]], decimal: str, context: Context) -> None:
    """Calamine sees neither formats nor formulas. openpyxl does, slowly, so it runs only if there are any."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    if "xl/styles.xml" not in archive.namelist():
        return
    sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
    has_uncomputed, uncomputed = any(map(_UNCOMPUTED.search, sheets)), []
    if not has_uncomputed and not _PERCENT_STYLE.search(archive.read("xl/styles.xml")):
        return
    from openpyxl import load_workbook

    worksheet = load_workbook(io.BytesIO(data), read_only=True)[sheet]
    worksheet.reset_dimensions()
    for row, cells in zip(rows, worksheet.iter_rows(), strict=False):
        for index, cell in enumerate(cells):
            value = row[index] if index < len(row) else ""
            if type(value) in (int, float) and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format or ""):
                row[index] = format_cell(float(Decimal(str(value)) * 100), decimal) + STORED_PERCENT
            elif has_uncomputed and cell.data_type == "f" and value == "":
                uncomputed.append(cell.coordinate)
    if uncomputed:
        context.warnings.append(
            f"The formulas in {listing(uncomputed)} were never computed, and are read as missing. Open the "
            "workbook in a spreadsheet program, and save it again."
        )
