"""Reading tables, and taking columns out of them by name."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError, suggestion

if TYPE_CHECKING:
    import pandas as pd

# Not pandas' own list, which has "None": that is as often the name of a class.
_MISSING_MARKS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")


def read_table(path: str | Path, missing: Sequence[str | float] = ()) -> pd.DataFrame:
    """A comma-separated UTF-8 file with a header row. Cells that equal a code in `missing` become NaN.

    Column names lose their outer spaces, and columns of ISO dates are parsed.
    """
    import pandas as pd

    path = Path(path).expanduser()
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*") if file.is_file()]
        near = suggestion(path.name, beside)
        raise KernwerkError(
            f"There is no file {path}. {near if near.startswith('Did') else 'Check the path.'}"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop the surplus cells.
            header = pd.read_csv(path, header=None, nrows=1, dtype=str, keep_default_na=False)
            codes = [*_MISSING_MARKS, *missing]
            frame = pd.read_csv(
                path, na_values=codes, keep_default_na=False, index_col=False, low_memory=False
            )
    except pd.errors.ParserWarning as error:
        raise KernwerkError(f"{path} has rows with more cells than its header. Name every column.") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError, UnicodeDecodeError) as error:
        raise KernwerkError(
            f"{path} could not be read: {str(error).strip()}. Save it as comma-separated UTF-8 with a header."
        ) from error
    names = [given.strip() or made for given, made in zip(header.iloc[0], frame.columns, strict=True)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise KernwerkError(f"{path} has more than one column named {repeated[0]!r}. Rename all but one.")
    if len(names) == 1 and {";", "\t"} & {*names[0]}:
        raise KernwerkError(f"{path} is separated by semicolons or tabs. Save it with commas.")
    if frame.empty:
        raise KernwerkError(f"{path} has a header but no rows.")
    frame.columns = names
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        cells = frame[name].dropna()
        if cells.astype(str).str.match(r"\d{4}-\d\d-\d\d").all():
            try:
                frame[name] = pd.to_datetime(frame[name], format="ISO8601")
            except ValueError:
                continue  # Text that only starts like a date stays text.
    return frame


def find_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """The frame's own labels for these names. Outer spaces and letter case are forgiven."""
    exact = {str(label): label for label in frame.columns}
    if len(exact) < len(frame.columns):
        raise KernwerkError("Two columns of the table have the same name. Rename one.")
    found = []
    for name in names:
        folded = name.strip().casefold()
        matches = [name] if name in exact else [c for c in exact if c.strip().casefold() == folded]
        if len(matches) != 1:
            raise KernwerkError(f"The table has no column {name!r}. {suggestion(name, exact)}")
        found.append(exact[matches[0]])
    return found


def numeric_columns(frame: pd.DataFrame, names: Iterable[str], allow_missing: bool = False) -> Tensor:
    """These columns as a (rows, columns) float64 tensor. A cell that is no finite number is an error."""
    import numpy as np
    import pandas as pd

    labels = find_columns(frame, names)
    values = np.empty((len(frame), len(labels)))
    for index, label in enumerate(labels):
        cells = frame[label]
        if cells.dtype.kind in "mM":
            raise KernwerkError(f"Column {label!r} holds dates, not numbers. Convert it or leave it out.")
        values[:, index] = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
        empty = cells.isna().to_numpy()
        wrong = np.flatnonzero(~np.isfinite(values[:, index]) & ~empty)
        if len(wrong):
            raise KernwerkError(
                f"Column {label!r} holds {str(cells.iloc[wrong[0]])!r} in data row {wrong[0] + 1}, which is "
                "no finite number. Correct it, or leave the column out."
            )
        if empty.any() and not allow_missing:
            raise KernwerkError(
                f"Column {label!r} has {empty.sum()} empty cells, the first in data row "
                f"{empty.argmax() + 1}. Fill them, remove those rows, or leave the column out."
            )
    return torch.from_numpy(values)
