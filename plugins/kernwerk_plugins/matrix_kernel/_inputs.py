"""Checks what the scikit-learn estimators are given, and converts it to tensors."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from kernwerk import (
    Dependence,
    Encoding,
    KernwerkError,
    Split,
    as_plain,
    group_columns,
    id_columns,
    is_categorical,
    pair_rows,
    parse_dates,
)
from kernwerk.utils import warn
from kernwerk_plugins.kernels import Columns, as_kernels

#: For each column of dates that was given as text, the arguments of `parse_dates` that repeat its reading.
DateOrders = dict[str, dict[str, bool]]


def pair_training_rows(estimator: Any, X: Any, y: Any, cv_groups: Any, sample_weight: Any) -> list[Any]:
    """The arguments of `fit`, paired and in NumPy or pandas. The estimator remembers the frames' labels."""
    if y is None:
        raise KernwerkError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    X, y, cv_groups, sample_weight = pair_rows(X=X, y=y, cv_groups=cv_groups, sample_weight=sample_weight)
    X, y = as_plain(X), as_plain(y)
    estimator._labels = {
        name: list(values) for name, values in (("X", X), ("y", y)) if isinstance(values, pd.DataFrame)
    }
    return [X, y, None if cv_groups is None else check_labels("cv_groups", cv_groups), sample_weight]


def pair_scored_rows(estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any) -> list[Any]:
    """The arguments of `score`, paired."""
    X, y, sample_weight = pair_rows(X=X, y=y, sample_weight=sample_weight)
    return [X, order_columns(estimator, "y", y), as_plain(sample_weight)]


def order_columns(estimator: BaseEstimator, name: str, values: Any) -> Any:
    """X or y in NumPy or pandas, with its columns in the order that they had in `fit`."""
    return as_plain(values, getattr(estimator, "_labels", {}).get(name))


@dataclass(frozen=True)
class InputColumns:
    """The columns that X had in `fit`, and how they become the inputs of the kernels."""

    names: list[str]
    #: None if the columns are the inputs as they are.
    encoding: Encoding | None = None
    date_orders: DateOrders = field(default_factory=dict)

    @property
    def input_names(self) -> list[str]:
        return list(self.encoding.names) if self.encoding else self.names

    @property
    def times(self) -> tuple[int, ...]:
        """The inputs that hold a date's elapsed time."""
        return self.encoding.times if self.encoding else ()

    @property
    def spans(self) -> dict[str, list[int]]:
        """For each column, the inputs that encode it. One that was left out has none."""
        if self.encoding is None:
            return {name: [index] for index, name in enumerate(self.names)}
        spans, inputs = self.encoding.spans, list(range(len(self.encoding.names)))
        return {name: inputs[spans.get(name, slice(0))] for name in self.names}

    def encode_groups(self, groups: Any) -> Any:
        """Turn groups of columns into groups of inputs. One whose columns were all left out goes too."""
        if not isinstance(groups, Mapping):
            return groups
        spans, found = list(self.spans.values()), {}
        for label, members in groups.items():
            inputs = [index for at in group_columns(label, members, self.names) for index in spans[at]]
            if inputs:
                found[label] = inputs
        return found

    def transform(self, estimator: BaseEstimator, X: Any, medians: Tensor) -> Tensor:
        """The (rows, inputs) of new rows. The training `medians` fill gaps if `fit` needed no encoding."""
        encoding, X = self.encoding, self._restore_columns(estimator, as_plain(X))
        if encoding is None and not _needs_encoding(X):
            return _check_numbers(estimator, X, reset=False)
        validate_data(estimator, X, reset=False, skip_check_array=True)
        names = _feature_names(estimator, "{}")
        if encoding is None:
            encoding = Encoding.of(pd.DataFrame([medians.tolist()], columns=names))
        frame = pd.DataFrame(X).set_axis(names, axis=1)[list(encoding.columns)]
        frame = _convert_numbers(frame, skip=[*encoding.categorical, *self.date_orders])
        for name in self.date_orders.keys() & set(encoding.columns):
            dates = parse_dates(frame[name], **self.date_orders[name])
            if dates is not None:
                frame[name] = dates
        return encoding.apply(frame)

    def _restore_columns(self, estimator: Any, X: Any) -> Any:
        """Give X the columns of `fit` in their order. Those that the fit left out may be missing."""
        if self.encoding is None:
            return order_columns(estimator, "X", X)
        labels, used_names = estimator._labels["X"], set(self.encoding.columns)
        used = [at for at, name in enumerate(self.names) if name in used_names]
        if hasattr(estimator, "feature_names_in_") and _has_names(X):
            X = X.assign(**{name: np.nan for name in self.names if name not in used_names and name not in X})
        elif len(used) < len(labels) and np.shape(X)[1:] == (len(used),):
            frame = pd.DataFrame(as_plain(X, [labels[at] for at in used]))
            return frame.set_axis(used, axis=1).reindex(columns=range(len(labels)))
        return order_columns(estimator, "X", X)


