"""Numbers such as -999 that stand for a missing value: finds them, and says which cells hold one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR
from decimal import Context as Precision

import numpy as np
import pandas as pd

from kernwerk._tables.cells import TypedColumn
from kernwerk._tables.context import NO_CODES, Context, listing

_NINES = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999, 99999999)
_SUSPECTS = {*_NINES, *(-code for code in _NINES), -200, -888, -8888, -32767, -32768}
# In a later file, a code lies so many spans below or above the training numbers. Prices and counts do grow.
_SPANS_BELOW, _SPANS_ABOVE = 3, 30


def infer_codes(columns: dict[str, TypedColumn], context: Context) -> None:
    """Warn of codes that are neither given nor recorded. In a first file, also apply and record them."""
    holders = defaultdict(list)
    for name, codes in _find_codes(columns, context).items():
        column = columns[name]
        for code in codes:
            if is_coded(column.cells, [code]).any():
                holders[code].append(name)
        if context.is_first:
            column.cells = column.cells.mask(is_coded(column.cells, codes))
            column.format = replace(column.format, missing=tuple(sorted({*column.format.missing, *codes})))
    if holders:
        example = holders[min(holders)][0]
        advice = f"If so, name them for each column, as in data.missing={{{example}:{min(holders)}}}."
        if context.is_first:
            advice = f"They are read as missing. To keep those numbers, set data.missing={{{example}:[]}}."
        where = "; ".join(f"{code} in {listing(holders[code])}" for code in sorted(holders))
        context.warnings.append(f"These look like a code for missing values: {where}. {advice}")


def bounds_of(cells: pd.Series) -> tuple[float, ...]:
    """For `ColumnFormat.bounds`. Only finite numbers that vary have any."""
    if cells.dtype.kind not in "iuf":
        return ()
    low, high = (float(each.reduce(cells.to_numpy())) for each in (np.fmin, np.fmax))
    if not -math.inf < low < high < math.inf:
        return ()
    ends = zip((low, high), (ROUND_FLOOR, ROUND_CEILING), strict=True)
    return tuple(float(Precision(1, rounding).create_decimal(repr(end))) for end, rounding in ends)


def mask_new_codes(context: Context, name: str, cells: pd.Series, bounds: Sequence[float]) -> pd.Series:
    """Codes that training did not have. Its numbers alone decide, so that no row depends on another."""
    (low, high), values = bounds, cells.to_numpy()
    is_far = (values < low - _SPANS_BELOW * (high - low)) | ((values <= -999) & (low >= 0))
    is_far |= values > max(high + _SPANS_ABOVE * (high - low), 100)
    if not is_far.any() or not (is_code := is_far & is_coded(cells, map(str, _SUSPECTS))).any():
        return cells
    context.warn(
        name,
        f"has {values[is_code][0]:.10g}, far from all numbers in training. It is taken as a code for missing "
        f"values. To keep it, set data.missing={{{name}:[]}}.",
    )
    return cells.mask(is_code)


def _find_codes(columns: dict[str, TypedColumn], context: Context) -> dict[str, set[str]]:
    numeric = {
        name: column.cells.to_numpy()
        for name, column in columns.items()
        if column.cells.dtype.kind in "iuf" and NO_CODES not in context.codes_of(name)
    }
    found = {name: _own_codes(values) for name, values in numeric.items()}
    # A positive code suits its column's width. A negative one serves the whole table.
    shared = {code for codes in found.values() for code in codes if code < 0}
    for name, values in numeric.items() if shared else ():
        rest = _distinct_values(values)
        found[name] |= {code for code in shared if not len(rest) or _is_far(code, rest, math.inf)}
    return {name: {f"{code:.10g}" for code in codes} for name, codes in found.items() if codes}


def _own_codes(values: np.ndarray) -> set[float]:
    if _SUSPECTS.isdisjoint([float(np.fmin.reduce(values)), float(np.fmax.reduce(values))]):
        return set()
    rest = _distinct_values(values)
    if len(rest) < 2:
        return set()
    wholes = np.unique(np.floor(rest))
    are_prices = len(wholes) > 1 and (wholes % 10 == 9).mean() > 0.5  # Beside 19 and 49, 999 is a price.
    counts = Counter(values[(values < rest[0]) | (values > rest[-1])].tolist())
    found = {code for code, n in counts.items() if code in _SUSPECTS and _is_far(code, rest, n)}
    return {code for code in found if not (are_prices and code > 0)}


def _distinct_values(values: np.ndarray) -> np.ndarray:
    """Sorted, and without those that may be codes."""
    distinct = pd.unique(values)
    return np.sort(distinct[np.isfinite(distinct) & ~np.isin(distinct, [*_SUSPECTS])]).astype(float)


def _is_far(code: float, rest: np.ndarray, count: float) -> bool:
    """Whether a code lies too far beyond the sorted other values to be one of them."""
    if code < 0 <= rest[0]:
        return count > 1 or code != -200 or -code > 3 * rest[-1]
    gap, span = max(rest[0] - code, code - rest[-1]), rest[-1] - rest[0]
    is_frequent = count > 2 and (code < 0 or len(rest) > 10)
    return gap > span * (1 if is_frequent else 3) and (count > 1 or not 0 < code < 100)


def is_coded(cells: pd.Series, codes: Iterable[str]) -> np.ndarray:
    numbers = []
    for code in codes if cells.dtype.kind in "iuf" else ():
        with suppress(ValueError):
            numbers.append(float(code.replace(",", ".").replace("−", "-")))
    if not numbers:
        return np.zeros(len(cells), bool)
    values = cells.to_numpy()
    return np.isin(values, np.array(numbers, values.dtype if values.dtype.kind == "f" else float))
