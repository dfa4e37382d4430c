"""Gives each column its type: by the record of a training file where there is one, or else by inference.

Under a record, the other rows never change what a cell means. They can only settle what the record leaves
open, or show that the file contradicts it, which is an error.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import TEXT, TextColumn, as_written, trimmed
from kernwerk._tables.codes import is_coded
from kernwerk._tables.context import Context, Typed
from kernwerk._tables.date_columns import to_dates, to_zoned, was_text
from kernwerk._tables.messages import ReadMessages, listing
from kernwerk._tables.number_columns import check_scale, to_numbers
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.patterns import BOOLEANS, folded
from kernwerk._tables.record import ColumnFormat

Column: TypeAlias = TextColumn | pd.Series

_TRUTHS = BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}


class Converter(Context):
    """Converts the columns of one table. `formats` and `habits` then say how."""

    def __init__(
        self,
        options: CheckedOptions,
        like: Mapping[str, str],
        sep: str,
        text: set[str],
        messages: ReadMessages,
    ) -> None:
        super().__init__(options, like, sep, messages)
        self.text, self.formats = text, dict[str, ColumnFormat]()

    def column(self, name: str, cells: Any) -> Column:
        known = self.record.get(name)
        kind = known.kind if known else None
        kind = "text" if folded(name) in self.text and kind != "boolean" else kind
        if isinstance(cells, pd.Series):
            cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
            fits = {"text": "", "date": "M", "boolean": "b", "number": "biuf", None: "biufMm"}[kind]
            if cells.dtype.kind in fits and (cells.dtype.kind == "M" or isinstance(cells.dtype, np.dtype)):
                return cells
            written = str if kind == "text" and cells.dtype.kind != "f" else as_written
            words = cells.astype(object).map(written, na_action="ignore").astype(object)
            cells = trimmed(pa.array(words, TEXT, from_pandas=True).fill_null(""))
        if kind == "date":
            cells = pc.replace_substring_regex(cells, r"^([12]\d{3})(\d\d)(\d\d)$", r"\1-\2-\3")
        return TextColumn(cells, self._codes(name), kind, known is not None and known.kind == "text")

    def convert(
        self, columns: Mapping[str, Column], inputs: Collection[str] | None = None
    ) -> dict[str, pd.Series]:
        """With `inputs`, the other columns get no messages, and stay text where that is safer."""
        wanted = None if inputs is None else set(map(folded, inputs))
        for column in (column for column in columns.values() if isinstance(column, TextColumn)):
            if column.kind == "number" and (mark := (column.plain or column.numbers).decimal):
                self.decimals |= {mark} if column.plain or column.numbers.valid[mark].all() else set()
            elif (
                column.kind == "date" and column.dates.example() and len(orders := column.dates.orders()) == 1
            ):
                self.orders |= {*orders} - {"ymd"}
        typed = {}
        for name, column in columns.items():
            if wanted is None or folded(name) in wanted or isinstance(column, pd.Series):
                typed[name], self.formats[name] = self._converted(name, column)
            else:
                typed[name] = self._passed_through(name, column)
        if self.options.decimal or len(self.decimals) == 1:
            self.habits["decimal"] = self.options.decimal or min(self.decimals)
        if "," in self.decimals and not self.options.decimal:
            self.messages.info.append("Numbers have decimal commas.")
        self.messages.info += [what.format(listing(sorted({*items}))) for what, items in self.told.items()]
        return typed

    def _codes(self, name: str) -> set[str]:
        known = self.record.get(name)
        return {*self.options.codes_of(name), *(known.missing if known else ())}

    def _passed_through(self, name: str, column: TextColumn) -> pd.Series:
        """As a number, an id or a postcode would lose its zeros or its last digits."""
        silent = Converter(self.options, self.habits, self.sep, self.text, ReadMessages())
        silent.decimals = self.decimals
        with suppress(KernwerkError):
            cells, found = silent._converted(name, column)
            if found.kind != "date" and (found.kind != "number" or found.decimal or found.thousands):
                return cells
        return column.as_text()

    def _converted(self, name: str, column: Column) -> Typed:
        known, codes = self.record.get(name), self._codes(name)
        if isinstance(column, pd.Series):
            cells, found = column, ColumnFormat("boolean" if column.dtype.kind == "b" else "number")
            if column.dtype.kind == "M":
                cells, found = to_zoned(self, name, column, known)
        elif column.kind == "text" or (column.kind == "date" and was_text(self, column)):
            cells, found = column.as_text(), ColumnFormat("text")
            codes |= set() if column.na_is_label else {"NA"}
        elif column.kind == "boolean":
            truths = [_TRUTHS.get(cell.lower(), cell) for cell in column.values.to_pylist()]
            cells, found = column.spread(np.array(truths, object)).infer_objects(), ColumnFormat("boolean")
        else:
            cells, found = (to_dates if column.kind == "date" else to_numbers)(self, name, column, known)
        if isinstance(column, TextColumn):
            for gap in column.gaps(found.kind) - self.options.codes_of(name) - {""}:
                self.told["Read as missing: {}."].append(gap)
        if (coded := is_coded(cells, codes)).any():
            cells = cells.mask(coded)
            self.told["Numbers that equal a code in data.missing are read as missing in {}."].append(name)
        if known and known.percent and not found.sign and cells.dtype.kind in "iuf":
            check_scale(self, name, cells, known)
        return cells, replace(found, missing=tuple(sorted(codes)))