def fit_columns(estimator: Any, X: Any) -> tuple[InputColumns, Tensor]:
    """Decide how to read the columns of X. Return that, and the (rows, inputs) in float64."""
    if isinstance(X, pd.DataFrame):
        names = list(X) if _has_names(X) else [str(at) for at in range(X.shape[1])]
        categorical = [name for name, dtype in zip(names, X.dtypes, strict=True) if is_categorical(dtype)]
        frame = _convert_numbers(X.set_axis(names, axis=1), skip=categorical)
        date_orders = _convert_dates(frame)
        unused = _find_unused(frame, _has_names(X), estimator.kernels, estimator.groups)
        if unused or _needs_encoding(X):
            for name, reason in unused.items():
                warn(f"The column {name!r} {reason}")
            # Rare categories keep their labels, since the estimator keeps the rows anyway.
            encoding = Encoding.of(frame.drop(columns=list(unused)))
            if not encoding.names:
                raise KernwerkError(
                    "No column of X is left as a feature. Add columns that describe the rows."
                )
            validate_data(estimator, X, skip_check_array=True)
            return InputColumns(names, encoding, date_orders), encoding.apply(frame)
    x = _check_numbers(estimator, X, reset=True)
    return InputColumns(_feature_names(estimator)), x


def _find_unused(frame: pd.DataFrame, has_names: bool, kernels: Any, groups: Any) -> dict[str, str]:
    """The ID columns and the empty ones, each with the rest of a sentence that says why it is left out."""
    ids = id_columns(frame, row_numbers=has_names)
    if ids and isinstance(groups, Mapping):
        names = list(frame)
        asked = {names[at] for label, given in groups.items() for at in group_columns(label, given, names)}
        ids = {name: reason for name, reason in ids.items() if name not in asked}
    empty = frame.columns[frame.isna().all()].tolist() if len(frame) else []
    if (ids or empty) and _picks_by_position(kernels):
        if empty:
            raise KernwerkError(f"The column {empty[0]!r} is empty in every row. Leave it out.")
        return {}
    unused = {
        name: f"{reason}, and is left out. To use it, name it in groups." for name, reason in ids.items()
    }
    return unused | dict.fromkeys(empty, "is empty in every row, and is left out.")


def _picks_by_position(kernels: Any) -> bool:
    """Whether leaving out a column would give a kernel the wrong ones."""
    own = [] if kernels is None else as_kernels(kernels)
    return any(isinstance(part, Columns) for kernel in own for part in kernel.modules())


def _has_names(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X)


def _needs_encoding(X: Any) -> bool:
    """Whether X is a DataFrame with text, categories, dates or empty cells."""
    if not isinstance(X, pd.DataFrame):
        return False
    if any(dtype.kind in "mM" or is_categorical(dtype) for dtype in X.dtypes):
        return True
    with suppress(TypeError, ValueError):
        return bool(np.isnan(X.to_numpy(complex)).any())
    return True


