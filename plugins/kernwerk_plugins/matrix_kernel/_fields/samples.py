"""The training samples of a field, with their folds."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk.utils import permutation
from kernwerk_plugins.matrix_kernel._selection.folds import split_rows


@dataclass(frozen=True)
class FieldSamples:
    """Samples in float64 and in a random order, so that the first few are a fair subsample."""

    x: Tensor
    y: Tensor
    #: (n,), positive and with mean 1.
    weights: Tensor
    #: (n,), each sample's row in the caller's data.
    index: Tensor
    #: Masks of shape (folds, n). With no fold, each sample is left out in turn.
    train: Tensor
    test: Tensor

    @classmethod
    def from_rows(cls, x: Tensor, y: Tensor, weights: Tensor, cv: Any, groups: Any, seed: int) -> Self:
        order = permutation(len(x), seed).to(x.device)
        order = order[weights[order] > 0]
        if len(order) < 2:
            raise KernwerkError(f"A field cannot be fitted to {len(order)} sample. Give more rows.")
        pairs = _folds(cv, x, y, groups, seed)
        masks = torch.zeros(2, len(pairs), len(x), dtype=torch.bool, device=x.device)
        for fold, (train, test) in enumerate(pairs):
            masks[0, fold, train] = masks[1, fold, test] = True
        masks = masks[:, :, order]
        masks = masks[:, masks.any(2).all(0)]
        if pairs and not masks.shape[1]:
            raise KernwerkError("No fold has both training and test rows with a positive sample_weight.")
        return cls(x[order], y[order], weights[order] / weights[order].mean(), order, *masks)

    def __len__(self) -> int:
        return len(self.x)

    def head(self, count: int) -> Self:
        """The first `count` samples, and a few more wherever a fold would be left with hardly any."""
        least = max(1, count // (8 * max(1, len(self.test))))
        kept = torch.arange(len(self), device=self.x.device) < count
        for mask in (self.train, self.test):
            kept |= (mask & (mask.cumsum(1) <= least)).any(0)
        columns = (each[kept] for each in (self.x, self.y, self.weights, self.index))
        return type(self)(*columns, self.train[:, kept], self.test[:, kept])  # type: ignore[call-arg]


def _folds(cv: Any, x: Tensor, y: Tensor, groups: Any, seed: int) -> list[tuple[Tensor, Tensor]]:
    # A row that is left out must not leave its duplicate behind. The default folds keep those together.
    if groups is None and cv is None and len(np.unique(torch.cat([x, y], 1).cpu().numpy(), axis=0)) == len(x):
        return []
    return split_rows(cv, x, y, None, groups, seed)
