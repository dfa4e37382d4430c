"""A table's cells before they have a type."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._tables.dates import Dates, are_durations
from kernwerk._tables.numbers import PROBED_CELLS, NumberCells, among, matches
from kernwerk._tables.patterns import (
    AMBIGUOUS_NUMBER,
    BOOLEANS,
    MISSING,
    PLACEHOLDER,
    SPACES,
    STORED_DURATION,
    kind_of,
)
from kernwerk._tables.record import ColumnFormat

TEXT = pa.large_string()
_MAX_LABELS = 10_000  # More are identifiers or free text.


@dataclass
class RawTable:
    names: list[str]
    #: Arrow text, or pandas columns from a format that has types.
    columns: list[Any]
    #: Each row's line in the file.
    lines: np.ndarray
    has_header: bool = True


@dataclass
class TypedColumn:
    """A column that has its type, and how it was read."""

    cells: pd.Series
    format: ColumnFormat
    #: For plain numbers, which get their type at once: their text, and the spellings of their missing cells.
    written: pa.Array | None = None
    gaps: Collection[str] = ()


def is_bare(cells: pa.Array, above: str = " ") -> bool:
    """Whether all is ASCII above a character. The bytes tell far sooner than a search of each cell."""
    data = (np.frombuffer(chunk.buffers()[2] or b"", np.int8) for chunk in getattr(cells, "chunks", [cells]))
    return all(each.min(initial=127) > ord(above) for each in data)


def trim(cells: pa.Array) -> pa.Array:
    return cells if is_bare(cells) else pc.utf8_trim(cells, f"{SPACES}\t\n\0\x1a\u3000\u200b\ufeff")


def format_cell(cell: object, decimal: str = ".") -> str:
    if not isinstance(cell, float | Decimal):
        return f"{cell}{STORED_DURATION}" if isinstance(cell, timedelta) else str(cell)
    # With a fourth decimal, 1.234 cannot be taken for a thousand and more.
    digits = f"{cell}0" if re.fullmatch(AMBIGUOUS_NUMBER, str(cell)) else str(cell).removesuffix(".0")
    return digits.replace(".", decimal)


def _is_season(cell: str) -> bool:
    """2009-10 among its like is two years, and no month."""
    return bool(re.fullmatch(r"\d{4}[-/]\d\d", cell)) and (int(cell[:4]) + 1) % 100 == int(cell[-2:])


def _case_matters(label: str) -> bool:
    """As in the grades a and A, the genotype AaBb, the units mW and MW, and keys such as 5000Gv7qJ."""
    is_usual = label in (label.lower(), label.upper(), label.title())
    is_key = len(label) > 5 and " " not in label and bool(re.search(r"(?i)\d[a-z]+\d|\d\d[a-z]{3}", label))
    return is_key or len(set(label.lower())) == 1 or (len(label) <= 4 and not is_usual)


class TextColumn:
    """A column of text, of which each distinct cell is looked at once.

    `distinct[rows]` are the cells. Of the distinct ones, `absent` marks those that are missing in any column,
    and `present` those that are not missing among numbers or dates either; these are the `values`.
    """

    def __init__(self, written: pa.Array, codes: set[str], kind: str | None = None, was_text: bool = False):
        encoded = pa.chunked_array(written.cast(TEXT)).combine_chunks().dictionary_encode()
        self.written, self._kind = written, kind
        self.rows, self.distinct = encoded.indices.to_numpy(), encoded.dictionary
        self.absent, is_na = among(self.distinct, MISSING | codes), among(self.distinct, ["NA"])
        if is_na.any() and not was_text:
            others = self.distinct.filter(~self.absent & ~is_na)
            if not (matches(others, "[A-Z]{2}|[A-Z]{4}").all() and matches(others, "..").any()):
                self.absent |= is_na
        self.na_is_label = bool((is_na & ~self.absent).any())
        self.present = ~self.absent & ~matches(self.distinct, PLACEHOLDER)
        self.values = self.distinct.filter(self.present)
        if self._kind == "number":  # Training had 1 and 0.
            places = pc.index_in(pc.utf8_lower(self.values), pa.array([*BOOLEANS], TEXT))
            self.values = pc.coalesce(
                pa.array([f"{truth:d}" for truth in BOOLEANS.values()], TEXT).take(places), self.values
            )

    @cached_property
    def numbers(self) -> NumberCells:
        return NumberCells(self.values, np.bincount(self.rows, minlength=len(self.distinct))[self.present])

    @cached_property
    def dates(self) -> Dates:
        return Dates(self.values)

    def sorting(self) -> list[str]:
        """The possible orders of day and month under which the column is sorted."""
        return self.dates.sorting((self.present.cumsum() - 1)[self.rows[self.present[self.rows]]])

    @cached_property
    def kind(self) -> str:
        if self._kind or self.absent.all():
            return self._kind or "number"
        kinds = {kind_of(cell) for cell in self.values[:PROBED_CELLS].to_pylist()}
        if kinds == {"date"} and among(pc.utf8_lower(self.values), BOOLEANS).all():
            return "boolean"
        if len(self.values) > 1 and all(map(_is_season, self.values[:PROBED_CELLS].to_pylist())):
            return "text"
        if kinds == {"date"} and are_durations(self.values):
            return "duration"
        if "date" in kinds and "number" not in kinds and self.dates.orders():
            return "date"
        may_be_numbers = "number" in kinds or matches(self.values[:1], "[-０-９．]+").any()
        return "number" if may_be_numbers and self.numbers.are_most() else "text"

    def unify_labels(self) -> bool:
        """Give Ulm, ULM and Ulm. their commonest spelling, and say whether there were such labels."""
        if self._kind or len(self.distinct) > _MAX_LABELS:  # A column that was named as text stays as it is.
            return False
        keys = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(self.distinct, "NFKC")), ".")
        labels = keys.dictionary_encode().indices.to_numpy()
        labels = np.where(self.absent, len(labels) + np.arange(len(labels)), labels)
        varies = np.bincount(labels)[labels] > 1
        if not varies.any() or any(map(_case_matters, self.distinct.filter(varies).to_pylist())):
            return False
        usual = pd.Series(np.bincount(self.rows)).groupby(labels).transform("idxmax").to_numpy()
        self.rows = usual[self.rows]
        return True

    def gaps(self, kind: str) -> list[str]:
        """The cells that are missing, in a column of this kind."""
        return self.distinct.filter(self.absent if kind == "text" else ~self.present).to_pylist()

    def spread(self, values: Any, present: np.ndarray | None = None) -> pd.Series:
        """A row for each cell, from a value for each distinct cell that is present."""
        present = self.present if present is None else present
        places = np.where(present, present.cumsum() - 1, -1)[self.rows]
        return pd.Series(pd.api.extensions.take(values, places, allow_fill=True))

    def as_text(self, values: pa.Array | None = None) -> TypedColumn:
        """With `values`, these stand for the cells that are present, and all others are missing."""
        cells = self.distinct.filter(~self.absent) if values is None else values
        words = cells.to_numpy(zero_copy_only=False)
        for index in np.flatnonzero(~pc.string_is_ascii(cells).to_numpy(zero_copy_only=False)):
            words[index] = unicodedata.normalize("NFC", words[index]).removesuffix(STORED_DURATION)
        return TypedColumn(self.spread(words, ~self.absent if values is None else None), ColumnFormat("text"))


Column = TextColumn | TypedColumn