def _convert_numbers(frame: pd.DataFrame, skip: list[str]) -> pd.DataFrame:
    """A copy in which durations, and numbers that pandas keeps as objects, are numeric."""
    frame = frame.infer_objects()
    for name, cells in frame.items():
        if cells.dtype.kind == "m":
            frame[name] = cells.dt.total_seconds()
        elif cells.dtype.kind == "O" and name not in skip:
            with suppress(TypeError, ValueError):
                frame[name] = cells.astype(float)
    return frame


def _convert_dates(frame: pd.DataFrame) -> DateOrders:
    """Convert in place the columns whose text or objects are dates."""
    orders = {}
    for name, cells in frame.items():
        if cells.dtype.kind in "OU" and not is_categorical(cells):
            dates = parse_dates(cells)
            if dates is not None:
                frame[name], orders[name] = dates, dates.attrs
    return orders


def _check_numbers(estimator: BaseEstimator, X: Any, reset: bool) -> Tensor:
    x = validate_data(estimator, X, reset=reset, dtype=np.float64, ensure_all_finite=False)
    bad = np.argwhere(~np.isfinite(x))
    if len(bad):
        column = getattr(estimator, "feature_names_in_", range(x.shape[1]))[bad[0, 1]]
        raise KernwerkError(
            f"X holds NaN or infinity, or a masked cell, in row {bad[0, 0]}, column {column!r}. Fill such "
            "values, or give a DataFrame, whose empty cells get the training median."
        )
    return torch.tensor(np.ascontiguousarray(x))


def _feature_names(estimator: BaseEstimator, unnamed: str = "x{}") -> list[str]:
    return list(getattr(estimator, "feature_names_in_", map(unnamed.format, range(estimator.n_features_in_))))


def find_dependence(estimator: BaseEstimator, rows: Split, columns: InputColumns | None) -> Dependence | None:
    """Find clusters or a time order that the user did not name, and warn that they are held out whole."""
    columns = columns or InputColumns(_feature_names(estimator))
    found = Dependence.of(rows, columns.times, names=columns.input_names)
    if found is not None:
        warn(f"{found.describe(columns.input_names)} cv=5 shuffles the rows.")
    return found


def check_grams(X: Any, fitted: tuple[int, int] | None = None) -> Tensor:
    """Check precomputed kernels. To predict, `fitted` has the numbers of kernels and of training rows."""
    try:
        grams = np.asarray(as_plain(X))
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


def check_labels(name: str, values: Any) -> np.ndarray:
    labels = np.asarray(as_plain(values))
    empty = np.argwhere(pd.isna(np.atleast_1d(labels)))
    if len(empty):
        raise KernwerkError(f"{name} is NaN, empty or masked in row {empty[0, 0]}. Leave such rows out.")
    return labels


def check_weights(given: Any, rows: int) -> Tensor | None:
    if given is None:
        return None
    weights = np.full(rows, given) if np.isscalar(given) else as_plain(given)
    weights = check_array(weights, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise KernwerkError(f"sample_weight has shape {weights.shape}. Give one for each of the {rows} rows.")
    if weights.min() < 0 or not weights.any():
        raise KernwerkError("sample_weight must not be negative, and not all weights may be zero.")
    return torch.tensor(np.ascontiguousarray(weights))


def align_to_outputs(matrix: Any, outputs: Any) -> Any:
    """Reorder a labelled DataFrame to match the outputs, if those have labels too."""
    matrix = as_plain(matrix)
    if not isinstance(matrix, pd.DataFrame) or outputs is None or list(matrix) == list(range(len(matrix))):
        return matrix
    if list(matrix.index) == list(range(matrix.shape[1])) and set(matrix.index) != set(outputs):
        matrix = matrix.set_axis(matrix.columns)  # Only pandas has labels for rows.
    if not set(matrix.index) == set(matrix.columns) == set(outputs):
        raise KernwerkError(f"Label the output matrix's rows and columns {list(outputs)}, or give an array.")
    return matrix.loc[list(outputs), list(outputs)]


def make_seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))
