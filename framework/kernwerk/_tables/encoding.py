"""How a table's columns become a model's inputs: as numbers, categories and dates."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import utils
from kernwerk._distributed.memory import check_memory
from kernwerk._errors import KernwerkError
from kernwerk._tables.columns import as_frame, find_columns, numbers_in
from kernwerk._tables.context import AMBIGUOUS_NUMBER, fold_name, record_in

if TYPE_CHECKING:
    import pandas as pd


#: Receives a warning about cells unlike any in training.
Warn = Callable[[str], None]

# The commonest levels get an input each, and the others are pooled.
_MAX_LEVELS = 100
# In a tiny table, this share of the rows is too large to do without an input, however few they are.
_LARGE_SHARE = 0.1
# Among enough dates, up to this share at each end are strays if they lie so many spans of the rest away.
_MIN_DATES, _STRAY_SHARE, _STRAY_SPANS = 20, 0.01, 4
_DAYS_OF_A_YEAR, _WORKING_DAYS = 365.25, 5
# At its peak, a default run was measured to grow by 4.2 to 4.6 times its inputs.
_COPIES = 4.5
_MAX_LISTED = 6


@dataclass(frozen=True)
class Encoding:
    """How a table's columns become a model's inputs. A run stores it, so that `predict` takes raw rows.

    Missing numbers get the training median, with an indicator input if training had any. Categories become
    one-hot. Dates become sines and cosines of the hour, weekday and season, and the elapsed time. Make one
    with `Encoding.of`.

    Attributes:
        missing: The codes, such as −200, that stand for a missing value.
        habits: The record of how the training table was read, for `Reading.read(like=...)`.

    Examples:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"size": [1.0, None, 3.0], "site": ["a", "b", "a"]})
        >>> Encoding.of(rows).names
        ('size', 'size is empty', 'site=a', 'site=b')
    """

    _features: tuple[Feature, ...]
    missing: tuple[str | float, ...] = ()
    habits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        train: Any,
        categorical: Sequence[str] = (),
        missing: Sequence[str | float] = (),
        *,
        min_rows: int = 1,
        trend: bool = True,
    ) -> Encoding:
        """Fit an encoding to all columns of a training table.

        Args:
            train: A frame of the training rows, without the target columns.
            categorical: Columns to treat as categories. Those of text or of a categorical type always are.
            missing: The codes that stand for a missing value.
            min_rows: Categories with fewer rows are pooled and lose their labels, and a column with fewer
                values is left out. Give 5, as `data=table` does, for an encoding that a run will store.
            trend: Whether dates give the elapsed time, and not only their place in a cycle.
        """
        from kernwerk._tables.conversion import in_recorded_form, record_of

        train = as_frame(train)
        named, features = find_columns(train, categorical), list[Feature]()
        habits = {**train.attrs.get("habits", {}), "record": record_of(train, named).to_json()}
        for name, cells in in_recorded_form(train, [*map(str, train.columns)], habits, []).items():
            cells = _mask_codes(cells, missing)
            if not _are_enough(cells.count(), len(cells), min_rows):  # Its median would be a row's value.
                continue
            if name in map(str, named) or cells.dtype.kind not in "biufM":
                features.append(Category.fit(cells, min_rows))
            else:
                features.append(Date.fit(cells, trend) if cells.dtype.kind == "M" else Number.fit(cells))
        return cls(tuple(feature for feature in features if feature.names), tuple(missing), habits)

    @property
    def columns(self) -> tuple[str, ...]:
        """The table's columns that are used. One without a value, or with only rare ones, is not."""
        return tuple(feature.column for feature in self._features)

    @property
    def categorical(self) -> tuple[str, ...]:
        """The columns that are encoded as categories."""
        return tuple(feature.column for feature in self._features if isinstance(feature, Category))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the encoded inputs."""
        return tuple(name for feature in self._features for name in feature.names)

    @property
    def spans(self) -> dict[str, slice]:
        """For each column, the slice of the inputs that encodes it."""
        ends = [0, *accumulate(len(feature.names) for feature in self._features)]
        return dict(zip(self.columns, map(slice, ends, ends[1:]), strict=True))

    @property
    def times(self) -> tuple[int, ...]:
        """The positions of the inputs that hold a date's elapsed time, in days from its training mean."""
        spans = self.spans
        return tuple(
            spans[f.column].stop - 1 for f in self._features if isinstance(f, Date) and f.origin is not None
        )

    def apply(self, frame: Any, warn: bool = True) -> Tensor:
        """Encode a table as a float64 tensor of shape (n, len(names)).

        Args:
            frame: A table of n rows that has all of `columns`. Numbers and dates that are still text are read
                as the training file's were.
            warn: Whether to warn of missing values and categories that training did not have.
        """
        from kernwerk._tables.conversion import in_recorded_form

        frame = as_frame(frame)
        what = f"Encoding {len(frame):,} rows as {len(self.names):,} inputs"
        way_out = "Use fewer rows, or leave out columns with many categories."
        check_memory(_COPIES * 8 * len(frame) * len(self.names), "cpu", what, way_out)
        inputs, messages = np.empty((len(frame), len(self.names))), list[str]()
        columns = in_recorded_form(frame, self.columns, self.habits, messages).values()
        for feature, cells, span in zip(self._features, columns, self.spans.values(), strict=True):
            feature.encode(_mask_codes(cells, self.missing), inputs[:, span], messages.append)
        if len(messages) > _MAX_LISTED:
            messages[_MAX_LISTED:] = [
                f"{len(messages) - _MAX_LISTED} more columns have cells unlike any in training."
            ]
        for message in messages if warn else ():
            utils.warn(message)
        return torch.from_numpy(inputs)

    def describe(self) -> Iterator[str]:
        """Yield a sentence each on the categories, the dates and the missing values, for a report."""
        done = {
            "One-hot encoded (number of categories)": [
                f.describe() for f in self._features if isinstance(f, Category)
            ],
            "Features made from dates": [f.describe() for f in self._features if isinstance(f, Date)],
            "A few dates lie far from all others, and get a neutral trend feature": [
                f.column for f in self._features if isinstance(f, Date) and f.window
            ],
            "Empty cells are filled with the training median, and marked by an indicator": [
                f.column for f in self._features if isinstance(f, Number) and f.marks_gaps
            ],
        }
        for what, columns in done.items():
            if columns:
                yield f"{what}: {utils.list_some(columns, 2 * _MAX_LISTED)}."


