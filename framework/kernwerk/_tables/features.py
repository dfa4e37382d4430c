"""The three kinds of feature. Each is made from training cells, and holds primitives only."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk._errors import KernwerkError
from kernwerk._tables.columns import numeric_columns
from kernwerk._tables.patterns import AMBIGUOUS_NUMBER, fold_name

if TYPE_CHECKING:
    import pandas as pd

#: Receives a warning about cells unlike any in training.
Warn = Callable[[str], None]

_MAX_LEVELS = 100
# In a tiny table, this share of the rows is too large to do without an input, however few they are.
_LARGE_SHARE = 0.1
# Among enough dates, up to this share at each end are strays if they lie so many spans of the rest away.
_MIN_DATES, _STRAY_SHARE, _STRAY_SPANS = 20, 0.01, 4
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
    #: Each level's share of the training rows. Without a pool, any other category is encoded as this mixture.
    shares: tuple[float, ...]
    #: Training had more levels, too rare to get an input each.
    abridged: bool
    #: Those share a last input, which unseen categories get too: nothing stored tells them apart.
    pooled: bool = False

    @classmethod
    def of(cls, cells: pd.Series, min_rows: int) -> Category:
        import pandas as pd

        codes, levels = _levels_of(cells)
        counts = pd.Series(np.bincount(codes, minlength=len(levels))).groupby(levels).sum()
        counts = counts[counts > 0].sort_values(ascending=False, kind="stable")
        usual: dict[str, str] = {}  # Levels that differ only in their spaces are one, spelt as is commonest.
        counts = counts.groupby(lambda level: usual.setdefault(" ".join(level.split()), level)).sum()
        common = counts[(counts >= min_rows) | (counts.index == "")]
        kept = common.sort_values(ascending=False, kind="stable").iloc[:_MAX_LEVELS].sort_index()
        shares = tuple((kept / kept.sum()).tolist())
        found = cls(str(cells.name), tuple(kept.index.tolist()), shares, len(kept) < len(counts))
        if min_rows == 1 or not found.abridged:
            return found
        others = (found._positions_of(levels, False, lambda _: None)[codes] < 0).sum()
        # The noise of a row or two must not decide what every unseen category gets.
        return replace(found, pooled=are_enough(others, len(cells), min_rows) and bool(others < len(cells)))

    @property
    def names(self) -> list[str]:
        own = [f"{self.column}={level}" if level else f"{self.column} is empty" for level in self.levels]
        return [*own, f"{self.column} is rare"] if self.pooled else own

    def describe(self) -> str:
        levels = f"the commonest {len(self.levels)}" if self.abridged else len(self.levels)
        return f"{self.column} ({levels} and the rest)" if self.pooled else f"{self.column} ({levels})"

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        codes, found = _levels_of(cells)
        known = self._positions_of(found, cells.dtype.kind in "iuf", warn)
        rows = known[codes]
        out[:] = rows[:, None] == np.arange(out.shape[1])
        out[rows < 0] = np.eye(out.shape[1])[-1] if self.pooled else self.shares
        if (rows < 0).any():
            example = found[codes[(rows < 0).argmax()]]
            warn(
                f"{self.column!r} has {'rare or unseen' if self.abridged else 'unseen'} categories, such as "
                f"{repr(example) if example else 'an empty cell'}, in {(rows < 0).sum():,} rows. They count "
                f"as {'one of the rare ones' if self.pooled else 'an average of those'} in training."
            )

    def _positions_of(self, found: list[str], are_numbers: bool, warn: Warn) -> np.ndarray:
        """Each text's level, or −1. Another file may write a level in other letter case, or 01 as 1."""
        alike = defaultdict(list)
        for level in self.levels:
            alike[_fold_label(level)].append(level)
        exact, positions = {level: position for position, level in enumerate(self.levels)}, []
        for text in found:
            levels = [text] if text in exact and not are_numbers else alike[_fold_label(text)]
            if len(levels) > 1 and are_numbers:
                raise KernwerkError(
                    f"The number {text} in {self.column!r} could be the category {levels[0]!r} or "
                    f"{levels[1]!r}. Read the column as text, or give predict the file's path."
                )
            # A workbook's 1.234 arrives as 1.2340.
            is_same = are_numbers or levels == [text] or re.fullmatch(f"{AMBIGUOUS_NUMBER}0", text)
            if len(levels) == 1 and not is_same and re.search(rf"\.\d*[1-9]|^{AMBIGUOUS_NUMBER}$", text):
                warn(f"{self.column!r} has the unseen category {text!r}, which is taken for {levels[0]!r}.")
            positions.append(exact[levels[0]] if len(levels) == 1 else -1)
        return np.array(positions, dtype=int)


