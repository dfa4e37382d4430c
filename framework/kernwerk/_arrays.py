"""The one door for users' arrays and frames."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._errors import KernwerkError


def as_plain(values: Any, columns: Iterable[Any] | None = None) -> Any:
    """Convert any kind of frame or series to pandas, and any tensor or masked array to NumPy.

    Frames keep their names, dates, text and categories. Masked cells become missing. Whatever else is given,
    such as None or a path, is returned as it is.

    Args:
        values: A frame of pandas, polars, Arrow or another library that narwhals knows; or a series, an
            array, a tensor on any device, or a list of these.
        columns: The expected columns. A frame that has these names gets their order. One with other names is
            left in its own order.

    Returns:
        The values, which may share their memory with those given.

    Raises:
        KernwerkError: If a frame has only some of `columns`, and those in other places.

    Examples:
        >>> as_plain(np.ma.masked_equal([4, -999, 6], -999))
        array([ 4., nan,  6.])
    """
    if isinstance(values, Tensor):
        values = values.detach().cpu().to_dense()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return _unmasked(values)
    if isinstance(values, list | tuple):  # NumPy would drop the masks of the rows in a list.
        is_plain = not any(isinstance(each, Tensor | np.ma.MaskedArray) for each in values)
        return values if is_plain else [*map(as_plain, values)]
    if values is None or isinstance(values, np.ndarray):
        return values
    if is_categorical(values) and not _is_pandas(values):
        return sys.modules["pandas"].Series(values)  # A Categorical, or an index of categories.
    values = values if _is_pandas(values) else _to_pandas(values)
    if not is_frame(values):
        return values
    # pandas can also hold dates in Arrow's types, which lack some of its methods for times.
    dates = ((name, dtype) for name, dtype in values.dtypes.items() if dtype.kind == "M")
    days = [name for name, dtype in dates if dtype.name.startswith(("date32", "date64"))]
    if days:
        values = values.astype(dict.fromkeys(days, "datetime64[us]"))
    return values if columns is None else _in_order(values, [*map(str, columns)])


def as_tensor(values: Any, name: str = "values") -> Tensor:
    """Convert numbers of any kind that `as_plain` takes to a tensor, with NaN for those that are missing.

    Args:
        values: The numbers, in any shape.
        name: The argument's name, for the message.

    Returns:
        A tensor as it is, with its device and its gradient. Anything else as a tensor of the same shape on
            the CPU, which may share its memory. Whole numbers and booleans stay so, unless some are missing.

    Raises:
        KernwerkError: If the values are text, dates or categories, or their rows differ in length.

    Examples:
        >>> as_tensor(np.arange(3)[::-1])
        tensor([2, 1, 0])
    """
    if isinstance(values, Tensor):
        return values
    values = as_plain(values)
    try:
        array = _numbers(values)
    except (TypeError, ValueError) as error:
        raise KernwerkError(
            f"{name} must be real numbers, in rows of one length. Encode text, dates and categories first, "
            "as kernwerk.Encoding does."
        ) from error
    can_share = array.flags.writeable and array.flags.c_contiguous and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if can_share else array.copy())


def as_codes(values: Any) -> Tensor:
    """Convert a column of labels, of any kind that `as_plain` takes, to (n,) codes from 0, and −1 if missing.

    A categorical column keeps its own codes, so that two parts of it agree. Other labels are numbered as
    they first appear.

    Examples:
        >>> as_codes(["b", "a", None, "b"])
        tensor([ 0,  1, -1,  0])
    """
    import pandas as pd

    labels = pd.Series(as_plain(values))
    codes = labels.cat.codes.to_numpy() if is_categorical(labels) else labels.factorize()[0]
    return torch.from_numpy(codes.astype(np.int64))


def pair_rows(**given: Any) -> list[Any]:
    """Bring the pandas objects among a function's arguments into the row order of the first of them.

    Two that have the same index labels are paired by label. All else is paired by position: arrays, tensors,
    frames without an index, and pandas objects with other labels, such as a series and its lag.

    Args:
        **given: The arguments that have a row for each sample, by their names. Any may be None.

    Returns:
        The arguments in the same order, each of its own type. Pass them on to `as_plain` or `as_tensor`.

    Raises:
        KernwerkError: If the labels are in another order, but repeat, or one index only counts from 0; or if
            only some labels are shared, in another order, as in a fold of misaligned data.

    Examples:
        >>> import pandas as pd
        >>> x, y = pair_rows(x=pd.Series({"a": 1, "b": 2}), y=pd.Series({"b": 20, "a": 10}))
        >>> y.tolist()
        [10, 20]
    """
    labelled = [name for name, values in given.items() if _is_pandas(values)]
    for name in labelled[1:]:
        given[name] = _by_label(given[name], name, given[labelled[0]].index, labelled[0])
    return [*given.values()]


def paired_tensors(**given: Any) -> list[Any]:
    """Tensors or None, for a class that keeps no names, and so could not match a later frame's columns."""
    found = []
    for name, values in zip(given, pair_rows(**given), strict=True):
        plain: Any = values if isinstance(values, Tensor) else as_plain(values)
        if is_frame(plain) and plain.shape[1] > 1 and not _only_counts(plain.columns):
            raise KernwerkError(
                f"{name} is a frame, but its columns cannot be matched by name here. Fix their order with "
                "frame[columns].to_numpy(), or with kernwerk.Encoding."
            )
        found.append(None if plain is None else as_tensor(plain, name))
    return found


