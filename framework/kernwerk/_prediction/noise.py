"""How the residuals' scale, location, shape and correlation change from row to row.

`Noise` and `Copula` hold the results. Each part is a ridge fit on the features of a `FeatureBasis`, which is
kept only as far as cross-validation on the `Folds` supports it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kernwerk._data.pilot import label_sums
from kernwerk._prediction.centroids import MIN_STORED_ROWS, centroids
from kernwerk.utils import permutation

#: The normal scores of the levels at which quantiles are stored. Part of the checkpoint format.
GRID = torch.linspace(-4, 4, 65, dtype=torch.float64)
# Likewise, the normal scores of the predictions for which they are stored.
_ANCHORS = torch.linspace(-2, 2, 9, dtype=torch.float64)
# On the predictions' normal scores. The first weights all rows alike.
_BANDWIDTHS = (torch.inf, 1.0, 0.5, 0.25)
# The weight of the most distant rows, which stabilises the tails.
_LEAST_WEIGHT = 0.01
# The levels whose pinball loss chooses the bandwidth.
_PINBALL_LEVELS = torch.tensor([0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95], dtype=torch.float64)
# Of the median size: keeps the logarithm of a tiny residual from counting much.
_SIZE_FLOOR = 0.2
# In mean squares: no residual of a long tail pulls the scale further.
_MAX_SQUARE = 10
# In median sizes: the location is fitted to residuals that are clipped this far from their median.
_CLIP = 2.0
# Clipping changes 7% of the variance of normal noise. From the first share to the second, the location
# comes to depend on the inputs.
_UNSHARED = (0.12, 0.25)
# In median sizes: the noise that is added to the held-out predictions.
_JITTER = 0.3
# Not a seed that anyone simulates data with, or that noise would be the residuals themselves.
_JITTER_SEED = 0x5EED_B1D5
# The correlation has this many factors at most, and that of the first few may change from row to row.
_MAX_FACTORS, _MAX_CHANGING = 64, 12
# Of any mix of those factors, as a share of its usual variance: a fit may overshoot a correlation of 1.
_LEAST_VARIANCE = 0.06
# Keeps each float64 intermediate at about 32 MB.
_CHUNK_VALUES = 2**22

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
class Noise:
    """A residual is scale · (location + error), and the error's quantiles depend on the prediction."""

    #: Coefficients of the features, (features, outputs).
    log_scale: Tensor
    location: Tensor
    #: (outputs, anchors, levels): the errors' quantiles.
    tables: Tensor
    #: (outputs,): the tables' weight. The rest goes to the errors' sizes, with either sign.
    trust: Tensor

    @classmethod
    def fit(
        cls, features: RowFeatures, residuals: Tensor, distance_scale: Tensor, folds: Folds
    ) -> tuple[Self, Tensor]:
        """Also return each row's error, by fits without its fold. `distance_scale` is known already."""
        log_scale, scaled = _fit_scale(features, residuals / distance_scale, folds)
        location, errors = _fit_location(features, scaled, residuals, folds)
        size = max(_CHUNK_VALUES // (len(errors) * len(_ANCHORS)), 1)
        chunks = zip(errors.split(size, 1), features.scores.split(size, 1), strict=True)
        tables, trust = zip(*(_fit_quantile_tables(*chunk, folds) for chunk in chunks), strict=True)
        return cls(log_scale, location, torch.cat(tables), torch.cat(trust)), errors

    def only_scale(self) -> Self:
        return replace(self, location=0 * self.location, trust=0 * self.trust)

    def scales(self, features: RowFeatures) -> Tensor:
        return _evaluate_surface(features, self.log_scale).exp()

    def quantiles(self, features: RowFeatures, scores: Tensor, symmetric: Tensor) -> Tensor:
        """(n, m, outputs) residuals at the levels with these normal scores, given the symmetric errors'."""
        errors = symmetric.lerp(_look_up(self.tables, features.scores, scores), self.trust)
        return self.scales(features)[:, None] * (_evaluate_surface(features, self.location)[:, None] + errors)


def _fit_scale(features: RowFeatures, residuals: Tensor, folds: Folds) -> tuple[Tensor, Tensor]:
    """The coefficients of the log scale, and each residual divided by its scale from the other folds."""
    coefficients, log_scales = _fit_surface(features, _log_sizes(residuals), folds)
    # The floor under the sizes flattens that fit where the noise is small, which a second one corrects.
    update, change = _fit_by_prediction(features, _log_sizes(residuals / log_scales.exp()), folds)
    coefficients[: len(update)] += update
    log_scales = log_scales + change
    # Those fits blur a jump in the noise to both sides, and too narrow costs more than too wide. A Newton
    # step on the normal likelihood, which weighs it so, moves the blur to the quiet side.
    squares = (residuals / log_scales.exp()).square()
    squares = (squares / squares.nanmean(0).clamp_min(1e-300)).clamp_max(_MAX_SQUARE)
    update, change = _fit_surface(features, squares / 2, folds)
    return coefficients + update, residuals / (log_scales + change).exp()


def _log_sizes(residuals: Tensor) -> Tensor:
    return (residuals.abs() / _typical_size(residuals.abs()) + _SIZE_FLOOR).log()


def _typical_size(sizes: Tensor) -> Tensor:
    """(outputs,): the median, or where most sizes are 0, a part of the mean."""
    return sizes.nanmedian(0).values.maximum(0.1 * sizes.nanmean(0)).clamp_min(1e-300)


def _fit_location(
    features: RowFeatures, scaled: Tensor, residuals: Tensor, folds: Folds
) -> tuple[Tensor, Tensor]:
    """The coefficients of the location, and each scaled residual less its location from the other folds."""
    median = scaled.nanquantile(0.5, 0)
    limit = _CLIP * _typical_size((scaled - median).abs())
    clipped = scaled.clamp(median - limit, median + limit)
    # Among groups, a fit by the inputs that is not cross-validated would learn each group's own offset.
    has_groups = int(folds.groups.max()) + 1 < len(folds.groups)
    weights = torch.zeros_like(median) if has_groups else _location_weights(clipped, residuals)
    coefficients, locations = _fit_surface(features, clipped, folds, weights)
    return coefficients, scaled - locations


def _location_weights(clipped: Tensor, residuals: Tensor) -> Tensor:
    """(outputs,) weights from 0 to 1, by how far the robust errors differ from those that least squares saw.

    Only that difference leaves a location to find in the inputs. Cross-validation cannot judge such a fit,
    since the other rows' residuals come from models that were trained on the held-out row.
    """
    a, b = (values - values.nanmean(0) for values in (clipped, residuals))
    unshared = 1 - (a * b).nansum(0).square() / (a.square().nansum(0) * b.square().nansum(0))
    return ((unshared.nan_to_num(0) - _UNSHARED[0]) / (_UNSHARED[1] - _UNSHARED[0])).clamp(0, 1)


def _fit_quantile_tables(errors: Tensor, scores: Tensor, folds: Folds) -> tuple[Tensor, Tensor]:
    """The conditional mean embedding of the errors given the prediction, as tables, and their weight."""
    known = ~errors.isnan()
    ordered, order = errors.T.sort(1)
    present = ~ordered.isnan()
    ordered = ordered.nan_to_num(-torch.inf, neginf=-torch.inf).cummax(1).values
    gaps = (scores.T.gather(1, order)[:, None] - _ANCHORS[:, None]).square()
    sizes, by_size = errors.T.abs().nan_to_num().sort(1)

    def pinball_losses(quantiles: Tensor, held: Tensor) -> Tensor:
        misses = errors[held].nan_to_num()[:, None] - quantiles
        return (misses * (_PINBALL_LEVELS[:, None] - (misses < 0).double())).sum(1)

    symmetric, local = torch.zeros_like(errors), errors.new_zeros(len(_BANDWIDTHS), *errors.shape)
    for held in folds.held:
        weights = (known.T & ~held).gather(1, by_size)[:, None].double()
        radii = _weighted_quantiles(sizes, weights, (2 * _PINBALL_LEVELS - 1).abs())[:, 0].T
        symmetric[held] = pinball_losses(radii * (_PINBALL_LEVELS[:, None] - 0.5).sign(), held)
    for index, bandwidth in enumerate(_BANDWIDTHS):
        kernel = _kernel_weights(gaps, bandwidth) * present[:, None]
        for held in folds.held:
            tables = _weighted_quantiles(ordered, kernel * ~held[order][:, None], _PINBALL_LEVELS)
            local[index, held] = pinball_losses(_at_predictions(tables, scores[held]), held)
    best = (local * known).sum(1).argmin(0)
    trust = folds.evidence_weights(symmetric - local.take_along_dim(best[None, None], 0)[0], known)
    kernel = _kernel_weights(gaps, errors.new_tensor(_BANDWIDTHS)[best, None, None]) * present[:, None]
    tables = _weighted_quantiles(ordered, kernel, torch.special.ndtr(GRID))
    # Beyond the most extreme row, the tails are exponential.
    tails = (2 * torch.special.ndtr(-GRID.abs())).log() / (2 / (known.sum(0).clamp_min(2) + 1)).log()[:, None]
    return widen(tables, tails.clamp_min(1)[:, None]), trust


def _kernel_weights(squared_gaps: Tensor, bandwidth: Tensor | float) -> Tensor:
    return (-squared_gaps / (2 * bandwidth**2)).exp() + _LEAST_WEIGHT


def _weighted_quantiles(ordered: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """(k, anchors, levels) of (k, n) values. Under equal weights, the i-th of n has the level i / (n + 1)."""
    total = weights.sum(2, keepdim=True).clamp_min(1e-300)
    new_row = weights.square().sum(2, keepdim=True) / total
    wanted = levels * (total + new_row) - new_row / 2
    return _interpolate(wanted, weights.cumsum(2) - weights / 2, ordered[:, None])


def widen(tables: Tensor, factors: Tensor) -> Tensor:
    """Scale tables of quantiles about their medians."""
    middle = tables[..., len(GRID) // 2, None]
    return middle + (tables - middle) * factors


def _look_up(tables: Tensor, predicted: Tensor, scores: Tensor) -> Tensor:
    own = _at_predictions(tables, predicted)
    left, share = _locate_on_grid(scores.expand(len(own), -1, len(tables)), GRID)
    return own.gather(1, left).lerp(own.gather(1, left + 1), share)


def _at_predictions(tables: Tensor, predicted: Tensor) -> Tensor:
    """(n, levels, outputs), for the (n, outputs) normal scores of predictions."""
    left, share = _locate_on_grid(predicted.clamp(_ANCHORS[0], _ANCHORS[-1]), _ANCHORS)
    outputs = torch.arange(len(tables))
    return tables[outputs, left].lerp(tables[outputs, left + 1], share[..., None]).mT


def _locate_on_grid(values: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The place on an even grid: the point to the left, and the share of the way to the next."""
    places = (values - grid[0]) / (grid[1] - grid[0])
    left = places.floor().clamp(0, len(grid) - 2)
    return left.long(), places - left


@dataclass(frozen=True)
class Copula:
    """A Gaussian copula of the outputs' errors, whose correlation is a regression on the inputs."""

    #: (outputs, factors).
    loadings: Tensor
    #: (1 + features, changing²): what a row's features add to the covariance of the first factors.
    changes: Tensor

    @classmethod
    def fit(cls, errors: Tensor, features: Tensor, folds: Folds) -> Self:
        known = ~errors.isnan()
        ordered, values = errors.nan_to_num(torch.inf).T.sort(1).values.contiguous(), errors.T.contiguous()
        ranks = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
        scores = torch.special.ndtri((ranks + 1).T.double() / (2 * known.sum(0) + 2)).where(known, 0)
        scores = torch.nn.functional.normalize(scores, dim=0)
        if known.all():
            _, roots, transposed = torch.linalg.svd(scores, full_matrices=False)
            vectors = transposed.T
        else:  # Each pair's correlation comes from the rows that have both.
            squares = scores.square().T @ known.double()
            correlations = (scores.T @ scores / (squares * squares.T).sqrt()).nan_to_num()
            variances, vectors = torch.linalg.eigh(correlations)
            roots, vectors = variances.flip(0).clamp_min(0).sqrt(), vectors.flip(1)
        loadings = (vectors * roots)[:, :_MAX_FACTORS]
        factors = (scores @ vectors * (roots > 1e-6))[:, :_MAX_CHANGING]
        factors = torch.nn.functional.normalize(factors, dim=0) * len(factors) ** 0.5
        if len(vectors) <= _MAX_CHANGING:
            # Rotated to lie nearest to the outputs, so that a change of one pair is not spread over all.
            loadings, factors = loadings @ vectors.T, factors @ vectors.T
        products = (factors[:, :, None] * factors[:, None]).flatten(1)
        return cls(loadings, _fit_ridge(features[None], products[None], folds)[0][0])

    def draw(self, features: Tensor, normal: Tensor) -> Tensor:
        """(n, m, outputs) standard normal scores, from (n, m, factors + outputs) independent ones."""
        factors, own = normal.split([self.loadings.shape[1], len(self.loadings)], 2)
        changing = math.isqrt(self.changes.shape[1])
        change = (self.changes[0] + features @ self.changes[1:]).unflatten(1, (changing, changing))
        values, vectors = torch.linalg.eigh(torch.eye(changing) + change)
        root = vectors * values.clamp_min(_LEAST_VARIANCE).sqrt()[:, None] @ vectors.mT
        steady = self.loadings[:, changing:].expand(len(normal), -1, -1)
        loadings = torch.cat([self.loadings[:, :changing] @ root, steady], 2)
        rest = (1 - self.loadings.square().sum(1)).clamp_min(0)
        return (factors @ loadings.mT + own * rest.sqrt()) / (loadings.square().sum(2) + rest).sqrt()[:, None]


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
        means = means.where(counts >= knots * MIN_STORED_ROWS, totals[-1] / counts)
        means = means.cummax(0).values.T.contiguous()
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


@dataclass(frozen=True)
class RowFeatures:
    """Bounded features of rows."""

    #: (n, outputs): each prediction's normal score.
    scores: Tensor
    #: (outputs, n, cosines), of each output's own prediction.
    own: Tensor
    #: (n, features), of the inputs.
    shared: Tensor


def jitter(predictions: Tensor, residuals: Tensor) -> Tensor:
    """Add a little noise, which hides that leaving a row out moves its prediction away from its target.

    Among rows with nearly the same prediction, that would let the predictions' ranks reveal the residuals.
    """
    generator = torch.Generator().manual_seed(_JITTER_SEED)
    normal = torch.randn(predictions.shape, generator=generator, dtype=torch.float64)
    return predictions + _JITTER * _typical_size(residuals.abs()) * normal


def _normal_scores(predictions: Tensor, knots: Tensor) -> Tensor:
    count = knots.shape[1]
    scores = torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    return _interpolate(predictions.T, knots, scores).T.where(~predictions.isnan(), 0)


def _interpolate(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Piecewise linear along the last axis, and constant beyond the ends. `known_x` ascends."""
    last, known_y = known_x.shape[-1] - 1, known_y.expand_as(known_x)
    right = torch.searchsorted(known_x.contiguous(), x.contiguous()).clamp_max(last)
    left = (right - 1).clamp_min(0)
    low, high = known_x.gather(-1, left), known_x.gather(-1, right)
    share = ((x - low) / (high - low)).nan_to_num(0).clamp(0, 1)
    return known_y.gather(-1, left).lerp(known_y.gather(-1, right), share)


def _cosines(shares: Tensor, count: int, decay: int = 1) -> Tensor:
    orders = torch.arange(1, count + 1)
    return (math.pi * shares[..., None] * orders).cos() / orders**decay


def _gaussian(x: Tensor, z: Tensor, squared_bandwidth: float) -> Tensor:
    squares = x.square().sum(1, keepdim=True) + z.square().sum(1) - 2 * x @ z.T
    return (-squares.clamp_min(0) / squared_bandwidth).exp()


def _fit_surface(
    features: RowFeatures, values: Tensor, folds: Folds, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit (n, outputs) values with NaN: first by each output's prediction, and then the rest by the inputs.

    Returns the coefficients for `_evaluate_surface`, and each row's fit by the other folds, less the values'
    mean. `weights` are those of `_fit_ridge`, for the second step.
    """
    own, first = _fit_by_prediction(features, values, folds)
    shared, second = _fit_ridge(features.shared[None], (values - first)[None], folds, weights)
    return torch.cat([own, shared[0]]), first + second[0]


def _fit_by_prediction(features: RowFeatures, values: Tensor, folds: Folds) -> tuple[Tensor, Tensor]:
    """The first step of `_fit_surface`, and the first of its coefficients."""
    coefficients, fits = _fit_ridge(features.own, values.T[..., None], folds)
    return coefficients[..., 0].T, fits[..., 0].T


def _evaluate_surface(features: RowFeatures, coefficients: Tensor) -> Tensor:
    """The (n, outputs) values of a fit from `_fit_surface`."""
    own, shared = coefficients[: _OWN_COSINES + 1], coefficients[_OWN_COSINES + 1 :]
    return (features.own * own[1:].T[:, None]).sum(2).T + own[0] + features.shared @ shared[1:] + shared[0]


def _fit_ridge(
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
