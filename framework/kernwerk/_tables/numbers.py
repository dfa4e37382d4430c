"""Numbers from text, whichever marks and signs they are written with."""

import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._tables.patterns import AMBIGUOUS_NUMBER, NUMBER_CLEANUP, UNIT_SIGN, number_pattern


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


@dataclass
class NumberCells:
    """A column's distinct cells, stripped of currency signs and the like."""

    bare: pa.Array
    #: For each decimal mark, which cells are numbers if it is the one.
    valid: dict[str, np.ndarray]
    signs: list[str]

    @classmethod
    def of(cls, cells: pa.Array, thousands: str | None) -> "NumberCells":
        signs = []
        if not matches(cells, "[-+]?[0-9.,eE]*[0-9]").all():
            signs = pc.unique(
                pc.extract_regex(cells, f"(?P<sign>{UNIT_SIGN})").drop_null().field(0)
            ).to_pylist()
            if pc.any(pc.match_substring_regex(cells, "[０-９]")).as_py():
                cells = pa.array([unicodedata.normalize("NFKC", cell) for cell in cells.to_pylist()])
            for pattern, replacement in NUMBER_CLEANUP:
                cells = pc.replace_substring_regex(cells, pattern, replacement)
        return cls(cells, {mark: matches(cells, number_pattern(mark, thousands)) for mark in ".,"}, signs)

    def decimal(self, counts: np.ndarray) -> str | None:
        """The decimal mark under which more cells are numbers."""
        point, comma = (counts[self.valid[mark]].sum() for mark in ".,")
        return None if point == comma else "." if point > comma else ","

    def ambiguous(self) -> list[str]:
        return self.bare.filter(matches(self.bare, AMBIGUOUS_NUMBER) & self.valid["."] & self.valid[","])[
            :1
        ].to_pylist()

    def grouped(self, decimal: str) -> bool:
        marked = pc.match_substring_regex(self.bare.filter(self.valid[decimal]), _group_marks(decimal))
        return bool(pc.any(marked).as_py())

    def plain(self, decimal: str) -> pa.Array:
        """The cells as Python writes numbers."""
        digits = pc.replace_substring_regex(self.bare, rf"^\+|{_group_marks(decimal)}", "")
        return pc.replace_substring(digits, ",", ".")


def as_numbers(plain: pa.Array) -> np.ndarray:
    if matches(plain, "-?[0-9]+").all():
        for whole in (pa.int64(), pa.uint64()):
            try:
                return plain.cast(whole).to_numpy()
            except pa.ArrowInvalid:
                continue
    return plain.cast(pa.float64()).to_numpy()


def _group_marks(decimal: str) -> str:
    return "[ ',]" if decimal == "." else "[ '.]"
