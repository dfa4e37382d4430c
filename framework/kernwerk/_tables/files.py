"""From a path to a finished DataFrame: the reader's steps in order, and the formats of files."""

import csv
import io
import os
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import chain, count, product
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
from xopen import xopen

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._storage.upgrade import FORMAT_2
from kernwerk._tables.cells import STORED_PERCENT, Column, RawTable, TypedColumn, format_cell
from kernwerk._tables.codes import bounds_of, infer_codes
from kernwerk._tables.context import (
    NO_CODES,
    ColumnFormat,
    Context,
    ReadOptions,
    Record,
    check_options,
    fold_name,
    listing,
)
from kernwerk._tables.conversion import convert, prepare_column
from kernwerk._tables.delimited import read_delimited
from kernwerk._tables.summaries import find_summaries

# pandas warns at each change to a frame that has more blocks than this.
_MAX_BLOCKS = 90
# A shorter column's time goes into Python.
_MIN_THREADED_ROWS = 20_000

_ZIP = b"PK\x03\x04"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods")
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_MAX_CHAOS = 0.2  # Above this, charset-normalizer by default takes a text for garbled.

_PERCENT_STYLE = re.compile(rb'numFmtId="(9|10)"|formatCode="[^"]*%')
_UNCOMPUTED = re.compile(rb'<c (?:(?!t="str")[^>])*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read(
    path: str | Path,
    options: ReadOptions,
    text: Iterable[str],
    like: Mapping[str, str],
    inputs: Mapping[str, Collection[str]] | None = None,
) -> pd.DataFrame:
    """Split the file into cells, leave out the rows that are no data, and give each column its type."""
    path, options = Path(path).expanduser(), check_options(options)
    file, context, text = _find_file(path), Context(options, dict(like), inputs), set(map(fold_name, text))

    def prepare(cells: Iterable[Any]) -> dict[str, Column]:
        are_text = [fold_name(name) in text for name in names]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Arrow works without the GIL.
            each = pool.map if len(raw.lines) >= _MIN_THREADED_ROWS else map
            return dict(
                zip(names, each(partial(prepare_column, context), names, cells, are_text), strict=True)
            )

    try:
        raw = _read_cells(file, context)
        names = _name_columns(raw.names, context)
        columns = prepare(raw.columns)
        if options.footer is None and (is_summary := find_summaries(columns, raw.lines, context)).any():
            columns = prepare(
                cells[~is_summary] if isinstance(cells, pd.Series) else cells.filter(~is_summary)
                for cells in raw.columns
            )
        typed = convert(context, columns)
    except KernwerkError as error:  # The steps say what is wrong, and this adds where.
        raise KernwerkError(f"{path} {error}") from error
    infer_codes(typed, context)
    arrays = {name: column.cells.array for name, column in typed.items()}
    frame = pd.DataFrame(arrays, copy=len(arrays) > _MAX_BLOCKS)
    frame.attrs["notes"] = context.publish(path.name)
    frame.attrs["habits"] = _make_habits(typed, raw.has_header, context)
    return frame


def _find_file(path: Path) -> Path:
    if path.is_dir():
        raise KernwerkError(f"{path} is a folder. Name a file in it.")
    # A keyboard and a file system may spell the same accent differently.
    for spelling in (path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))):
        if spelling.is_file():
            return spelling
    near = suggestion(path.name, [file.name for file in path.parent.glob("*") if file.is_file()])
    raise KernwerkError(f"There is no file {path}. {near if near.startswith('Did') else 'Check the path.'}")


def _read_cells(path: Path, context: Context) -> RawTable:
    with path.open("rb") as packed, _unpack(packed, context) as file:
        if _starts_with(file, b"PAR1\x15"):
            return _read_parquet(file.read(), context)
        if _starts_with(file, b"\xd0\xcf\x11\xe0", _ZIP):
            return _read_workbook(file.read(), context)
        with _open_text(file, context) as text:
            return read_delimited(text, context)


def _name_columns(header: list[str], context: Context) -> list[str]:
    names = list(header)
    for index in (index for index, name in enumerate(header) if not name):
        # As pandas names it, also in a file that was saved with its row index twice.
        spellings = chain([f"Unnamed: {index}"], (f"Unnamed: {index}.{number}" for number in count(1)))
        names[index] = next(name for name in spellings if name not in header)
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise KernwerkError(f"has more than one column named {repeated[0]!r}. Rename all but one.")
    for name, _ in () if context.record.columns else context.codes:
        if name != "*" and fold_name(name) not in map(fold_name, names):
            raise KernwerkError(f"has no column {name!r} (data.missing). {suggestion(name, names)}")
    return names


