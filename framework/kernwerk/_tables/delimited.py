"""Splits text into cells: a sample shows the layout, and Arrow then parses the rows in one pass."""

import io
import re
from itertools import islice
from statistics import mode

import numpy as np
import pyarrow as pa
from pyarrow import csv

from kernwerk._errors import KernwerkError
from kernwerk._tables import separators
from kernwerk._tables.cells import TEXT, RawTable, trimmed
from kernwerk._tables.files import check_size
from kernwerk._tables.layout import find_layout
from kernwerk._tables.messages import ReadMessages
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.record import Record
from kernwerk._tables.rows import data_rows, warn_of_swallowed_rows

# The sample has up to 1,000 lines, or 40 once it is this long.
_MAX_LINES, _MIN_LINES, _SAMPLE_BYTES = 1000, 40, 1 << 17
_MAX_ROW_BYTES = 1 << 25
# Arrow reserves a whole block's bytes for each column. So blocks are small, and trimming copies each.
_RESERVED_BYTES, _MAX_ARROW_COLUMNS = 1 << 27, 500
_UNCLOSED = "has a quotation mark that is never closed, or a vastly long row. Remove or double the mark."


def read_delimited(data: bytes, options: CheckedOptions, record: Record, messages: ReadMessages) -> RawTable:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    skip = options.skip or 0
    lines = _sample(data, skip)
    sep = options.sep or separators.find_separator(lines, record)
    if not options.sep and sep not in (",", separators.NONE):
        messages.info.append(f"Cells are separated by {separators.NAMES.get(sep, repr(sep))}.")
    if re.match(r'(?i)\ufeff?"?sep=.?"?[,;\t]*$', lines[0]):
        lines, skip = lines[1:], skip + 1
    sample = [(before + skip, cells) for before, cells in separators.split(lines, sep)]
    layout = find_layout(sample, options, record, messages)
    cells_per_byte = sum(len(cells) for _, cells in sample) / sum(map(len, lines))
    check_size(int(len(data) * (1 + 8 * cells_per_byte)))
    body = memoryview(data)[sum(map(len, islice(io.BytesIO(data), layout.start))) :]
    # Arrow knows neither runs of blanks nor blanks before a quotation mark.
    is_padded = sep == " " or re.search(f'(?m)(^|{re.escape(sep)}) +"', "".join(lines))
    width = mode(len(row.cells) for row in layout.body)
    block = max(_RESERVED_BYTES // width, 4 * max(map(len, lines)))
    columns = _parse(body, sep, width, None if is_padded or width > _MAX_ARROW_COLUMNS else block)
    columns += [pa.repeat("", len(columns[0])).cast(TEXT)] * (len(layout.names or ()) - len(columns))
    last = next((cell for cells in columns[::-1] if (cell := cells[-1].as_py())), "")
    if "\n" in last and data.rstrip().endswith(last.encode()):
        raise KernwerkError(_UNCLOSED)
    table = data_rows(columns, layout, options, sep, messages)
    if sep != " " and data.find(b'"', len(data) - len(body)) >= 0:
        warn_of_swallowed_rows(table, layout, messages)
    return table


def _sample(data: bytes, skip: int) -> list[str]:
    lines: list[str] = []
    size = counted = 0
    for line in islice(io.BytesIO(data), skip, None):
        if len(line) > _MAX_ROW_BYTES:
            raise KernwerkError("has a line of more than 32 million characters, so it is no table.")
        lines.append(line.decode())
        if line.strip() and not line.startswith(b"#"):
            size, counted = size + len(line), counted + 1
        if counted >= (_MAX_LINES if size < _SAMPLE_BYTES else _MIN_LINES):
            break
    head = "".join(lines)[:_SAMPLE_BYTES].lstrip()
    if not head:
        raise KernwerkError("has no rows. Check data.skip." if skip else "is empty.")
    is_binary = len(re.findall(r"[\x01-\x08\x0e-\x19\x1c-\x1e]|\0\0\0\0\0\0\0\0", head)) > len(head) / 100
    if is_binary or re.match(r'(?i)<(!doctype|html|\?xml|table)|%PDF|\[?\s*\{\s*"|\[\s*\[', head):
        raise KernwerkError("is not a table in CSV, TSV, Parquet or Excel format. Save it as one of these.")
    return lines


def _parse(body: memoryview, sep: str, width: int, block: int | None) -> list[pa.Array]:
    """Columns with a row for every line. Python splits those that Arrow cannot, or without `block` all."""
    others: dict[int, list[str]] = {}

    def set_aside(row: csv.InvalidRow) -> str:
        others[row.number - 1] = next(separators.split([row.text], sep, whole=True))[1]
        return "skip"

    names, columns = [str(index) for index in range(width)], []
    if block is None:
        rows = separators.split(io.TextIOWrapper(io.BytesIO(body), "utf-8"), sep, whole=True)
        others = {index: cells for index, (_, cells) in enumerate(rows)}
    else:
        try:
            batches = csv.open_csv(
                pa.BufferReader(body),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
                csv.ParseOptions(
                    delimiter=sep,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
            )
            copies = [pa.record_batch([*map(trimmed, batch.columns)], names) for batch in batches]
            columns = pa.Table.from_batches(copies, batches.schema).columns
        except pa.ArrowInvalid as error:
            raise KernwerkError(_UNCLOSED) from error
    if not others:
        return columns
    parsed, width = len(columns[0]) if columns else 0, max(width, *map(len, others.values()))
    check_size(8 * (parsed + len(others)) * width)
    order = np.argsort(np.r_[np.delete(np.arange(parsed + len(others)), [*others]), [*others]])
    columns += [pa.chunked_array([[""] * parsed], TEXT)] * (width - len(columns))
    for index, cells in enumerate(columns):
        more = pa.array([row[index] if index < len(row) else "" for row in others.values()], TEXT)
        columns[index] = pa.concat_arrays([*cells.chunks, trimmed(more)]).take(order)
    return columns
