"""Splits delimited text into cells: the separator, the parser, and cells that a table only implies."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, islice
from statistics import median_low, mode
from typing import TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import (
    COMMENT,
    DITTOS,
    TEXT,
    RawTable,
    among,
    holds,
    is_bare,
    kind_of,
    kinds_of,
    matches,
    spaced,
    trim,
)
from kernwerk._tables.context import Context, Record
from kernwerk._tables.layout import Layout, find_layout, select_data

# The sample has up to 1,000 lines, or 40 once it has this many characters.
_MAX_LINES, _MIN_LINES, _SAMPLE_LENGTH = 1000, 40, 1 << 17
_MAX_ROW_LENGTH = 1 << 25
_UNCLOSED = "has a quotation mark that is never closed, or an extremely long row. Remove or double the mark."
# Arrow reserves a whole block's bytes for each column. So blocks are small, and each column is copied.
_RESERVED_BYTES, _CACHED_BYTES, _MIN_BLOCK_ROWS, _MIN_CHUNK_ROWS = 1 << 27, 1 << 21, 256, 2048

_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "pipes", ",": "commas", " ": "spaces"}
#: The separator of a file with one column.
NO_SEPARATOR = "\x1f"
#: Excel's first line, which names the separator.
_DECLARED_SEPARATOR = re.compile(r'(?i)"?sep=(.?)"?[,;\s]*')

# The separator is judged on this many rows, and cells of each.
_ROWS, _CELLS = 200, 12
_TOKEN = re.compile(r'(?:"[^"]*")+|\S+')


def read_delimited(text: TextIO, context: Context, sep: str | None = None) -> RawTable:
    """Find the separator and the layout in a sample, parse all rows, and fill in the implied cells."""
    size, skip = text.seek(0, io.SEEK_END), context.options.skip or 0
    lines = _read_sample(_from_line(text, skip), skip)
    context.sep = sep = sep or context.options.sep or _find_separator(lines, context.record)
    if not context.options.sep and sep not in (",", NO_SEPARATOR):
        context.notes.append(f"Cells are separated by {_SEPARATOR_NAMES.get(sep, repr(sep))}.")
    lines = _quote_dittos(lines, context) or lines
    if _DECLARED_SEPARATOR.fullmatch(lines[0]):
        lines, skip = lines[1:], skip + 1
    sample = [(before + skip, cells) for before, cells in _split(lines, sep)]
    layout = find_layout(sample, context)
    cells_per_byte = sum(len(cells) for _, cells in sample) / len("".join(lines).encode(text.encoding))
    context.check_size(int(size * (1 + 8 * cells_per_byte)))
    table = select_data(_parse_body(text, skip, layout, lines, context), layout, context)
    if not context.is_format_3:
        if sep == " " and among(table.columns[-1], [""]).any():
            lines = [*_from_line(text, 0)]
            _align(table, lines, lines[layout.start - len(layout.heads)] if layout.heads else "")
        _fill_dittos(table, context)
    return table


def _from_line(text: TextIO, number: int) -> TextIO:
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)
    deque(islice(text, number), 0)
    return text


def _read_sample(text: TextIO, skip: int) -> list[str]:
    lines: list[str] = []
    size = counted = 0
    for line in text:
        if len(line) > _MAX_ROW_LENGTH:
            raise KernwerkError("has a line of more than 32 million characters, so it is not a table.")
        lines.append(line)
        if line.strip() and not line.startswith("#"):
            size, counted = size + len(line), counted + 1
        if counted >= (_MAX_LINES if size < _SAMPLE_LENGTH else _MIN_LINES):
            break
    head = "".join(lines)[:_SAMPLE_LENGTH].lstrip()
    if not head:
        raise KernwerkError("has no rows. Check data.skip." if skip else "is empty.")
    is_binary = len(re.findall(r"[\x01-\x08\x0e-\x19\x1c-\x1e]|\0(?:.?\0){7}", head)) > len(head) / 100
    if is_binary or re.match(r'(?i)<(!doctype|html|\?xml|table)|%PDF|\[?\s*\{\s*"|\[\s*\[', head):
        raise KernwerkError("is not a table in CSV, TSV, Parquet or Excel format. Save it as one of these.")
    return lines


def _find_separator(lines: list[str], record: Record) -> str:
    declared = _DECLARED_SEPARATOR.fullmatch(lines[0])
    if declared and declared[1]:
        return declared[1]
    lines = [line for line in lines if line.strip()]
    lines = ([line for line in lines if line[0] != "#" or not re.match(COMMENT, line)] or lines)[:_ROWS]
    for sep in (NO_SEPARATOR, *_SEPARATOR_NAMES):  # The one that gives a header of the recorded names.
        cells = [cell for _, row in _split(lines[:1], sep) for cell in row if cell]
        if cells and all(map(record.get, cells)) and (sep == NO_SEPARATOR) == (len(cells) == 1):
            return sep
    # One column of numbers or dates, whose commas and spaces separate nothing.
    if kind_of(lines[0].strip()) == "word" and not re.search("[,;\t|]", lines[0]):
        kinds = Counter(kind_of(line.strip()) for line in lines[1:])
        if kinds["date"] + kinds["number"] > 4 * kinds["word"] and not (
            " " in lines[0].strip() and all(len(line.split()) == len(lines[0].split()) for line in lines)
        ):
            return NO_SEPARATOR
    fits = {sep: fit for sep in _SEPARATOR_NAMES if (fit := _score_separator(lines, sep))}
    if " " in fits and fits[" "][1] <= max((fit[1] for sep, fit in fits.items() if sep != " "), default=0):
        del fits[" "]  # Spaces occur in any text, so they must give more numbers than other separators.
    return max(fits, key=lambda sep: fits[sep][0], default=NO_SEPARATOR)


def _score_separator(lines: list[str], sep: str) -> tuple[float, float] | None:
    """How much the lines look like a table with this separator, and the share of cells that are values."""
    if sep not in (text := "".join(lines)) and not (sep == " " and "\t" in text):
        return None
    rows = [row for _, row in _split(lines, sep)]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or (widths.total() < len(rows) / 3 and len(rows[0]) == 1):
        return None
    width = max(widths, key=lambda w: (widths[w], w))
    first, *others = (row for row in rows if len(row) == width)
    kinds = [kinds_of(row[:_CELLS]) for row in (first, *spaced(others))]
    cells = Counter(kind for row in kinds[len(others) >= len(kinds) :] for kind in row)
    values = (cells["number"] + cells["date"]) / max(1, cells.total() - cells["empty"])
    is_short_header = len(rows[0]) == width - 1 > 1 and kind_of(rows[0][-1]) == "word"
    named = ("number" not in kinds[0] or is_short_header) and not re.search("[;\t|]", "".join(first))
    return widths[width] / len(rows) + values / 2 + named / 2, values


def _split(lines: Iterable[str], sep: str, whole: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of lines before it. A space stands for any run of blanks."""
    if sep == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, before = csv.reader(lines, delimiter=sep, skipinitialspace=True), 0
    try:
        for row in reader:
            is_stripped = " " not in (text := "".join(row)) and text.isprintable()
            yield before, row if is_stripped else [cell.strip().strip("\0\x1a\ufeff") for cell in row]
            before = reader.line_num
    except csv.Error as error:  # For a sample, the rows so far will do.
        if whole:
            raise KernwerkError(
                "has a cell of over 131,072 characters. Is a quotation mark never closed?"
            ) from error


