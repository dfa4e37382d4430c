"""Brings a DataFrame under a training table's record, as the reader does with a file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables.codes import is_coded
from kernwerk._tables.columns import find_columns
from kernwerk._tables.context import Context
from kernwerk._tables.conversion import as_column, convert
from kernwerk._tables.date_columns import zone_of_column
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.record import ColumnFormat, Record, record_in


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
    context = Context(CheckedOptions(), record, dict(habits), sep=record.sep, warnings=warnings)
    columns = {name: frame[label] for name, label in zip(names, find_columns(frame, names), strict=True)}
    pending = {}
    for name, cells in columns.items():
        known, read = record.get(name), own.get(name)
        if known and read and known.percent and read.percent and cells.dtype.kind in "iuf":
            scale = 1 if known.percent == read.percent else 100 if known.percent == "whole" else 0.01
            columns[name] = cells.mask(is_coded(cells, known.missing)) * scale
            continue
        if known and read and (_differ(known.order, read.order) or (known.thousands or "?") == read.decimal):
            warnings.append(
                f"{name!r} was read with another date order or decimal mark than in training. If that is "
                "wrong, give predict the file's path."
            )
        if known and known.kind == "text":
            codes = [code for code in known.missing if code != "NA"]  # In a frame, NA is what it says.
            columns[name] = cells.mask(cells.astype(str).isin(codes)) if codes else cells
        elif known:
            pending[name] = as_column(context, name, cells)
    try:
        converted, _ = convert(context, pending)
    except KernwerkError as error:
        raise KernwerkError(f"The table {error}") from error
    converted |= {name: each.dt.total_seconds() for name, each in converted.items() if each.dtype.kind == "m"}
    return {name: converted.get(name, cells).rename(name) for name, cells in columns.items()}


def _differ(first: str | None, second: str | None) -> bool:
    """Whether two date orders differ, under the same mark between the parts."""
    return bool(first and second and first != second and first[-1] == second[-1])
