"""Infers each column's type. Where one column is ambiguous, the others decide the locale."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.dates import ORDERS, Dates
from kernwerk._tables.messages import ReadMessages, listing
from kernwerk._tables.numbers import NumberCells, as_numbers, matches
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import BOOLEANS, MISSING, PLACEHOLDER, SPACES, folded, kind_of

_PROBED = 50


@dataclass
class RawTable:
    """A table whose columns are either final or still text."""

    names: list[str]
    columns: list[pd.Series]
    sep: str = ","
    #: The decimal marks, and the marks for missing values, that were met so far.
    decimals: set[str] = field(default_factory=set)
    marks: set[str] = field(default_factory=set)
    #: The "decimal" mark and the order of "dates": a related file's at first, and in the end this one's.
    locale: dict[str, str] = field(default_factory=dict)


class _Column:
    """A column of text as its distinct cells, so that each is converted once."""

    def __init__(self, cells: pd.Series, codes: set[str]) -> None:
        array = pa.chunked_array(pa.array(cells, pa.large_string(), from_pandas=True)).combine_chunks()
        encoded = pc.utf8_trim(
            array.fill_null(""), f"{SPACES}\t\n\0\x1a\u3000\u200b\ufeff"
        ).dictionary_encode()
        self.rows, self.distinct = encoded.indices.to_numpy(), encoded.dictionary
        self.absent = _among(self.distinct, MISSING | codes)
        is_na = _among(self.distinct, {"NA"})
        if is_na.any():
            others = self.distinct.filter(~self.absent & ~is_na)
            if (
                not len(others)
                or not matches(others, "[A-Z]{2}|[A-Z]{4}").all()
                or not matches(others, "..").any()
            ):
                self.absent |= is_na
        self.present = ~self.absent & ~matches(self.distinct, PLACEHOLDER)
        self.values = self.distinct.filter(self.present)
        self.counts = np.bincount(self.rows, minlength=len(self.distinct))[self.present]

    def expand(self, values: Any, present: np.ndarray) -> pd.Series:
        """Expand a value for each distinct present cell to a value for each row."""
        places = np.where(present, present.cumsum() - 1, -1)[self.rows]
        return pd.Series(pd.api.extensions.take(values, places, allow_fill=True))

    def as_text(self, values: pa.Array | None = None) -> pd.Series:
        """With `values`, these stand for the cells that are present, and all others are missing."""
        present = ~self.absent if values is None else self.present
        cells = self.distinct.filter(present) if values is None else values
        words = cells.to_numpy(zero_copy_only=False)
        for index in np.flatnonzero(~pc.string_is_ascii(cells).to_numpy(zero_copy_only=False)):
            words[index] = unicodedata.normalize("NFC", words[index])
        return self.expand(words, present)


def typed_columns(
    raw: RawTable, options: ReadOptions, codes: set[str], text: set[str], messages: ReadMessages
) -> dict[str, Any]:
    typed = dict(zip(raw.names, raw.columns, strict=True))
    numeric: dict[str, tuple[_Column, NumberCells]] = {}
    dated: dict[str, tuple[_Column, Dates]] = {}
    for name, cells in typed.items():
        if cells.dtype.kind != "O":
            continue
        column = _Column(cells, codes)
        kinds = {kind_of(cell) for cell in column.values[:_PROBED].to_pylist()}
        absent = column.absent
        if folded(name) in text:
            typed[name] = column.as_text()
        elif absent.all():
            typed[name] = pd.Series(np.full(len(cells), np.nan))
        elif kinds == {"date"} and _among(pc.utf8_lower(column.values), set(BOOLEANS)).all():
            truths = np.array([BOOLEANS[cell.lower()] for cell in column.values.to_pylist()])
            typed[name], absent = column.expand(truths, column.present), ~column.present
        elif kinds and "number" not in kinds and (dates := Dates.of(column.values)):
            dated[name], absent = (column, dates), ~column.present
        elif numerals := _numerals(column, kinds, options):
            numeric[name], absent = (column, numerals), ~column.present
        else:
            typed[name] = column.as_text()
        raw.marks.update(column.distinct.filter(absent).to_pylist())
    typed |= _numbers(numeric, raw, options, messages)
    typed |= _dates(dated, raw, options, messages)
    if marks := sorted(raw.marks - codes - {""}):
        messages.info.append(f"Read as missing: {listing(marks)}.")
    return typed


def _among(cells: pa.Array, words: Any) -> np.ndarray:
    return pc.is_in(cells, pa.array(words, cells.type)).to_numpy(zero_copy_only=False)


def _numerals(column: _Column, kinds: set[Any], options: ReadOptions) -> NumberCells | None:
    """If most of the column is numbers, in no more than one currency."""
    if "number" not in kinds and not matches(column.values[:1], "[-０-９．]+").any():
        return None
    numerals = NumberCells.of(column.values, options.thousands)
    most = max(column.counts[valid].sum() for valid in numerals.valid.values())
    return numerals if 2 * most >= column.counts.sum() and len(numerals.signs) < 2 else None


def _numbers(
    columns: dict[str, tuple[_Column, NumberCells]],
    raw: RawTable,
    options: ReadOptions,
    messages: ReadMessages,
) -> dict[str, pd.Series]:
    own = {name: numerals.decimal(column.counts) for name, (column, numerals) in columns.items()}
    raw.decimals |= {mark for name, mark in own.items() if mark and columns[name][1].valid[mark].all()}
    typed, columns_by_message = {}, defaultdict(list)
    for name, (column, numerals) in columns.items():
        decimal = options.decimal or own[name] or _ambiguous_decimal(name, numerals, raw)
        plain, valid = numerals.plain(decimal), numerals.valid[decimal]
        if valid.all():
            typed[name] = column.expand(as_numbers(plain), column.present)
        else:
            # The numbers are normalised, so that a later error names the cell that is not a number.
            typed[name] = column.as_text(pc.if_else(valid, plain.cast(pa.large_string()), column.values))
            odd = listing(column.values.filter(~valid).to_pylist())
            messages.info.append(f"Column {name!r} stays text, because beside numbers it holds {odd}.")
        if numerals.grouped(decimal):
            columns_by_message["Thousands marks are removed"].append(name)
        if numerals.signs:
            columns_by_message[f"The sign {numerals.signs[0]} is removed, without rescaling,"].append(name)
    if options.decimal or len(raw.decimals) == 1:
        raw.locale["decimal"] = options.decimal or min(raw.decimals)
    if "," in raw.decimals and not options.decimal:
        messages.info.append("Numbers have decimal commas.")
    messages.info += [f"{what} in {listing(names)}." for what, names in columns_by_message.items()]
    return typed


def _ambiguous_decimal(name: str, numerals: NumberCells, raw: RawTable) -> str:
    """The decimal mark of a column that is valid with either."""
    example = numerals.ambiguous()
    if not example:
        return "," if raw.decimals == {","} else "."
    if len(raw.decimals) == 1:
        return min(raw.decimals)
    if "." in example[0] and raw.sep != ";" and not raw.decimals:
        return "."
    if raw.sep == "," and (
        "." in example[0] or "$" in numerals.signs or matches(numerals.bare, "-?[0-9]{1,3}").any()
    ):
        return "."
    if "decimal" in raw.locale:
        return raw.locale["decimal"]
    whole = example[0].replace(".", "").replace(",", "")
    same, other = ("point", "comma") if "." in example[0] else ("comma", "point")
    raise KernwerkError(
        f"has {example[0]} in column {name!r}, and nothing shows whether that is a fraction or {whole}. "
        f"Set data.decimal={same} for the fraction, or data.decimal={other} for {whole}."
    )


def _dates(
    columns: dict[str, tuple[_Column, Dates]], raw: RawTable, options: ReadOptions, messages: ReadMessages
) -> dict[str, pd.Series]:
    orders = {name: dates.orders() for name, (_, dates) in columns.items()}
    shown = {found[0] for found in orders.values() if len(found) == 1}
    if "dates" in raw.locale and not shown & {"dmy", "mdy"}:
        shown.add(raw.locale["dates"])
    typed = {}
    for name, (column, dates) in columns.items():
        order, example = next(iter(orders[name]), None), column.values[0].as_py()
        if order and options.dayfirst is not None:
            order = "dmy" if options.dayfirst else "mdy"
            if order not in dates.readings:
                raise KernwerkError(
                    f"has dates in {name!r} that cannot be read {ORDERS[order]}. Leave data.dayfirst out."
                )
        elif len(orders[name]) > 1 and len(shown & {"dmy", "mdy"}) != 1:
            order = "dmy" if raw.sep == ";" or "," in raw.decimals else "mdy"
            messages.warnings.append(
                f"Dates such as {example} in column {name!r} do not show whether the day or the month comes "
                f"first, and are read {ORDERS[order]}. Set data.dayfirst=true or data.dayfirst=false."
            )
        elif order:
            order = min(shown & set(orders[name]))
            years = ", with years from 1969 to 2068" if dates.has_short_years() else ""
            messages.info.append(f"Dates in {name!r} are read {ORDERS[order]}{years}.")
        if order in ("dmy", "mdy"):
            raw.locale["dates"] = str(order)
        parsed = dates.parse(order)
        typed[name] = column.as_text() if parsed is None else column.expand(parsed.array, column.present)
    return typed
