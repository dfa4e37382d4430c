"""The low-rank route: Nyström features on landmarks, and ridge regression on their moments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kernwerk_plugins.linalg import tile_side
from kernwerk_plugins.matrix_kernel._fields.mixture import Mixture

# Landmarks are chosen among this many values, or four for each feature. That bounds the cost on large data.
_CANDIDATES = 8192
# Below the first, a Cholesky factor is rounding. Above the second, it would save little.
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-11, 1e-3


def tolerance_for(ridge: float, rows: int) -> float:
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


@dataclass(frozen=True)
class LandmarkMoments:
    """Weighted sums over samples, of the features with the targets as one more."""

    weight: Tensor
    #: (outputs, rank + 1).
    sums: Tensor
    #: (rank + 1, rank + 1).
    products: Tensor

    @classmethod
    def of(cls, features: Tensor, y: Tensor, weights: Tensor) -> Self:
        both = torch.cat([features, y[:, :, None]], 2)
        weighted = both * weights[:, None, None]
        return cls(weights.sum(), weighted.sum(0), weighted.flatten(0, 1).T @ both.flatten(0, 1))

    def plus(self, other: Self, sign: int = 1) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(own.add(theirs, alpha=sign) for own, theirs in pairs))


class RidgePath:
    """Ridge regression with a free intercept, for several ridges from one eigendecomposition."""

    def __init__(self, moments: LandmarkMoments, ridges: Tensor) -> None:
        means, self._weight = moments.sums / moments.weight, moments.weight
        self._feature_means, self._target_means = means[:, :-1], means[:, -1]
        centred = moments.products - moments.sums.T @ means
        values, self._axes = torch.linalg.eigh(centred[:-1, :-1])
        self._gains = 1 / (values.clamp_min(0)[:, None] + ridges)
        #: (rank, ridges).
        self.loadings = self._axes @ (self._gains * (centred[-1, :-1] @ self._axes)[:, None])
        #: (outputs, ridges).
        self.intercepts = self._target_means[:, None] - self._feature_means @ self.loadings

    def residuals(self, features: Tensor, y: Tensor) -> Tensor:
        """(rows, outputs, ridges)."""
        return y[:, :, None] - features @ self.loadings - self.intercepts

    def left_out_residuals(self, features: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """The residuals of training samples, were each left out with all its outputs: (I − Hᵢᵢ)⁻¹·rᵢ."""
        rotated = (features - self._feature_means) @ self._axes
        outputs = y.shape[1]
        identity = torch.eye(outputs, dtype=y.dtype, device=y.device)
        hat = torch.stack([(rotated * rotated[:, [o]]) @ self._gains for o in range(outputs)], 1)
        hat = weights[:, None, None, None] * (hat.permute(0, 3, 1, 2) + identity / self._weight)
        fitted = self.residuals(features, y).transpose(1, 2)[..., None]
        return torch.linalg.solve_ex(identity - hat, fitted).result[..., 0].transpose(1, 2)