def has_codes(encoding: Encoding) -> bool:
    columns = record_in(encoding.habits).columns.values()
    return bool(encoding.missing) or any(column.missing for column in columns if column.kind == "number")


def levels_of(encoding: Encoding) -> dict[str, tuple[str, ...]]:
    return {each.column: each.levels for each in encoding._features if isinstance(each, Category)}


def encoding_to_dict(encoding: Encoding) -> dict[str, Any]:
    kinds = {cls: name for name, cls in _KINDS.items()}
    features = [{"kind": kinds[type(feature)], **asdict(feature)} for feature in encoding._features]
    return {"features": features, "missing": list(encoding.missing), "habits": encoding.habits}


def encoding_from_dict(content: dict[str, Any]) -> Encoding:
    features = (dict(feature) for feature in content["features"])
    return Encoding(
        tuple(_KINDS[each.pop("kind")](**each) for each in features),
        tuple(content["missing"]),
        content["habits"],
    )


@dataclass(frozen=True)
class Number:
    column: str
    median: float
    #: Training had empty cells, so a second input says which cells were filled.
    marks_gaps: bool

    @classmethod
    def fit(cls, cells: pd.Series) -> Number:
        values = numbers_in(cells)
        return cls(str(cells.name), float(np.nanmedian(values)), bool(np.isnan(values).any()))

    @property
    def names(self) -> list[str]:
        return [self.column, f"{self.column} is empty"] if self.marks_gaps else [self.column]

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        values = numbers_in(cells)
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
    def fit(cls, cells: pd.Series, min_rows: int) -> Category:
        import pandas as pd

        codes, levels = _factorize(cells)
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
        return replace(found, pooled=_are_enough(others, len(cells), min_rows) and bool(others < len(cells)))

    @property
    def names(self) -> list[str]:
        own = [f"{self.column}={level}" if level else f"{self.column} is empty" for level in self.levels]
        return [*own, f"{self.column} is rare"] if self.pooled else own

    def describe(self) -> str:
        levels = f"the commonest {len(self.levels)}" if self.abridged else len(self.levels)
        return f"{self.column} ({levels} and the rest)" if self.pooled else f"{self.column} ({levels})"

    def encode(self, cells: pd.Series, out: np.ndarray, warn: Warn) -> None:
        codes, found = _factorize(cells)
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
    def fit(cls, cells: pd.Series, trend: bool) -> Date:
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
            warn(
                f"{self.column!r} holds no date in {dates.isna().sum():,} rows. Those rows get neutral date "
                "features."
            )
        for index, cycle in enumerate(self.cycles):
            angle = 2 * math.pi * _phase(dates, cycle)
            out[:, 2 * index], out[:, 2 * index + 1] = np.nan_to_num([np.sin(angle), np.cos(angle)])
        if self.origin is not None:
            days, (first, last) = _days(dates), self.window or (-math.inf, math.inf)
            is_stray = (days < first) | (days > last)
            if is_stray.any():
                warn(
                    f"{self.column!r} has {is_stray.sum():,} dates far from all others, such as "
                    f"{dates[is_stray].iloc[0]:%Y-%m-%d}. Those rows get a neutral trend feature."
                )
            out[:, -1] = np.nan_to_num(days - self.origin) * ~is_stray


Feature = Number | Category | Date


_KINDS: dict[str, type[Feature]] = {"number": Number, "category": Category, "date": Date}


def _are_enough(count: int, rows: int, min_rows: int) -> bool:
    """Whether `count` of the training rows may have an input to themselves."""
    return bool(count > 0 and count >= min(min_rows, _LARGE_SHARE * rows))


def _mask_codes(cells: pd.Series, codes: Sequence[str | float]) -> pd.Series:
    if not codes or cells.dtype.kind in "bM":
        return cells
    variants = [*codes, *(f"{code:g}" for code in codes if not isinstance(code, str))]
    return cells.mask(cells.isin(variants))


def _factorize(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """For each cell a position in a list of texts. The last text is "", for the empty cells."""
    codes, distinct = cells.factorize()
    return np.where(codes < 0, len(distinct), codes), [*map(_text, distinct), ""]


def label_of(cell: Any) -> str:
    """Return the same text for all ways in which files spell one label, such as 7, 7.0 and " 07"."""
    return _fold_label(_text(cell))


def _text(cell: Any) -> str:
    # A column of whole numbers turns into floats when one of its cells is empty.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def _fold_label(text: str) -> str:
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return fold_name(text)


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
