"""The three kinds of feature. Each is made from training cells, and holds primitives only."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk._tables import numeric_columns

if TYPE_CHECKING:
    import pandas as pd

#: Receives a warning about cells unlike any in training.
Warn = Callable[[str], None]

_MAX_LEVELS = 100
_DAYS_OF_A_YEAR, _WORKING_DAYS = 365.25, 5


@dataclass(frozen=True)
class Number:
    column: str
    median: float
    #: Training had empty cells, so a second input says which cells were filled.
    marks_gaps: bool

    @classmethod
    def of(cls, cells: pd.Series) -> Number:
        values = _numbers(cells)
        return cls(str(cells.name), float(np.nanmedian(values)), bool(np.isnan(values).any()))

    @property
    def names(self) -> list[str]:
        return [self.column, f"{self.column} is empty"] if self.marks_gaps else [self.column]

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        values = _numbers(cells)
        empty = np.isnan(values)
        out[:, 0] = np.where(empty, self.median, values)
        if self.marks_gaps:
            out[:, 1] = empty
        elif empty.any():
            warn(
                f"{self.column!r} is empty in {empty.sum():,} rows, but never was in training. "
                f"They get the training median, {self.median:g}."
            )


@dataclass(frozen=True)
class Category:
    column: str
    #: "" stands for an empty cell.
    levels: tuple[str, ...]
    #: Each level's share of the training rows. Any other category is encoded as this mixture.
    shares: tuple[float, ...]
    #: Training had more levels, too rare to get an input each.
    abridged: bool

    @classmethod
    def of(cls, cells: pd.Series) -> Category:
        import pandas as pd

        codes, levels = _levels_of(cells)
        counts = pd.Series(np.bincount(codes, minlength=len(levels))).groupby(levels).sum()
        counts = counts[counts > 0]
        kept = counts.sort_values(ascending=False, kind="stable").iloc[:_MAX_LEVELS].sort_index()
        shares = tuple((kept / kept.sum()).tolist())
        return cls(str(cells.name), tuple(kept.index.tolist()), shares, len(kept) < len(counts))

    @property
    def names(self) -> list[str]:
        return [f"{self.column}={level}" if level else f"{self.column} is empty" for level in self.levels]

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        codes, found = _levels_of(cells)
        known = _positions_of(found, self.levels)
        rows = known[codes]
        out[:] = rows[:, None] == np.arange(len(self.levels))
        out[rows < 0] = self.shares
        if (rows < 0).any():
            example = found[codes[(rows < 0).argmax()]]
            warn(
                f"{self.column!r} has {'rare or ' * self.abridged}unseen categories, such as "
                f"{repr(example) if example else 'an empty cell'}, in {(rows < 0).sum():,} rows. They count "
                "as an average of those in training."
            )


@dataclass(frozen=True)
class Date:
    """Encodes the phase in each cycle that training covered. The date itself would only give a trend."""

    column: str
    cycles: tuple[str, ...]

    @classmethod
    def of(cls, cells: pd.Series) -> Date:
        dates = cells.dropna()
        covered = {
            "hour": np.ptp(_phase(dates, "hour")) > 0,
            "weekday": dates.dt.day_of_week.nunique() >= _WORKING_DAYS and _is_daily(dates),
            "season": dates.dt.month.nunique() == 12,
        }
        return cls(str(cells.name), tuple(cycle for cycle, seen in covered.items() if seen))

    @property
    def names(self) -> list[str]:
        return [f"{self.column} {cycle} ({part})" for cycle in self.cycles for part in ("sin", "cos")]

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        import pandas as pd

        dates = cells if cells.dtype.kind == "M" else pd.to_datetime(cells, format="ISO8601", errors="coerce")
        if dates.isna().any():
            warn(f"{self.column!r} holds no date in {dates.isna().sum():,} rows. They count as average ones.")
        for index, cycle in enumerate(self.cycles):
            angle = 2 * math.pi * _phase(dates, cycle)
            out[:, 2 * index], out[:, 2 * index + 1] = np.nan_to_num([np.sin(angle), np.cos(angle)])


Feature = Number | Category | Date


def _levels_of(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """For each cell a position in a list of texts. The last text is "", for the empty cells."""
    codes, distinct = cells.factorize()
    return np.where(codes < 0, len(distinct), codes), [*map(_text, distinct), ""]


def _positions_of(found: Iterable[Any], known: Sequence[Any]) -> np.ndarray:
    """The index of each among the known levels, or −1. Case is ignored, and 1.0 matches 1."""
    exact = {_text(level): position for position, level in enumerate(known)}
    folded = {_folded(text): position for text, position in exact.items()}
    return np.array([exact.get(text, folded.get(_folded(text), -1)) for text in map(_text, found)], dtype=int)


def _text(cell: Any) -> str:
    # A column of whole numbers turns into floats when one of its cells is empty.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def _folded(text: str) -> str:
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return text.casefold()


def _numbers(cells: pd.Series) -> np.ndarray:
    return numeric_columns(cells.to_frame(), [str(cells.name)], allow_missing=True)[:, 0].numpy()


def _is_daily(dates: pd.Series) -> bool:
    """Monthly or yearly dates fall on all weekdays too, but only by chance."""
    return dates.dt.normalize().drop_duplicates().sort_values().diff().median().days < 7


def _phase(dates: pd.Series, cycle: str) -> np.ndarray:
    if cycle == "hour":
        phase = (dates.dt.hour + dates.dt.minute / 60) / 24
    else:
        phase = dates.dt.day_of_week / 7 if cycle == "weekday" else dates.dt.day_of_year / _DAYS_OF_A_YEAR
    return phase.to_numpy(float, na_value=np.nan)
