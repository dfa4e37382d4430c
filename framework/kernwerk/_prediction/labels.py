"""The targets of labelled rows, from their table or as they were given."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from kernwerk._arrays import as_plain, as_tensor, is_frame
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Shape
from kernwerk._prediction.rows import RowReader
from kernwerk._tables import class_indices, numeric_columns
from kernwerk._tables.encoding import Encoding

if TYPE_CHECKING:
    import pandas as pd


def with_own_targets(
    rows: Any, reader: RowReader, checkpoint: Mapping[str, Any], how: Mapping[str, Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table, from its path if need be, and its columns of targets."""
    names = target_columns(checkpoint, reader.shape)
    if isinstance(rows, str | os.PathLike) and reader.images is None:
        rows = reader.read(os.fspath(rows), how, names)
    if not (names and is_frame(rows := as_plain(rows))):
        raise KernwerkError("These rows have no column of targets. Call adapt(rows, targets).")
    return rows, targets_in(rows, names, reader.encoding)


def targets_in(frame: pd.DataFrame, names: list[str], encoding: Encoding | None) -> pd.DataFrame:
    """Under the training table's record, so that its missing codes and its marks hold."""
    import pandas as pd

    from kernwerk._tables.conversion import in_recorded_form

    found = pd.DataFrame(in_recorded_form(frame, names, encoding.habits if encoding else {}, []))
    return found.mask(found.isin(encoding.missing)) if encoding and encoding.missing else found


def target_columns(checkpoint: Mapping[str, Any], shape: Shape) -> list[str]:
    """Empty if they are not known. Older runs name a column of classes only in their config."""
    if names := checkpoint.get("target_columns") or (not shape.classification and shape.outputs):
        return [*map(str, names)]
    data = checkpoint["config"].get("data")
    given = data.get("target") if isinstance(data, Mapping) else None
    return [] if given is None else [*map(str, given if isinstance(given, list) else [given])]


def encoded_targets(given: Any, shape: Shape, rows: int) -> Tensor:
    """(rows, outputs) numbers with NaN, or (rows,) class indices with −1, where a target is empty."""
    import pandas as pd

    given = as_plain(given, None if shape.classification else shape.outputs)
    frame = pd.DataFrame(given if hasattr(given, "iloc") else np.asarray(given))
    if frame.shape != (expected := (rows, 1 if shape.classification else shape.n_outputs)):
        raise KernwerkError(f"The targets have shape {frame.shape}, but must have {expected}.")
    if not shape.classification:
        return numeric_columns(frame, [*map(str, frame.columns)], allow_missing=True)
    return class_indices(frame.iloc[:, 0], shape.outputs)


def by_output(given: Any, shape: Shape) -> Tensor:
    """(outputs,). A Series is read by its labels, which `value_counts` puts in any order."""
    given = as_plain(given)
    values = as_tensor(given, "mean").double().reshape(-1)
    if len(values) != shape.n_outputs:
        raise KernwerkError(f"Give a mean for each of the {shape.n_outputs} outputs.")
    if not hasattr(given, "iloc") or (given.ndim == 1 and [*given.index] == [*range(len(values))]):
        return values
    row = given if given.ndim == 2 else given.to_frame().T
    if shape.classification and row.shape[1] == len(values):
        return values[class_indices(row.columns.to_series(), shape.outputs).argsort()]
    return as_tensor(as_plain(row, shape.outputs)).double().reshape(-1)


def labelled_rows(targets: Tensor) -> Tensor:
    """A mask of the rows that have any target, with a warning of the others."""
    known = targets >= 0 if targets.ndim == 1 else ~targets.isnan().all(1)
    if not known.any():
        raise KernwerkError("None of these rows has a target. Give labelled rows.")
    if not known.all():
        message = f"Left out {int((~known).sum()):,} of {len(known):,} rows, in which the target is empty."
        warnings.warn(message, KernwerkWarning, stacklevel=5)
    return known
