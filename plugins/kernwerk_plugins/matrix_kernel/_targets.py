"""What is done to the targets before a fit: outliers are clipped, and curves go into a smooth basis."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError, Scaler, as_tensor
from kernwerk.utils import list_some, permutation, warn
from kernwerk_plugins.kernels import Matern
from kernwerk_plugins.linalg import RidgeSpectrum, gaussian_gram
from kernwerk_plugins.matrix_kernel._problem import FEW_OUTPUTS, FitSettings, RowWeights, TrainingData, thin

# The pilot fit needs only to be rough, and for a mere warning the more so.
_WARNING_PILOT_ROWS = 150
_PILOT_ROWS, _MIN_SCREENED_ROWS, _PILOT_ROUNDS, _CHUNK_ROWS = 300, 20, 3, 8192
_LINEAR_SHARE = 0.2
_PILOT_RIDGES = torch.logspace(-5, 2, 15, dtype=torch.float64)
# In typical errors. As in Hampel's function, a residual counts in full up to the first, then no more, and
# from the second on it fades.
_FULL, _FADING = 3.0, 6.0
# A typical error is that of a normal distribution with the same 80% quantile. A median would be 0 where most
# targets are.
_QUANTILE, _NORMAL_QUANTILE, _QUANTILE_ROWS = 0.8, 1.28, 10_000
# Of an output's spread. Smaller errors are mostly the pilot's own.
_MIN_ERROR = 0.2
# A warning needs targets that are so many typical errors off, and have this share of the squared error each.
_GROSS_ERROR, _MIN_SHARE = 10.0, 0.05
_MAX_LISTED, _MIN_ROBUST_ROWS = 4, 8

# A logarithm is that of the distance to a floor, which lies below the least target by one of these multiples
# of the mean's distance to that. From the skewness on, it is worth a try.
_FLOOR_GAPS, _MIN_SKEWNESS, _SKEWNESS_ROWS = torch.logspace(-1.3, 1, 8, dtype=torch.float64), 0.5, 2000

# The work grows with the cube of the points.
_MAX_POINTS = 4096
# The curves and points that choose the smoothness.
_SAMPLE_CURVES, _SAMPLE_POINTS = 256, 512
_CURVE_BANDWIDTHS = 10
_CURVE_RIDGES = torch.logspace(-7, 1, 17, dtype=torch.float64)
# Of the largest eigenvalue. Dividing by a smaller one would amplify rounding between the points.
_MIN_EIGENVALUE = 1e-11
# Of the variance among the curves. A curve with more in its gaps is left out, unless most are like that.
_MAX_UNCERTAINTY = 0.2

_EM_ROUNDS = 30
# Bound the work of a round, which grows with the curves and the cube of the directions.
_MAX_DIRECTIONS, _MAX_CURVES = 64, 512
# In curves, the weight of the smooth prior in the covariance. It keeps directions alive that few curves show.
_PRIOR_WEIGHT = 0.01


def prepare_targets(
    settings: FitSettings, data: TrainingData, state: dict[str, Any] | None = None
) -> Targets:
    """Clip outliers or warn of them, and put curves into their basis. A resumed fit gives its `state`."""
    y, stored = data.y.double(), state or {}
    chooses_penalty = state is None and settings._given_penalties() is None
    if data.labels is None and data.terms and not data.is_screened and (settings.robust or chooses_penalty):
        y = screen_outliers(data, bool(settings.robust))
    variances = RowWeights.from_given(data.weights, y).variance(y)

    curves = None
    if "curves" in stored:
        curves = CurveBasis.from_state(stored["curves"])
    elif settings.output_coordinates is not None:
        curves = CurveBasis.fit(settings.output_coordinates, y)
    if curves is not None:
        y = curves.coefficients(y)

    fitted = {name: stored[name].to(y.device) for name in ("noise", "shares") if stored.get(name) is not None}
    return Targets(y, variances, curves, bool(settings.robust) and data.standardize, **fitted)


class OutputKernel(NamedTuple):
    """basis·core·basisᵀ, which for many outputs takes far less memory. Without a basis it is the core."""

    core: Tensor
    basis: Tensor | None

    def matrix(self) -> Tensor:
        return self.core if self.basis is None else self.basis @ self.core @ self.basis.T

    def cpu(self) -> OutputKernel:
        return OutputKernel(self.core.cpu(), None if self.basis is None else self.basis.cpu())


@dataclass
class Targets:
    """The targets that are fitted, and the way from block descent's results back to the given outputs."""

    #: (rows, columns). A column is an output, or for curves a coefficient in their basis.
    y: Tensor
    #: (outputs,), after any outliers were clipped.
    variances: Tensor
    curves: CurveBasis | None
    #: Whether the targets were standardised before their outliers were clipped.
    is_clipped: bool
    #: (columns,), what block descent divides y by.
    noise: Tensor | None = None
    #: (1 + candidates, columns), the shares in the average, with block descent's first.
    shares: Tensor | None = None

    @cached_property
    def curve_basis(self) -> Tensor | None:
        """(columns, outputs), if the outputs are curves."""
        return None if self.curves is None else self.curves.vectors.T.to(self.y)

    def to_outputs(self, v: Tensor) -> Tensor:
        """From the columns of y to the given outputs."""
        return v if self.curve_basis is None else v.double() @ self.curve_basis

    def to_prediction(self, v: Tensor) -> Tensor:
        """Block descent's coefficients, or its intercept, as its part of the prediction."""
        if self.noise is not None:
            v = v * self.noise
        if self.shares is not None:
            v = v * self.shares[0]
        return self.to_outputs(v)

    def to_output_kernel(self, learned: Tensor, span: Tensor | None) -> OutputKernel:
        """Block descent's L as that of the given targets, with the same trace. It may be in their `span`."""
        core, basis = learned, None if span is None else span.to(learned)
        if self.noise is not None:
            scales = self.noise
            if self.is_clipped:
                scales = scales / self.variances.sqrt().where(self.variances > 1e-20, 1)
            if basis is None:
                core = scales * core * scales[:, None]
                trace = core.trace()
            else:
                core, basis = core.double(), scales[:, None] * basis
                trace = (basis @ core * basis).sum()
            core = core * learned.trace() / trace.clamp_min(1e-300)
        if self.curve_basis is not None:
            core, basis = core.double(), self.curve_basis.T if basis is None else self.to_outputs(basis.T).T
        return OutputKernel(core, basis)

    def output_shares(self) -> Tensor | None:
        """(1 + candidates, outputs). A point of a curve has the mean of its directions' shares."""
        if self.shares is None or self.curve_basis is None:
            return self.shares
        sizes = self.y.nan_to_num().var(0)[:, None] * self.curve_basis.square() + 1e-300
        return self.shares @ sizes / sizes.sum(0)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"noise": self.noise, "shares": self.shares}
        if self.curves is not None:
            state["curves"] = asdict(self.curves)
        return state


