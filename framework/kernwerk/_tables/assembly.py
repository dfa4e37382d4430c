"""Reads a table: from a path to the finished DataFrame."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables.binary import read_parquet, read_workbook
from kernwerk._tables.cells import RawTable
from kernwerk._tables.codes import check_columns, infer_codes
from kernwerk._tables.context import Context
from kernwerk._tables.conversion import as_column, convert
from kernwerk._tables.delimited import read_delimited
from kernwerk._tables.files import ZIP, as_text, existing, starts_with, unpacked
from kernwerk._tables.options import FORMAT_2, CheckedOptions
from kernwerk._tables.patterns import folded
from kernwerk._tables.record import Record, record_in
from kernwerk._tables.summaries import without_summaries

# pandas warns at each change to a frame that has more blocks than this.
_MAX_BLOCKS = 90


def read(
    path: Path,
    options: CheckedOptions,
    text: Iterable[str],
    like: Mapping[str, str],
    inputs: Mapping[str, Collection[str]] | None = None,
) -> pd.DataFrame:
    file, record, kept = existing(path), record_in(like), set(map(folded, text))
    context = Context(options, record, {key: value for key, value in like.items() if key != "record"}, inputs)
    try:
        raw = _raw_table(file, context)
        names = [name or _unnamed(index, raw.names) for index, name in enumerate(raw.names)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise KernwerkError(f"has more than one column named {repeated[0]!r}. Rename all but one.")
        if not record.columns:
            check_columns(options, names)
        columns = {
            name: as_column(context, name, cells, folded(name) in kept)
            for name, cells in zip(names, raw.columns, strict=True)
        }
        if options.footer is None:
            columns = without_summaries(columns, raw.lines, context)
        typed, formats = convert(context, columns)
    except KernwerkError as error:  # The steps say what is wrong, and this adds where.
        raise KernwerkError(f"{path} {error}") from error
    infer_codes(typed, formats, context)
    frame = pd.DataFrame({name: cells.array for name, cells in typed.items()}, copy=len(typed) > _MAX_BLOCKS)
    frame.attrs = {"notes": context.publish(path.name), "habits": context.habits}
    if options.timezone != FORMAT_2:
        formats = {name: record.get(name) or found for name, found in formats.items()}
        own = Record(formats, context.sep, raw.has_header, options.encoding)
        frame.attrs["habits"]["record"] = own.to_json()
    return frame


def _raw_table(path: Path, context: Context) -> RawTable:
    with path.open("rb") as packed, unpacked(packed) as file:
        if starts_with(file, b"PAR1\x15"):
            return read_parquet(file.read())
        if starts_with(file, b"\xd0\xcf\x11\xe0", ZIP):
            return read_workbook(file.read(), context)
        with as_text(file, context) as text:
            return read_delimited(text, context)


def _unnamed(index: int, names: list[str]) -> str:
    """As pandas names it, also in a file that was saved with its row index twice."""
    spellings = (f"Unnamed: {index}" + f".{number}" * (number > 0) for number in range(len(names)))
    return next(name for name in spellings if name not in names)
