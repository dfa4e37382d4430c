"""Reads a delimited text file: infers its layout from the first lines, then parses it with pandas."""

import re
from functools import partial
from itertools import islice
from typing import IO

import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables import decoding, separators
from kernwerk._tables.cells import RawTable
from kernwerk._tables.layout import Layout, find_layout
from kernwerk._tables.messages import ReadMessages
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.parsing import Body, Opener, make_plan
from kernwerk._tables.patterns import folded
from kernwerk._tables.rows import data_rows

_MAX_LINES, _MIN_LINES, _CHARACTERS = 1000, 40, 1 << 17
_MAX_LINE_LENGTH = 1 << 25


def read_delimited(
    file: IO[bytes], options: ReadOptions, codes: set[str], text: set[str], messages: ReadMessages
) -> RawTable:
    encoding, n_messages = options.encoding or decoding.unicode_encoding(file), len(messages.info)
    if not options.encoding and encoding != "utf-8":
        messages.info.append(f"The encoding is {encoding.upper()}.")
    try:
        return _read(partial(decoding.as_text, file, encoding, "strict"), options, codes, text, messages)
    except UnicodeError as error:
        if options.encoding or encoding != "utf-8":
            raise KernwerkError(
                f"is not {encoding} text. Set data.encoding, or save it as CSV in UTF-8."
            ) from error
    del messages.info[n_messages:]
    messages.warnings.clear()
    opener = partial(decoding.as_text, file, decoding.legacy_encoding(file), decoding.WESTERN)
    with opener() as stream:
        is_foreign = re.search(r"[\x80-\xff]{4}", stream.read(_CHARACTERS))
    (messages.warnings if is_foreign else messages.info).append(
        "The text is not UTF-8, and is read as Western European (cp1252). "
        "If letters look wrong, set data.encoding, for example to cp1250, cp1251, gbk or shift_jis."
    )
    return _read(opener, options, codes, text, messages)


def _read(
    opener: Opener, options: ReadOptions, codes: set[str], text: set[str], messages: ReadMessages
) -> RawTable:
    skip = options.skip or 0
    lines = _sample(opener, skip)
    sep = options.sep or separators.find_separator(lines)
    if not options.sep and sep not in (",", separators.NONE):
        messages.info.append(f"Cells are separated by {separators.NAMES.get(sep, repr(sep))}.")
    if re.match(r'(?i)"?sep=.?"?[,;\t]*$', lines[0]):
        lines, skip = lines[1:], skip + 1
    sample = [(before + skip, cells) for before, cells in separators.split(lines, sep)]
    layout = find_layout(sample, options, codes, messages)
    wanted = {i for i, name in enumerate(_names(layout, _width(layout))) if folded(name) in text}
    plan, body = make_plan(layout, options, wanted), Body(opener, layout.start, sep, _width(layout))
    frame = body.parse(plan)
    frame.index = pd.RangeIndex(layout.start + 1, layout.start + 1 + len(frame))
    marks = plan.late_marks.union(*plan.marks.values()) - {""}
    frame = data_rows(frame, layout, options, sep, messages, body.written if marks else None)
    columns = dict(frame.items())
    for index in plan.whole & columns.keys():  # A blank row makes pandas read whole numbers as floats.
        cells = columns[index].to_numpy()
        if cells.dtype.kind == "f" and (abs(cells) < 2**53).all() and (cells == cells.round()).all():
            columns[index] = columns[index].astype("int64")
    names = _names(layout, max(frame.columns) + 1)[frame.columns[0] :]
    return RawTable(names, list(columns.values()), sep, {plan.decimal} if plan.decimal else set(), marks)


def _sample(opener: Opener, skip: int) -> list[str]:
    lines: list[str] = []
    size = counted = 0
    with opener() as stream:
        for line in islice(iter(partial(stream.readline, _MAX_LINE_LENGTH), ""), skip, None):
            lines.append(line)
            if line.strip() and not line.startswith("#"):
                size, counted = size + len(line), counted + 1
            if len(line) == _MAX_LINE_LENGTH:
                raise KernwerkError("has a line of more than 32 million characters, so it is no table.")
            if counted >= (_MAX_LINES if size < _CHARACTERS else _MIN_LINES):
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