def _parse_body(
    text: TextIO, skip: int, layout: Layout, sample: list[str], context: Context
) -> list[pa.Array]:
    """If a lone quotation mark has swallowed cells, parse again with it as a ditto mark, or refuse."""
    width = mode(len(row.cells) for row in layout.body)
    columns, is_suspect = _parse(_from_line(text, layout.start), width, sample, context)
    if is_suspect and (mended := _quote_dittos([*_from_line(text, skip)], context)):
        columns, _ = _parse(io.StringIO("".join(mended[layout.start - skip :])), width, sample, context)
    last = next(filter(None, (cells[-1].as_py() for cells in reversed(columns))), "")
    if "\n" in last:  # If the file ends as this cell does, it has no closing quotation mark.
        (line,) = deque(filter(str.strip, _from_line(text, 0)), 1)
        if line.strip() == last.rpartition("\n")[2].strip():
            raise KernwerkError(_UNCLOSED)
    return columns


def _parse(body: TextIO, width: int, sample: list[str], context: Context) -> tuple[list[pa.Array], bool]:
    """Columns with a row for every line, and whether a lone quotation mark may have swallowed cells."""
    sep, others = context.sep, dict[int, list[str]]()
    # Arrow knows neither runs of blanks nor blanks before a quotation mark.
    if sep == " " or (' "' in (head := "".join(sample)) and re.search(f'(?m)(^|{re.escape(sep)}) +"', head)):
        lines = [*body]
        others = dict(enumerate(cells for _, cells in _split(lines, sep, whole=True)))
        is_ragged = len(others) < len(lines) or any(len(cells) != width for cells in others.values())
        return _insert_rows([], others, width, context), is_ragged or lines[-1].count('"') % 2 == 1
    suspicions: list[bool | np.bool_] = []

    def join(chunks: list[pa.Array]) -> pa.ChunkedArray:
        """Each later step pays for each chunk, so a wide table's short ones become one."""
        is_short = len(chunks[0]) < _MIN_CHUNK_ROWS and len(chunks) > 1
        cells = pa.chunked_array(chunks)
        cells = pa.table([cells], ["cells"]).combine_chunks()[0] if is_short else cells
        chunks.clear()
        if is_bare(cells):
            return cells
        if holds(cells, "\n"):
            # What a lone mark opens starts as a cell ends.
            suspicions.append(matches(cells, f"(?s) ?[\n\\x{ord(sep):02x}].*").any())
        return trim(cells)

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        others[row.number - 1] = next(_split([row.text], sep, whole=True))[1]
        suspicions.append('"' in row.text)
        return "skip"

    names, lengths = [str(index) for index in range(width)], [*map(len, sample)]
    block = min(_RESERVED_BYTES // width, _CACHED_BYTES)
    block = max(block, _MIN_BLOCK_ROWS * median_low(lengths), 4 * max(lengths))
    copies: list[list[pa.Array]] = [[] for _ in names]
    try:
        batches = arrow_csv.open_csv(
            pa.PythonFile(_Utf8(body), "r"),
            arrow_csv.ReadOptions(
                column_names=names, use_threads=False, block_size=4 * min(block, _MAX_ROW_LENGTH)
            ),
            arrow_csv.ParseOptions(
                delimiter=sep,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        for batch in batches:
            for chunks, cells in zip(copies, batch.columns, strict=True):
                chunks.append(pa.concat_arrays([cells]))
    except pa.ArrowInvalid as error:
        raise KernwerkError(_UNCLOSED) from error
    columns = [*map(join, filter(None, copies))]
    return _insert_rows(columns, others, width, context) if others else columns, any(suspicions)


@dataclass
class _Utf8:
    """Hands text to Arrow block by block, so that the file is never in memory beside its cells."""

    text: TextIO
    closed = False

    def read(self, size: int) -> pa.Buffer:
        # A character has up to four bytes. In Arrow's memory, the cells can later take the block's place.
        return pa.array([self.text.read(size // 4)]).buffers()[2]


def _insert_rows(
    columns: list[pa.Array], others: dict[int, list[str]], width: int, context: Context
) -> list[pa.Array]:
    """The columns with the other rows, each at its position."""
    parsed, width = len(columns[0]) if columns else 0, max(width, *map(len, others.values()))
    context.check_size(8 * (parsed + len(others)) * width)
    order = np.argsort(np.r_[np.delete(np.arange(parsed + len(others)), [*others]), [*others]])
    columns += [pa.chunked_array([[""] * parsed], TEXT)] * (width - len(columns))
    for index, cells in enumerate(columns):
        more = pa.array([row[index] if index < len(row) else "" for row in others.values()], TEXT)
        columns[index] = pa.concat_arrays([*cells.cast(TEXT).chunks, trim(more)]).take(order)
    return columns


def _quote_dittos(lines: list[str], context: Context) -> list[str] | None:
    """The lines with each lone quotation mark as a quoted cell, if that gives more rows, and whole ones."""
    sep, edge = context.sep, r" \t" if context.sep == " " else re.escape(context.sep)
    lone = re.compile(rf'(?<![^{edge}])( ?)"(?= ?(?:[{edge}]|$))')
    mended = [lone.sub(r'\1""""', line) if '"' in line else line for line in lines]
    if mended == lines or context.is_format_3:
        return None
    before, after = ([len(row) for _, row in _split(each, sep)] for each in (lines, mended))
    width = mode(after or [0])
    gained = after.count(width) - before.count(width)
    is_unclosed = sum(line.count('"') for line in lines) % 2
    is_better = gained > 0 and gained >= len(after) - len(before)
    return mended if is_better or (is_unclosed and after == before) else None


def _fill_dittos(table: RawTable, context: Context) -> None:
    """In the first row, or among other signs, the mark stands for itself."""
    for index, cells in enumerate(table.columns):
        if is_bare(cells, above='"') or not (is_ditto := among(cells, DITTOS)).any():
            continue
        if not is_ditto[0] and not matches(cells, "[,;'!()]").any():
            table.columns[index] = cells.take(np.flatnonzero(~is_ditto)[(~is_ditto).cumsum() - 1])
            context.warn(table.names[index], "has ditto marks, which are read as the cell above them.")


def _align(table: RawTable, lines: list[str], header: str) -> None:
    """Where blanks separate the cells, those of a short row go to the columns under which they stand."""
    width, rows = len(table.columns), [lines[n - 1].rstrip("\n").expandtabs() for n in table.lines]
    is_full = [len(_TOKEN.findall(row)) >= width for row in rows]
    if all(is_full):
        return
    # Two blanks enclose an empty cell only if a single one separates the cells of every full row.
    is_tight = all(row == " ".join(_TOKEN.findall(row)) for row in compress(rows, is_full))
    spans = next((each for each in map(_column_spans, (rows, [header, *rows])) if len(each) == width), None)
    columns = [cells.to_pylist() for cells in table.columns]
    for position in np.flatnonzero(np.logical_not(is_full)):
        row = rows[position]
        found = [row[start:end] for start, end in spans] if spans else row.split(" ")
        if len(found) != width or not (spans or is_tight):
            raise KernwerkError(
                f"has fewer cells in line {table.lines[position]}, and its columns are not aligned, so it is "
                "unclear which are missing. Write NA for each."
            )
        for cells, cell in zip(columns, found, strict=True):
            cells[position] = " ".join(next(_split([cell], " "))[1])
    table.columns = [pa.array(cells, TEXT) for cells in columns]


def _column_spans(rows: list[str]) -> list[list[int]]:
    """The start and end of each stretch of positions that some row fills."""
    filled = np.zeros(max(map(len, rows)) + 1, bool)
    for start, end in {token.span() for row in rows for token in _TOKEN.finditer(row)}:
        filled[start:end] = True
    return np.flatnonzero(np.diff(filled, prepend=False)).reshape(-1, 2).tolist()
