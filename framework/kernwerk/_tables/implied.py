"""Cells that a table only implies: by a ditto mark, or by a blank in aligned columns."""

import re
from itertools import compress
from statistics import mode

import numpy as np
import pyarrow as pa

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import TEXT, RawTable, is_bare
from kernwerk._tables.context import Context
from kernwerk._tables.numbers import among, matches
from kernwerk._tables.patterns import DITTOS
from kernwerk._tables.separators import split

_TOKEN = re.compile(r'(?:"[^"]*")+|\S+')


def quote_dittos(lines: list[str], context: Context) -> list[str] | None:
    """The lines with each lone quotation mark as a quoted cell, if that gives more rows, and whole ones."""
    sep, edge = context.sep, r" \t" if context.sep == " " else re.escape(context.sep)
    lone = re.compile(rf'(?<![^{edge}])( ?)"(?= ?(?:[{edge}]|$))')
    mended = [lone.sub(r'\1""""', line) if '"' in line else line for line in lines]
    if mended == lines or context.is_format_3:
        return None
    before, after = ([len(row) for _, row in split(each, sep)] for each in (lines, mended))
    width = mode(after or [0])
    gained = after.count(width) - before.count(width)
    is_unclosed = sum(line.count('"') for line in lines) % 2
    is_better = gained > 0 and gained >= len(after) - len(before)
    return mended if is_better or (is_unclosed and after == before) else None


def fill_dittos(table: RawTable, context: Context) -> None:
    """In the first row, or among other signs, the mark stands for itself."""
    for index, cells in enumerate(table.columns):
        if is_bare(cells, above='"') or not (is_ditto := among(cells, DITTOS)).any():
            continue
        if not is_ditto[0] and not matches(cells, "[,;'!()]").any():
            table.columns[index] = cells.take(np.flatnonzero(~is_ditto)[(~is_ditto).cumsum() - 1])
            context.warn(table.names[index], "has ditto marks, which are read as the cell above them.")


def align(table: RawTable, lines: list[str], header: str) -> None:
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
                f"has fewer cells in line {table.lines[position]}, and its columns are not aligned, so "
                "nothing shows which are missing. Write NA for each."
            )
        for cells, cell in zip(columns, found, strict=True):
            cells[position] = " ".join(next(split([cell], " "))[1])
    table.columns = [pa.array(cells, TEXT) for cells in columns]


def _column_spans(rows: list[str]) -> list[list[int]]:
    """The start and end of each stretch of positions that some row fills."""
    filled = np.zeros(max(map(len, rows)) + 1, bool)
    for start, end in {token.span() for row in rows for token in _TOKEN.finditer(row)}:
        filled[start:end] = True
    return np.flatnonzero(np.diff(filled, prepend=False)).reshape(-1, 2).tolist()
