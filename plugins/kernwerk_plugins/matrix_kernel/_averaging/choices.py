"""What held-out residuals decide: a candidate's ridges and output kernel, and its share of the average."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.linalg import minimise_on_simplex

# Over √rows, and as a share of the best error: a penalty that evens out shares which the rows cannot tell
# apart.
_EVENNESS = 2.0
# Axes that are estimated from fewer rows for each output follow the noise.
_ROWS_PER_AXIS = 4
# Of an output's variance. A lower noise level would let one output alone decide for all.
_MIN_NOISE = 0.03


class RidgeChoice(NamedTuple):
    """A ridge for each axis of the outputs. That is an output kernel, with those axes as its eigenvectors."""

    #: (outputs,), places in the list of ridges.
    places: Tensor
    to_axes: Tensor
    from_axes: Tensor
    #: (rows, outputs), held out.
    residuals: Tensor


def choose_ridges(residuals: Tensor, y: Tensor) -> RidgeChoice:
    """For each output, or for each principal axis if that is clearly better.

    `residuals` are (rows, ridges, outputs), and y has the centred targets of all rows. Both are weighted.
    """
    identity = torch.eye(y.shape[1]).to(y)
    plain = _choose_along(residuals, identity, identity)
    if not 1 < y.shape[1] <= len(y) / _ROWS_PER_AXIS:
        return plain
    noise = noise_levels(plain.residuals.square().mean(0), y.square().mean(0))
    axes = torch.linalg.eigh((y / noise).T @ (y / noise)).eigenvectors
    turned = _choose_along(residuals @ (axes / noise[:, None]), axes / noise[:, None], axes.T * noise)
    errors = plain.residuals.square()
    gains = ((errors - turned.residuals.square()) / errors.mean(0).clamp_min(1e-30)).sum(1)
    return turned if is_clear_gain(gains) else plain


def _choose_along(residuals: Tensor, to_axes: Tensor, from_axes: Tensor) -> RidgeChoice:
    """An axis leaves the ridge that suits all only where its own is clearly better."""
    errors = residuals.square().mean(0)
    common, own = errors.clamp_min(1e-30).log().sum(1).argmin().expand(errors.shape[1]), errors.argmin(0)

    def at(places: Tensor) -> Tensor:
        return residuals.gather(1, places.expand(len(residuals), 1, -1))[:, 0]

    places = torch.where(is_clear_gain(at(common).square() - at(own).square()), own, common)
    return RidgeChoice(places, to_axes, from_axes, at(places) @ from_axes)


def is_clear_gain(gains: Tensor) -> Tensor:
    """Whether the mean over the rows exceeds its standard error."""
    return gains.mean(0) > gains.std(0, correction=0) / len(gains) ** 0.5


def noise_levels(errors: Tensor, variances: Tensor) -> Tensor:
    """(outputs,): standard deviations, from held-out mean squared errors, which may be NaN."""
    levels = errors.fmin(variances).maximum(_MIN_NOISE * variances)
    return torch.where(variances > 1e-20, levels, 1).sqrt()


def choose_shares(residuals: Tensor, is_pooled: bool) -> Tensor:
    """(candidates, outputs): weights that sum to 1 and minimise the held-out error. This is stacking.

    `residuals` are (candidates, rows, outputs), with NaN where there is none. An output that has none goes
    to the first candidate.
    """
    is_known, count = ~residuals.isnan().any(0), len(residuals)
    known = (residuals.nan_to_num() * is_known).permute(2, 0, 1)
    moments, rows = known @ known.mT, is_known.sum(0).clamp_min(1)
    if is_pooled:
        moments, rows = moments.sum(0, keepdim=True), rows[:1]
    least = moments.diagonal(0, 1, 2).amin(1).maximum(1e-12 * moments.amax((1, 2))).clamp_min(1e-300)
    evenness = (_EVENNESS / rows.double().sqrt())[:, None, None] * torch.eye(count).to(moments)
    shares = minimise_on_simplex(moments / least[:, None, None] + evenness).T.to(residuals)
    return shares.where(is_known.any(0), torch.eye(count).to(shares)[:, :1])