class LogTargets(NamedTuple):
    """Targets with a long upper tail, as counts and prices have, are often products, and their logs sums."""

    #: (rows, outputs): log((y − floor) / (largest y − floor)), or y itself where it is not skewed.
    y: Tensor
    #: Both (outputs,).
    floors: Tensor
    is_skewed: Tensor

    @classmethod
    def of(cls, y: Tensor, weights: RowWeights) -> LogTargets | None:
        """Each floor leaves the least skewness. None if that helps no output, or if they are too many."""
        sample, own = thin(y, _SKEWNESS_ROWS), RowWeights(thin(weights.values, _SKEWNESS_ROWS))

        def skewness(v: Tensor) -> Tensor:
            return own.mean((v - own.mean(v)) ** 3) / own.variance(v).clamp_min(1e-20) ** 1.5

        if y.shape[1] > FEW_OUTPUTS or not ((given := skewness(sample)) > _MIN_SKEWNESS).any():
            return None
        low, high = y.nan_to_num(math.inf).amin(0), y.nan_to_num(-math.inf).amax(0)
        floors = low - _FLOOR_GAPS[:, None].to(y) * (weights.mean(y) - low)
        left, best = torch.stack([skewness((sample - each).log()) for each in floors]).abs().min(0)
        is_skewed = (given > _MIN_SKEWNESS) & (left < 0.99 * given)  # Two values keep their skewness.
        if not is_skewed.any():
            return None
        floors = floors.gather(0, best[None])[0].where(is_skewed, 0)
        return cls(((y - floors) / (high - floors)).log().where(is_skewed, y), floors, is_skewed)


# Outliers: targets that lie far from what the other rows predict.


