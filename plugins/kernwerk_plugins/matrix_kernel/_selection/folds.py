"""Which rows to hold out when λ is chosen."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError, Split
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

# scikit-learn's convention.
_FOLDS = 5
# The choice of λ hardly changes beyond this many held-out rows, so further folds are left out.
_MAX_HELD_OUT_ROWS = 1000
# Large folds are thinned to so many rows in all, whose features and residuals are kept in memory.
MAX_JUDGED_ROWS = 10_000
# With fewer, a learned output kernel would flatter the leave-one-out error.
_ROWS_PER_OUTPUT = 4
_WHAT_CV_IS = "cv must be a number of folds, a scikit-learn splitter, or (train, test) pairs of row numbers"


@dataclass(frozen=True)
class Validation:
    """The held-out rows on which all parts of a fit are judged."""

    #: (train, test) rows.
    pairs: list[tuple[Tensor, Tensor]]
    #: Whether block descent may leave out each row in turn, in place of the folds.
    leaves_one_out: bool
    #: Whether the user chose them, so that leaving out single rows may leak.
    is_given: bool
    #: For each row, its first duplicate, and the weight of all its duplicates over its own.
    originals: Tensor
    copies: Tensor
    #: Whether rows depend on each other, so that a metric could learn the held-out blocks by heart.
    has_blocks: bool

    @cached_property
    def rows(self) -> Tensor:
        """In the order of the folds. A row that several hold out comes as often."""
        return torch.cat([test for _, test in self.pairs])


def make_validation(cv: Any, data: TrainingData, y: Tensor, may_leave_one_out: bool) -> Validation:
    """y has the targets that are fitted."""
    if len(y) < 2:
        raise KernwerkError("lam cannot be chosen from 1 sample. Give more rows, or a number for lam.")
    originals = torch.from_numpy(_first_duplicates(data.x, data.y)).to(y.device)
    weights = RowWeights.from_given(data.weights, y.double()).values[:, 0]
    copies = torch.zeros_like(weights).index_add_(0, originals, weights)[originals] / weights
    is_cheap = _ROWS_PER_OUTPUT * y.shape[1] <= len(y) <= _MAX_HELD_OUT_ROWS and not y.isnan().any()
    pairs = split_rows(cv, data.x, data.y, data.labels, data.cv_groups, data.seed, originals.cpu().numpy())
    step = math.ceil(sum(len(test) for _, test in pairs) / MAX_JUDGED_ROWS)
    pairs = [(train, test[::step]) for train, test in pairs]
    is_given = cv is not None or data.cv_groups is not None
    leaves_one_out = may_leave_one_out and is_cheap and not is_given
    return Validation(pairs, leaves_one_out, is_given, originals, copies, data.dependence is not None)


def split_rows(
    cv: Any, x: Tensor, y: Tensor, labels: Any, groups: Any, seed: int, originals: np.ndarray | None = None
) -> list[tuple[Tensor, Tensor]]:
    """Return (train, test) row indices. The default folds are stratified by `labels`, if those are given."""
    is_count = cv is None or isinstance(cv, Integral)
    if is_count and groups is None:
        pairs = _shuffle_into_folds(
            cv, _first_duplicates(x, y) if originals is None else originals, labels, seed
        )
    else:
        splitter = _group_folds(cv, groups, len(y)) if is_count else cv
        pairs = _apply_splitter(splitter, y.cpu().numpy() if labels is None else labels, groups)
    if not pairs or not all(rows.ndim == 1 and len(rows) for pair in pairs for rows in pair):
        raise KernwerkError(f"{_WHAT_CV_IS}, with rows on both sides.")
    return [(torch.tensor(a, device=y.device), torch.tensor(b, device=y.device)) for a, b in pairs]


def _shuffle_into_folds(
    count: int | None, originals: np.ndarray, labels: Any, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Duplicates stay in one fold. Without a `count`, only as many folds are used as the choice needs."""
    order = np.random.default_rng(seed).permutation(np.unique(originals))
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    folds = min(len(order), int(count or _FOLDS))
    used = folds if count else min(folds, math.ceil(_MAX_HELD_OUT_ROWS * folds / len(originals)))
    tests = [np.isin(originals, order[k::folds]) for k in range(used)]
    return [(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]


def _apply_splitter(cv: Any, y: np.ndarray, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    from sklearn.model_selection import check_cv

    rows = np.arange(len(y))
    try:
        pairs = check_cv(cv).split(rows[:, None], y, groups)
        return [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in pairs]
    except (IndexError, TypeError, ValueError) as error:
        raise KernwerkError(f"{_WHAT_CV_IS}. It failed with: {error}") from error


def block_folds(rows: Split) -> np.ndarray | None:
    """Each row's fold, to pass as its group; or None if the rows are independent."""
    folds = None if rows.blocks is None else rows.folds(_FOLDS).cpu().numpy()
    return folds if folds is not None and folds.any() else None


def drop_rows(cv: Any, data: TrainingData, is_dropped: Tensor) -> tuple[Any, TrainingData]:
    """The folds and the data, less some rows. x must hold columns."""
    kept = (~is_dropped).numpy()
    if not (cv is None or isinstance(cv, Integral | str)):
        places = torch.from_numpy(kept.cumsum() - 1)
        pairs = split_rows(cv, data.x, data.y, data.labels, data.cv_groups, data.seed)
        cv = [[places[rows[~is_dropped[rows]]].numpy() for rows in pair] for pair in pairs]
        cv = [(train, test) for train, test in cv if len(train) and len(test)]
    labels, groups = (None if v is None else np.asarray(v)[kept] for v in (data.labels, data.cv_groups))
    weights, numbers, unscaled_y = (
        None if v is None else v[kept] for v in (data.weights, data.row_numbers, data.unscaled_y)
    )
    if data.dependence is not None:
        data = replace(data, dependence=replace(data.dependence, blocks=data.dependence.blocks[kept]))
    data = replace(data, x=data.x[kept], y=data.y[kept], labels=labels, cv_groups=groups)
    return cv, replace(data, weights=weights, row_numbers=numbers, unscaled_y=unscaled_y)


def _group_folds(count: int | None, groups: Any, rows: int) -> Any:
    from sklearn.model_selection import GroupKFold

    if np.shape(groups) != (rows,):
        raise KernwerkError(f"cv_groups has shape {np.shape(groups)}, but there are {rows} rows.")
    distinct = len(np.unique(groups))
    if distinct < 2:
        raise KernwerkError("All rows are in one group, so none can be held out. Give no groups.")
    return GroupKFold(min(distinct, int(count or _FOLDS)))


def _first_duplicates(x: Tensor, y: Tensor) -> np.ndarray:
    """For each row, the index of its first duplicate. Duplicates across folds would reward overfitting."""
    inputs = x if x.ndim == 2 else x[:, :, :: max(1, len(y) // 16)].transpose(0, 1).flatten(1)
    rows = torch.cat([inputs.double(), y.double().nan_to_num()], 1).cpu().numpy()
    records = np.ascontiguousarray(rows + 0.0).view(f"V{rows[0].nbytes}")  # Adding 0 turns −0 into 0.
    _, first, kind = np.unique(records, return_index=True, return_inverse=True)
    # With so few different rows the data is discrete, and equal rows are separate observations.
    return first[kind.ravel()] if len(first) >= max(2 * _FOLDS, len(y) / 10) else np.arange(len(y))
