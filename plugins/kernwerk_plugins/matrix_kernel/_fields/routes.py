"""Ridge regression of a field under one kernel.

The low-rank route has Nyström features on landmarks, and also gives the held-out error at every ridge. The
exact route runs conjugate gradients on the kernel's products, in memory linear in the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError, centroids
from kernwerk.utils import permutation, warn
from kernwerk_plugins.linalg import RidgeMoments, RidgeSpectrum, conjugate_gradients, tile_side
from kernwerk_plugins.matrix_kernel._fields.kernels import Mixture
from kernwerk_plugins.matrix_kernel._selection import split_rows

# Landmarks are chosen among this many values, or four for each feature. That bounds the cost on large data.
_CANDIDATES = 8192
# Below the first, a Cholesky factor is rounding. Above the second, it would save little.
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-11, 1e-3

# The held-out error hardly changes beyond this many values.
_MAX_SCORED = 20_000
# The features are found again if the best ridge asks for a tolerance this many times as small.
_TOLERANCE_MARGIN = 10
# Features that are too coarse can ask for any small ridge, so the tolerance falls by this factor at most.
_MAX_TIGHTENING = 1e-3

# On tracks, neighbours lie at most this share as far apart as they would if each column were shuffled. Their
# squared cosine with the flow exceeds that of chance by so much, and by so many standard errors.
_MAX_NEARNESS, _MIN_ALIGNMENT, _MIN_Z = 0.7, 0.08, 4.0
# So many rows are probed, each with so many neighbours. Tracks are cut into so many patches.
_PROBED_ROWS, _NEIGHBOURS, _PATCHES = 1024, 3, 16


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


def patches_of_tracks(x: Tensor, y: Tensor) -> np.ndarray | None:
    """Each row's patch of space, to pass as its group, if the rows lie on tracks that follow the flow.

    Shuffled rows cannot be traced back to their tracks, but a patch takes a row's neighbours out with it.
    """
    if x.shape != y.shape or x.shape[1] < 2 or len(x) < 4 * _PATCHES:
        return None
    from scipy.spatial import KDTree

    x, y, probes = x.cpu(), y.cpu(), permutation(len(x))[:_PROBED_ROWS]
    shuffled = np.random.default_rng(0).permuted(x.numpy(), axis=0)
    distances, nearest = KDTree(x.numpy()).query(x[probes].numpy(), range(2, 2 + _NEIGHBOURS))
    by_chance = KDTree(shuffled).query(shuffled[probes], [2])[0]
    steps = x[nearest] - x[probes, None]
    alignments = torch.cosine_similarity(steps, y[probes, None], 2, 1e-300).square().mean(1) - 1 / x.shape[1]
    least = max(_MIN_ALIGNMENT, _MIN_Z * alignments.std().item() / len(probes) ** 0.5)
    if alignments.mean() < least or np.median(distances[:, 0]) >= _MAX_NEARNESS * np.median(by_chance):
        return None
    warn("The rows seem to lie on tracks, so whole patches of space are held out. cv=5 shuffles the rows.")
    patches = KDTree(centroids(x, _PATCHES, 1).numpy()).query(x.numpy())[1]
    return permutation(_PATCHES).numpy()[patches]


def _folds(cv: Any, x: Tensor, y: Tensor, groups: Any, seed: int) -> list[tuple[Tensor, Tensor]]:
    # A row that is left out must not leave its duplicate behind. The default folds keep those together.
    if groups is None and cv is None and len(np.unique(torch.cat([x, y], 1).cpu().numpy(), axis=0)) == len(x):
        return []
    return split_rows(cv, x, y, None, groups, seed)


# The low-rank route.


@dataclass(frozen=True)
class HeldOutFit:
    """A low-rank fit to all the samples, under the ridge with the least held-out error."""

    kernel: Mixture
    #: The mean squared error under each ridge, and the position of the chosen one.
    errors: list[float]
    best: int
    #: Positions among the samples, and their (rows, outputs) held-out residuals.
    rows: Tensor
    residuals: Tensor
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor

    @property
    def error(self) -> float:
        return self.errors[self.best]


def validate_kernel(
    kernel: Mixture, data: FieldSamples, ridges: Tensor, rank: int, guess: float
) -> HeldOutFit:
    """Choose among `ridges`, with features only as fine as the best needs. `guess` is a likely ridge."""
    tolerance = choose_tolerance(guess, len(data))
    while True:
        features = LandmarkFeatures(kernel, data.x, tolerance, rank)
        found = _validate_features(features, data, ridges)
        needed = choose_tolerance(ridges[found.best].item(), len(data))
        if needed * _TOLERANCE_MARGIN >= tolerance or features.rank >= min(rank, data.y.numel()):
            return found
        tolerance = max(needed, tolerance * _MAX_TIGHTENING)


def _validate_features(features: LandmarkFeatures, data: FieldSamples, ridges: Tensor) -> HeldOutFit:
    # Each sample is a vector whose components share one set of loadings, so the regression has one output.
    mean = data.weights @ data.y / data.weights.sum()
    y, everything = (data.y - mean)[:, :, None], torch.arange(len(data), device=data.x.device)
    total, excluded = _sum_moments(features, y, data, everything)
    whole, scored = RidgeSpectrum.from_moments(total), _MAX_SCORED // (y.shape[1] * max(1, len(excluded))) + 1
    parts = []
    if not excluded:
        for rows, values in features.in_chunks(everything[:scored]):
            parts.append((rows, whole.leave_one_out(values, y[rows], data.weights[rows], ridges)[..., 0]))
    for moments, test in zip(excluded, data.test, strict=True):
        fold = RidgeSpectrum.from_moments(total - moments)
        for rows, values in features.in_chunks(everything[test][:scored]):
            parts.append((rows, fold.residuals(values, y[rows], ridges)[..., 0]))
    rows, residuals = (torch.cat(each) for each in zip(*parts, strict=True))
    errors = data.weights[rows] @ residuals.square().mean(1) / data.weights[rows].sum()
    errors = errors.nan_to_num(math.inf, math.inf)
    # A ridge far below what the features miss does nothing here, and would overfit on the exact route.
    unresolved = (ridges < features.missed / _TOLERANCE_MARGIN) & (ridges < ridges.max())
    best = int(errors.masked_fill(unresolved, math.inf).argmin())
    loadings, intercept = whole.solve(ridges[best, None])
    solution = features.coefficients(loadings[:, 0]), intercept[:, 0] + mean
    held_out = rows, residuals[:, :, best].clone()
    return HeldOutFit(features.kernel, errors.tolist(), best, *held_out, features.landmarks, *solution)


def _sum_moments(
    features: LandmarkFeatures, y: Tensor, data: FieldSamples, everything: Tensor
) -> tuple[RidgeMoments, list[RidgeMoments]]:
    """In one pass, the moments of all samples, and of those that each fold does not train on."""
    sums: list[RidgeMoments] = []
    for rows, values in features.in_chunks(everything):
        subsets, targets, weights = [slice(None), *~data.train[:, rows]], y[rows], data.weights[rows]
        new = [RidgeMoments.from_rows(values[each], targets[each], weights[each]) for each in subsets]
        sums = [old + more for old, more in zip(sums, new, strict=True)] if sums else new
    return sums[0], sums[1:]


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


def choose_tolerance(ridge: float, rows: int) -> float:
    """A diagonal residual at which what a factor misses is small beside the ridge."""
    return min(max(ridge * min(0.01, 10 / rows), _MIN_TOLERANCE), _MAX_TOLERANCE)


def candidate_rows(rank: int, outputs: int) -> int:
    return max(_CANDIDATES, 4 * rank) // outputs + 1


# The exact route.


def solve_exact(
    kernel: Mixture, data: FieldSamples, ridge: float, rank: int, tol: float, steps: int
) -> tuple[Tensor, Tensor, bool]:
    """Minimise Σ wᵢ|f(xᵢ) + b − yᵢ|² + ridge·|f|², with a preconditioner of at most this `rank`.

    With S = √W, and P the projection that removes what an intercept can fit, C = SZ for the solution Z of
    (PSKSP + ridge·I)·Z = PSY. Returns C, b, and whether the relative residual fell below `tol`.
    """
    x, roots = data.x, data.weights.sqrt()[:, None]
    unit = roots / torch.linalg.vector_norm(roots)

    def project(values: Tensor) -> Tensor:
        return values - unit * (unit.T @ values)

    def operator(values: Tensor) -> Tensor:
        return project(roots * kernel.product(x, x, roots * project(values))) + ridge * values

    factor, missed = kernel.cholesky(x, roots[:, 0], choose_tolerance(ridge, len(x)), rank)
    columns = project(factor.rows.T.reshape(len(x), -1)).view(data.y.numel(), len(factor.rows))
    del factor
    right = project(roots * data.y)
    enough = tol * torch.linalg.vector_norm(right)
    solution, converged = conjugate_gradients(
        operator,
        right,
        torch.zeros_like(right),
        lambda _, residual: bool(torch.linalg.vector_norm(residual) <= enough),
        steps,
        _preconditioner(columns, ridge + missed),
    )
    coefficients = roots * project(solution)
    intercept = data.weights @ (data.y - kernel.product(x, x, coefficients)) / data.weights.sum()
    return coefficients, intercept, converged


def _preconditioner(columns: Tensor, shift: float) -> Callable[[Tensor], Tensor]:
    """A multiple of (FFᵀ + shift·I)⁻¹. Woodbury's formula would lose its digits under a small shift."""
    identity = torch.eye(columns.shape[1], dtype=columns.dtype, device=columns.device)
    basis = torch.linalg.qr(torch.cat([columns, shift**0.5 * identity])).Q[: len(columns)]
    return lambda residual: residual - (basis @ (residual.flatten() @ basis)).view_as(residual)
