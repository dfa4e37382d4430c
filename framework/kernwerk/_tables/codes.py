"""Numbers that stand for a missing value: those the user names, and those that look the part."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._tables.messages import ReadMessages, listing
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.patterns import folded

_NINES = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999, 99999999)
_SUSPECTS = {*_NINES, *(-code for code in _NINES), -200, -888, -8888, -32767, -32768}


def check_columns(options: CheckedOptions, names: list[str]) -> None:
    for name in options.codes:
        if name != "*" and folded(name) not in map(folded, names):
            raise KernwerkError(f"has no column {name!r} (data.missing). {suggestion(name, names)}")


def is_coded(cells: pd.Series, codes: Iterable[str]) -> np.ndarray:
    numbers = []
    for code in codes if cells.dtype.kind in "iuf" else ():
        with suppress(ValueError):
            numbers.append(float(code.replace(",", ".").replace("−", "-")))
    if not numbers:
        return np.zeros(len(cells), bool)
    values = cells.to_numpy()
    return np.isin(values, np.array(numbers, values.dtype if values.dtype.kind == "f" else float))


def warn_of_suspects(columns: dict[str, pd.Series], options: CheckedOptions, messages: ReadMessages) -> None:
    numeric = {name: cells.to_numpy() for name, cells in columns.items() if cells.dtype.kind in "iuf"}
    suspects = defaultdict(list)
    for name, values in numeric.items():
        for code in _suspects(values):
            suspects[code].append(name)
    if not suspects:
        return
    codes = {name: set(given) for name, given in options.codes.items()}
    # One list for all columns would delete the true values that equal a code.
    is_safe = not any(
        code in numeric[name] for code, names in suspects.items() for name in numeric.keys() - names
    )
    for code, names in suspects.items():
        for name in ["*"] if is_safe else names:
            codes.setdefault(name, set()).add(f"{code:.10g}")
    lists = {name: ",".join(sorted(each)) for name, each in codes.items() if each}
    lists = {name: f"[{each}]" if "," in each else each for name, each in lists.items()}
    value = lists["*"] if [*lists] == ["*"] else f"{{{','.join(f'{k}:{v}' for k, v in lists.items())}}}"
    found = "; ".join(f"{code:.10g} in {listing(names)}" for code, names in suspects.items())
    messages.warnings.append(
        f"These look like a code for missing values: {found}. If so, set data.missing={value}."
    )


def _suspects(values: np.ndarray) -> Iterable[float]:
    """A well-known code at either end of the column, far from all other values."""
    for code in {float(np.fmin.reduce(values)), float(np.fmax.reduce(values))} & _SUSPECTS:
        rest, count = np.unique(values[np.isfinite(values) & (values != code)]), (values == code).sum()
        if len(rest) < 2 or (0 < code < 100 and count < 2):
            continue
        gap, span = min(abs(code - rest[0]), abs(code - rest[-1])), rest[-1] - rest[0]
        is_frequent = count > 2 and (code < 0 or len(rest) > 10)
        if (code < 0 <= rest[0] and (count > 1 or code != -200)) or gap > span * (1 if is_frequent else 3):
            yield code
