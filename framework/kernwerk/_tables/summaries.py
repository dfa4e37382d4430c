"""Which rows are totals, means or other summaries of the rest, as their numbers show."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc

from kernwerk._tables.cells import (
    Column,
    TextColumn,
    TypedColumn,
    among,
    kind_of,
)
from kernwerk._tables.context import Context
from kernwerk._tables.layout import report_skip

# The chance that a row of data would agree so well, below which a row is skipped, or warned of.
_CERTAIN, _DOUBTFUL = 1e-4, 1e-2
# More columns or rows would only cost time.
_MAX_COLUMNS, _MAX_SUMMARIES, _WINDOW = 8, 8, 2048
# A total may have been rounded, or computed before its parts were.
_TOLERANCE = 2e-3
# A last row that is called a total is one if it reaches this share of the sum of so many rows or more.
_LEAST_TOTAL, _FEW_PARTS = 0.8, 4
_DIGITS = 10.0 ** np.arange(12)[:, None]
_TOTAL = r"(grand |sub|zwischen)?(total[se]?|sum|summe|(ins)?gesamt|mean|average|mittelwert):?"
_OTHER = r"(median|sd|std|min|max):?"
_SPREAD: list[Any] = [partial(np.nanstd, ddof=1), np.nanstd, np.nanmedian, np.nanmin, np.nanmax]


def find_summaries(columns: dict[str, Column], lines: np.ndarray, context: Context) -> np.ndarray:
    """Mark the rows to skip. In a prediction, one that could be data is kept whatever the other rows are."""
    inputs = context.inputs
    labels = set[str]().union(*(inputs or {}).values())
    texts = {name: column for name, column in columns.items() if isinstance(column, TextColumn)}

    def label(row: int) -> tuple[str, str]:
        """The row's first word and its column, unless that word is an ordinary category."""
        for name, column in texts.items():
            cell = column.written[row].as_py()
            if kind_of(cell) == "word":
                is_rare = "tot" in cell.lower() or among(column.written, [cell]).sum() == 1
                return (cell.lower(), name) if is_rare and cell not in labels else ("", "")
        return "", ""

    def is_no_data(row: int) -> bool:
        word, name = label(row)
        return inputs is None or bool(re.fullmatch(f"(.+ )?{_TOTAL}", word)) or inputs.get(name) == ()

    numeric = (values for column in columns.values() if (values := _numeric_values(column)) is not None)
    chances, last, every = dict[int, float](), len(lines) - 1, np.arange(len(lines))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of empty columns.
        searched = [*islice(numeric, _MAX_COLUMNS)] or [np.full(len(lines), np.nan)]
        search = _Search(searched, lambda row: label(row)[0])
        for step in (1, -1):  # Summaries below their rows, and then above them.
            for find in (search.subtotals, search.statistics):
                found = find(np.delete(every, [*chances])[::step] if chances else every[::step])
                chances |= {row: p for row, p in found.items() if p < (_DOUBTFUL if step == 1 else _CERTAIN)}
    word, name = label(last)
    if last and last not in chances and re.fullmatch(_TOTAL, word):  # Among values, it can be no data.
        is_among_values = kind_of(texts[name].written[last - 1].as_py()) in ("number", "date")
        is_resumed = "rules" in context.habits
        chances[last] = 0 if is_among_values or (not is_resumed and search.outweighs_others(last)) else 1
    skipped = sorted(row for row, chance in chances.items() if chance < _CERTAIN and is_no_data(row))
    kept = sorted(chances.keys() - skipped)
    if kept:
        footer = len(lines) - kept[0]
        advice = f"To skip it, set data.footer={footer}" if kept[-1] == last else "If it is, remove it"
        context.warnings.append(f"Line {lines[kept[0]]} may be a total or a mean, but is kept. {advice}.")
    if skipped:
        first = [each.written[skipped[0]].as_py() for each in columns.values() if each.written]
        report_skip(context, lines[skipped], "summaries of other rows", first, "footer")
    return np.isin(np.arange(len(lines)), skipped)


def _numeric_values(column: Column) -> np.ndarray | None:
    if isinstance(column, TypedColumn):
        return column.cells.to_numpy() if column.cells.dtype.kind in "iuf" else None
    if column.kind != "number":
        return None
    decimal = column.numbers.decimal or "."
    plain = pc.if_else(column.numbers.valid[decimal], column.numbers.plain(decimal), None)
    return column.spread(plain.cast("float64").to_numpy(zero_copy_only=False)).to_numpy()


