"""Tells row numbers and saved indices from time axes and measurements."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from kernwerk._arrays import as_plain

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


def row_number_columns(frame: pd.DataFrame) -> list[str]:
    """Find the columns that only number the rows. A table that was sorted by its target leaks through them.

    Such a column has another whole number in each row, in any order. Either it is named like an index, or
    so many of its numbers are consecutive that a measurement would have repeated one. Calendar years, and
    columns named like a time or a quantity, never count. Nor does a table's only column.

    Examples:
        >>> import pandas as pd
        >>> row_number_columns(pd.DataFrame({"customer": range(101, 151), "week": range(50)}))
        ['customer']
    """
    frame = as_plain(frame)
    found = [name for name, cells in frame.items() if isinstance(name, str) and _numbers_rows(name, cells)]
    return found if len(found) < frame.shape[1] else []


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
