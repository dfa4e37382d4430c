"""Ridge regression with a free intercept, at every ridge for the price of one decomposition."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Literal, Self

import torch
from torch import Tensor

from kernwerk_plugins.linalg._gram import symmetric_product

# Bounds the float64 copies of a long table.
_CHUNK_ROWS = 8192
# Per row: eight values a decade, from nearly no penalty to nearly full shrinkage.
_EVIDENCE_RIDGES = torch.logspace(-10, 3, 105, dtype=torch.float64)
# Of the largest singular value. Rows that were rounded to float32 give dependent columns a small one.
_MIN_SINGULAR_VALUE = 10 * torch.finfo(torch.float32).eps
# A leverage this close to 1 is 1 but for rounding.
_LEVERAGE_ATOL = 1e-9


def fit_ridge(
    x: Tensor, y: Tensor, alpha: float | Literal["auto"], weights: Tensor | None = None
) -> tuple[Tensor, Tensor, float]:
    """Minimise Σ wᵢ|xᵢW + b − yᵢ|² + α|W|², in float64.

    Args:
        x: (n, d).
        y: (n, outputs).
        alpha: α. At 0, W is the least-squares solution of least norm. "auto" maximises the Gaussian evidence
            (the marginal likelihood), which suits standardised columns.
        weights: (n,), the w. By default all are 1.

    Returns:
        W of shape (d, outputs), b of shape (outputs,), and α.

    Examples:
        >>> x = torch.tensor([[0.0], [1.0], [2.0]])
        >>> [round(part.item(), 3) for part in fit_ridge(x, 5 + 3 * x, alpha=1.0)[:2]]
        [2.0, 6.0]
    """
    y = y.double()
    weights = torch.ones_like(y[:, 0]) if weights is None else weights.to(y)
    if alpha == "auto" and len(x) >= x.shape[1]:  # The ridge is then above 0, so moments are precise enough.
        features = (part.double() for part in x.split(_CHUNK_ROWS))
        chunks = zip(features, y.split(_CHUNK_ROWS), weights.split(_CHUNK_ROWS), strict=True)
        spectrum = RidgeSpectrum.from_chunks(chunks)
    else:
        spectrum = RidgeSpectrum.from_features(x.double(), y, weights)
    if alpha == "auto":
        alpha = _maximise_evidence(spectrum, y, weights)
    return *spectrum.solve(y.new_tensor([alpha])), alpha


@dataclass(frozen=True)
class RidgeMoments:
    """The weighted sums over rows that a ridge regression needs. Those of two sets of rows add and subtract.

    Attributes:
        weight: The sum of the weights.
        feature_sums: (d,), or (components, d).
        target_sums: (outputs,), or (components, outputs).
        squares: (d, d), the products of the features.
        cross: (d, outputs), their products with the targets.
    """

    weight: Tensor
    feature_sums: Tensor
    target_sums: Tensor
    squares: Tensor
    cross: Tensor

    @classmethod
    def from_rows(cls, features: Tensor, y: Tensor, weights: Tensor) -> Self:
        """Sum over rows, whose shapes `RidgeSpectrum` describes. Large means cost precision."""
        weights_of_rows = weights.view(-1, *[1] * (y.ndim - 1))
        weighted = features * weights_of_rows
        left = weighted.flatten(0, -2).T
        squares, cross = symmetric_product(left, features.flatten(0, -2)), left @ y.flatten(0, -2)
        return cls(weights.sum(), weighted.sum(0), (y * weights_of_rows).sum(0), squares, cross)

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(torch.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(torch.sub, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class RidgeSpectrum:
    """The weighted ridge regressions of some targets, for all ridges at once.

    A fit is (basis(x) − centre)·axes·(loadings / (values + ridge)) / variance + mean. The basis is a row's
    features, or its kernel values at the training rows. Make one with a `from_` method.

    Features are (n, d), targets (n, outputs) and weights (n,). In `from_moments`, each row may also be a
    vector, with features (n, components, d) and targets (n, components, outputs). The components then share
    their coefficients, and each has its own intercept.

    Attributes:
        values: (rank,), the eigenvalues of the centred and weighted kernel, over `variance`.
        axes: (width of the basis, rank).
        loadings: (rank, outputs).
        centre: The weighted mean of the basis.
        mean: That of the targets.
        total_weight: The sum of the weights.
        variance: What the kernel is divided by. With `normalize` it is the kernel's variance, so that a ridge
            is a ratio of noise to signal. Otherwise it is 1.
        is_truncated: Whether the values that are 0 but for rounding were dropped, so that a ridge may be 0.
    """

    values: Tensor
    axes: Tensor
    loadings: Tensor
    centre: Tensor
    mean: Tensor
    total_weight: Tensor
    variance: Tensor | float = 1.0
    is_truncated: bool = False

    @classmethod
    def from_gram(
        cls,
        gram: Tensor,
        y: Tensor,
        weights: Tensor,
        normalize: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Decompose the (n, n) Gram matrix of the training rows. `dtype` is that of `centred_eigenpairs`."""
        weights = weights[:, None]
        roots, total = weights.sqrt(), weights.sum()
        values, vectors = centred_eigenpairs(roots * gram * roots.T, roots, dtype)
        axes, centre, mean = roots * vectors, (weights.T @ gram)[0] / total, (weights * y).sum(0) / total
        spectrum = cls(values, axes, axes.T @ (y - mean), centre, mean, total)
        return spectrum._normalize(gram.diagonal().mean()) if normalize else spectrum

    @classmethod
    def from_features(cls, features: Tensor, y: Tensor, weights: Tensor) -> Self:
        """Decompose the features themselves. That is slower than their moments, but allows a ridge of 0."""
        both, total, width = torch.cat([features, y], 1), weights.sum(), features.shape[1]
        means = weights @ both / total
        both = (both - means).mul_(weights[:, None].sqrt())
        if len(both) > 2 * both.shape[1]:  # The triangular factor has the same fit, and far fewer rows.
            both = torch.linalg.qr(both, mode="r").R
        left, singular, right = torch.linalg.svd(both[:, :width], full_matrices=False)
        rank = int((singular > _MIN_SINGULAR_VALUE * singular.max()).sum())
        values = singular[:rank].square()
        loadings = singular[:rank, None] * (left[:, :rank].T @ both[:, width:])
        return cls(values, right[:rank].T, loadings, means[:width], means[width:], total, is_truncated=True)

    @classmethod
    def from_moments(cls, moments: RidgeMoments, projection: Tensor | None = None) -> Self:
        """Decompose the moments of the features, or those of features·`projection`."""
        centre, mean = moments.feature_sums / moments.weight, moments.target_sums / moments.weight
        sums = torch.atleast_2d(moments.feature_sums).T
        squares = moments.squares - sums @ torch.atleast_2d(centre)
        cross = moments.cross - sums @ torch.atleast_2d(mean)
        if projection is None:
            values, axes = torch.linalg.eigh(squares)
        else:
            values, axes = torch.linalg.eigh(projection.T @ squares @ projection)
            axes = projection @ axes
        return cls(values.clamp_min(0), axes, axes.T @ cross, centre, mean, moments.weight)

    @classmethod
    def from_chunks(
        cls,
        chunks: Iterable[tuple[Tensor, Tensor, Tensor]],
        projection: Tensor | None = None,
        normalize: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """As `from_moments`, in one pass over the (features, targets, weights) of a few rows at a time.

        `dtype` is the precision of the moments and their decomposition, which follow the centring.
        """
        chunks = iter(chunks)
        features, y, weights = next(chunks)
        # Moments about a point near the mean do not cancel.
        origin, target_origin = (weights @ each / (weights.sum() + 1e-300) for each in (features, y))

        def sum_rows(features: Tensor, y: Tensor, weights: Tensor) -> RidgeMoments:
            centred = features - origin, y - target_origin, weights
            return RidgeMoments.from_rows(*(each.to(dtype) for each in centred))

        found = cls.from_moments(sum(starmap(sum_rows, chunks), sum_rows(features, y, weights)), projection)
        values, axes, loadings = (each.to(origin) for each in (found.values, found.axes, found.loadings))
        spectrum = cls(
            values,
            axes,
            loadings,
            found.centre + origin,
            found.mean + target_origin,
            found.total_weight.to(origin),
        )
        return spectrum._normalize((origin @ spectrum.axes).square().sum()) if normalize else spectrum

    def _normalize(self, magnitude: Tensor) -> Self:
        """Scale the kernel to variance 1, unless it is constant up to the rounding of its `magnitude`."""
        variance = self.values.sum() / self.total_weight
        varies = variance > 1e3 * torch.finfo(variance.dtype).eps * magnitude
        variance = torch.where(varies, variance, 1 + magnitude)
        return replace(self, values=self.values / variance, variance=variance)

    def inverses(self, ridges: Tensor) -> Tensor:
        """1 / (value + ridge), of shape (rank, ridges)."""
        return 1 / (self.values[:, None] + ridges)

    def coordinates(self, basis: Tensor) -> Tensor:
        """The (n, rank) coordinates of rows along the axes."""
        return (basis - self.centre) @ self.axes / self.variance

    def solve(self, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients on the basis and the intercept, under one ridge or one for each output."""
        coefficients = self.axes @ (self.loadings * self.inverses(ridges)) / self.variance
        return coefficients, self.mean - self.centre @ coefficients

    def residuals(self, basis: Tensor, y: Tensor, ridges: Tensor) -> Tensor:
        """The (n, ridges, outputs) residuals of any rows; for vectors, (n, components, ridges, outputs)."""
        centred, loadings = (basis - self.centre).flatten(0, -2), self._shrink(ridges) / self.variance
        fitted = torch.linalg.multi_dot([centred, self.axes, loadings.flatten(1)])
        return (y - self.mean)[..., None, :] - fitted.view(*y.shape[:-1], *loadings.shape[1:])

    def leave_one_out(
        self, features: Tensor, y: Tensor, weights: Tensor, ridges: Tensor, copies: Tensor | None = None
    ) -> Tensor:
        """Compute the residuals that training rows would have in fits to the features without them.

        Args:
            features: Of some training rows.
            y: Their targets.
            weights: Their weights.
            ridges: (ridges,).
            copies: (n,), the weight of each row and its duplicates, over its own. They are left out together.

        Returns:
            As `residuals`. A vector is left out with all its components.
        """
        weights = weights if copies is None else weights * copies
        residuals, coordinates = self.residuals(features, y, ridges), self.coordinates(features)
        inverses = self.variance * self.inverses(ridges)
        if features.ndim == 3:  # (I − Hᵢᵢ)⁻¹·rᵢ, where Hᵢᵢ is the row's block of the hat matrix.
            identity = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
            hat = torch.stack([(coordinates * own[:, None]) @ inverses for own in coordinates.unbind(1)], 1)
            hat = weights[:, None, None, None] * (hat.permute(0, 3, 1, 2) + identity / self.total_weight)
            return torch.linalg.solve_ex(identity - hat, residuals.transpose(1, 2)).result.transpose(1, 2)

        squares, weights = coordinates.square(), weights[:, None]
        leverages = weights * (1 / self.total_weight + squares @ inverses)
        residuals = residuals / (1 - leverages).clamp_min(1e-12)[..., None]
        if not self.is_truncated:
            return residuals
        # If least squares interpolates a row, its residual and 1 − leverage both have the ridge as a factor.
        # With that cancelled, their ratio holds down to a ridge of 0.
        unshrunk = weights * (1 / self.total_weight + squares @ (1 / self.values[:, None]))
        shrunk = self._shrink(ridges) / self.values[:, None, None]
        limits = torch.tensordot(coordinates, shrunk, 1)
        limits /= (weights * (squares @ (inverses / self.values[:, None])))[..., None]
        return torch.where(unshrunk[..., None] < 1 - _LEVERAGE_ATOL, residuals, limits)

    def leave_one_out_of_gram(
        self, rows: Tensor, weights: Tensor, ridges: Tensor, copies: Tensor | None = None
    ) -> Tensor:
        """As `leave_one_out`, for a spectrum `from_gram`, and for the training rows with these indices."""
        axes, scale = self.axes[rows], ridges / weights[:, None]
        residuals = torch.tensordot(axes, self._shrink(ridges), 1) * scale[..., None]
        one_minus_leverage = axes.square() @ self.inverses(ridges) * scale
        if copies is not None:
            one_minus_leverage = one_minus_leverage - (copies[:, None] - 1) * (1 - one_minus_leverage)
        return residuals / one_minus_leverage.clamp_min(1e-12)[..., None]

    def _shrink(self, ridges: Tensor) -> Tensor:
        """loadings / (values + ridge), of shape (rank, ridges, outputs)."""
        return self.inverses(ridges)[:, :, None] * self.loadings[:, None]


def centred_eigenpairs(
    gram: Tensor, roots: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Decompose a Gram matrix in the space that a free intercept leaves.

    Args:
        gram: (n, n), with its rows and columns multiplied by `roots`.
        roots: (n, 1), the square roots of the rows' weights.
        dtype: The precision of the decomposition, which follows the centring. By default that of `gram`.

    Returns:
        The (n − 1,) eigenvalues in ascending order, and the (n, n − 1) eigenvectors, orthogonal to `roots`.
    """
    # The intercept's direction gets the eigenvalue −1, so that it comes first.
    values, vectors = torch.linalg.eigh(centre_gram(gram, roots / roots.norm(), -1).to(dtype))
    return values[1:].clamp_min(0).to(gram), vectors[:, 1:].to(gram)


def centre_gram(gram: Tensor, unit: Tensor, eigenvalue: float) -> Tensor:
    """Project the (n, 1) `unit` vector out of an (n, n) Gram matrix, and give it this eigenvalue."""
    image = gram @ unit
    half = image - unit * ((unit.T @ image + eigenvalue) / 2)
    return torch.addmm(gram, torch.cat([half, unit], 1), torch.cat([unit, half], 1).T, alpha=-1)


def _maximise_evidence(spectrum: RidgeSpectrum, y: Tensor, weights: Tensor) -> float:
    """The likeliest ridge of a regression on features, with each output's noise at its likeliest."""
    ridges = len(y) * _EVIDENCE_RIDGES.to(y)
    explained = spectrum.inverses(ridges).T @ spectrum.loadings.square()
    unexplained = (weights @ (y - spectrum.mean).square() - explained).clamp_min(1e-300)
    complexity = (spectrum.values / ridges[:, None]).log1p().sum(1)
    negative_log_evidence = (len(y) - 1) * unexplained.log().mean(1) + complexity
    return ridges[negative_log_evidence.argmin()].item()