@dataclass(frozen=True)
class Date:
    """Encodes the phase in each cycle that training covered, and then the elapsed time."""

    column: str
    cycles: tuple[str, ...]
    #: The mean training date, in days since 1970, or None for no elapsed time. Counting from it keeps the
    #: input small enough for float32, and makes 0 the average.
    origin: float | None = None
    #: The days between which a date is believed, if training had a stray one such as 2202 for 2022.
    window: tuple[float, float] | None = None

    @classmethod
    def of(cls, cells: pd.Series, trend: bool) -> Date:
        dates = cells.dropna()
        months = dates.dt.month.nunique()
        covered = {
            "hour": np.ptp(_phase(dates, "hour")) > 0,
            # Monthly or yearly dates fall on all weekdays too, but only by chance.
            "weekday": dates.dt.day_of_week.nunique() >= _WORKING_DAYS and _spacing(dates) < 7,
            "season": months == 12 or (months == dates.dt.quarter.nunique() == 4 and _spacing(dates) > 80),
        }
        days = _days(dates)
        window = _find_window(days) if trend else None
        days = days if window is None else days[(window[0] < days) & (days < window[1])]
        origin = float(days.mean()) if trend and np.ptp(days) > 0 else None
        return cls(str(cells.name), tuple(cycle for cycle, seen in covered.items() if seen), origin, window)

    @property
    def names(self) -> list[str]:
        phases = [f"{self.column} {cycle} ({part})" for cycle in self.cycles for part in ("sin", "cos")]
        return phases if self.origin is None else [*phases, f"{self.column} trend (days)"]

    def describe(self) -> str:
        return f"{self.column} ({', '.join(self.cycles if self.origin is None else [*self.cycles, 'trend'])})"

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        import pandas as pd

        dates = cells if cells.dtype.kind == "M" else pd.to_datetime(cells, format="ISO8601", errors="coerce")
        if dates.isna().any():
            warn(f"{self.column!r} holds no date in {dates.isna().sum():,} rows. They count as average ones.")
        for index, cycle in enumerate(self.cycles):
            angle = 2 * math.pi * _phase(dates, cycle)
            out[:, 2 * index], out[:, 2 * index + 1] = np.nan_to_num([np.sin(angle), np.cos(angle)])
        if self.origin is not None:
            days, (first, last) = _days(dates), self.window or (-math.inf, math.inf)
            if (is_stray := (days < first) | (days > last)).any():
                warn(
                    f"{self.column!r} has {is_stray.sum():,} dates far from all others, such as "
                    f"{dates[is_stray].iloc[0]:%Y-%m-%d}. They count as average ones for the trend."
                )
            out[:, -1] = np.nan_to_num(days - self.origin) * ~is_stray


Feature = Number | Category | Date


def are_enough(count: int, rows: int, min_rows: int) -> bool:
    """Whether `count` of the training rows may have an input to themselves."""
    return bool(count > 0 and count >= min(min_rows, _LARGE_SHARE * rows))


def _levels_of(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """For each cell a position in a list of texts. The last text is "", for the empty cells."""
    codes, distinct = cells.factorize()
    return np.where(codes < 0, len(distinct), codes), [*map(_text, distinct), ""]


def _text(cell: Any) -> str:
    # A column of whole numbers turns into floats when one of its cells is empty.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def label_of(cell: Any) -> str:
    """Return the same text for all ways in which files spell one label, such as 7, 7.0 and " 07"."""
    return _fold_label(_text(cell))


def _fold_label(text: str) -> str:
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return fold_name(text)


def _numbers(cells: pd.Series) -> np.ndarray:
    return numeric_columns(cells.to_frame(), [str(cells.name)], allow_missing=True)[:, 0].numpy()


def _spacing(dates: pd.Series) -> float:
    """The usual number of days from one date to the next."""
    return dates.dt.normalize().drop_duplicates().sort_values().diff().median().days


def _find_window(days: np.ndarray) -> tuple[float, float] | None:
    """None unless a few dates lie several times the others' span away from them."""
    first = np.quantile(days, _STRAY_SHARE, method="higher")
    last = np.quantile(days, 1 - _STRAY_SHARE, method="lower")
    window = float(first - _STRAY_SPANS * (last - first)), float(last + _STRAY_SPANS * (last - first))
    is_usable = len(np.unique(days)) >= _MIN_DATES and last > first
    return window if is_usable and not window[0] < days.min() <= days.max() < window[1] else None


def _days(dates: pd.Series) -> np.ndarray:
    """Since 1970, on the dates' own clock, as the phases are. NaN for an empty cell."""
    return (dates.dt.tz_localize(None).to_numpy() - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


def _phase(dates: pd.Series, cycle: str) -> np.ndarray:
    if cycle == "hour":
        phase = (dates.dt.hour + dates.dt.minute / 60) / 24
    else:
        phase = dates.dt.day_of_week / 7 if cycle == "weekday" else dates.dt.day_of_year / _DAYS_OF_A_YEAR
    return phase.to_numpy(float, na_value=np.nan)
