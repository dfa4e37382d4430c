"""Numeric codes for missing values: those that the user names, and well-known ones to warn of."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from kernwerk._tables.messages import ReadMessages, listing

_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 9999999, 99999999)
_SUSPECTS = {*_NINES, *(-code for code in _NINES), -99, -99.9, -99.99, -200, -888, -8888, -32767, -32768}


def code_strings(missing: str | float | Iterable[str | float] | None) -> set[str]:
    """The codes as text. A config may give -200 as -200.0, so both forms are included."""
    codes = [] if missing is None else [missing] if isinstance(missing, str | int | float) else missing
    return {text for code in codes for text in (str(code).strip(), str(code).removesuffix(".0").strip())}


def without_codes(columns: dict[str, pd.Series], codes: set[str], messages: ReadMessages) -> None:
    numbers: set[float] = set()
    for code in codes:
        with suppress(ValueError):
            numbers.add(float(code.replace(",", ".").replace("−", "-")))
    suspects, removed = defaultdict(list), 0
    for name, cells in columns.items():
        if cells.dtype.kind not in "iuf":
            continue
        if (
            numbers
            and (
                coded := np.isin(
                    cells.to_numpy(), np.array([*numbers], cells.dtype if cells.dtype.kind == "f" else float)
                )
            ).any()
        ):
            columns[name], removed = cells.mask(coded), removed + coded.sum()
        for suspect in _suspects(columns[name].to_numpy()):
            suspects[suspect].append(name)
    if removed:
        messages.info.append(f"{removed:,} numbers equal a code in data.missing, and are read as missing.")
    if suspects:
        found = "; ".join(f"{code:.10g} in {listing(names)}" for code, names in suspects.items())
        override = [f"{code:.10g}" for code in sorted({*suspects, *numbers})]
        override += sorted(code for code in codes if not code.lstrip("-").replace(".", "").isdigit())
        value = override[0] if len(override) == 1 else f"[{','.join(override)}]"
        messages.warnings.append(
            f"These look like a code for missing values: {found}. If so, set data.missing={value}."
        )


def _suspects(values: np.ndarray) -> Iterable[float]:
    """A well-known code at either end of the column, far from all other values."""
    for code in {float(np.fmin.reduce(values)), float(np.fmax.reduce(values))} & _SUSPECTS:
        rest, count = np.unique(values[np.isfinite(values) & (values != code)]), (values == code).sum()
        if len(rest) < 2:
            continue
        gap, span = min(abs(code - rest[0]), abs(code - rest[-1])), rest[-1] - rest[0]
        if (code < 0 <= rest[0] and (count > 1 or code != -200)) or gap > span * (
            1 if count > 2 and code < 0 else 3
        ):
            yield code
