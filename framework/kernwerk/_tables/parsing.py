"""Splits the rows of a text file into columns of text, in one pass."""

import re
from dataclasses import dataclass
from statistics import median_low
from typing import TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import TEXT, is_bare, trimmed
from kernwerk._tables.files import check_size
from kernwerk._tables.numbers import matches
from kernwerk._tables.separators import split

MAX_ROW_LENGTH = 1 << 25
UNCLOSED = "has a quotation mark that is never closed, or a vastly long row. Remove or double the mark."
# Arrow reserves a whole block's bytes for each column. So blocks are small, and each column is copied.
_RESERVED_BYTES, _MIN_BLOCK_ROWS = 1 << 27, 256


@dataclass
class _Utf8:
    """Hands text to Arrow block by block, so that the file is never in memory beside its cells."""

    text: TextIO
    closed = False

    def read(self, size: int) -> pa.Buffer:
        # A character has up to four bytes. In Arrow's memory, the cells can later take the block's place.
        return pa.array([self.text.read(size // 4)]).buffers()[2]


def parse(body: TextIO, sep: str, width: int, sample: list[str]) -> tuple[list[pa.Array], bool]:
    """Columns with a row for every line, and whether a lone quotation mark may have swallowed cells."""
    others: dict[int, list[str]] = {}
    # Arrow knows neither runs of blanks nor blanks before a quotation mark.
    if sep == " " or re.search(f'(?m)(^|{re.escape(sep)}) +"', "".join(sample)):
        lines = [*body]
        others = dict(enumerate(cells for _, cells in split(lines, sep, whole=True)))
        is_ragged = len(others) < len(lines) or any(len(cells) != width for cells in others.values())
        return _merged([], others, width), is_ragged or lines[-1].count('"') % 2 == 1
    suspicions: list[bool | np.bool_] = []

    def copied(cells: pa.Array) -> pa.Array:
        if is_bare(cells := pa.concat_arrays([cells])):
            return cells
        if b"\n" in cells.buffers()[2].to_pybytes():  # What a lone mark opens starts as a cell ends.
            suspicions.append(matches(cells, f"(?s) ?[\n\\x{ord(sep):02x}].*").any())
        return trimmed(cells)

    def set_aside(row: csv.InvalidRow) -> str:
        others[row.number - 1] = next(split([row.text], sep, whole=True))[1]
        suspicions.append('"' in row.text)
        return "skip"

    names, lengths = [str(index) for index in range(width)], [*map(len, sample)]
    block = max(_RESERVED_BYTES // width, _MIN_BLOCK_ROWS * median_low(lengths), 4 * max(lengths))
    try:
        batches = csv.open_csv(
            pa.PythonFile(_Utf8(body), "r"),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * min(block, MAX_ROW_LENGTH)),
            csv.ParseOptions(
                delimiter=sep,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        copies = [[*map(copied, batch.columns)] for batch in batches]
    except pa.ArrowInvalid as error:
        raise KernwerkError(UNCLOSED) from error
    columns = [pa.chunked_array(chunks) for chunks in zip(*copies, strict=True)]
    return _merged(columns, others, width) if others else columns, any(suspicions)


def _merged(columns: list[pa.Array], others: dict[int, list[str]], width: int) -> list[pa.Array]:
    """The columns with the other rows, each at its position."""
    parsed, width = len(columns[0]) if columns else 0, max(width, *map(len, others.values()))
    check_size(8 * (parsed + len(others)) * width)
    order = np.argsort(np.r_[np.delete(np.arange(parsed + len(others)), [*others]), [*others]])
    columns += [pa.chunked_array([[""] * parsed], TEXT)] * (width - len(columns))
    for index, cells in enumerate(columns):
        more = pa.array([row[index] if index < len(row) else "" for row in others.values()], TEXT)
        columns[index] = pa.concat_arrays([*cells.cast(TEXT).chunks, trimmed(more)]).take(order)
    return columns