def screen_outliers(data: TrainingData, is_robust: bool) -> Tensor:
    """The targets to fit. A robust fit has its outliers clipped; any other gets a warning of gross ones."""
    y = data.y.double()
    if len(y) < (_MIN_ROBUST_ROWS if is_robust else _MIN_SCREENED_ROWS):
        if is_robust:
            warn(f"robust has no effect, as it needs {_MIN_ROBUST_ROWS} rows.")
        return y
    residuals, factors = _pilot_residuals(data.x, y, _PILOT_ROWS if is_robust else _WARNING_PILOT_ROWS)
    typical = _typical_error(residuals / factors, y) * factors
    if is_robust:
        return y - (residuals - _clip_residuals(residuals, typical))
    squares, sizes = residuals.square(), residuals.abs() / typical
    gross = ((sizes > _GROSS_ERROR) & (squares > _MIN_SHARE * squares.nansum(0))).nonzero()
    if len(gross):
        worst_first = gross[sizes[gross[:, 0], gross[:, 1]].argsort(descending=True)].tolist()
        cells = list_some((_describe_cell(data, *cell) for cell in worst_first), _MAX_LISTED)
        warn(
            f"Some targets lie far from what the other rows predict: {cells}. If they are mistakes, "
            "robust=True limits their pull (on the command line, solver.robust=true)."
        )
    return y


def _describe_cell(data: TrainingData, row: int, output: int) -> str:
    place = "" if data.row_numbers is None else f" at position {int(data.row_numbers[row])}"
    value = data.target_scaler.undo(data.y[row, None].double())[0, output]
    return f"{value:.5g} in the output {data.output_names[output]!r}{place}"


