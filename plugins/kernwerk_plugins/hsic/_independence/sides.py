"""An argument of the test, divided into amounts and codes, and put on one scale."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Scaler, as_plain, check_memory, is_categorical
from kernwerk_plugins.hsic._backends.common import not_finite_error
from kernwerk_plugins.hsic._statistic import FEW_CODES, are_codes, as_rows, holds_codes
from kernwerk_plugins.kernels import Delta

#: The usual lower limit for the gamma approximation of HSIC's null.
MIN_TEST_ROWS = 6
# Beyond so many 0/1 columns, the delta kernel is the quicker.
_MAX_ONE_HOT = 256
# A standard deviation of this many median deviations comes from a few cells; normal data has 1.5. It would
# shrink the rest of a column beside the others. A single column only loses digits, and much later.
_WILD, _WILD_ALONE = 3, 1000
_MEDIAN_ROWS = 512


class Side(NamedTuple):
    #: (n, a), on the argument's device.
    amounts: Tensor
    #: (n, c). Each column counts its categories from 0 as they first appear, so their names have no effect.
    codes: np.ndarray


def read_side(values: Any, name: str, has_kernel: bool) -> Side:
    """A given kernel gets all columns as they are."""
    values = values if isinstance(values, Tensor) else as_plain(values)
    if hasattr(values, "iloc") and _are_finite_floats(values):
        values = values.to_numpy()
    if has_kernel or not hasattr(values, "iloc"):
        parts = [_numbers(values, name, has_kernel)]
    else:
        frame = values.to_frame() if values.ndim == 1 else values
        labels = [name] if values.ndim == 1 else [f"column {label!r} of {name}" for label in frame]
        parts = [_column(cells, label) for (_, cells), label in zip(frame.items(), labels, strict=True)]
    if len(parts) < 2:
        return parts[0] if parts else _numbers(values, name, has_kernel)
    amounts, codes = zip(*parts, strict=True)
    return Side(torch.cat([part.double() for part in amounts], 1), np.hstack(codes))


def _are_finite_floats(frame: Any) -> bool:
    """Such a frame is read at once, which is far quicker than column by column."""
    return (
        frame.ndim == 2
        and all(each == "float64" for each in frame.dtypes)
        and np.isfinite(frame.to_numpy()).all()
    )


def _column(cells: Any, name: str) -> Side:
    is_text = cells.dtype.kind in "OU" and all(isinstance(cell, str) for cell in cells.dropna())
    if not (is_text or is_categorical(cells)):
        return _numbers(cells, name, has_kernel=False)
    codes, categories = cells.factorize()
    if (codes < 0).any():
        raise not_finite_error(name)
    if len(categories) > max(len(codes) / 2, FEW_CODES):
        raise KernwerkError(
            f"Most rows of {name} have a category of their own, as IDs do. Give numbers, or drop it."
        )
    return Side(torch.empty(len(codes), 0), codes[:, None])


def _numbers(values: Any, name: str, has_kernel: bool) -> Side:
    rows = as_rows(values, name).detach()
    rows = rows.cpu() if rows.is_mps else rows
    if rows.is_floating_point() and not rows.isfinite().all():
        raise not_finite_error(name)
    if not has_kernel and holds_codes(rows) and are_codes(cells := rows.cpu().numpy(), name):
        return Side(rows[:, :0].float(), np.stack([*map(_by_first_appearance, cells.T)], 1))
    keeps_dtype = rows.is_floating_point() or (has_kernel and rows.dtype != torch.bool)
    return Side(rows if keeps_dtype else rows.double(), np.empty((len(rows), 0), int))


def _by_first_appearance(cells: np.ndarray) -> np.ndarray:
    _, firsts, codes = np.unique(cells, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[codes]


def scale_side(
    side: Side, kernel: Kernel | None, regressed: bool = False, ranked: bool = False
) -> tuple[Tensor, Kernel | None, str]:
    """The rows to test, their kernel unless it is the default one, and the name of the scaling.

    Rows that are to be `regressed` always have 0/1 columns for their codes, and no wild cells. With
    `ranked`, every column of amounts counts as wild.
    """
    if kernel is not None:
        return side.amounts, kernel, "none"
    amounts, codes = side.amounts, torch.from_numpy(side.codes).to(side.amounts.device)
    width = int((side.codes.max(0) + 1).sum())
    if width > _MAX_ONE_HOT and not (amounts.shape[1] or regressed):
        return codes, Delta(), "codes"
    parts, is_wild = [], np.zeros(0, bool)
    dtype = torch.float64 if amounts.dtype == torch.float64 else torch.float32
    if amounts.shape[1]:
        scaler = Scaler.of(amounts)
        limit = _WILD if regressed or amounts.shape[1] + width > 1 else _WILD_ALONE
        if (is_wild := ranked | (scaler.scale.cpu().numpy() > limit * _median_deviations(amounts))).any():
            amounts, wild = amounts.to(dtype, copy=True), np.flatnonzero(is_wild).tolist()
            amounts[:, wild] = torch.from_numpy(ranks_of(as_plain(amounts[:, wild]))).to(amounts)
            scaler = Scaler.of(amounts)
        parts.append(scaler.apply(amounts, dtype))
    # The 0/1 columns are copied in float64 a few times.
    check_memory(40 * len(codes) * width, codes.device, f"A test of {width:,} categories", "Merge some.")
    parts += [torch.nn.functional.one_hot(column).to(dtype) for column in codes.T]
    used = {"standard": not is_wild.all(), "ranks": is_wild.any(), "codes": width > 0}
    rows = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return rows, None, "+".join(name for name, is_used in used.items() if is_used)


def _median_deviations(amounts: Tensor) -> np.ndarray:
    """Among the cells that differ from their median, which in a sparse column are few. Infinite without."""
    sample = np.sort(as_plain(amounts[:: -(-len(amounts) // _MEDIAN_ROWS)].T.double()))
    deviations = np.sort(np.abs(sample - sample[:, sample.shape[1] // 2, None]))
    middles = (sample.shape[1] + (deviations == 0).sum(1)) // 2
    found = deviations[np.arange(len(sample)), np.minimum(middles, sample.shape[1] - 1)]
    return np.where(found > 0, found, np.inf)


def ranks_of(values: np.ndarray) -> np.ndarray:
    """The ranks within each column of (n, d) values, centred. Ties share theirs."""
    n, ranks = len(values), np.empty(values.shape[::-1])
    for column, own in zip(np.ascontiguousarray(values.T), ranks, strict=True):
        order = column.argsort()  # SciPy's rankdata sorts stably, which takes several times as long.
        ordered = column[order]
        edges = np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]).nonzero()[0]
        middles = (edges[1:] + edges[:-1] - n) / 2
        own[order] = middles if len(middles) == n else middles.repeat(np.diff(edges))
    return ranks.T
