"""Finds targets that lie far from what the other rows predict, and clips them for a robust fit."""

import math

import torch
from torch import Tensor

from kernwerk import Scaler
from kernwerk.utils import list_some, permutation, warn
from kernwerk_plugins.linalg import RidgeSpectrum, gaussian_gram
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

# The pilot fit needs only to be rough.
_PILOT_ROWS, _MIN_ROWS, _PILOT_ROUNDS, _CHUNK_ROWS = 300, 20, 3, 8192
_LINEAR_SHARE = 0.2
_PILOT_RIDGES = torch.logspace(-5, 2, 15, dtype=torch.float64)
# In typical errors. As in Hampel's function, a residual counts in full up to the first, then no more, and
# from the second on it fades.
_FULL, _FADING = 3.0, 6.0
# A typical error is that of a normal distribution with the same 80% quantile. A median would be 0 where most
# targets are.
_QUANTILE, _NORMAL_QUANTILE = 0.8, 1.28
# Of an output's spread. Smaller errors are mostly the pilot's own.
_MIN_ERROR = 0.2
# A warning needs targets that are so many typical errors off, and have this share of the squared error each.
_GROSS_ERROR, _MIN_SHARE = 10.0, 0.05
_MAX_LISTED, _MIN_ROBUST_ROWS = 4, 8


def screen_outliers(data: TrainingData, is_robust: bool) -> Tensor:
    """The targets to fit. A robust fit has its outliers clipped; any other gets a warning of gross ones."""
    y = data.y.double()
    if len(y) < (_MIN_ROBUST_ROWS if is_robust else _MIN_ROWS):
        if is_robust:
            warn(f"robust has no effect, as it needs {_MIN_ROBUST_ROWS} rows.")
        return y
    residuals, factors = _pilot_residuals(data.x, y)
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


def column_medians(v: Tensor) -> Tensor:
    """Unweighted, and without NaN. On the CPU, since CUDA refuses them under deterministic algorithms."""
    return v.cpu().nanmedian(0).values.to(v.device)


def _describe_cell(data: TrainingData, row: int, output: int) -> str:
    place = "" if data.row_numbers is None else f" at position {int(data.row_numbers[row])}"
    value = data.target_scaler.undo(data.y[row, None].double())[0, output]
    return f"{value:.5g} in the output {data.output_names[output]!r}{place}"


def _typical_error(residuals: Tensor, y: Tensor) -> Tensor:
    """(outputs,). It is infinite where most targets are equal, since the others are then no errors."""
    step = math.ceil(len(y) / 10_000)
    deviations = residuals[::step], y[::step] - column_medians(y[::step])
    typical, spread = (each.abs().nanquantile(_QUANTILE, 0) / _NORMAL_QUANTILE for each in deviations)
    return torch.where(spread > 0, typical.maximum(_MIN_ERROR * spread), torch.inf)


def _clip_residuals(residuals: Tensor, typical: Tensor) -> Tensor:
    sizes = (residuals.abs() / typical).clamp_min(1e-12)
    return residuals * (_FULL / sizes).clamp_max(1) * (_FADING / sizes).clamp_max(1)


def _pilot_residuals(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Of a linear and a Gaussian kernel on some of the rows, each of which is left out for its own.

    With them come factors from 1 up: how much larger than usual a Gaussian process expects each to be.
    """
    rows = permutation(len(x))[:_PILOT_ROWS].to(x.device)
    scaler = Scaler.of(x[rows].cpu())
    landmarks, width = scaler.apply(x[rows], torch.float64), x.shape[1]

    def gram(part: Tensor) -> Tensor:
        part = scaler.apply(part, torch.float64)
        return gaussian_gram(part, landmarks, width**0.5).addmm_(
            part, landmarks.T, alpha=_LINEAR_SHARE / width
        )

    given, ridges = y[rows], _PILOT_RIDGES.to(y)
    centre = column_medians(given).nan_to_num()
    # The first round must not see an outlier at its full size.
    targets = (
        centre + _clip_residuals(given - centre, _FULL * _typical_error(given - centre, given))
    ).nan_to_num()
    fit = RidgeSpectrum.from_gram(gram(x[rows]), targets, torch.ones_like(targets[:, 0]), normalize=True)
    inverses = fit.inverses(ridges)
    precisions = fit.axes.square() @ inverses
    for _ in range(_PILOT_ROUNDS):
        loadings, mean = fit.axes.T @ targets, targets.mean(0)
        errors = torch.stack([(fit.axes * each) @ loadings for each in inverses.T]) / precisions.T[:, :, None]
        best = errors.abs().mean(1).argmin(0)
        predictions = targets - errors.gather(0, best.expand(1, len(rows), -1))[0]
        own, variances = given - predictions, 1 / precisions[:, best]
        usual = column_medians(variances)
        factors = (variances / usual).sqrt().clamp_min(1)
        targets = (
            predictions + _clip_residuals(own, _typical_error(own / factors, given) * factors).nan_to_num()
        )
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
