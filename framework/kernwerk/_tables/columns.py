"""Taking columns out of a table by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kernwerk._arrays import as_plain
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._tables.patterns import folded

if TYPE_CHECKING:
    import pandas as pd


def find_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Look up columns by name, ignoring case, spacing and Unicode form if there is no exact match.

    Args:
        frame: The table.
        names: The names to look up.

    Returns:
        The frame's own label for each name.

    Raises:
        KernwerkError: If a name matches no column, or several.
    """
    frame = as_plain(frame)
    exact = {str(label): label for label in frame.columns}
    if len(exact) < len(frame.columns):
        raise KernwerkError("Two columns of the table have the same name. Rename one.")
    loose = defaultdict(list)
    for label in exact:
        loose[folded(label)].append(label)
    found = []
    for name in names:
        matches = [name] if name in exact else loose[folded(name)]
        if len(matches) > 1:
            raise KernwerkError(f"{name!r} could be {' or '.join(map(repr, matches))}. Write it exactly.")
        if not matches and all(loose[folded(part)] for part in name.split(",")):
            raise KernwerkError(
                f"The table has no column {name!r}. For several columns write [{name}], and to sweep add -m."
            )
        if not matches:
            raise KernwerkError(f"The table has no column {name!r}. {suggestion(name, exact)}")
        found.append(exact[matches[0]])
    return found


def numeric_columns(frame: pd.DataFrame, names: Iterable[str], allow_missing: bool = False) -> Tensor:
    """Extract columns as a tensor. Durations become seconds.

    Args:
        frame: The table, with n rows.
        names: The names of d columns, which are matched as in `find_columns`.
        allow_missing: Whether empty cells become NaN instead of an error.

    Returns:
        A float64 tensor of shape (n, d).

    Raises:
        KernwerkError: If a cell is not a finite number, or is empty without `allow_missing`.
    """
    import numpy as np
    import pandas as pd

    frame = as_plain(frame)
    labels = find_columns(frame, names)
    values = np.empty((len(frame), len(labels)))
    for index, label in enumerate(labels):
        cells = frame[label].dt.total_seconds() if frame[label].dtype.kind == "m" else frame[label]
        if cells.dtype.kind == "M":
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


def class_indices(cells: pd.Series, classes: Sequence[str | int | float]) -> Tensor:
    """Look up each cell among the classes. Numeric classes match by value, and text in any letter case.

    Args:
        cells: A column of n labels.
        classes: The labels of training, such as `Shape.outputs`.

    Returns:
        (n,), positions in `classes`, with −1 for an empty cell.

    Raises:
        KernwerkError: If a label is none of the classes.
    """
    import pandas as pd

    codes, distinct = pd.Series(as_plain(cells)).factorize()
    written = distinct.astype(str)
    exact = {str(label): place for place, label in enumerate(classes)}
    if any(isinstance(label, str) for label in classes):
        known: list[Any] = [str(label).casefold() for label in classes]
        # One empty cell turns a column of whole numbers into floats.
        loose = written.str.removesuffix(".0") if distinct.dtype.kind == "f" else written.str.casefold()
    else:
        digits = written.str.casefold().map(lambda text: {"true": "1", "false": "0"}.get(text, text))
        known = [*classes]
        loose = distinct if distinct.dtype.kind in "iuf" else pd.to_numeric(digits, "coerce")
    alike = {label: place for place, label in enumerate(known)}
    places = [exact.get(a, alike.get(b)) for a, b in zip(written, loose.tolist(), strict=True)]
    if None in places:
        unseen = distinct.tolist()[places.index(None)]
        raise KernwerkError(f"The class {unseen!r} is not in the training file. Remove or relabel its rows.")
    return torch.tensor([*places, -1])[torch.from_numpy(codes)]
