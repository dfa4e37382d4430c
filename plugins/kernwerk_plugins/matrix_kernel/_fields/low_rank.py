"""The low-rank route: Nyström features on landmarks, and ridge regression on their moments."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernwerk_plugins.linalg import tile_side
from kernwerk_plugins.matrix_kernel._fields.mixture import Mixture

# Landmarks are chosen among this many values, or four for each feature. That bounds the cost on large data.
_CANDIDATES = 8192
# Below the first, a Cholesky factor is rounding. Above the second, it would save little.
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-11, 1e-3


def choose_tolerance(ridge: float, rows: int) -> float:
    """A diagonal residual at which what a factor misses is small beside the ridge."""
    return min(max(ridge * min(0.01, 10 / rows), _MIN_TOLERANCE), _MAX_TOLERANCE)


def candidate_rows(rank: int, outputs: int) -> int:
    return max(_CANDIDATES, 4 * rank) // outputs + 1


class LandmarkFeatures:
    """φ with K(x, z) ≈ φ(x)·φ(z)ᵀ. A landmark is one output of one sample. Fits stay in K's space."""

    def __init__(self, kernel: Mixture, x: Tensor, tolerance: float, rank: int) -> None:
        candidates = x[: candidate_rows(rank, kernel.outputs)]
        factor, self.missed = kernel.cholesky(candidates, torch.ones_like(candidates[:, 0]), tolerance, rank)
        self.kernel, self.rank, self._x = kernel, len(factor.pivots), x
        self.landmarks, self._outputs = x[factor.pivots // kernel.outputs], factor.pivots % kernel.outputs
        self._upper = factor.rows[:, factor.pivots]
        self._known = self._by_sample(factor.rows, len(x)) if len(candidates) == len(x) else None

    def in_chunks(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield some of these row numbers at a time, and their (rows, outputs, rank) features."""
        for chunk in rows.split(max(1, 4 * tile_side(rows.device) // self.kernel.outputs)):
            if self._known is not None:
                yield chunk, self._known[chunk]
            else:
                gram = self.kernel.rows(self.landmarks, self._outputs, self._x[chunk])
                features = torch.linalg.solve_triangular(self._upper.T, gram, upper=False)
                yield chunk, self._by_sample(features, len(chunk))

    def coefficients(self, loadings: Tensor) -> Tensor:
        """The (rank, outputs) coefficients on the landmarks of the function φ·loadings."""
        values = torch.linalg.solve_triangular(self._upper, loadings[:, None], upper=True)
        return values * torch.nn.functional.one_hot(self._outputs, self.kernel.outputs)

    def _by_sample(self, features: Tensor, rows: int) -> Tensor:
        return features.T.contiguous().view(rows, self.kernel.outputs, self.rank)
