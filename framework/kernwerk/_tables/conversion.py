"""Gives each column its type: by the record of a training file where there is one, or else by inference.

Under a record, the other rows never change what a cell means. They can only settle what the record leaves
open, or show that the file contradicts it, which is an error.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import TEXT, Column, TextColumn, TypedColumn, format_cell, trim
from kernwerk._tables.codes import is_coded
from kernwerk._tables.columns import find_columns
from kernwerk._tables.context import Context
from kernwerk._tables.date_columns import to_dates, to_zoned, warn_of_serial_days, was_text, zone_of_column
from kernwerk._tables.dates import durations
from kernwerk._tables.number_columns import check_scale, to_numbers, to_plain_numbers
from kernwerk._tables.numbers import matches
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import BOOLEANS, DURATION
from kernwerk._tables.record import ColumnFormat, Record, record_in
from kernwerk.utils import warn

# The dtypes that suit each kind of column. Numbers for a duration are its seconds.
_FITS = {"text": "", "date": "M", "duration": "miuf", "boolean": "b", "number": "biuf", None: "biufMm"}
_KINDS: dict[str, Literal["boolean", "duration", "date"]] = {"b": "boolean", "m": "duration", "M": "date"}
_TRUTHS = BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}


def prepare_column(context: Context, name: str, cells: Any, is_text: bool = False) -> Column:
    """Plain numbers and a typed column of the wanted kind are done. Any other is text, yet to be read."""
    known = context.record.get(name)
    kind = known.kind if known else None
    kind = "text" if is_text and kind != "boolean" else kind
    if isinstance(cells, pd.Series):
        cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
        if cells.dtype.kind in _FITS[kind] and (cells.dtype.kind == "M" or isinstance(cells.dtype, np.dtype)):
            return TypedColumn(cells, ColumnFormat(_KINDS.get(cells.dtype.kind, "number")))
        written = str if kind == "text" and cells.dtype.kind != "f" else format_cell
        words = cells.astype(object).map(written, na_action="ignore").astype(object)
        cells = trim(pa.array(words, TEXT, from_pandas=True).fill_null(""))
    if kind == "date":
        cells = pc.replace_substring_regex(cells, r"^([12]\d{3})(\d\d)(\d\d)$", r"\1-\2-\3")
    plain = to_plain_numbers(context, name, cells) if kind in (None, "number") else None
    return plain or TextColumn(cells, context.codes_of(name), kind, bool(known and known.kind == "text"))


def convert(context: Context, columns: Mapping[str, Column]) -> dict[str, TypedColumn]:
    """Give each column its type. In a prediction, those that the model does not use get no messages."""
    _find_locale(context, columns.values())
    return {
        name: (_convert_column if context.is_used(name) else _convert_unused)(context, name, column)
        for name, column in columns.items()
    }


def _find_locale(context: Context, columns: Iterable[Column]) -> None:
    """Collect the decimal marks and date orders that some columns show, for the columns that show none."""
    by_sorting = set[str]()
    for column in columns:
        if isinstance(column, TypedColumn):
            context.decimals.update(column.format.decimal or ())
        elif column.kind == "number" and column.numbers.valid[column.numbers.decimal or "."].all():
            context.decimals.update(column.numbers.decimal or ())
        elif column.kind == "date" and column.dates.example():
            if len(orders := column.dates.orders()) == 1:
                context.orders |= {*orders} - {"ymd"}
            elif len(orders := column.sorting()) == 1:
                by_sorting |= {*orders} - {"ymd"}
    if not (context.orders or "dates" in context.habits or context.is_format_3):
        context.orders = by_sorting
    if "," in context.decimals and not context.options.decimal:
        context.notes.append("Numbers have decimal commas.")


def _convert_unused(context: Context, name: str, column: Column) -> TypedColumn:
    """Whole numbers and dates stay text, or an id or a postcode would lose its zeros or its last digits."""
    if column.written is None:
        return _convert_column(context, name, column)
    silent = Context(context.options, context.habits | {"record": "[{}]"}, {}, context.sep, context.decimals)
    with suppress(KernwerkError):
        typed = _convert_column(silent, name, column)
        if typed.format.kind in ("text", "boolean") or typed.format.decimal or typed.format.thousands:
            return typed
    text = column if isinstance(column, TextColumn) else TextColumn(column.written, context.codes_of(name))
    return text.as_text()


def _convert_column(context: Context, name: str, column: Column) -> TypedColumn:
    known, codes = context.record.get(name), context.codes_of(name)
    if isinstance(column, TypedColumn):
        typed = to_zoned(context, name, column.cells, known) if column.format.kind == "date" else column
        gaps = column.gaps
    else:
        typed = _convert_text(context, name, column, known)
        gaps = column.gaps(typed.format.kind)
    for gap in {*gaps} - codes - {""}:
        context.shared["Read as missing: {}."].add(gap)
    cells, found = typed.cells, typed.format
    if (coded := is_coded(cells, codes)).any():
        cells = cells.mask(coded)
        context.shared["Numbers that equal a code in data.missing are read as missing in {}."].add(name)
    if not known and cells.dtype.kind in "iuf":
        warn_of_serial_days(context, name, cells)
    elif known and known.percent and not found.sign and cells.dtype.kind in "iuf":
        check_scale(context, name, cells, known)
    return TypedColumn(cells, replace(found, missing=tuple(sorted({*codes, *found.missing}))))


def _convert_text(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> TypedColumn:
    if column.kind == "text" or (column.kind in ("date", "duration") and was_text(context, column)):
        if context.is_first and column.kind == "text" and column.unify_labels():
            context.shared["Labels that are spelt in several ways are one in {}."].add(name)
        return replace(column.as_text(), format=ColumnFormat("text", () if column.na_is_label else ("NA",)))
    if column.kind == "duration":
        if len(odd := column.values.filter(~matches(column.values, DURATION))):
            raise KernwerkError(f"has {odd[0]} among the durations in {name!r}. Write them as in 1:30:00.")
        return TypedColumn(column.spread(durations(column.values)), ColumnFormat("duration"))
    if column.kind == "boolean":
        truths = [_TRUTHS.get(cell.lower(), cell) for cell in column.values.to_pylist()]
        return TypedColumn(column.spread(np.array(truths, object)).infer_objects(), ColumnFormat("boolean"))
    return (to_dates if column.kind == "date" else to_numbers)(context, name, column, known)


def series_to_dates(values: pd.Series, options: ReadOptions) -> pd.Series | None:
    name, context = str(values.name), Context(options, {})
    column = prepare_column(context, name, values)
    if isinstance(column, TextColumn) and column.kind == "date":
        try:
            column = to_dates(context, name, column, None)
        except KernwerkError as error:
            raise KernwerkError(
                f"The dates in {name!r} do not show whether the day or the month comes first, or contradict "
                "the order that is expected. Convert them with pandas.to_datetime, and give it dayfirst or "
                "format."
            ) from error
    if isinstance(column, TextColumn) or column.format.kind != "date":
        return None
    for sentence in context.warnings:
        warn(sentence)
    dates, order = pd.Series(column.cells.array, values.index, name=values.name), column.format.order
    if order:
        dates.attrs = {"dayfirst": order.startswith("dmy"), "yearfirst": order.startswith("ymd")}
    return dates


def record_of(frame: pd.DataFrame, categorical: Collection[str]) -> Record:
    """The reader's record where the columns still fit it, and else what their types tell."""
    record = record_in(frame.attrs.get("habits", {}))
    columns = dict(record.columns)
    for label, cells in frame.items():
        known = columns.get(name := str(label), ColumnFormat("text"))
        if cells.dtype.kind == "M" and label not in categorical:
            zone = known.zone if known.zone and str(cells.dt.tz) == "UTC" else zone_of_column(cells)
            columns[name] = replace(known, kind="date", zone=zone)
        elif cells.dtype.kind in "iufm" and label not in categorical:
            is_duration = cells.dtype.kind == "m" or known.kind == "duration"
            columns[name] = replace(known, kind="duration" if is_duration else "number")
        else:
            is_boolean = pd.api.types.infer_dtype(cells) == "boolean"
            columns[name] = ColumnFormat("boolean" if is_boolean else "text", known.missing)
    return replace(record, columns=columns)


