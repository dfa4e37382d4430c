"""Which rows to hold out when λ is chosen."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError

# scikit-learn's convention.
_FOLDS = 5
# The choice of λ hardly changes beyond this many held-out rows, so further folds are left out.
_MAX_HELD_OUT_ROWS = 1000


def splits(cv: Any, x: Tensor, y: Tensor, labels: Any, groups: Any, seed: int) -> list[tuple[Tensor, Tensor]]:
    """Return (train, test) row indices. The default folds are stratified by `labels`, if those are given."""
    rows = len(y)
    if cv is None or isinstance(cv, Integral):
        if groups is not None:
            raise KernwerkError("cv_groups needs a splitter that uses them, such as cv=GroupKFold(5).")
        original = _first_duplicates(x, y)
        order = np.random.default_rng(seed).permutation(np.unique(original))
        if labels is not None:
            order = order[np.argsort(labels[order], kind="stable")]
        count = min(len(order), int(cv or _FOLDS))
        used = count if cv else min(count, math.ceil(_MAX_HELD_OUT_ROWS * count / rows))
        tests = [np.isin(original, order[k::count]) for k in range(used)]
        pairs = [(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]
    elif hasattr(cv, "split"):
        pairs = list(cv.split(np.zeros((rows, 1)), y.cpu().numpy() if labels is None else labels, groups))
    else:
        pairs = list(cv) if hasattr(cv, "__iter__") else []
    try:
        chosen = [(np.arange(rows)[np.asarray(a)], np.arange(rows)[np.asarray(b)]) for a, b in pairs]
    except (IndexError, TypeError, ValueError):
        chosen = []
    if not chosen or not all(a.ndim == b.ndim == 1 and len(a) and len(b) for a, b in chosen):
        raise KernwerkError(
            "cv must be a number of folds, a scikit-learn splitter, or (train, test) pairs of row numbers."
        )
    return [(torch.tensor(a, device=y.device), torch.tensor(b, device=y.device)) for a, b in chosen]


def _first_duplicates(x: Tensor, y: Tensor) -> np.ndarray:
    """For each row, the index of its first duplicate. Duplicates across folds would reward overfitting."""
    inputs = x if x.ndim == 2 else x[:, :, :: max(1, len(y) // 16)].transpose(0, 1).flatten(1)
    rows = torch.cat([inputs.double(), y.double().nan_to_num()], 1).cpu().numpy()
    _, first, kind = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    # With so few different rows the data is discrete, and equal rows are separate observations.
    return first[kind.ravel()] if len(first) >= max(2 * _FOLDS, len(y) / 10) else np.arange(len(y))
