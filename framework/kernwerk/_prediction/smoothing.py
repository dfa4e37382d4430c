"""Kernel ridge fits of what varies among held-out rows, kept only as far as cross-validation supports."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kernwerk._data.pilot import label_sums
from kernwerk._prediction.centroids import MIN_STORED_ROWS, centroids
from kernwerk.utils import permutation

_FOLDS = 5
# Ridge penalties, for features whose variances sum to about 1.
_PENALTIES = torch.logspace(-1, 3, 9, dtype=torch.float64)
_FIXED_PENALTY = torch.tensor([2.0], dtype=torch.float64)
# A fit counts from the first of these t-statistics of its held-out gain, and in full from the second.
_EVIDENCE = (0.5, 1.5)
# Among a few groups' offsets, some fit always seems to gain. Residuals must be worth more rows than this.
_LEAST_FREEDOM = 10
# These four and the formulas of the features are part of the checkpoint format.
_OWN_COSINES, _COLUMN_COSINES, _MAX_COSINES, _MAX_SHOWN = 6, 16, 192, 4
_MAX_KNOTS, _MAX_CENTRES = 32, 48


@dataclass(frozen=True)
class Folds:
    """Whole groups, or else single rows, dealt into folds."""

    #: (n,): each row's group, from 0 up.
    groups: Tensor
    #: (folds, n), true where the fold holds the row out.
    held: Tensor
    #: (outputs,): how many independent rows the residuals are worth, for estimating their variance.
    freedom: Tensor

    @classmethod
    def deal(cls, residuals: Tensor, groups: Tensor | None) -> Self:
        own = torch.arange(len(residuals)) if groups is None else groups.unique(return_inverse=True)[1]
        dealt = permutation(int(own.max()) + 1) % _FOLDS
        return cls(own, dealt[own] == torch.arange(_FOLDS)[:, None], degrees_of_freedom(residuals, own))

    @property
    def has_groups(self) -> bool:
        return int(self.groups.max()) + 1 < len(self.groups)

    def evidence_weights(self, gains: Tensor, known: Tensor) -> Tensor:
        """(k,) weights from 0 to 1, by how surely the (n, k) held-out gains have a positive mean."""
        gains, present = gains * known, known.double()
        centred = (gains - gains.sum(0) / present.sum(0).clamp_min(1)) * present
        units = (label_sums(present, self.groups) > 0).sum(0)
        variance = label_sums(centred, self.groups).square().sum(0) * units / (units - 1)
        statistic = gains.sum(0) / variance.maximum(centred.square().sum(0)).sqrt()
        effective_rows = present.sum(0).minimum(self.freedom.median())
        statistic = statistic * (1 - _LEAST_FREEDOM / effective_rows).clamp_min(0)
        return ((statistic.nan_to_num(0, 0) - _EVIDENCE[0]) / (_EVIDENCE[1] - _EVIDENCE[0])).clamp(0, 1)


def degrees_of_freedom(errors: Tensor, groups: Tensor) -> Tensor:
    """(outputs,): Satterthwaite's, for the part of the errors' variance that whole groups share."""
    counts = label_sums((~errors.isnan()).double(), groups)
    pairs = (counts * (counts - 1)).sum(0)

    def within_groups(values: Tensor) -> Tensor:
        products = label_sums(values.nan_to_num(), groups).square().sum(0) - values.square().nansum(0)
        return (products / pairs / values.square().nanmean(0)).nan_to_num(0, 0, 0).clamp(0, 1)

    # Groups may share an offset, or a noise level.
    shared = within_groups(errors).square().maximum(within_groups(errors.abs() - errors.abs().nanmean(0)))
    return (counts.sum(0).square() / (shared * pairs)).clamp(2, 1e9)


@dataclass(frozen=True)
class RowFeatures:
    """Bounded features of rows."""

    #: (n, outputs): each prediction's normal score.
    scores: Tensor
    #: (outputs, n, cosines), of each output's own prediction.
    own: Tensor
    #: (n, features), of the inputs.
    shared: Tensor


@dataclass(frozen=True)
class FeatureBasis:
    """Cosines of each column and prediction, for additive effects, and a Gaussian kernel for the others."""

    #: (outputs, knots): the means of equally many predictions in ascending order.
    knots: Tensor
    #: The outputs whose predictions also count as columns.
    shown: Tensor
    #: (centres, columns) centroids, and what turns their kernel values into Nyström features.
    centres: Tensor
    projection: Tensor
    squared_bandwidth: float

    @classmethod
    def fit(cls, predictions: Tensor, coordinates: Tensor) -> Self:
        """Predictions may be NaN."""
        counts = (~predictions.isnan()).sum(0)
        knots = max(min(_MAX_KNOTS, int(counts.median()) // MIN_STORED_ROWS), 2)
        ordered = predictions.sort(0).values.nan_to_num()
        totals = torch.cat([ordered[:1] * 0, ordered.cumsum(0)])
        edges = torch.arange(knots + 1)[:, None] * counts // knots
        means = totals.gather(0, edges).diff(dim=0) / edges.diff(dim=0)
        means = (
            means.where(counts >= knots * MIN_STORED_ROWS, totals[-1] / counts)
            .cummax(0)
            .values.T.contiguous()
        )
        shown = (counts == len(predictions)).nonzero()[:_MAX_SHOWN, 0]
        columns = torch.cat([coordinates, _normal_scores(predictions, means)[:, shown]], 1)
        squared, centres = 1.0, columns[:0]
        if columns.numel():
            squared = 2 * columns.var(0, correction=0).sum().item() or 1.0
            centres = centroids(columns, _MAX_CENTRES, 2 * MIN_STORED_ROWS)
        values, vectors = torch.linalg.eigh(_gaussian(centres, centres, squared))
        return cls(means, shown, centres, vectors * torch.where(values > 1e-6, values.rsqrt(), 0), squared)

    def __call__(self, predictions: Tensor, coordinates: Tensor) -> RowFeatures:
        scores = _normal_scores(predictions, self.knots)
        columns = torch.cat([coordinates, scores[:, self.shown]], 1)
        width = max(columns.shape[1], 1)
        cosines = _cosines(torch.special.ndtr(columns), min(max(_MAX_COSINES // width, 1), _COLUMN_COSINES))
        kernel = _gaussian(columns, self.centres, self.squared_bandwidth) @ self.projection
        own = _cosines(scores.T / 5 + 0.5, _OWN_COSINES, 2)
        return RowFeatures(scores, own, torch.cat([cosines.flatten(1) / width**0.5, kernel], 1))


def fit_by_prediction(features: RowFeatures, values: Tensor, folds: Folds) -> tuple[Tensor, Tensor]:
    """The first step of `fit_surface`, and the first of its coefficients."""
    coefficients, fits = fit_ridge(features.own, values.T[..., None], folds)
    return coefficients[..., 0].T, fits[..., 0].T


def fit_surface(
    features: RowFeatures, values: Tensor, folds: Folds, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit (n, outputs) values with NaN: first by each output's prediction, and then the rest by the inputs.

    Returns the coefficients for `evaluate_surface`, and each row's fit by the other folds, less the values'
    mean. `weights` are those of `fit_ridge`, for the second step.
    """
    own, first = fit_by_prediction(features, values, folds)
    shared, second = fit_ridge(features.shared[None], (values - first)[None], folds, weights)
    return torch.cat([own, shared[0]]), first + second[0]


