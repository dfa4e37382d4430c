"""From a path to the finished DataFrame."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables.binary import read_parquet, sheet_as_csv
from kernwerk._tables.cells import typed_columns
from kernwerk._tables.codes import code_strings, without_codes
from kernwerk._tables.delimited import read_delimited
from kernwerk._tables.files import open_table
from kernwerk._tables.messages import ReadMessages
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import folded

# pandas warns at each change to a frame that has more blocks than this.
_MAX_BLOCKS = 90


def read(path: Path, options: ReadOptions, text: list[str], like: dict[str, str]) -> pd.DataFrame:
    messages, codes, as_text = ReadMessages(), code_strings(options.missing), set(map(folded, text))
    with ExitStack() as stack:
        file, kind = open_table(path, stack)
        try:
            if kind == "parquet":
                raw = read_parquet(file, path, as_text)
            elif kind == "workbook":
                sheet = sheet_as_csv(file, options.sheet, options.decimal or ".", messages)
                raw = read_delimited(
                    sheet, replace(options, sep=",", encoding="utf-8"), codes, as_text, messages
                )
            else:
                raw = read_delimited(file, options, codes, as_text, messages)
            raw.names = [name or _unnamed(index, raw.names) for index, name in enumerate(raw.names)]
            if repeated := [name for name, count in Counter(raw.names).items() if count > 1]:
                raise KernwerkError(f"has more than one column named {repeated[0]!r}. Rename all but one.")
            raw.locale = like
            columns = typed_columns(raw, options, codes, as_text, messages)
        except KernwerkError as error:  # Inner errors do not name the file.
            raise KernwerkError(f"{path} {str(error).removeprefix(f'{path} ')}") from error
    without_codes(columns, codes, messages)
    frame = pd.DataFrame(
        {name: cells.array for name, cells in columns.items()}, copy=len(columns) > _MAX_BLOCKS
    )
    frame.attrs["notes"] = messages.publish(path.name)
    frame.attrs["habits"] = raw.locale  # The key is public, and is stored in checkpoints.
    return frame


def _unnamed(index: int, names: list[str]) -> str:
    """As pandas names it, also in a file that was saved with its row index twice."""
    name, number = f"Unnamed: {index}", 0
    while name in names:
        number += 1
        name = f"Unnamed: {index}.{number}"
    return name