def in_recorded_form(
    frame: pd.DataFrame, names: Sequence[str], habits: Mapping[str, str], warnings: list[str]
) -> dict[str, pd.Series]:
    """The named columns, with text as numbers and dates, durations as seconds, and training's clock."""
    record, own = record_in(habits), record_in(frame.attrs.get("habits", {}))
    context = Context(ReadOptions(), dict(habits), sep=record.sep, warnings=warnings)
    columns = {name: frame[label] for name, label in zip(names, find_columns(frame, names), strict=True)}
    pending = {}
    for name, cells in columns.items():
        known, read = record.get(name), own.get(name)
        if known and read and known.percent and read.percent and cells.dtype.kind in "iuf":
            scale = 1 if known.percent == read.percent else 100 if known.percent == "whole" else 0.01
            columns[name] = cells.mask(is_coded(cells, known.missing)) * scale
            continue
        if known and read and known.contradicts(read):
            warnings.append(
                f"{name!r} was read with another date order or decimal mark than in training. If that is "
                "wrong, give predict the file's path."
            )
        if known and known.kind == "text":
            codes = [code for code in known.missing if code != "NA"]  # In a frame, NA is what it says.
            columns[name] = cells.mask(cells.astype(str).isin(codes)) if codes else cells
        elif known:
            pending[name] = prepare_column(context, name, cells)
    try:
        converted = {name: typed.cells for name, typed in convert(context, pending).items()}
    except KernwerkError as error:
        raise KernwerkError(f"The table {error}") from error
    converted |= {name: each.dt.total_seconds() for name, each in converted.items() if each.dtype.kind == "m"}
    return {name: converted.get(name, cells).rename(name) for name, cells in columns.items()}
