"""Kernel ridge regression with an intercept, at every ridge for the price of one eigendecomposition."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._row_weights import RowWeights

# Bounds the features that are held at a time.
_CHUNK_ROWS = 4096


def centred_eigenpairs(gram: Tensor, roots: Tensor) -> tuple[Tensor, Tensor]:
    """Of a (rows, rows) matrix, in the space orthogonal to `roots`, which the intercept takes."""
    unit = roots / roots.norm()
    image = gram @ unit
    # The last term gives the intercept's direction the eigenvalue −1, so that it comes first.
    half = image - unit * ((unit.T @ image - 1) / 2)
    values, vectors = torch.linalg.eigh(gram - half @ unit.T - unit @ half.T)
    return values[1:].clamp_min(0), vectors[:, 1:]


def left_out(residuals: Tensor, slack: Tensor, copies: Tensor) -> Tensor:
    """The residuals of fits without a row and its `copies`. `slack` is one minus the row's leverage."""
    return residuals / (slack - (copies - 1) * (1 - slack)).clamp_min(1e-12)


@dataclass(frozen=True)
class RidgeSpectrum:
    """The fit (basis(x) − centre)·axes·(loadings / (values + ridge)) + mean.

    The basis is the kernel at the training rows, or at landmarks. It is scaled to a variance of 1, so that
    the ridge is the ratio of noise to signal.
    """

    values: Tensor
    axes: Tensor
    loadings: Tensor
    centre: Tensor
    mean: Tensor
    total_weight: Tensor
    #: The kernel's variance before it was scaled. For features it is 1, as their axes hold the scale.
    variance: Tensor | float

    @classmethod
    def of_gram(cls, gram: Tensor, y: Tensor, weights: RowWeights) -> "RidgeSpectrum":
        roots, total = weights.roots, weights.values.sum()
        values, vectors = centred_eigenpairs(roots * gram * roots.T, roots)
        variance = _usable(values.sum() / total, gram.diagonal().mean())
        axes, mean = roots * vectors, weights.mean(y)
        centre = (weights.values.T @ gram)[0] / total
        return cls(values / variance, axes, axes.T @ (y - mean), centre, mean, total, variance)

    @classmethod
    def of_features(
        cls,
        basis: Callable[[Tensor], Tensor],
        projection: Tensor,
        rows: Tensor,
        y: Tensor,
        weights: RowWeights,
    ) -> "RidgeSpectrum":
        """On the features basis(rows)·projection, in one pass. Only their moments are projected."""
        mean, total = weights.mean(y), weights.values.sum()
        first = basis(rows[:_CHUNK_ROWS]).mean(0)  # Moments about a near mean do not cancel.
        products = y.new_zeros(len(first), len(first) + y.shape[1] + 1)
        parts = (each.split(_CHUNK_ROWS) for each in (rows, y - mean, weights.values))
        for part, targets, weight in zip(*parts, strict=True):
            block = basis(part) - first
            products.addmm_((block * weight).T, torch.cat([block, targets, torch.ones_like(weight)], 1))
        squares, cross, sums = products.split([len(first), y.shape[1], 1], 1)
        values, axes = torch.linalg.eigh(projection.T @ (squares - sums @ sums.T / total) @ projection)
        variance = _usable(values.sum() / total, (first @ projection).square().sum())
        axes = projection @ axes / variance.sqrt()
        centre = first + sums[:, 0] / total
        return cls(values.clamp_min(0) / variance, axes, axes.T @ cross, centre, mean, total, 1.0)

    def inverses(self, ridges: Tensor) -> Tensor:
        """(eigenvalues, ridges)"""
        return 1 / (self.values[:, None] + ridges)

    def _at_each(self, coordinates: Tensor, ridges: Tensor) -> Tensor:
        fits = self.inverses(ridges)[:, :, None] * self.loadings[:, None]
        return (coordinates @ fits.flatten(1)).unflatten(1, fits.shape[1:])

    def _coordinates(self, basis: Tensor) -> Tensor:
        return (basis - self.centre) @ self.axes / self.variance

    def residuals(self, basis: Tensor, y: Tensor, ridges: Tensor) -> Tensor:
        """(rows, ridges, outputs), of any rows."""
        return (y - self.mean)[:, None] - self._at_each(self._coordinates(basis), ridges)

    def own_residuals(self, places: Tensor, weights: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """Of training rows of a Gram matrix, and one minus their leverages, without cancelling."""
        axes, scale = self.axes[places], ridges / weights
        return self._at_each(axes, ridges) * scale[..., None], axes.square() @ self.inverses(ridges) * scale

    def slack(self, basis: Tensor, weights: Tensor, ridges: Tensor) -> Tensor:
        """(rows, ridges): one minus the leverage of training rows, from their basis at landmarks."""
        spread = self._coordinates(basis).square() @ self.inverses(ridges)
        return 1 - weights * (1 / self.total_weight + spread)

    def solution(self, ridges: Tensor, to_axes: Tensor, from_axes: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients on the basis and the intercept, with a ridge for each axis of the outputs."""
        coefficients = self.axes @ (self.loadings @ to_axes * self.inverses(ridges)) @ from_axes
        coefficients = coefficients / self.variance
        return coefficients, self.mean - self.centre @ coefficients


def _usable(variance: Tensor, magnitude: Tensor) -> Tensor:
    """A kernel that is constant up to rounding must not be scaled up."""
    return torch.where(variance > 1e3 * torch.finfo(variance.dtype).eps * magnitude, variance, 1 + magnitude)
