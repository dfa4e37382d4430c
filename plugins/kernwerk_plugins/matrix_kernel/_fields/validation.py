"""The held-out error of one kernel, along the path of the penalty."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.linalg import RidgeMoments, RidgeSpectrum
from kernwerk_plugins.matrix_kernel._fields.low_rank import (
    LandmarkFeatures,
    choose_tolerance,
)
from kernwerk_plugins.matrix_kernel._fields.mixture import Mixture
from kernwerk_plugins.matrix_kernel._fields.samples import FieldSamples

# The held-out error hardly changes beyond this many values.
_MAX_SCORED = 20_000
# The features are found again if the best ridge asks for a tolerance this many times as small.
_TOLERANCE_MARGIN = 10
# Features that are too coarse can ask for any small ridge, so the tolerance falls by this factor at most.
_MAX_TIGHTENING = 1e-3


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
