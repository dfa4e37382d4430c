"""Parsing a text file: a sample shows its layout, and pandas then reads it in one go."""

import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any

import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables import encodings, separators
from kernwerk._tables.cells import Raw
from kernwerk._tables.layout import Layout, find_layout
from kernwerk._tables.notes import Notes
from kernwerk._tables.reading import Reading
from kernwerk._tables.rows import data_rows
from kernwerk._tables.spelling import TWO_WAYS, folded

_MOST_LINES, _FEWEST_LINES, _CHARACTERS = 1000, 40, 1 << 17
_LONGEST_LINE = 1 << 25
# Since 3.1, pandas' one converter is exact.
_EXACT = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}

Opener = Callable[[], AbstractContextManager[IO[str]]]


def read_delimited(file: IO[bytes], how: Reading, codes: set[str], text: set[str], notes: Notes) -> Raw:
    encoding, told = how.encoding or encodings.unicode_encoding(file), len(notes.said)
    if not how.encoding and encoding != "utf-8":
        notes.said.append(f"The encoding is {encoding.upper()}.")
    try:
        return _read(partial(encodings.as_text, file, encoding, "strict"), how, codes, text, notes)
    except UnicodeError as error:
        if how.encoding or encoding != "utf-8":
            raise KernwerkError(
                f"is not {encoding} text. Set data.encoding, or save it as CSV in UTF-8."
            ) from error
    del notes.said[told:]
    notes.doubts.clear()
    opener = partial(encodings.as_text, file, encodings.legacy_encoding(file), encodings.WESTERN)
    with opener() as stream:
        is_foreign = re.search(r"[\x80-\xff]{4}", stream.read(_CHARACTERS))
    (notes.doubts if is_foreign else notes.said).append(
        "The text is not UTF-8, and is read as Western European (cp1252). "
        "If letters look wrong, set data.encoding, for example to cp1250, cp1251, gbk or shift_jis."
    )
    return _read(opener, how, codes, text, notes)


def _read(opener: Opener, how: Reading, codes: set[str], text: set[str], notes: Notes) -> Raw:
    skip = how.skip or 0
    lines = _sample(opener, skip)
    sep = how.sep or separators.find_separator(lines)
    if not how.sep and sep not in (",", separators.NONE):
        notes.said.append(f"Cells are separated by {separators.NAMES.get(sep, repr(sep))}.")
    if re.match(r'(?i)"?sep=.?"?[,;\t]*$', lines[0]):
        lines, skip = lines[1:], skip + 1
    sample = [(before + skip, cells) for before, cells in separators.split(lines, sep)]
    layout = find_layout(sample, how, codes, notes)
    wanted = {i for i, name in enumerate(_names(layout, _width(layout))) if folded(name) in text}
    plan = _plan(layout, how, wanted)
    parse = partial(_parse, opener, layout.start, sep, plan.decimal or ".")
    frame = _parse_once_if_possible(parse, plan, _width(layout), sep)
    frame.index = pd.RangeIndex(layout.start + 1, layout.start + 1 + len(frame))
    frame = data_rows(frame, layout, how, sep, notes)
    columns = dict(frame.items())
    for index in plan.whole & columns.keys():  # A blank row makes pandas read whole numbers as floats.
        cells = columns[index].to_numpy()
        if cells.dtype.kind == "f" and (abs(cells) < 2**53).all() and (cells == cells.round()).all():
            columns[index] = columns[index].astype("int64")
    names = _names(layout, max(frame.columns) + 1)[frame.columns[0] :]
    marks = {mark for index, found in plan.marks.items() for mark in found if frame.get(index) is not None}
    return Raw(names, list(columns.values()), sep, {plan.decimal} - {None}, marks - {""})  # type: ignore[arg-type]


