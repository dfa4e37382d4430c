"""Taking columns out of a table by name, singly or as the members of a group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import as_plain
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._tables.patterns import fold_name
from kernwerk.utils import as_list

if TYPE_CHECKING:
    import pandas as pd


def find_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Return the frame's own label for each name, or raise a `KernwerkError` if it matches none or several.

    Case, spacing and Unicode form are ignored if there is no exact match.
    """
    frame = as_plain(frame)
    exact = {str(label): label for label in frame.columns}
    if len(exact) < len(frame.columns):
        raise KernwerkError("Two columns of the table have the same name. Rename one.")
    loose = defaultdict(list)
    for label in exact:
        loose[fold_name(label)].append(label)
    found = []
    for name in names:
        matches = [name] if name in exact else loose[fold_name(name)]
        if len(matches) > 1:
            raise KernwerkError(f"{name!r} could be {' or '.join(map(repr, matches))}. Write it exactly.")
        if not matches and all(loose[fold_name(part)] for part in name.split(",")):
            raise KernwerkError(
                f"The table has no column {name!r}. For several columns write [{name}], and to sweep add -m."
            )
        if not matches:
            raise KernwerkError(f"The table has no column {name!r}. {suggestion(name, exact)}")
        found.append(exact[matches[0]])
    return found


def numeric_columns(frame: pd.DataFrame, names: Iterable[str], allow_missing: bool = False) -> Tensor:
    """Extract d columns, which are matched as in `find_columns`, as a float64 tensor of shape (n, d).

    Durations become seconds. A cell that is no finite number raises a `KernwerkError`. So does an empty one,
    unless `allow_missing` makes it NaN.
    """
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
    """Return each cell's position in `classes`, such as `Shape.outputs`, and −1 for an empty cell.

    Numeric classes match by value, and text in any letter case. Any other label raises a `KernwerkError`.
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


def group_columns(label: Any, members: Any, names: Sequence[str], numbers_name: bool = False) -> list[int]:
    """Resolve the members of a named group of columns to positions, in their order and without repeats.

    Args:
        label: The group's name, for messages.
        members: One or several positions, names, or patterns such as "v0_*".
        names: The names of all columns.
        numbers_name: Whether the member 7 means the column named "7", if there is one, and not position 7.

    Raises:
        KernwerkError: If the group is empty, or a member is ambiguous or matches no column.

    Examples:
        >>> group_columns("wind", ["v*", 0], ["gust", "vx", "vy", "rain"])
        [1, 2, 0]
    """
    found = []
    for member in (member for member in as_list(members) if member is not None):
        if isinstance(member, Integral) and not (numbers_name and str(member) in names):
            if isinstance(member, bool) or not 0 <= int(member) < len(names):
                raise KernwerkError(f"A position in the group {label!r} is {member}, but must be a column's.")
            found.append(int(member))
        else:
            found += _match_member(label, str(member), names)
    if not found:
        raise KernwerkError(f"The group {label!r} is empty. Give it a column.")
    return list(dict.fromkeys(found))


def _match_member(label: Any, member: str, names: Sequence[str]) -> list[int]:
    """The matching positions. Case, spacing and Unicode form are ignored if nothing matches exactly."""
    if member in names:
        return [names.index(member)]
    if exact := [position for position, name in enumerate(names) if fnmatchcase(name, member)]:
        return exact
    wanted, loose = fold_name(member), [fold_name(name) for name in names]
    alike = [position for position, name in enumerate(loose) if name == wanted]
    if len(alike) > 1:
        choices = " or ".join(repr(names[position]) for position in alike)
        raise KernwerkError(f"{member!r} could be {choices}. Write it exactly.")
    found = alike or [position for position, name in enumerate(loose) if fnmatchcase(name, wanted)]
    if not found:
        check_choice(f"column in the group {label!r}:", member, names)
    return found