def _pilot_residuals(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of a linear and a Gaussian kernel on `count` of the rows, each of which is left out for its own.

    With them come factors from 1 up: how much larger than usual a Gaussian process expects each to be.
    """
    rows = permutation(len(x))[:count].to(x.device)
    scaler = Scaler.of(x[rows].cpu())
    landmarks, width = scaler.apply(x[rows], torch.float64), x.shape[1]

    def gram(part: Tensor) -> Tensor:
        part = scaler.apply(part, torch.float64)
        gaussian = gaussian_gram(part, landmarks, width**0.5)
        return gaussian.addmm_(part, landmarks.T, alpha=_LINEAR_SHARE / width)

    given, ridges = y[rows], _PILOT_RIDGES.to(y)
    centre = column_medians(given).nan_to_num()
    # The first round must not see an outlier at its full size.
    clipped = _clip_residuals(given - centre, _FULL * _typical_error(given - centre, given))
    targets = (centre + clipped).nan_to_num()
    fit = RidgeSpectrum.from_gram(gram(x[rows]), targets, torch.ones_like(targets[:, 0]), normalize=True)
    inverses = fit.inverses(ridges)
    precisions = fit.axes.square() @ inverses
    for _ in range(_PILOT_ROUNDS):
        loadings, mean = fit.axes.T @ targets, targets.mean(0)
        errors = ((fit.axes * each) @ loadings for each in inverses.T)
        best = torch.stack(
            [(1 / p) @ each.abs() for each, p in zip(errors, precisions.T, strict=True)]
        ).argmin(0)
        predictions = targets - fit.axes @ (loadings * inverses[:, best]) / precisions[:, best]
        own, variances = given - predictions, 1 / precisions[:, best]
        usual = column_medians(variances)
        factors = (variances / usual).sqrt().clamp_min(1)
        clipped = _clip_residuals(own, _typical_error(own / factors, given) * factors)
        targets = predictions + clipped.nan_to_num()
    if len(rows) == len(x):
        return own[rows.argsort()], factors[rows.argsort()]
    residuals, every = y - mean, torch.empty_like(y)
    for part, rest, factor in zip(*(each.split(_CHUNK_ROWS) for each in (x, residuals, every)), strict=True):
        block = gram(part)
        coordinates = fit.coordinates(block)
        rest -= coordinates @ (loadings * inverses[:, best])
        diagonal = 1 + _LINEAR_SHARE * scaler.apply(part, torch.float64).square().mean(1)
        prior = (diagonal - 2 * block.mean(1) + fit.centre.mean())[:, None] / fit.variance
        variances = prior - coordinates.square() @ inverses[:, best] + ridges[best]
        factor.copy_((variances / usual).clamp_min(1).sqrt())
    return residuals.index_copy_(0, rows, own), every.index_copy_(0, rows, factors)


def _typical_error(residuals: Tensor, y: Tensor) -> Tensor:
    """(outputs,). It is infinite where most targets are equal, since the others are then no errors."""
    residuals, y = thin(residuals, _QUANTILE_ROWS), thin(y, _QUANTILE_ROWS)
    deviations = residuals, y - column_medians(y)
    typical, spread = (each.abs().nanquantile(_QUANTILE, 0) / _NORMAL_QUANTILE for each in deviations)
    return torch.where(spread > 0, typical.maximum(_MIN_ERROR * spread), torch.inf)


def _clip_residuals(residuals: Tensor, typical: Tensor) -> Tensor:
    sizes = (residuals.abs() / typical).clamp_min(1e-12)
    return residuals * (_FULL / sizes).clamp_max(1) * (_FADING / sizes).clamp_max(1)


def column_medians(v: Tensor) -> Tensor:
    """Unweighted, and without NaN. On the CPU, since CUDA refuses them under deterministic algorithms."""
    return v.cpu().nanmedian(0).values.to(v.device)


# Curves: outputs that are fitted in a smooth basis, which extends between their points.


@dataclass(frozen=True)
class CurveBasis:
    """The leading eigenvectors of a Matérn kernel on the coordinates. All is on the CPU."""

    coordinates: Tensor
    bandwidth: float
    #: The ratio of noise to signal in one curve.
    ridge: float
    #: (size,) and (points, size).
    values: Tensor
    vectors: Tensor

    @classmethod
    def fit(cls, given: Any, y: Tensor) -> CurveBasis:
        """Bandwidth and noise are the likeliest. A direction stays if all rows together can see it."""
        t, y = _check_coordinates(given, "output_coordinates"), y.double().cpu()
        if len(t) != y.shape[1] or not 2 < len(t.unique(dim=0)) == len(t) <= _MAX_POINTS:
            raise KernwerkError(
                f"There are {y.shape[1]:,} outputs and {len(t.unique(dim=0)):,} different "
                f"output_coordinates. Give each output its own; curves need from 3 to {_MAX_POINTS:,}."
            )
        sample = thin(y, _SAMPLE_CURVES)
        points = slice(0, None, math.ceil(len(t) / _SAMPLE_POINTS))
        filled = sample.where(~sample.isnan(), sample.nanmean(1, keepdim=True)).nan_to_num()
        # A first fill makes the curves rough, so the choice is repeated on a better one.
        for _ in range(3 if sample.isnan().any() else 1):
            bandwidth, ridge = _choose_smoothness(t[points], filled[:, points])
            gram = Matern(bandwidth)(t, t)
            filled = _fill_roughly(sample, gram, ridge)
        values, vectors = torch.linalg.eigh(gram)
        kept = values > min(max(ridge / len(y), _MIN_EIGENVALUE * values[-1].item()), values[-2].item())
        return cls(t, bandwidth, ridge, values[kept], vectors[:, kept])

    @classmethod
    def from_state(cls, fields: dict[str, Any]) -> CurveBasis:
        """Eigenvectors may flip on another machine, so a fit that goes on takes the stored ones."""
        return cls(**fields | {name: fields[name].cpu() for name in ("coordinates", "values", "vectors")})

    def coefficients(self, y: Tensor) -> Tensor:
        """(rows, size). Gaps are filled, and a curve that they leave too open is NaN."""
        values = y.double().cpu()
        is_open = values.isnan().all(1)
        if values.isnan().any():
            values, uncertainty = fill_gaps(values, self.vectors, self.values, self.ridge)
            is_vague = uncertainty > _MAX_UNCERTAINTY
            is_open |= is_vague & (2 * is_vague.sum() < len(values))
        return (values @ self.vectors).masked_fill(is_open[:, None], torch.nan).to(y)

    def extension(self) -> tuple[Tensor, Tensor, Tensor]:
        """The first arguments of `interpolation`."""
        return self.coordinates, self.values.new_tensor([self.bandwidth]), self.vectors / self.values.sqrt()


def interpolation(coordinates: Tensor, bandwidth: Tensor, factor: Tensor, given: Any) -> Tensor:
    """(points, new points): what turns a predicted curve into its values at other coordinates."""
    at = _check_coordinates(given, "at")
    if at.shape[1] != coordinates.shape[1]:
        raise KernwerkError(f"at must have {coordinates.shape[1]} numbers for each point.")
    return factor @ (factor.T @ Matern(bandwidth.item())(coordinates, at))


def _check_coordinates(given: Any, name: str) -> Tensor:
    """(points, dimensions)"""
    try:
        values = as_tensor(given).detach().to("cpu", torch.float64, copy=True)
    except KernwerkError:
        values = torch.empty(0)
    if values.ndim > 2 or not values.numel() or not values.isfinite().all():
        raise KernwerkError(f"{name} must be finite numbers: one for each point, or a row of them.")
    return values.reshape(len(torch.atleast_1d(values)), -1)


def _choose_smoothness(t: Tensor, curves: Tensor) -> tuple[float, float]:
    """The bandwidth and the ridge with the greatest marginal likelihood."""
    distances = torch.cdist(t, t, compute_mode="donot_use_mm_for_euclid_dist")
    ends = distances.topk(2, largest=False).values[:, 1].median().item(), 2 * distances.max().item()
    found = []
    for bandwidth in np.geomspace(*ends, _CURVE_BANDWIDTHS).tolist():
        values, vectors = torch.linalg.eigh(Matern(bandwidth)(t, t))
        variances = values.clamp_min(0) + _CURVE_RIDGES[:, None]
        signals = ((curves @ vectors).square().mean(0) / variances).mean(1).clamp_min(1e-300)
        loss, best = (signals.log() + variances.log().mean(1)).min(0)
        found.append((loss.item(), bandwidth, _CURVE_RIDGES[best].item()))
    return min(found)[1:]


def _fill_roughly(y: Tensor, gram: Tensor, ridge: float) -> Tensor:
    """Fill the gaps by the conditional mean of a Gaussian process, about each curve's own mean."""
    if not y.isnan().any():
        return y
    y, (masks, kinds) = y.clone(), y.isnan().unique(dim=0, return_inverse=True)
    precision = torch.linalg.inv(gram + ridge * torch.eye(len(gram)).to(gram))
    for kind, gaps in enumerate(masks):
        rows = (kinds == kind).nonzero()
        means = y[rows[:, 0]].nanmean(1, keepdim=True).nan_to_num()
        pulls = (y[rows[:, 0]] - means).nan_to_num() @ precision[:, gaps]
        y[rows, gaps.nonzero()[:, 0]] = means - torch.linalg.solve(precision[gaps][:, gaps], pulls.T).T
    return y


def fill_gaps(y: Tensor, vectors: Tensor, values: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The curves without NaN; and each one's uncertainty, as a share of the variance among them.

    The curves' coefficients on `vectors` are taken as normal, and their mean and covariance are fitted by
    expectation maximisation. It starts from a Gaussian process with these `values` and this `ridge`.
    """
    basis, sample = vectors[:, -_MAX_DIRECTIONS:], thin(y, _MAX_CURVES)
    signal = sample.square().nanmean().nan_to_num().clamp_min(1e-12)
    prior, noise = signal * values[-_MAX_DIRECTIONS:].diag(), signal * ridge
    mean, covariance = torch.zeros_like(prior[0]), prior

    def posterior(curves: Tensor, grams: Tensor) -> tuple[Tensor, Tensor]:
        spreads = torch.linalg.solve(covariance @ grams / noise + torch.eye(len(mean)), covariance[None])
        pulls = (curves - basis @ mean).nan_to_num() @ basis / noise
        return mean + (spreads @ pulls[..., None])[..., 0], spreads

    def grams_of(curves: Tensor) -> Tensor:
        return torch.stack([basis[seen].T @ basis[seen] for seen in ~curves.isnan()])

    grams = grams_of(sample)
    for _ in range(_EM_ROUNDS):
        centres, spreads = posterior(sample, grams)
        squares = (sample - centres @ basis.T).square().nansum() + (spreads * grams).sum()
        noise = (squares / (~sample.isnan()).sum().clamp_min(1)).maximum(1e-8 * signal)
        mean = centres.mean(0)
        deviations = centres - mean
        covariance = deviations.T @ deviations + spreads.sum(0) + _PRIOR_WEIGHT * prior
        covariance = covariance / (len(sample) + _PRIOR_WEIGHT)
    filled, uncertainty = [], []
    for curves in y.split(_MAX_CURVES):
        grams = grams_of(curves)
        centres, spreads = posterior(curves, grams)
        filled.append(curves.where(~curves.isnan(), centres @ basis.T))
        uncertainty.append((spreads * (torch.eye(len(mean)) - grams)).sum((1, 2)) / covariance.trace())
    return torch.cat(filled), torch.cat(uncertainty)