def check_matrix(
    name: str, values: Tensor, rows: int | None = None, columns: int | None = None, allow_nan: bool = False
) -> Tensor:
    """Check that a user's tensor is a finite matrix with any given sizes, and return it without gradients."""
    matrix = values.detach()
    if matrix.ndim != 2 or rows not in (None, len(matrix)) or columns not in (None, matrix.shape[1]):
        expected = f"({'n' if rows is None else rows}, {'k' if columns is None else columns})"
        raise KernwerkError(f"{name} has shape {tuple(matrix.shape)}, but must have {expected}.")
    if allow_nan and matrix.isinf().any():
        raise KernwerkError(f"{name} holds infinity. Check for extreme values.")
    if not allow_nan and not matrix.isfinite().all():
        raise KernwerkError(f"{name} holds NaN or infinity. Check for missing or extreme values.")
    return matrix


def as_labels(values: Any, name: str, rows: int | None = None) -> Tensor:
    """A user's groups or classes as (rows,) int64. A categorical column of integers keeps its values."""
    labels = as_tensor(values if isinstance(values, Tensor) else np.asarray(as_plain(values)), name)
    if labels.ndim != 1 or rows not in (None, len(labels)):
        raise KernwerkError(f"{name} has shape {tuple(labels.shape)}, but must have ({rows or 'n'},).")
    if labels.is_floating_point() and not (labels % 1 == 0).all():
        raise KernwerkError(f"{name} must be whole numbers, with none missing.")
    return labels.long()


def is_frame(values: Any) -> bool:
    """Whether the result of `as_plain` is a DataFrame."""
    return _is_pandas(values) and values.ndim == 2


