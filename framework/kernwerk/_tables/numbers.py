"""Numbers from text, whichever marks and signs they are written with."""

import sys
import unicodedata
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._tables.patterns import (
    AMBIGUOUS_NUMBER,
    FLAGGED,
    NUMBER_CLEANUP,
    STORED_PERCENT,
    UNIT_SIGN,
    number_pattern,
)

PROBED_CELLS = 50
OTHER_MARK = {".": ",", ",": "."}


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def among(cells: pa.Array, words: Collection[str]) -> np.ndarray:
    return pc.is_in(cells, pa.array([*words], cells.type)).to_numpy(zero_copy_only=False)


class NumberCells:
    """A column's distinct cells, without what stands around a number, and how often each occurs."""

    def __init__(self, cells: pa.Array, counts: np.ndarray) -> None:
        self.written, self.counts, self.signs = cells, counts, list[str]()
        if not matches(cells, "[-+]?[0-9.,eE]*[0-9]").all():
            signs = pc.unique(pc.extract_regex(cells, f"(?P<s>{UNIT_SIGN})").drop_null().field(0))
            self.signs = sorted({sign.replace(STORED_PERCENT, "%") for sign in signs.to_pylist()})
            if pc.any(pc.match_substring_regex(cells, "[０-９]")).as_py():
                cells = pa.array(
                    [unicodedata.normalize("NFKC", cell) for cell in cells.to_pylist()], cells.type
                )
            for pattern, replacement in NUMBER_CLEANUP:
                cells = pc.replace_substring_regex(cells, pattern, replacement)
        self.bare, fits = cells, pc.binary_length(cells).to_numpy() <= sys.float_info.max_10_exp
        #: For each decimal mark, which cells are numbers if it is the one.
        self.valid = {mark: matches(cells, number_pattern(mark)) & fits for mark in ".,"}
        point, comma = (counts[self.valid[mark]].sum() for mark in ".,")
        #: The decimal mark under which more cells are numbers.
        self.decimal = None if point == comma else "." if point > comma else ","

    def are_most(self) -> bool:
        """Whether most cells are numbers, flagged or not, in no more than one currency."""
        count = self.counts[self.valid[self.decimal or "."] | matches(self.written, FLAGGED)].sum()
        return 2 * count >= self.counts.sum() and len(self.signs) < 2

    def ambiguous(self) -> list[str]:
        """A cell such as 1.234, and one such as 1,234, if there are any."""
        cells = self.bare.filter(matches(self.bare, AMBIGUOUS_NUMBER))
        return [
            cell for mark in ".," for cell in cells.filter(pc.match_substring(cells, mark))[:1].to_pylist()
        ]

    def plain(self, decimal: str) -> pa.Array:
        """The cells as Python writes numbers."""
        digits = pc.replace_substring_regex(self.bare, rf"^\+|[ '{OTHER_MARK[decimal]}]", "")
        return pc.replace_substring(digits, ",", ".")

    def mark_among(self, marks: str, decimal: str) -> str | None:
        cells = self.bare.filter(self.valid[decimal])
        return next((mark for mark in marks if pc.any(pc.match_substring(cells, mark)).as_py()), None)


def as_numbers(plain: pa.Array, has_gaps: bool) -> np.ndarray:
    values = plain.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    if not (len(plain) and matches(plain, "-?[0-9]+").all()):
        return values
    if np.abs(values).max() < 2**53:
        return values.astype(np.int64)
    whole = np.array([int(cell) for cell in plain.to_pylist()], object)
    return whole if has_gaps or np.abs(values).max() >= 2**63 else whole.astype(np.int64)
