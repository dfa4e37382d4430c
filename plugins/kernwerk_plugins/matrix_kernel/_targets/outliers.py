"""Finds targets that lie far from what the other rows predict, and draws them in for a robust fit."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from kernwerk import KernwerkWarning, Scaler
from kernwerk_plugins.linalg import gaussian_gram
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._solvers.ridge_spectrum import RidgeSpectrum

# The pilot fit needs only to be rough.
_PILOT_ROWS, _MIN_ROWS, _ROUNDS, _CHUNK_ROWS = 300, 20, 3, 8192
_RIDGES = torch.logspace(-3, 2, 11, dtype=torch.float64)
# In typical errors. As in Hampel's function, a residual counts in full up to the first, then no more, and
# from the second on it fades.
_FULL, _FADING = 3.0, 6.0
# A typical error is that of a normal distribution with the same 80% quantile. A median would be 0 where most
# targets are.
_QUANTILE, _NORMAL_QUANTILE = 0.8, 1.28
# A warning needs targets that are so many typical errors off, and have this share of the squared error each.
_WILD, _MIN_SHARE = 10.0, 0.05
_MAX_LISTED = 4


def screened(x: Tensor, y: Tensor, is_robust: bool, names: Sequence[str]) -> Tensor:
    """The targets to fit. They are y itself unless the fit `is_robust`, and then wild ones get a warning."""
    if len(y) < _MIN_ROWS:
        return y
    residuals = _pilot_residuals(x, y.double())
    typical = _typical(residuals, y)
    if is_robust:
        return y - (residuals - _drawn_in(residuals, typical)).to(y)
    squares, sizes = residuals.square(), residuals.abs() / typical
    if len(wild := ((sizes > _WILD) & (squares > _MIN_SHARE * squares.nansum(0))).nonzero()):
        worst = wild[sizes[wild[:, 0], wild[:, 1]].argsort(descending=True)[:_MAX_LISTED]].tolist()
        cells = ", ".join(f"{names[j]!r} in row {i} ({sizes[i, j]:,.0f})" for i, j in worst)
        more = f" and {len(wild) - _MAX_LISTED} more" * (len(wild) > _MAX_LISTED)
        message = (
            f"Some targets lie many typical errors from what the other rows predict: {cells}{more}, counting "
            "the training rows from 0. If they are mistakes, set robust=true, which limits their pull."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)
    return y


def _typical(residuals: Tensor, y: Tensor) -> Tensor:
    """(outputs,). It is infinite where most targets are equal, since the others are then no errors."""
    step = math.ceil(len(y) / 10_000)
    typical = residuals[::step].abs().nanquantile(_QUANTILE, 0) / _NORMAL_QUANTILE
    varies = (y[::step] - y[::step].nanmedian(0).values).abs().double().nanquantile(_QUANTILE, 0) > 0
    return torch.where(varies & (typical > 0), typical, torch.inf)


def _drawn_in(residuals: Tensor, typical: Tensor) -> Tensor:
    sizes = (residuals.abs() / typical).clamp_min(1e-12)
    return residuals * (_FULL / sizes).clamp_max(1) * (_FADING / sizes).clamp_max(1)


def _pilot_residuals(x: Tensor, y: Tensor) -> Tensor:
    """Of a linear and a Gaussian kernel on some of the rows, each of which is left out for its own."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_PILOT_ROWS].to(x.device)
    scaler = Scaler.of(x[rows].cpu())
    landmarks, width = scaler.apply(x[rows], torch.float64), x.shape[1]

    def gram(part: Tensor) -> Tensor:
        part = scaler.apply(part, torch.float64)
        return gaussian_gram(part, landmarks, width**0.5).addmm_(part, landmarks.T, alpha=0.2 / width)

    given, ridges = y[rows], _RIDGES.to(y)
    centre = given.nanmedian(0).values.nan_to_num()
    # The first round must not see a wild value at its full size.
    targets = (centre + _drawn_in(given - centre, _FULL * _typical(given - centre, given))).nan_to_num()
    fit = RidgeSpectrum.of_gram(gram(x[rows]), targets, RowWeights.of(None, targets))
    inverses = fit.inverses(ridges)
    precisions = fit.axes.square() @ inverses
    for _ in range(_ROUNDS):
        loadings, mean = fit.axes.T @ targets, targets.mean(0)
        errors = torch.stack([(fit.axes * each) @ loadings for each in inverses.T]) / precisions.T[:, :, None]
        best = errors.abs().mean(1).argmin(0)
        predictions = targets - errors.gather(0, best.expand(1, len(rows), -1))[0]
        own = given - predictions
        targets = predictions + _drawn_in(own, _typical(own, given)).nan_to_num()
    coefficients = fit.axes @ (loadings * inverses[:, best]) / fit.variance
    residuals = torch.cat([gram(part) @ coefficients for part in x.split(_CHUNK_ROWS)])
    return (y - residuals - mean + fit.centre @ coefficients).index_copy_(0, rows, own)
