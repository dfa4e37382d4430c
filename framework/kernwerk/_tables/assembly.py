"""Reads a table: from a path to the finished DataFrame."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

import pandas as pd

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._storage.upgrade import FORMAT_2
from kernwerk._tables.binary import read_parquet, read_workbook
from kernwerk._tables.cells import Column, RawTable, TypedColumn
from kernwerk._tables.codes import infer_codes
from kernwerk._tables.context import Context
from kernwerk._tables.conversion import convert, prepare_column
from kernwerk._tables.delimited import read_delimited
from kernwerk._tables.files import ZIP, find_file, open_text, starts_with, unpack
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import fold_name
from kernwerk._tables.record import Record
from kernwerk._tables.summaries import find_summaries

# pandas warns at each change to a frame that has more blocks than this.
_MAX_BLOCKS = 90


def read(
    path: Path,
    options: ReadOptions,
    text: Iterable[str],
    like: Mapping[str, str],
    inputs: Mapping[str, Collection[str]] | None = None,
) -> pd.DataFrame:
    """Split the file into cells, leave out the rows that are no data, and give each column its type."""
    file, context, text = find_file(path), Context(options, dict(like), inputs), set(map(fold_name, text))

    def prepare(cells: Iterable[Any]) -> dict[str, Column]:
        pairs = zip(names, cells, strict=True)
        return {name: prepare_column(context, name, each, fold_name(name) in text) for name, each in pairs}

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


def _read_cells(path: Path, context: Context) -> RawTable:
    with path.open("rb") as packed, unpack(packed, context) as file:
        if starts_with(file, b"PAR1\x15"):
            return read_parquet(file.read(), context)
        if starts_with(file, b"\xd0\xcf\x11\xe0", ZIP):
            return read_workbook(file.read(), context)
        with open_text(file, context) as text:
            return read_delimited(text, context)


def _name_columns(header: list[str], context: Context) -> list[str]:
    names = list(header)
    for index in (index for index, name in enumerate(header) if not name):
        # As pandas names it, also in a file that was saved with its row index twice.
        spellings = chain([f"Unnamed: {index}"], (f"Unnamed: {index}.{number}" for number in count(1)))
        names[index] = next(name for name in spellings if name not in header)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise KernwerkError(f"has more than one column named {repeated[0]!r}. Rename all but one.")
    for name in () if context.record.columns else context.codes:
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
            name: context.record.get(name) or columns[name].format
            for name in filter(context.is_used, columns)
        }
        habits["record"] = Record(formats, context.sep, has_header, options.encoding).to_json()
    return habits