class _Search:
    """Each search takes positions of rows, and maps those that it finds to their chance."""

    def __init__(self, columns: list[np.ndarray], label: Callable[[int], str]) -> None:
        self.columns, self.length, self.label = columns, len(columns[0]), label
        self.sample = self.values(slice(None, None, 1 + self.length // _WINDOW))
        low, self.centre, high = map(self._quantile, [np.sort(self.sample, 0)] * 3, (0.25, 0.5, 0.75))
        self.width, self.totals = 2 * (high - low), list[int]()
        self._known: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        finite = (each if (is_finite := np.isfinite(each)).all() else each[is_finite] for each in columns)
        self.sums, self.counts = np.array([(each.sum(dtype=float), len(each)) for each in finite]).T

    @staticmethod
    def _quantile(ordered: np.ndarray, level: float) -> np.ndarray:
        """Of sorted columns. NumPy's `nanquantile` takes as long as the whole search of a small table."""
        place = level * np.maximum(np.isfinite(ordered).sum(0) - 1, 0)
        low, high = (ordered[at.astype(int), np.arange(len(at))] for at in (np.floor(place), np.ceil(place)))
        return low + place % 1 * (high - low)

    def values(self, rows: int | slice | np.ndarray) -> np.ndarray:
        """The finite numbers of these rows. A matrix of all rows would be a copy of the table."""
        values = np.array([column[rows] for column in self.columns], float).T
        values[np.isinf(values)] = np.nan
        return values

    def chance(self, row: int, *expected: np.ndarray, tries: int, names: str = _TOTAL) -> float:
        """That a row of data would be as close to one of these in each column. It is 1 if this row is not."""
        if row not in self._known:
            cells = self.values(row)
            is_round = np.rint(cells * _DIGITS) / _DIGITS == cells
            self._known[row] = cells, 10.0 ** -np.vstack([is_round, ~np.isnan(cells)]).argmax(0)
        cells, unit = self._known[row]
        miss = np.abs(cells - np.array(expected)).min(0)
        is_total = names == _TOTAL
        rounding = unit * np.where(is_total & (unit < 1), 1.5, 0.5)
        agrees = miss <= rounding + _TOLERANCE * np.abs(cells - self.centre)
        if not agrees.any():
            return 1
        reach = np.maximum(np.where(cells % 10, unit, np.where(cells % 100, 10, 100)) / 2, miss)
        usual = np.maximum((np.abs(self.sample - cells) <= reach).sum(0) - 1, 0) / len(self.sample)
        telling = ~np.isnan(miss) & ~(agrees & (usual >= 0.5))  # A constant column agrees with any mean.
        # A row of totals may also hold a year or a rate.
        if not 0 < telling.sum() <= (1 + is_total) * (agrees & telling).sum():
            return 1
        spread = np.maximum(self.width, np.abs(cells - self.centre))
        chances = np.maximum(usual, 2 * reach / spread).clip(max=1)
        for a, b in ((row - 1, row - 2), (row + 1, row + 2)):  # 10, 20, 30 and 128, 256, 512 merely go on.
            if 0 <= b < self.length:
                near, far = self.values(a), self.values(b)
                chances[np.isclose(cells, 2 * near - far) | _doubles(far, near, cells)] = 1
        chance = min(0.99, tries * chances[agrees & telling].prod())
        if re.fullmatch(f"(.+ )?{names}", self.label(row)):
            return chance * _CERTAIN / 10
        return chance if agrees[telling].all() else max(chance, _DOUBTFUL / 2)

    def outweighs_others(self, row: int) -> bool:
        """Whether half its numbers are nearly the sums or more, as in a stale total or one of more rows."""
        cells = self.values(row)
        others = np.nansum(np.abs(self.values(np.delete(np.arange(self.length), row))), 0)
        is_large = (np.abs(cells) > _LEAST_TOTAL * others) & (others > 0) & (self.counts > _FEW_PARTS)
        return bool(2 * is_large.sum() >= max(np.isfinite(cells).sum(), 1))

    def subtotals(self, rows: np.ndarray) -> dict[int, float]:
        """Rows that are the sum of two or more rows, back to the last such row."""
        found, start, at, carried = {}, 0, 0, np.zeros(1)
        while at < len(rows):
            window = rows[at : at + _WINDOW]
            low, high = sorted((window[0], window[-1]))
            is_run = high - low < len(window)  # A slice is quicker than a list of positions.
            terms = np.array(
                [each[slice(low, high + 1) if is_run else window] for each in self.columns], float
            )
            terms = terms[:, ::-1] if is_run and low < window[0] else terms
            filled = np.isfinite(terms)
            terms[~filled] = 0
            sums = terms.cumsum(1)
            sums += carried
            # A total is half of the sum that includes it.
            near = (np.abs(terms / sums - 0.5) < 1.3 * _TOLERANCE).sum(0, dtype=np.int8)
            first, at, carried = at, at + len(window), sums[:, -1:]
            for index in np.flatnonzero((near > 0) & (2 * near >= filled.sum(0, dtype=np.int8))).tolist():
                row, count, before = window[index], first + index - start, sums[:, index] - terms[:, index]
                mean = before / max(count, 1)
                if count > 1 and (p := self.chance(row, before, mean, tries=len(rows))) < _CERTAIN:
                    found[row], start, at, carried = p, first + index + 1, first + index + 1, np.zeros(1)
                    break
        self.totals += found
        return found

    def statistics(self, rows: np.ndarray) -> dict[int, float]:
        """The likeliest run of last rows that are statistics of the others, a sum or a mean among them."""
        best, found, is_unused = 1.0, {}, np.ones(self.length, bool)
        is_unused[rows] = False
        unused = self.values(np.flatnonzero(is_unused))
        total, filled = self.sums - np.nansum(unused, 0), self.counts - np.isfinite(unused).sum(0)
        for count in range(1, min(_MAX_SUMMARIES, len(rows) - 2) + 1):
            cells = self.values(rows[-count])
            total, filled = total - np.where(np.isnan(cells), 0, cells), filled - ~np.isnan(cells)
            chances = [self.chance(row, total, total / filled, tries=2) for row in rows[-count:]]
            if min(chances) < _DOUBTFUL or any(abs(row - rows[-1]) <= count for row in self.totals):
                above = self.values(rows[:-count])
                for expected in [each(above, axis=0) for each in _SPREAD if max(chances) >= _DOUBTFUL]:
                    others = [self.chance(row, expected, tries=7, names=_OTHER) for row in rows[-count:]]
                    chances = [*map(min, chances, others)]
                if max(chances) < _DOUBTFUL / min(count, 2) and (chance := float(np.prod(chances))) < best:
                    best, found = chance, dict.fromkeys(rows[-count:], chance)
        return found


def _doubles(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    return np.isclose(second, 2 * first, rtol=0.1) & np.isclose(third, 2 * second, rtol=0.1)