def is_categorical(values: Any) -> bool:
    """Whether a result of `as_plain` is a column of categories, or a dtype is that of such a column."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(getattr(values, "dtype", values), pandas.CategoricalDtype)


def _is_pandas(values: Any) -> bool:
    pandas = sys.modules.get("pandas")  # It is slow to import, and whoever has a frame has done so.
    return pandas is not None and isinstance(values, pandas.DataFrame | pandas.Series)


def _unmasked(values: np.ma.MaskedArray) -> np.ndarray:
    if not np.ma.is_masked(values):
        return values.data
    if values.dtype.kind in "biufc":
        return np.ma.filled(values.astype(float) if values.dtype.kind in "biu" else values, np.nan)
    return np.where(
        values.mask, np.array(None, values.dtype if values.dtype.kind in "mM" else object), values.data
    )


def _to_pandas(values: Any) -> Any:
    import narwhals.stable.v2 as nw

    found = nw.from_native(values, pass_through=True, allow_series=True)
    if found is values and hasattr(values, "__arrow_c_stream__"):
        found = nw.from_arrow(values, backend="pyarrow")
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.Series):
        return _to_pandas(found.to_frame().to_native()).iloc[:, 0].rename(found.name or None)
    if not isinstance(found, nw.DataFrame):
        return values
    # pandas would hold these as Python objects, which count as text.
    casts = {nw.Date: nw.Datetime("us"), nw.Decimal: nw.Float64()}
    changed = [
        nw.col(name).cast(casts[type(dtype)]) for name, dtype in found.schema.items() if type(dtype) in casts
    ]
    frame = (found.with_columns(changed) if changed else found).to_pandas()
    # An Arrow table remembers which of its columns were once an index.
    levels = [name for name in frame.index.names if name in found.columns]
    return frame.reset_index(levels)[[*frame, *levels]] if levels else frame


def _in_order(frame: Any, names: list[str]) -> Any:
    own = [*map(str, frame.columns)]
    if own == names or len(own) != len(names):
        return frame
    places = {name: place for place, name in enumerate(own)}
    if len(places) == len(own) and places.keys() == set(names):
        return frame.iloc[:, [places[name] for name in names]]
    for place, name in enumerate([] if _only_counts(frame.columns) else names):
        if name in places and own[place] != name:
            raise KernwerkError(
                f"Found the column {own[place]!r} where {name!r} belongs, and the names do not all match. "
                "Rename the columns, or give an array."
            )
    return frame


def _numbers(values: Any) -> np.ndarray:
    if _is_pandas(values):
        dtypes = [*values.dtypes] if values.ndim == 2 else [values.dtype]
        if any(dtype.kind in "mMc" or is_categorical(dtype) for dtype in dtypes):
            raise TypeError("Not real numbers")
    array = np.asarray(values)
    if array.dtype.kind in "mMcV" or values is None:
        raise TypeError("Not real numbers")
    if array.dtype.kind == "O" and (pandas := sys.modules.get("pandas")):
        array = np.where(pandas.isna(array), np.nan, array)  # pandas.NA is no float.
    if array.dtype.kind in "iu":
        return array if array.dtype in (np.uint8, np.int32) else array.astype(np.int64, copy=False)
    return array if array.dtype in (np.bool_, np.float16, np.float32) else array.astype(float, copy=False)


def _by_label(values: Any, name: str, wanted: Any, first: str) -> Any:
    own = values.index
    if own.nlevels > 1 and None not in own.names and set(own.names) == set(wanted.names):
        own = own.reorder_levels(wanted.names)
    is_comparable = len(own) == len(wanted) and own.nlevels == wanted.nlevels
    if not is_comparable or own.equals(wanted):
        return values
    by_position = f"To pair the rows by position, give {name}.to_numpy()."
    own_shared, wanted_shared = own[own.isin(wanted)], wanted[wanted.isin(own)]
    if min(len(own_shared), len(wanted_shared)) < len(own):
        # A lag keeps the order of the shared labels, or if both are then shuffled alike, the labels' ranks.
        is_lag = own_shared.unique().equals(wanted_shared.unique()) or _have_same_ranks(own, wanted)
        # Inputs that were made anew from a sample of the rows, as after a scaler, have lost their labels.
        if is_lag or _only_counts(wanted):
            return values
        raise KernwerkError(
            f"{name} has some index labels of {first} in another order. If only one was sorted or shuffled, "
            f"put both in one order before you split them, as with {name}.loc[{first}.index]. {by_position}"
        )
    problem = f"{name} has the index labels of {first} in another order"
    if not (own.is_unique and wanted.is_unique):
        raise KernwerkError(f"{problem}, and some repeat. Put both in one order. {by_position}")
    # A frame that is made anew from shuffled rows, as after a scaler, has labels that mean nothing.
    for labels, owner, other in ((wanted, first, name), (own, name, first)):
        if _only_counts(labels):
            raise KernwerkError(
                f"{problem}, but {owner}'s may have been reset. {by_position} To pair them by label, give "
                f"{other}.sort_index()."
            )
    return values.iloc[own.get_indexer(wanted)]


def _have_same_ranks(first: Any, second: Any) -> bool:
    try:
        return np.array_equal(first.factorize(sort=True)[0], second.factorize(sort=True)[0])
    except TypeError:  # Labels of mixed types may have no order.
        return False


def _only_counts(labels: Any) -> bool:
    """Whether these are the labels that pandas gives by default."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))
