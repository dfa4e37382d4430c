"""Takes columns out of a table by name, and finds those that only name or number the rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import as_plain, is_frame
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._tables.context import fold_name
from kernwerk.utils import as_list

if TYPE_CHECKING:
    import pandas as pd


_INDEX_NAME = re.compile(
    r"|(row |record |serial |case |obs |s |sl |sr )?(index|idx|no|nr|num|number)( \d+)?|(.* )?id|id .*"
    r"|row|row ?names?|rowid|rownum|obs|record|key|(index )?level \d+|unnamed( \d+)?"
)
_TIME_WORDS = (
    "t ts time timestamp timestep date year yr quarter month week wk day doy hour hr minute min second sec "
    "ms step period epoch trend cycle tick frame lag round season wave generation iteration elapsed "
    "zeit jahr monat woche tag stunde temps année annee mois semaine jour heure tiempo año ano mes semana "
    "día dia hora"
)
# Quantities that an experiment or a reference table steps through one by one.
_QUANTITY_WORDS = (
    "age dose temp temperature depth height length width weight distance position angle degree size speed "
    "pressure wavelength frequency voltage concentration rank percentile count score price km cm mm"
)
_MEASURED = {word + ending for word in f"{_TIME_WORDS} {_QUANTITY_WORDS}".split() for ending in ("", "s")}
# A measurement repeats a value half as often as it takes two consecutive ones. Whatever its range, about one
# in 20,000 has this many consecutive pairs and no repeat.
_CONSECUTIVE_PAIRS = 20
# In fewer rows, even a column called "number" may differ throughout by chance.
_MIN_ROWS = 10
_YEARS = 1700, 2100
# Text with no more distinct values than this is categories, however few the rows.
_FEW_LEVELS = 20


def find_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Return the frame's own label for each name, or raise a `KernwerkError` if it matches none or several.

    Case, spacing and Unicode form are ignored if there is no exact match.
    """
    frame = as_plain(frame)
    exact = {str(label): label for label in frame.columns}
    if len(exact) < len(frame.columns):
        raise KernwerkError("Two columns of the table have the same name. Rename one.")
    loose = defaultdict(list)
    names = [*names]
    for label in exact if {*names} - exact.keys() else ():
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
    frame = as_plain(frame)
    labels = find_columns(frame, names)
    values = np.empty((len(frame), len(labels)))
    for index, label in enumerate(labels):
        values[:, index] = numbers_in(frame[label])
        if not allow_missing and (empty := np.isnan(values[:, index])).any():
            raise KernwerkError(
                f"Column {label!r} has {empty.sum()} empty cells, the first in data row "
                f"{empty.argmax() + 1}. Fill them, remove those rows, or leave the column out."
            )
    return torch.from_numpy(values)


def numbers_in(column: pd.Series) -> np.ndarray:
    """One column for `numeric_columns`, with NaN for its empty cells."""
    import pandas as pd

    cells = column.dt.total_seconds() if column.dtype.kind == "m" else column
    if cells.dtype.kind == "M":
        raise KernwerkError(f"Column {column.name!r} holds dates, not numbers. Convert it or leave it out.")
    numbers = cells if cells.dtype.kind in "iuf" else pd.to_numeric(cells, errors="coerce")
    values = numbers.to_numpy(float, na_value=np.nan)
    is_odd = ~np.isfinite(values)
    if is_odd.any() and len(wrong := np.flatnonzero(is_odd & cells.notna().to_numpy())):
        raise KernwerkError(
            f"Column {column.name!r} holds {str(cells.iloc[wrong[0]])!r} in data row {wrong[0] + 1}, which "
            "is not a finite number. Correct it, or leave the column out."
        )
    return values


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
                raise KernwerkError(
                    f"A position in the group {label!r} is {member}, but there is no column at that position."
                )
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
    exact = [position for position, name in enumerate(names) if fnmatchcase(name, member)]
    if exact:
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


def id_columns(frame: Any, keep: Collection[str] = (), row_numbers: bool = True) -> dict[str, str]:
    """Find the columns that name the rows and do not describe them, which a model should not see.

    Args:
        frame: The input columns.
        keep: Columns that the user has asked for, which never count.
        row_numbers: Whether columns count that have another whole number in each row, and are named like an
            index or mostly consecutive. A table that was sorted by its target leaks through them. Calendar
            years, columns named like a time or a quantity, and the only column left never count.

    Returns:
        For each such column, the reason, in words that follow its name.

    Examples:
        >>> import pandas as pd
        >>> id_columns(pd.DataFrame({"customer": range(101, 151), "week": range(50)}))
        {'customer': 'only numbers the rows'}
    """
    frame, found, numbers = as_frame(frame), {}, []
    for name, cells in frame.items():
        is_text = cells.dtype.kind not in "biufmM"
        if name not in keep and str(name).startswith("Unnamed: "):
            found[name] = "has no header, as a saved row index does"
        elif name not in keep and is_text and cells.nunique() > max(_FEW_LEVELS, cells.count() / 2):
            found[name] = "has a different text in most rows, as names and comments do"
        elif row_numbers and isinstance(name, str) and _numbers_rows(name, cells):
            numbers.append(name)
    if len(found) + len(numbers) == frame.shape[1]:
        return found
    return found | {name: "only numbers the rows" for name in numbers if name not in keep}


def _numbers_rows(name: str, cells: pd.Series) -> bool:
    if cells.dtype.kind not in "iuf" or len(values := cells.dropna().to_numpy()) < _MIN_ROWS:
        return False
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if name == "x" or _MEASURED.intersection(words) or not np.isfinite(values).all() or (values % 1).any():
        return False
    # R calls a saved index X, which may also be a coordinate.
    is_named = bool(_INDEX_NAME.fullmatch(" ".join(words))) or (
        name in ("X", "X.1", "...1") and bool((values[1:] > values[:-1]).all())
    )
    gaps = np.diff(np.sort(values))
    if not gaps.all():  # The index of stacked tables starts again with each.
        return is_named and bool((values[1:] == values[:-1] + 1).mean() > 0.9)
    are_years = _YEARS[0] <= values.min() and values.max() <= _YEARS[1]
    return is_named or (not are_years and bool((gaps == 1).sum() >= _CONSECUTIVE_PAIRS))


def as_frame(given: Any) -> pd.DataFrame:
    frame = as_plain(given)
    if not is_frame(frame):
        raise KernwerkError(f"This needs named columns. Give a DataFrame, not {type(given).__name__}.")
    return frame
