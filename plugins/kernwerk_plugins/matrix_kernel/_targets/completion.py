"""Fills the gaps in curves, from their own points and from the shapes of the other curves."""

import math

import torch
from torch import Tensor

_EM_ROUNDS = 30
# Bound the work of a round, which grows with the curves and the cube of the directions.
_MAX_DIRECTIONS, _MAX_CURVES = 64, 512
# In curves, the weight of the smooth prior in the covariance. It keeps directions alive that few curves show.
_PRIOR_WEIGHT = 0.01


def fill_gaps(y: Tensor, vectors: Tensor, values: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The curves without NaN; and each one's uncertainty, as a share of the variance among them.

    The curves' coefficients on `vectors` are taken as normal, and their mean and covariance are fitted by
    expectation maximisation. It starts from a Gaussian process with these `values` and this `ridge`.
    """
    basis, sample = vectors[:, -_MAX_DIRECTIONS:], y[:: math.ceil(len(y) / _MAX_CURVES)]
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