def evaluate_surface(features: RowFeatures, coefficients: Tensor) -> Tensor:
    """The (n, outputs) values of a fit from `fit_surface`."""
    own, shared = coefficients[: _OWN_COSINES + 1], coefficients[_OWN_COSINES + 1 :]
    return (features.own * own[1:].T[:, None]).sum(2).T + own[0] + features.shared @ shared[1:] + shared[0]


def fit_ridge(
    features: Tensor, values: Tensor, folds: Folds, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Regress (batch, n, k) values, less their means, on (batch, n, f) features. NaN counts as the mean.

    The folds choose the penalty and how much the fit counts. With (k,) `weights`, the penalty is fixed and
    the fit counts that much.
    Returns the (batch, 1 + f, k) intercepts and slopes, and the (batch, n, k) fits by the other folds.
    """
    penalties = _PENALTIES if weights is None else _FIXED_PENALTY
    known, mean = ~values.isnan(), features.mean(1, keepdim=True)
    used = known.any(2, keepdim=True).double()
    x, y = (features - mean) * used, (values - values.nanmean(1, keepdim=True)).nan_to_num()
    both = torch.cat([used, x], 2)
    moments = [(both[:, held].mT @ both[:, held], both[:, held].mT @ y[:, held]) for held in folds.held]
    gram, cross = (torch.stack(each).sum(0) for each in zip(*moments, strict=True))
    fits, errors = y.new_zeros(len(penalties), *y.shape), y.clone()
    for held, (own_gram, own_cross) in zip(folds.held, moments, strict=True):
        # By the other folds' means: with those of all rows, a fold would be minus the sum of the others.
        x_mean, y_mean, slopes = _solve_ridge(gram - own_gram, cross - own_cross, penalties)
        fits[:, :, held], errors[:, held] = (x[:, held] - x_mean) @ slopes, y[:, held] - y_mean
    best = (fits * (2 * errors - fits) * known).sum(2, keepdim=True).argmax(0, keepdim=True)
    x_mean, _, slopes = _solve_ridge(gram, cross, penalties)
    fit, slopes = (each.take_along_dim(best, 0)[0] for each in (fits, slopes))
    gains, known = (each.transpose(0, 1).flatten(1) for each in (fit * (2 * errors - fit), known))
    if weights is None:
        weights = folds.evidence_weights(gains, known).reshape(len(y), 1, -1)
    return weights * torch.cat([-(mean + x_mean) @ slopes, slopes], 1), weights * fit


def _solve_ridge(gram: Tensor, cross: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two means and the (penalties, batch, f, k) slopes, from moments whose first feature is 1."""
    count, sums = gram[:, :1, :1].clamp_min(1), gram[:, 1:, :1]
    x_mean, y_mean = sums.mT / count, cross[:, :1] / count
    values, vectors = torch.linalg.eigh(gram[:, 1:, 1:] - sums @ x_mean)
    rotated = vectors.mT @ (cross[:, 1:] - sums @ y_mean)
    return x_mean, y_mean, vectors @ (rotated / (values[..., None] + penalties[:, None, None, None]))


def interpolate(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Piecewise linear along the last axis, and constant beyond the ends. `known_x` ascends."""
    last, known_y = known_x.shape[-1] - 1, known_y.expand_as(known_x)
    right = torch.searchsorted(known_x.contiguous(), x.contiguous()).clamp_max(last)
    left = (right - 1).clamp_min(0)
    low, high = known_x.gather(-1, left), known_x.gather(-1, right)
    share = ((x - low) / (high - low)).nan_to_num(0).clamp(0, 1)
    return known_y.gather(-1, left).lerp(known_y.gather(-1, right), share)


def _normal_scores(predictions: Tensor, knots: Tensor) -> Tensor:
    count = knots.shape[1]
    scores = torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    return interpolate(predictions.T, knots, scores).T.where(~predictions.isnan(), 0)


def _cosines(shares: Tensor, count: int, decay: int = 1) -> Tensor:
    orders = torch.arange(1, count + 1)
    return (math.pi * shares[..., None] * orders).cos() / orders**decay


def _gaussian(x: Tensor, z: Tensor, squared_bandwidth: float) -> Tensor:
    squares = x.square().sum(1, keepdim=True) + z.square().sum(1) - 2 * x @ z.T
    return (-squares.clamp_min(0) / squared_bandwidth).exp()
