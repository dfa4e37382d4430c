"""Which rows to hold out when λ is chosen."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError

_FOLDS = 5
# The choice of λ hardly changes beyond this many held-out rows, so further folds are left out.
_ENOUGH_ROWS = 1000


def splits(cv: Any, y: Tensor, labels: Any, groups: Any, seed: int) -> list[tuple[Tensor, Tensor]]:
    """Training and test rows. `labels` are the classes, which our own folds spread evenly, or None."""
    rows = len(y)
    if cv is None or isinstance(cv, Integral):
        if groups is not None:
            raise KernwerkError("cv_groups needs a splitter that uses them, such as cv=GroupKFold(5).")
        order = np.random.default_rng(seed).permutation(rows)
        if labels is not None:
            order = order[np.argsort(labels[order], kind="stable")]
        count = min(rows, int(cv or _FOLDS))
        used = count if cv else min(count, math.ceil(_ENOUGH_ROWS * count / rows))
        pairs = [(np.setdiff1d(order, order[k::count]), np.sort(order[k::count])) for k in range(used)]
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
