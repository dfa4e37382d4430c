"""Reads delimited text: a sample shows the layout, by which the rows are then parsed."""

import io
import re
from collections import deque
from itertools import islice
from statistics import mode
from typing import TextIO

import pyarrow as pa

from kernwerk._errors import KernwerkError
from kernwerk._tables import separators
from kernwerk._tables.cells import RawTable
from kernwerk._tables.files import check_size
from kernwerk._tables.layout import find_layout
from kernwerk._tables.messages import ReadMessages
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.parsing import MAX_ROW_LENGTH, UNCLOSED, parse
from kernwerk._tables.record import Record
from kernwerk._tables.rows import data_rows

# The sample has up to 1,000 lines, or 40 once it has this many characters.
_MAX_LINES, _MIN_LINES, _SAMPLE_LENGTH = 1000, 40, 1 << 17


def read_delimited(text: TextIO, options: CheckedOptions, record: Record, messages: ReadMessages) -> RawTable:
    size, skip = text.seek(0, io.SEEK_END), options.skip or 0
    lines = _sample(_from_line(text, skip), skip)
    sep = options.sep or separators.find_separator(lines, record)
    if not options.sep and sep not in (",", separators.NONE):
        messages.info.append(f"Cells are separated by {separators.NAMES.get(sep, repr(sep))}.")
    if re.match(r'(?i)\ufeff?"?sep=.?"?[,;\t]*$', lines[0]):
        lines, skip = lines[1:], skip + 1
    sample = [(before + skip, cells) for before, cells in separators.split(lines, sep)]
    layout = find_layout(sample, options, record, messages)
    cells_per_byte = sum(len(cells) for _, cells in sample) / len("".join(lines).encode(text.encoding))
    check_size(int(size * (1 + 8 * cells_per_byte)))
    # Arrow knows neither runs of blanks nor blanks before a quotation mark.
    is_padded = sep == " " or bool(re.search(f'(?m)(^|{re.escape(sep)}) +"', "".join(lines)))
    width = mode(len(row.cells) for row in layout.body)
    columns = parse(_from_line(text, layout.start), sep, width, max(map(len, lines)), is_padded)
    columns += [pa.repeat("", len(columns[0]))] * (len(layout.names or ()) - len(columns))
    last = next((cell for cells in columns[::-1] if (cell := cells[-1].as_py())), "")
    if "\n" in last and _last_line(text) == last.rpartition("\n")[2].strip():
        raise KernwerkError(UNCLOSED)
    return data_rows(columns, layout, options, sep, messages)


def _from_line(text: TextIO, number: int) -> TextIO:
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)
    deque(islice(text, number), 0)
    return text


def _last_line(text: TextIO) -> str:
    return deque(filter(str.strip, _from_line(text, 0)), 1)[0].strip()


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
