"""Finds summary rows by their arithmetic: totals, subtotals, means and other statistics."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from kernwerk._tables.cells import TextColumn
from kernwerk._tables.messages import ReadMessages, excerpt
from kernwerk._tables.numbers import among
from kernwerk._tables.patterns import kind_of

# The chance that a row of data would agree so well, below which a row is skipped, or warned of.
_CERTAIN, _DOUBTFUL = 1e-4, 1e-2
# More columns or rows would only cost time.
_MAX_COLUMNS, _MAX_SUMMARIES, _WINDOW = 8, 8, 2048
# A total may have been rounded, or computed before its parts were.
_TOLERANCE = 2e-3
_LABEL = re.compile(
    r"(?i)(.+ |sub|zwischen)?(total[se]?|sum|summe|(ins)?gesamt|mean|average|mittelwert"
    r"|median|sd|std|min|max):?"
)
_SPREAD = (partial(np.nanstd, ddof=1), np.nanstd, np.nanmedian, np.nanmin, np.nanmax)


def without_summaries(
    columns: dict[str, TextColumn | pd.Series],
    lines: np.ndarray,
    inputs: Mapping[str, Collection[str]] | None,
    messages: ReadMessages,
) -> dict[str, TextColumn | pd.Series]:
    """In a prediction, which has `inputs`, a row that could be data is kept whatever the other rows are."""
    labels = set[str]().union(*(inputs or {}).values())
    texts = [column for column in columns.values() if isinstance(column, TextColumn)]

    def label(row: int) -> tuple[bool, bool]:
        """Whether the row is named as a summary is, and whether its name stands among numbers or dates."""
        for column in (each for each in texts if not each.plain):
            if kind_of(cell := column.cells[row].as_py()) == "word":
                others = {kind_of(other) for other in column.cells[max(0, row - 3) : row].to_pylist()}
                is_rare = "tot" in cell.lower() or among(column.cells, [cell]).sum() == 1
                return bool(_LABEL.fullmatch(cell) and is_rare and cell not in labels), bool(
                    others & {"number", "date"}
                )
        return False, False

    numeric = (values for column in columns.values() if (values := _values(column)) is not None)
    values = np.stack(
        [np.full(len(lines), np.nan), *(v for v, _ in zip(numeric, range(_MAX_COLUMNS), strict=False))], 1
    )
    chances: dict[int, float] = {}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of empty columns.
        search = _Search(values, lambda row: label(row)[0])
        for step in (1, -1):  # Summaries below their rows, and then above them.
            for find in (search.subtotals, search.statistics):
                found = find(np.delete(np.arange(len(lines)), [*chances])[::step])
                chances |= {row: p for row, p in found.items() if p < (_DOUBTFUL if step == 1 else _CERTAIN)}
    if (last := len(lines) - 1) and last not in chances and label(last)[0]:
        chances[last] = 0 if label(last)[1] else 1
    skipped = sorted(
        row for row, p in chances.items() if p < _CERTAIN and (inputs is None or any(label(row)))
    )
    if kept := sorted(chances.keys() - skipped):
        advice = (
            f"To skip it, set data.footer={len(lines) - kept[0]}"
            if kept[-1] == last
            else "If it is, remove it"
        )
        messages.warnings.append(f"Line {lines[kept[0]]} may be a total or a mean, but is kept. {advice}.")
    if not skipped:
        return columns
    what = (
        f"summaries of other rows, starting {excerpt([column.cells[skipped[0]].as_py() for column in texts])}"
    )
    messages.skipped(lines[skipped], what, "To keep them, set data.footer=0.")
    keep = ~np.isin(np.arange(len(lines)), skipped)
    return {name: c.filter(keep) if isinstance(c, TextColumn) else c[keep] for name, c in columns.items()}


def _values(column: TextColumn | pd.Series) -> np.ndarray | None:
    if isinstance(column, pd.Series):
        return column.to_numpy(float) if column.dtype.kind in "iuf" else None
    if column.plain or column.kind != "number":
        return column.plain and column.plain.values.astype(float)
    decimal = column.numbers.decimal or "."
    plain = pc.if_else(column.numbers.valid[decimal], column.numbers.plain(decimal), None)
    return column.spread(plain.cast("float64").to_numpy(zero_copy_only=False)).to_numpy()


class _Search:
    """Each search takes positions of rows, and maps those that it finds to their chance."""

    def __init__(self, values: np.ndarray, is_named: Callable[[int], bool]) -> None:
        self.values, self.is_named = np.where(np.isinf(values), np.nan, values), is_named
        self.sample = self.values[:: 1 + len(values) // _WINDOW]
        low, self.centre, high = np.nanpercentile(self.sample, [25, 50, 75], axis=0)
        self.width = 2 * (high - low)

    def chance(self, row: int, *expected: np.ndarray, tries: int) -> float:
        """That a row of data would be as close to one of these in each column. It is 1 if this row is not."""
        cells = self.values[row]
        unit = 10.0 ** -np.argmax(
            [*(cells.round(digits) == cells for digits in range(12)), cells == cells], 0
        )
        miss = np.abs(cells - np.array(expected)).min(0)
        reach = np.maximum(np.where(cells % 10, unit, np.where(cells % 100, 10, 100)) / 2, miss)
        usual = np.maximum((np.abs(self.sample - cells) <= reach).sum(0) - 1, 0) / len(self.sample)
        chances = np.maximum(usual, 2 * reach / np.maximum(self.width, np.abs(cells - self.centre))).clip(
            max=1
        )
        for a, b in ((row - 1, row - 2), (row + 1, row + 2)):  # 10, 20, 30 goes on, and does not add up.
            if 0 <= b < len(self.values):
                chances[np.isclose(cells, 2 * self.values[a] - self.values[b])] = 1
        agrees = miss <= unit * np.where(unit < 1, 1.5, 0.5) + _TOLERANCE * np.abs(cells)
        telling = ~np.isnan(miss) & ~(agrees & (usual >= 0.5))  # A constant column agrees with any mean.
        if not 0 < telling.sum() <= 2 * (agrees & telling).sum():
            return 1
        chance = min(0.99, tries * chances[agrees & telling].prod())
        if self.is_named(row):
            return chance * _CERTAIN / 10
        return chance if agrees[telling].all() else max(chance, _DOUBTFUL / 2)

    def subtotals(self, rows: np.ndarray) -> dict[int, float]:
        """Rows that are the sum of two or more rows, back to the last such row."""
        found, start, at, carried = {}, 0, 0, 0.0
        while at < len(rows):
            window = self.values[rows[at : at + _WINDOW]]
            sums = carried + np.nancumsum(window, 0)
            before = sums - np.nan_to_num(window)
            near = (np.abs(window - before) < 5 * _TOLERANCE * np.abs(before)).sum(1)
            first, at, carried = at, at + len(window), sums[-1]
            for index in np.flatnonzero((near > 0) & (2 * near >= (~np.isnan(window)).sum(1))):
                row, count = rows[first + index], first + index - start
                mean = before[index] / max(count, 1)
                if count > 1 and (p := self.chance(row, before[index], mean, tries=len(rows))) < _CERTAIN:
                    found[row], start, at, carried = p, first + index + 1, first + index + 1, 0.0
                    break
        return found

    def statistics(self, rows: np.ndarray) -> dict[int, float]:
        """The likeliest run of last rows that are statistics of the others, a sum or a mean among them."""
        best, found, values = 1.0, {}, self.values[rows]
        total, filled = np.nansum(values, 0), (~np.isnan(values)).sum(0)
        for count in range(1, min(_MAX_SUMMARIES, len(rows) - 2) + 1):
            total, filled = total - np.nan_to_num(values[-count]), filled - ~np.isnan(values[-count])
            chances = [self.chance(row, total, total / filled, tries=2) for row in rows[-count:]]
            if min(chances) < _DOUBTFUL or any(map(self.is_named, rows[-count:])):
                others = (
                    [statistic(values[:-count], axis=0) for statistic in _SPREAD] if max(chances) == 1 else []
                )
                for index in (index for index, chance in enumerate(chances) if chance == 1):
                    chances[index] = min(self.chance(rows[index - count], each, tries=7) for each in others)
                if max(chances) < _DOUBTFUL / min(count, 2) and (chance := float(np.prod(chances))) < best:
                    best, found = chance, dict.fromkeys(rows[-count:], chance)
        return found
