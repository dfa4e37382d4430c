"""The targets of labelled rows, from their table or as they were given."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Shape
from kernwerk._tables import numeric_columns
from kernwerk._tables.encoding import Encoding

if TYPE_CHECKING:
    import pandas as pd


def target_columns(checkpoint: Mapping[str, Any], shape: Shape) -> list[str]:
    """Empty if they are not known. Older runs name a column of classes only in their config."""
    if names := checkpoint.get("target_columns") or (not shape.classification and shape.outputs):
        return [*map(str, names)]
    data = checkpoint["config"].get("data")
    given = data.get("target") if isinstance(data, Mapping) else None
    return [] if given is None else [*map(str, given if isinstance(given, list) else [given])]


def targets_in(frame: pd.DataFrame, names: list[str], encoding: Encoding | None) -> pd.DataFrame:
    """Under the training table's record, so that its missing codes and its marks hold."""
    import pandas as pd

    from kernwerk._tables.frames import in_recorded_form

    found = pd.DataFrame(in_recorded_form(frame, names, encoding.habits if encoding else {}, []))
    return found.mask(found.isin(encoding.missing)) if encoding and encoding.missing else found


def encoded_targets(given: Any, shape: Shape, rows: int) -> Tensor:
    """(rows, outputs) numbers with NaN, or (rows,) class indices with −1, where a target is empty."""
    import pandas as pd

    frame = pd.DataFrame(given if hasattr(given, "iloc") else np.asarray(given))
    if frame.shape != (expected := (rows, 1 if shape.classification else shape.n_outputs)):
        raise KernwerkError(f"The targets have shape {frame.shape}, but must have {expected}.")
    if not shape.classification:
        return numeric_columns(frame, [*map(str, frame.columns)], allow_missing=True)
    codes, distinct = frame.iloc[:, 0].factorize()
    exact = {str(label): place for place, label in enumerate(shape.outputs)}
    loose = {_spelling(label): place for place, label in enumerate(shape.outputs)}
    places = [exact.get(str(label), loose.get(_spelling(label))) for label in distinct]
    if None in places:
        raise KernwerkError(
            f"The class {distinct[places.index(None)]!r} was not in training. Remove or relabel its rows."
        )
    return torch.tensor([*places, -1])[torch.from_numpy(codes)]


def labelled_rows(targets: Tensor) -> Tensor:
    """A mask of the rows that have any target, with a warning of the others."""
    known = targets >= 0 if targets.ndim == 1 else ~targets.isnan().all(1)
    if not known.any():
        raise KernwerkError("None of these rows has a target. Give labelled rows.")
    if not known.all():
        message = f"Left out {int((~known).sum()):,} of {len(known):,} rows, in which the target is empty."
        warnings.warn(message, KernwerkWarning, stacklevel=4)
    return known


def _spelling(label: Any) -> str | float:
    """1, 1.0 and "1" are one class, and so are True and "TRUE"."""
    try:
        return float(str(label))
    except ValueError:
        return str(label).casefold()
