"""Nyström features for the test. Rows are chosen by value: shared positions would look dependent."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.nystrom import BoundKernel, nystrom_features, seeded_permutation

# Bounds the memory of the features that are computed at a time.
_CHUNK = 2048
# This rank is enough for a Gaussian kernel on one column.
_TRIED_RANK = 64
# A share of a kernel's variance that float32 cannot tell from none.
_ROUNDING = 1e-7


class Features:
    """One side's features, which iterate in chunks of rows. Landmarks are tried in the given `order`."""

    def __init__(self, bound: BoundKernel, rank: int, order: Tensor | None = None) -> None:
        self.bound = bound
        self._of_points = nystrom_features(
            bound, rank, order_by_value(bound.rows) if order is None else order
        )
        self._kept: list[Tensor] = []

    def __call__(self, rows: Tensor) -> Tensor:
        return self._of_points(self.bound.points(rows))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._kept or map(self, self.bound.rows.split(_CHUNK)))

    def keep(self) -> list[Tensor]:
        self._kept = [*self]
        return self._kept


def order_by_value(rows: Tensor) -> Tensor:
    """A random order of the rows, which does not depend on the order that they came in."""
    direction = _direction(rows.shape[1]).to(rows.device)
    values = torch.cat([chunk.double() @ direction for chunk in rows.split(max(2**20 // rows.shape[1], 1))])
    # NumPy sorts ten times as fast.
    return torch.from_numpy(values.cpu().numpy().argsort()).to(rows.device)[seeded_permutation(rows)]


def _direction(width: int) -> Tensor:
    return torch.randn(width, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).double()


def exact_features(bound_kernels: Sequence[BoundKernel]) -> list[Features] | None:
    """Features that reproduce both kernels up to rounding, or None if a low rank is not enough."""
    m = len(bound_kernels[0].rows)
    if m < 4 * _TRIED_RANK:
        return None
    found = []
    for bound in bound_kernels:
        found.append(Features(bound, _TRIED_RANK))
        missed = sum(
            (bound.diagonal(bound.points(rows)) - torch.linalg.vecdot(chunk, chunk)).abs().sum().item()
            for rows, chunk in zip(bound.rows.split(_CHUNK), found[-1].keep(), strict=True)
        )
        if not missed <= _ROUNDING * m * bound.variance:
            return None
    return found
