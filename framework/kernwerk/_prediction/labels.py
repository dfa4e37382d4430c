"""The targets of labelled rows, from their table or as they were given."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from kernwerk._arrays import as_plain, as_tensor, is_frame
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._prediction.pipeline import Pipeline
from kernwerk._tables import class_indices, numeric_columns
from kernwerk._tables.encoding import Encoding

if TYPE_CHECKING:
    import pandas as pd


def read_with_targets(pipeline: Pipeline, rows: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table, from its path if need be, and its columns of targets."""
    reader, names = pipeline.reader, target_columns(pipeline)
    if isinstance(rows, str | os.PathLike) and reader.images is None:
        rows = reader.read(os.fspath(rows), {}, names)
    rows = as_plain(rows)
    if not (names and is_frame(rows)):
        raise KernwerkError("These rows have no column of targets. Call adapt(rows, targets).")
    return rows, select_targets(rows, names, reader.encoding)


def select_targets(frame: pd.DataFrame, names: list[str], encoding: Encoding | None) -> pd.DataFrame:
    """The named columns, read with the training table's codes for missing values and its number formats."""
    import pandas as pd

    from kernwerk._tables.conversion import in_recorded_form

    found = pd.DataFrame(in_recorded_form(frame, names, encoding.habits if encoding else {}, []))
    return found.mask(found.isin(encoding.missing)) if encoding and encoding.missing else found


def target_columns(pipeline: Pipeline) -> list[str]:
    """The columns of a table that hold the targets. Empty if a classifier's is unknown."""
    names: Sequence[object] = pipeline.checkpoint["target_columns"]
    if not names and not pipeline.shape.classification:
        names = pipeline.shape.outputs
    return [str(name) for name in names]


def encode_targets(given: Any, shape: Shape, rows: int) -> Tensor:
    """(rows, outputs) numbers with NaN, or (rows,) class indices with −1, where a target is empty."""
    import pandas as pd

    given = as_plain(given, None if shape.classification else shape.outputs)
    frame = pd.DataFrame(given if hasattr(given, "iloc") else np.asarray(given))
    expected = (rows, 1 if shape.classification else shape.n_outputs)
    if frame.shape != expected:
        raise KernwerkError(f"The targets have shape {frame.shape}, but must have {expected}.")
    if not shape.classification:
        return numeric_columns(frame, [*map(str, frame.columns)], allow_missing=True)
    return class_indices(frame.iloc[:, 0], shape.outputs)


def order_by_output(given: Any, shape: Shape) -> Tensor:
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
