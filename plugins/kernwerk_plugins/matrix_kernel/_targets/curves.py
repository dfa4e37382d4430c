"""Outputs that are points on a curve. They are fitted in a smooth basis, which extends between them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError, as_tensor
from kernwerk_plugins.kernels import Matern
from kernwerk_plugins.matrix_kernel._targets.completion import fill_gaps

# The work grows with the cube of the points.
_MAX_POINTS = 4096
# The curves and points that choose the smoothness.
_SAMPLE_CURVES, _SAMPLE_POINTS = 256, 512
_BANDWIDTHS = 10
_CURVE_RIDGES = torch.logspace(-7, 1, 17, dtype=torch.float64)
# Of the largest eigenvalue. Dividing by a smaller one would amplify rounding between the points.
_MIN_EIGENVALUE = 1e-11
# Of the variance among the curves. A curve with more in its gaps is left out, unless most are like that.
_MAX_UNCERTAINTY = 0.2


def _check_coordinates(given: Any, name: str) -> Tensor:
    """(points, dimensions)"""
    try:
        values = as_tensor(given).detach().to("cpu", torch.float64, copy=True)
    except KernwerkError:
        values = torch.empty(0)
    if values.ndim > 2 or not values.numel() or not values.isfinite().all():
        raise KernwerkError(f"{name} must be finite numbers: one for each point, or a row of them.")
    return values.reshape(len(torch.atleast_1d(values)), -1)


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
    def fit(cls, given: Any, y: Tensor) -> "CurveBasis":
        """Bandwidth and noise are the likeliest. A direction stays if all rows together can see it."""
        t, y = _check_coordinates(given, "output_coordinates"), y.double().cpu()
        if len(t) != y.shape[1] or not 2 < len(t.unique(dim=0)) == len(t) <= _MAX_POINTS:
            raise KernwerkError(
                f"There are {y.shape[1]:,} outputs and {len(t.unique(dim=0)):,} different "
                f"output_coordinates. Give each output its own; curves need from 3 to {_MAX_POINTS:,}."
            )
        sample, points = (
            y[:: math.ceil(len(y) / _SAMPLE_CURVES)],
            slice(0, None, math.ceil(len(t) / _SAMPLE_POINTS)),
        )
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
    def from_state(cls, fields: dict[str, Any]) -> "CurveBasis":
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


def _choose_smoothness(t: Tensor, curves: Tensor) -> tuple[float, float]:
    """The bandwidth and the ridge with the greatest marginal likelihood."""
    distances = torch.cdist(t, t, compute_mode="donot_use_mm_for_euclid_dist")
    ends = distances.topk(2, largest=False).values[:, 1].median().item(), 2 * distances.max().item()
    found = []
    for bandwidth in np.geomspace(*ends, _BANDWIDTHS).tolist():
        values, vectors = torch.linalg.eigh(Matern(bandwidth)(t, t))
        variances = values.clamp_min(0) + _CURVE_RIDGES[:, None]
        signals = ((curves @ vectors).square().mean(0) / variances).mean(1).clamp_min(1e-300)
        loss, best = (signals.log() + variances.log().mean(1)).min(0)
        found.append((loss.item(), bandwidth, _CURVE_RIDGES[best].item()))
    return min(found)[1:]


def _fill_roughly(y: Tensor, gram: Tensor, ridge: float) -> Tensor:
    """Roughly: by the conditional mean of a Gaussian process, about each curve's own mean."""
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
