"""CSV files that are safe to open in a spreadsheet."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._arrays import as_plain
from kernwerk._storage.writing import atomic_write

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")


def write_csv(frame: "pd.DataFrame", path: str | Path) -> None:
    """Write a DataFrame as a UTF-8 CSV file without its index, atomically.

    Text that a spreadsheet would run as a formula, such as `=A1`, gets a `'` in front.

    Args:
        frame: The table.
        path: The file to write or replace.
    """
    frame = as_plain(frame)
    safe = frame.rename(columns=_as_text)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            cells = frame.iloc[:, position].astype(object)
            safe.isetitem(position, cells.mask(cells.map(_is_formula).astype(bool), "'" + cells.map(str)))
    with atomic_write(Path(path).expanduser()) as partial:
        # With another line end, a cell that holds a carriage return would not be quoted.
        safe.to_csv(partial, index=False, lineterminator="\r\n")


def _is_formula(cell: Any) -> bool:
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return False
    return cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith("=")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if _is_formula(cell) else cell
