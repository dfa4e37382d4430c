"""A table's groups: the values of a column, or periods of its dates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import Dependence, KernwerkError, label_of
from kernwerk.utils import warn

if TYPE_CHECKING:
    import pandas as pd

Period = Literal["season", "quarter", "month", "year", "day"]

# Named by their months, which holds in both hemispheres.
_SEASONS = ("Dec-Feb", "Mar-May", "Jun-Aug", "Sep-Nov")
_FORMATS = {"month": "%Y-%m", "year": "%Y", "day": "%Y-%m-%d"}


def groups_of(cells: pd.Series, period: Period) -> tuple[Tensor, list[str]]:
    """Return each row's group index, and the groups' labels."""
    if cells.dtype.kind == "M" and period == "season":
        seasons, codes = np.unique(cells.dt.month % 12 // 3, return_inverse=True)
        return torch.from_numpy(codes), [_SEASONS[season] for season in seasons]
    if cells.dtype.kind == "M" and period == "quarter":
        cells = cells.dt.strftime("%Y-Q") + cells.dt.quarter.astype(str)
    elif cells.dtype.kind == "M":
        cells = cells.dt.strftime(_FORMATS[period])
    elif period != "season":
        raise KernwerkError(f"data.period={period} needs dates, but {cells.name!r} holds none. Leave it out.")
    codes, values = (cells if cells.dtype.kind in "iuf" else _merge_case_variants(cells)).factorize(sort=True)
    labels = [str(int(v)) if isinstance(v, float) and v.is_integer() else str(v) for v in values]
    return torch.from_numpy(codes), labels


def is_continuous(cells: pd.Series) -> bool:
    """Whether a column holds measurements: many values that have fractions, or that seldom repeat."""
    if cells.dtype.kind not in "iuf" or (count := cells.nunique()) < Dependence.MANY_GROUPS:
        return False
    return bool((cells % 1 != 0).any() or count > len(cells) / 2)


def places_among(cells: pd.Series, labels: list[str]) -> Tensor:
    """Each cell's index into the labels. New labels get higher numbers, and so does each empty cell."""
    places: dict[str | int, int] = {label_of(label): place for place, label in enumerate(labels)}
    is_empty = cells.isna().tolist()
    keys = [row if is_empty[row] else label_of(cell) for row, cell in enumerate(cells)]
    return torch.tensor([places.setdefault(key, len(labels) + len(places)) for key in keys])


def _merge_case_variants(cells: pd.Series) -> pd.Series:
    """Merge labels such as north and North, or one would leak into training while the other is held out."""
    cells, commonest = cells.astype(str), dict[str, str]()
    canonical = {text: commonest.setdefault(text.casefold(), text) for text in cells.value_counts().index}
    variants = [text for text, usual in canonical.items() if text != usual]
    if variants:
        text, usual = variants[0], canonical[variants[0]]
        warn(f"The groups {text!r} and {usual!r} differ only in letter case, and count as one.")
    return cells.map(canonical)
