"""Checks and converts what the estimators are given."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from kernwerk import (
    Dependence,
    Encoding,
    KernwerkError,
    KernwerkWarning,
    Split,
    group_columns,
    row_number_columns,
)
from kernwerk_plugins.kernels import Columns, as_kernels


def to_numpy(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def require_targets(estimator: BaseEstimator, y: Any) -> None:
    if y is None:
        raise KernwerkError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")


def seed_of(random_state: Any) -> int:
    is_seed = isinstance(random_state, int | np.integer)
    return int(random_state if is_seed else check_random_state(random_state).randint(2**31 - 1))


def needs_encoding(X: Any) -> bool:
    """Whether X is a DataFrame with text, dates or empty cells."""
    if not hasattr(X, "iloc") or X.ndim != 2:
        return False
    with suppress(TypeError, ValueError):
        return any(dtype.kind in "mM" for dtype in X.dtypes) or bool(np.isnan(X.to_numpy(complex)).any())
    return True


def encoding_of(X: Any, kernels: Any, groups: Any) -> Encoding | None:
    """None if X can be used as it is. Every category keeps its label, as the estimator keeps the rows."""
    unused = _row_numbers(X, kernels, groups)
    if not unused and not needs_encoding(X):
        return None
    if empty := [name for name, cells in X.items() if cells.isna().all()]:
        raise KernwerkError(f"The column {empty[0]!r} is empty in every row. Leave it out.")
    for name in unused:
        message = f"The column {name!r} only numbers the rows, and is left out."
        warnings.warn(
            f"{message} To use it, name it in groups, or give an array.", KernwerkWarning, stacklevel=4
        )
    names = [*X] if _has_names(X) else [*map(str, range(X.shape[1]))]
    return Encoding.of(_with_numbers(X, names, ()).drop(columns=unused))


def _has_names(X: Any) -> bool:
    return hasattr(X, "iloc") and X.ndim == 2 and all(isinstance(name, str) for name in X)


def _row_numbers(X: Any, kernels: Any, groups: Any) -> list[str]:
    """The columns that number the rows, but for those that `groups` asks for."""
    found = row_number_columns(X) if _has_names(X) else []
    own = as_kernels(kernels) if found and kernels is not None else []
    if any(isinstance(part, Columns) for kernel in own for part in kernel.modules()):
        return []  # Such a kernel picks its columns by position.
    if not found or not isinstance(groups, Mapping):
        return found
    asked = {X.columns[at] for label, members in groups.items() for at in group_columns(label, members, [*X])}
    return [name for name in found if name not in asked]


def _with_numbers(frame: Any, names: list[str], categorical: Sequence[str]) -> Any:
    """A column of numbers is numeric whatever its dtype, as it is in a table that needs no encoding."""
    frame = frame.set_axis(names, axis=1).infer_objects()
    for name, cells in frame.items():
        if cells.dtype.kind == "m":
            frame[name] = cells.dt.total_seconds()
        elif cells.dtype.kind == "O" and name not in categorical:
            with suppress(TypeError, ValueError):
                frame[name] = cells.astype(float)
    return frame


def encoded(estimator: BaseEstimator, X: Any, encoding: Encoding | None, fitting: bool) -> Tensor:
    """(rows, inputs), in float64."""
    if encoding is not None:
        import pandas as pd

        X = validate_data(estimator, to_numpy(X), reset=fitting, skip_check_array=True)
        return encoding.apply(
            _with_numbers(pd.DataFrame(X), column_names(estimator, "{}"), encoding.categorical)
        )
    x = validate_data(estimator, to_numpy(X), reset=fitting, dtype=np.float64, ensure_all_finite=False)
    if len(bad := np.argwhere(~np.isfinite(x))):
        column = getattr(estimator, "feature_names_in_", range(x.shape[1]))[bad[0, 1]]
        raise KernwerkError(
            f"X holds NaN or infinity in row {bad[0, 0]}, column {column!r}. Fill such values, or give a "
            "DataFrame, whose empty cells get the training median."
        )
    return torch.tensor(np.ascontiguousarray(x))


def found_dependence(estimator: BaseEstimator, rows: Split, encoding: Encoding | None) -> Dependence | None:
    """Clusters or time order that nobody named, with a line that says so."""
    if (found := Dependence.of(rows, encoding.times if encoding else ())) is not None:
        message = found.describe(encoding.names if encoding else column_names(estimator))
        warnings.warn(f"{message} cv=5 shuffles the rows.", KernwerkWarning, stacklevel=5)
    return found


def column_names(estimator: BaseEstimator, unnamed: str = "x{}") -> list[str]:
    return [*getattr(estimator, "feature_names_in_", map(unnamed.format, range(estimator.n_features_in_)))]


def input_spans(estimator: BaseEstimator, encoding: Encoding | None) -> dict[str, list[int]]:
    """For each column, the inputs that encode it."""
    if encoding is None:
        return {name: [index] for index, name in enumerate(column_names(estimator))}
    spans, inputs = encoding.spans, [*range(len(encoding.names))]
    return {name: inputs[spans.get(name, slice(0))] for name in column_names(estimator, "{}")}


def encoded_groups(groups: Any, spans: dict[str, list[int]]) -> Any:
    if not isinstance(groups, Mapping):
        return groups
    names, own = [*spans], [*spans.values()]
    return {
        label: [index for column in group_columns(label, members, names) for index in own[column]]
        for label, members in groups.items()
    }


def checked_grams(X: Any, fitted: tuple[int, int] | None) -> Tensor:
    """Precomputed kernels. To predict, `fitted` has the numbers of kernels and of training rows."""
    try:
        grams = np.asarray([to_numpy(gram) for gram in X] if isinstance(X, list | tuple) else to_numpy(X))
        grams = np.require(grams, np.float32 if grams.dtype == np.float32 else np.float64, ["C", "W"])
    except (TypeError, ValueError) as error:
        raise KernwerkError("Precomputed kernels must be numbers, and all of one shape.") from error
    if fitted is None and (grams.ndim != 3 or grams.shape[1] != grams.shape[2] or grams.size == 0):
        raise KernwerkError(f"Precomputed kernels must have shape (kernels, rows, rows), not {grams.shape}.")
    if fitted is not None and (grams.ndim != 3 or grams.shape[::2] != fitted):
        raise KernwerkError(
            f"To predict, give kernels of shape ({fitted[0]}, rows, {fitted[1]}), not {grams.shape}."
        )
    return torch.from_numpy(grams)


def checked_weights(given: Any, rows: int) -> Tensor | None:
    if given is None:
        return None
    weights = np.full(rows, given) if np.isscalar(given) else to_numpy(given)
    weights = check_array(weights, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise KernwerkError(f"sample_weight has shape {weights.shape}. Give one for each of the {rows} rows.")
    if weights.min() < 0 or not weights.any():
        raise KernwerkError("sample_weight must not be negative, and not all weights may be zero.")
    return torch.tensor(np.ascontiguousarray(weights))