def _sample(opener: Opener, skip: int) -> list[str]:
    lines: list[str] = []
    size = counted = 0
    with opener() as stream:
        for line in islice(iter(partial(stream.readline, _LONGEST_LINE), ""), skip, None):
            lines.append(line)
            if line.strip() and not line.startswith("#"):
                size, counted = size + len(line), counted + 1
            if len(line) == _LONGEST_LINE:
                raise KernwerkError("has a line of more than 32 million characters, so it is no table.")
            if counted >= (_MOST_LINES if size < _CHARACTERS else _FEWEST_LINES):
                break
    head = "".join(lines)[:_CHARACTERS].lstrip()
    if not head:
        raise KernwerkError("has no rows. Check data.skip." if skip else "is empty.")
    is_binary = len(re.findall(r"[\x01-\x08\x0e-\x19\x1c-\x1e]|\0\0\0\0\0\0\0\0", head)) > len(head) / 100
    if is_binary or re.match(r'(?i)<(!doctype|html|\?xml|table)|%PDF|\[?\s*\{\s*"|\[\s*\[', head):
        raise KernwerkError("is not a table in CSV, TSV, Parquet or Excel format. Save it as one of these.")
    return lines


def _width(layout: Layout) -> int:
    return max(len(layout.names or ()), *(len(row.cells) for row in layout.body))


def _names(layout: Layout, width: int) -> list[str]:
    if layout.names is None:
        return [f"column_{index + 1}" for index in range(width)]
    return (layout.names + [""] * width)[:width]


@dataclass
class _Plan:
    """What pandas may convert by itself, because the sample shows plain numbers there."""

    decimal: str | None
    #: For each such column, the marks that the sample has for missing values.
    marks: dict[int, set[str]]
    whole: set[int]


def _plan(layout: Layout, how: Reading, text: set[int]) -> _Plan:
    plain, two_ways = re.compile(r"[-+]?\d{0,15}([.,]\d*)?([eE][-+]?\d+)?"), re.compile(TWO_WAYS)
    marks, signs = {}, {}
    for index in layout.valued - text:
        cells = [(row.cells[index], row.kinds[index]) for row in layout.body if index < len(row.cells)]
        values = [cell for cell, kind in cells if kind not in ("empty", "missing")]
        if not all(map(plain.fullmatch, values)):
            continue
        joined = "".join(values)
        found = {sign for sign in ".," if sign in joined}
        if found and all(two_ways.fullmatch(cell) for cell in values if "." in cell or "," in cell):
            continue
        if len(found) < 2:
            marks[index], signs[index] = {"", *(cell for cell, kind in cells if kind == "missing")}, found
    seen = set().union(*signs.values())
    decimal = how.decimal or (min(seen) if len(seen) == 1 else None)
    marks = {index: found for index, found in marks.items() if signs[index] <= {decimal}}
    return _Plan(decimal, marks, {index for index in marks if not signs[index]})


def _parse_once_if_possible(
    parse: Callable[..., pd.DataFrame], plan: _Plan, width: int, sep: str
) -> pd.DataFrame:
    """Columns of numbers and columns of text. Where the sample misled, a column is read again as text."""
    while True:
        as_text = {index: str for index in range(width) if index not in plan.marks}
        try:
            frame = parse(names=range(width), dtype=as_text, na_values=plan.marks)
            break
        except pd.errors.ParserError as error:
            longer = re.search(r"saw (\d+)", str(error))
            if not longer:
                raise KernwerkError(
                    "has a quotation mark that is never closed. Remove or double it."
                ) from error
            width = max(int(longer[1]), width + width // 2)
    kinds = {index: dtype.kind for index, dtype in frame.dtypes.items() if index in plan.marks}
    # Without a decimal mark to go by, a late 1.234 needs a closer look.
    trusted = "if" if plan.decimal or sep == "," else "i"
    again = {index for index, kind in kinds.items() if kind not in trusted}
    marked = {index for index, marks in plan.marks.items() if len(marks) > 1}
    if marked and "i" not in kinds.values() and frame[list(kinds)].isna().all(axis=1).any():
        again |= marked  # A row of NA is data, and a blank row is not.
    if again:
        frame[sorted(again)] = parse(
            names=range(width),
            dtype=str,
            usecols=None if len(again) == width else sorted(again),
            na_values={},
        )[sorted(again)]
    return frame


def _parse(opener: Opener, start: int, sep: str, decimal: str, **options: Any) -> pd.DataFrame:
    with opener() as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        for _ in range(start):
            stream.readline()
        return pd.read_csv(
            stream,
            sep=r"\s+" if sep == " " else sep,
            decimal=decimal,
            header=None,
            index_col=False,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            **_EXACT,
            **options,
        )
