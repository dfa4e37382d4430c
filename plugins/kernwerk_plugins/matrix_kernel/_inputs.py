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
    as_plain,
    group_columns,
    id_columns,
    pair_rows,
)
from kernwerk_plugins.kernels import Columns, as_kernels


def training_rows(estimator: Any, X: Any, y: Any, cv_groups: Any, sample_weight: Any) -> list[Any]:
    """The arguments of `fit`, paired and in NumPy or pandas. The estimator remembers the frames' columns."""
    if y is None:
        raise KernwerkError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    X, y, cv_groups, sample_weight = pair_rows(X=X, y=y, cv_groups=cv_groups, sample_weight=sample_weight)
    X, y = as_plain(X), as_plain(y)
    estimator._columns = {name: [*each] for name, each in (("X", X), ("y", y)) if _is_frame(each)}
    return [X, y, None if cv_groups is None else checked_labels("cv_groups", cv_groups), sample_weight]


def scored_rows(estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any) -> list[Any]:
    """The arguments of `score`, likewise."""
    X, y, sample_weight = pair_rows(X=X, y=y, sample_weight=sample_weight)
    return [X, as_in_fit(estimator, "y", y), as_plain(sample_weight)]


def as_in_fit(estimator: BaseEstimator, name: str, values: Any) -> Any:
    """X or y in NumPy or pandas, with its columns in the order that they had in `fit`."""
    return as_plain(values, getattr(estimator, "_columns", {}).get(name))


def checked_labels(name: str, values: Any) -> np.ndarray:
    import pandas as pd

    labels = np.asarray(as_plain(values))
    if len(empty := np.argwhere(pd.isna(np.atleast_1d(labels)))):
        raise KernwerkError(f"{name} is NaN, empty or masked in row {empty[0, 0]}. Leave such rows out.")
    return labels


def seed_of(random_state: Any) -> int:
    is_seed = isinstance(random_state, int | np.integer)
    return int(random_state if is_seed else check_random_state(random_state).randint(2**31 - 1))


def needs_encoding(X: Any) -> bool:
    """Whether X is a DataFrame with text, categories, dates or empty cells."""
    if not _is_frame(X):
        return False
    if any(dtype.kind in "mM" or dtype.name == "category" for dtype in X.dtypes):
        return True
    with suppress(TypeError, ValueError):
        return bool(np.isnan(X.to_numpy(complex)).any())
    return True


def encoding_of(X: Any, kernels: Any, groups: Any) -> Encoding | None:
    """None if X can be used as it is. Every category keeps its label, as the estimator keeps the rows."""
    if not _is_frame(X):
        return None
    has_names = all(isinstance(name, str) for name in X)
    names = [*X] if has_names else [*map(str, range(X.shape[1]))]
    categorical = [name for name, dtype in zip(names, X.dtypes, strict=True) if dtype.name == "category"]
    frame = _with_numbers(X, names, categorical)
    unused = id_columns(frame, row_numbers=has_names)
    if unused and isinstance(groups, Mapping):
        asked = {names[at] for label, given in groups.items() for at in group_columns(label, given, names)}
        unused = {name: why for name, why in unused.items() if name not in asked}
    empty = frame.columns[frame.isna().all()].tolist() if len(frame) else []
    if (unused or empty) and _picks_by_position(kernels):
        if empty:
            raise KernwerkError(f"The column {empty[0]!r} is empty in every row. Leave it out.")
        unused = {}
    if not unused and not needs_encoding(X):
        return None
    messages = {
        name: f"{why}, and is left out. To use it, name it in groups."
        + " If it holds dates, convert it with to_datetime." * (frame[name].dtype.kind == "O")
        for name, why in unused.items()
    } | dict.fromkeys(empty, "is empty in every row, and is left out.")
    for name, message in messages.items():
        warnings.warn(f"The column {name!r} {message}", KernwerkWarning, stacklevel=4)
    if not (encoding := Encoding.of(frame.drop(columns=[*messages]))).names:
        raise KernwerkError("No column of X is left as a feature. Add columns that describe the rows.")
    return encoding


def _is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and values.ndim == 2


def _picks_by_position(kernels: Any) -> bool:
    """Leaving out a column would then give a kernel the wrong ones."""
    own = [] if kernels is None else as_kernels(kernels)
    return any(isinstance(part, Columns) for kernel in own for part in kernel.modules())


def _with_numbers(frame: Any, names: list[str], categorical: Sequence[str]) -> Any:
    """A column of numbers is numeric, and one of dates holds dates, even if pandas keeps them as objects."""
    import pandas as pd

    frame = frame.set_axis(names, axis=1).infer_objects()
    for name, cells in frame.items():
        if cells.dtype.kind == "m":
            frame[name] = cells.dt.total_seconds()
        elif cells.dtype.kind == "O" and name not in categorical:
            with suppress(TypeError, ValueError):
                are_dates = pd.api.types.infer_dtype(cells) == "date"
                frame[name] = pd.to_datetime(cells) if are_dates else cells.astype(float)
    return frame


def encoded(estimator: BaseEstimator, X: Any, encoding: Encoding | None, fitting: bool) -> Tensor:
    """(rows, inputs), in float64."""
    if encoding is not None:
        import pandas as pd

        X = validate_data(estimator, X, reset=fitting, skip_check_array=True)
        return encoding.apply(
            _with_numbers(pd.DataFrame(X), column_names(estimator, "{}"), encoding.categorical)
        )
    x = validate_data(estimator, X, reset=fitting, dtype=np.float64, ensure_all_finite=False)
    if len(bad := np.argwhere(~np.isfinite(x))):
        column = getattr(estimator, "feature_names_in_", range(x.shape[1]))[bad[0, 1]]
        raise KernwerkError(
            f"X holds NaN or infinity, or a masked cell, in row {bad[0, 0]}, column {column!r}. Fill such "
            "values, or give a DataFrame, whose empty cells get the training median."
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
    columns = {label: group_columns(label, members, names) for label, members in groups.items()}
    found = {label: [index for at in places for index in own[at]] for label, places in columns.items()}
    # A group whose columns were all left out goes with them.
    return {label: inputs for label, inputs in found.items() if inputs}


def checked_grams(X: Any, fitted: tuple[int, int] | None) -> Tensor:
    """Precomputed kernels. To predict, `fitted` has the numbers of kernels and of training rows."""
    try:
        grams = np.asarray(X)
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
    weights = np.full(rows, given) if np.isscalar(given) else as_plain(given)
    weights = check_array(weights, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise KernwerkError(f"sample_weight has shape {weights.shape}. Give one for each of the {rows} rows.")
    if weights.min() < 0 or not weights.any():
        raise KernwerkError("sample_weight must not be negative, and not all weights may be zero.")
    return torch.tensor(np.ascontiguousarray(weights))