def _make_habits(columns: dict[str, TypedColumn], has_header: bool, context: Context) -> dict[str, str]:
    """How the table was read, for the files that come after it."""
    options, habits = context.options, context.habits
    if options.decimal or len(context.decimals) == 1:
        habits["decimal"] = options.decimal or min(context.decimals)
    if options.timezone != FORMAT_2:
        formats = {
            name: _format_of(name, columns[name], context) for name in filter(context.is_used, columns)
        }
        habits["record"] = Record(formats, context.sep, has_header, options.encoding).to_json()
    return habits


def _format_of(name: str, column: TypedColumn, context: Context) -> ColumnFormat:
    known = context.record.get(name)
    if known is None:
        return replace(column.format, bounds=bounds_of(column.cells) if context.is_first else ())
    keeps_codes = NO_CODES in column.format.missing  # The encoding must not mask what the reader has kept.
    return replace(known, missing=column.format.missing) if keeps_codes else known


def _starts_with(file: BinaryIO, *signatures: bytes) -> bool:
    start = file.read(8)
    file.seek(0)
    return start.startswith(signatures)


def _unpack(file: BinaryIO, context: Context) -> BinaryIO:
    """The file itself, or what is packed in it."""
    context.check_size(os.fstat(file.fileno()).st_size)
    try:
        # xopen gets the file without its name, so that the content decides the format.
        with open(file.fileno(), "rb", closefd=False) as nameless:
            stream = xopen(nameless, "rb", threads=0)
            if stream is not nameless:
                data = stream.read(context.max_size + 1)
                context.check_size(len(data))
                file = io.BytesIO(data)
        file.seek(0)
        if _starts_with(file, _ZIP):
            archive = zipfile.ZipFile(file)
            context.check_size(sum(member.file_size for member in archive.infolist()))
            if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                return io.BytesIO(archive.read(_only_table(archive)))
            file.seek(0)
        return file
    except (KernwerkError, MemoryError):
        raise
    except Exception as error:  # Each codec has an error of its own.
        raise KernwerkError(f"could not be unpacked: {error}. Save or download it again.") from error


def _only_table(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", name)]
    names = [name for name in names if name.lower().endswith(_TABLE_SUFFIXES)] or names
    if len(names) != 1:
        raise KernwerkError(f"is an archive of {listing(names) or 'no file'}. Unpack it, and name one table.")
    return names[0]


@contextmanager
def _open_text(file: BinaryIO, context: Context) -> Iterator[TextIO]:
    """The training file's encoding takes the place of cp1252."""
    given, usual = context.options.encoding, context.record.encoding or "cp1252"
    try:
        with io.TextIOWrapper(file, given or _detect_encoding(file.read(), usual, context)) as text:
            yield text
    except KernwerkError as error:  # Under a wrong encoding, any step may be the one that fails.
        if text.encoding in (given, "utf_8"):
            raise
        advice = f"It was read as {text.encoding}. If that is wrong, set data.encoding."
        raise KernwerkError(f"{error} {advice}") from error
    except UnicodeError as error:
        raise KernwerkError(
            f"is not a table in {given or 'Unicode or ' + usual} text. Set data.encoding, or save it as CSV "
            "in UTF-8."
        ) from error


def _detect_encoding(data: bytes, usual: str, context: Context) -> str:
    wide = _WIDE_ENCODINGS if b"\0" in data else []  # In these, every line end has a zero byte.
    found = from_bytes(data, cp_isolation=["utf_8", *wide, usual], threshold=100)
    # The library ranks by how much a text looks like prose, and so takes the − or ° of UTF-8 for cp1252.
    best = max(found, key=lambda each: each.encoding == "utf_8" and not data.isascii(), default=None)
    if best is None:
        raise UnicodeError
    if best.encoding == "cp1252":  # Nearly any bytes are valid in it.
        (context.warnings if best.chaos > _MAX_CHAOS else context.notes).append(
            "The encoding is taken to be cp1252. If letters look wrong, set data.encoding, for example to "
            "cp1250, cp1251, gbk or shift_jis."
        )
    return best.encoding


def _read_parquet(data: bytes, context: Context) -> RawTable:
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


def _read_workbook(data: bytes, context: Context) -> RawTable:
    """A sheet has the titles, footers and numbers typed as text that a CSV file has, so it is read as one."""
    has_merges = not context.is_format_3
    if data.startswith(_ZIP) and (ods := zipfile.Path(io.BytesIO(data), "content.xml")).exists():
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
    if data.startswith(_ZIP):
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
