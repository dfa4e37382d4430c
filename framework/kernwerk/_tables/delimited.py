"""Reads delimited text: a sample shows the layout, by which the rows are then parsed."""

import io
import re
from collections import deque
from itertools import islice
from statistics import mode
from typing import TextIO

from kernwerk._errors import KernwerkError
from kernwerk._tables import separators
from kernwerk._tables.cells import RawTable
from kernwerk._tables.context import Context
from kernwerk._tables.files import check_size
from kernwerk._tables.implied import align, fill_dittos, with_quoted_dittos
from kernwerk._tables.layout import find_layout
from kernwerk._tables.numbers import among
from kernwerk._tables.parsing import MAX_ROW_LENGTH, UNCLOSED, parse
from kernwerk._tables.rows import data_rows

# The sample has up to 1,000 lines, or 40 once it has this many characters.
_MAX_LINES, _MIN_LINES, _SAMPLE_LENGTH = 1000, 40, 1 << 17


def read_delimited(text: TextIO, context: Context, sep: str | None = None) -> RawTable:
    size, skip = text.seek(0, io.SEEK_END), context.options.skip or 0
    lines = _sample(_from_line(text, skip), skip)
    context.sep = sep = sep or context.options.sep or separators.find_separator(lines, context.record)
    if not context.options.sep and sep not in (",", separators.NONE):
        context.notes.append(f"Cells are separated by {separators.NAMES.get(sep, repr(sep))}.")
    if not context.is_format_3:
        lines = with_quoted_dittos(lines, sep) or lines
    if separators.DECLARED.fullmatch(lines[0]):
        lines, skip = lines[1:], skip + 1
    sample = [(before + skip, cells) for before, cells in separators.split(lines, sep)]
    layout = find_layout(sample, context)
    cells_per_byte = sum(len(cells) for _, cells in sample) / len("".join(lines).encode(text.encoding))
    check_size(int(size * (1 + 8 * cells_per_byte)))
    width = mode(len(row.cells) for row in layout.body)
    columns, is_suspect = parse(_from_line(text, layout.start), sep, width, lines)
    is_suspect &= not context.is_format_3
    if is_suspect and (mended := with_quoted_dittos([*_from_line(text, skip)], sep)):
        body = io.StringIO("".join(mended[layout.start - skip :]))
        columns, _ = parse(body, sep, width, lines)
    last = next((cell for cells in columns[::-1] if (cell := cells[-1].as_py())), "")
    if "\n" in last:  # If the file ends as this cell does, it has no closing quotation mark.
        (line,) = deque(filter(str.strip, _from_line(text, 0)), 1)
        if line.strip() == last.rpartition("\n")[2].strip():
            raise KernwerkError(UNCLOSED)
    table = data_rows(columns, layout, context)
    if not context.is_format_3:
        if sep == " " and among(table.columns[-1], [""]).any():
            lines = [*_from_line(text, 0)]
            align(table, lines, lines[layout.start - len(layout.heads)] if layout.heads else "")
        fill_dittos(table, context)
    return table


def _from_line(text: TextIO, number: int) -> TextIO:
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)
    deque(islice(text, number), 0)
    return text


def _sample(text: TextIO, skip: int) -> list[str]:
    lines: list[str] = []
    size = counted = 0
    for line in text:
        if len(line) > MAX_ROW_LENGTH:
            raise KernwerkError("has a line of more than 32 million characters, so it is no table.")
        lines.append(line)
        if line.strip() and not line.startswith("#"):
            size, counted = size + len(line), counted + 1
        if counted >= (_MAX_LINES if size < _SAMPLE_LENGTH else _MIN_LINES):
            break
    head = "".join(lines)[:_SAMPLE_LENGTH].lstrip()
    if not head:
        raise KernwerkError("has no rows. Check data.skip." if skip else "is empty.")
    is_binary = len(re.findall(r"[\x01-\x08\x0e-\x19\x1c-\x1e]|\0\0\0\0\0\0\0\0", head)) > len(head) / 100
    if is_binary or re.match(r'(?i)<(!doctype|html|\?xml|table)|%PDF|\[?\s*\{\s*"|\[\s*\[', head):
        raise KernwerkError("is not a table in CSV, TSV, Parquet or Excel format. Save it as one of these.")
    return lines
