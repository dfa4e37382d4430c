"""A pilot ridge regression that looks at the data before a model does, and helpers for rows and labels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kernwerk._data.scaling import Scaler

# A pilot is fitted to no more rows and columns, and applied to chunks of so many values.
_MAX_ROWS, _MAX_COLUMNS, _CHUNK_VALUES = 1000, 256, 2**18
_RIDGES_PER_ROW = torch.logspace(-8, 2, 21, dtype=torch.float64)
_LANDMARKS = 32
# A pilot with a larger share of the degrees of freedom would learn a dependence among the rows by heart.
_PILOT_SHARE = 0.1
#: In the units of `skew_score`.
CLEAR_SKEW = 3.0


@dataclass(frozen=True)
class Pilot:
    """Ridge regression on a sample of the rows. It sees a missing target as the mean."""

    rows: Tensor
    #: The sample's standardised features are left·diag(values)·right.
    left: Tensor
    values: Tensor
    right: Tensor
    inputs: Tensor
    features: Callable[[Tensor], Tensor]

    @classmethod
    def fit(cls, inputs: Tensor, extra: Callable[[Tensor], Tensor] | None = None) -> Self:
        """`extra` makes further features from rows of the inputs."""
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(len(inputs), generator=generator)[:_MAX_ROWS]
        scaler, width = Scaler.of(inputs[rows]), inputs.shape[1]
        sketch = None
        if width > _MAX_COLUMNS:
            sketch = torch.randn(width, _MAX_COLUMNS, generator=generator).double()

        def raw(x: Tensor) -> Tensor:
            linear = scaler.apply(x, torch.float64)
            linear = linear if sketch is None else linear @ sketch / width**0.5
            return linear if extra is None else torch.cat([linear, extra(x)], 1)

        sample = raw(inputs[rows])
        mean = sample.mean(0)
        squares, axes = torch.linalg.eigh((sample - mean).T @ (sample - mean))
        kept = squares > 1e-10 * squares[-1]
        values, axes = squares[kept].sqrt(), axes[:, kept]
        return cls(rows, (sample - mean) @ axes / values, values, axes.T, inputs, lambda x: raw(x) - mean)

    def held_out(self, targets: Tensor, share: float = 1.0) -> tuple[Tensor, Tensor]:
        """The sampled rows' leave-one-out predictions of their (rows, outputs) targets, and the coefficients.

        The fit may use `share` of the sample's degrees of freedom.
        """
        mean, count = targets.nanmean(0).nan_to_num(), len(targets)
        y = (targets - mean).nan_to_num()
        shrinkage = 1 / (1 + count * _RIDGES_PER_ROW[:, None] / self.values.square())
        shrinkage = shrinkage[(shrinkage.sum(1) <= share * count) | (_RIDGES_PER_ROW[-1] == _RIDGES_PER_ROW)]
        loadings = self.left.T @ y
        one_minus_leverage = (1 - 1 / count - shrinkage @ self.left.square().T).clamp_min(1e-9)

        def left_out_residuals(place: int) -> Tensor:
            fitted = self.left @ (shrinkage[place, :, None] * loadings)
            return (y - fitted) / one_minus_leverage[place, :, None]

        def loss(place: int) -> Tensor:
            return left_out_residuals(place).abs().mean(0).clamp_min(1e-30).log().sum()

        best = min(range(len(shrinkage)), key=loss)
        coefficients = self.right.T @ (loadings * (shrinkage[best] / self.values)[:, None])
        return mean + y - left_out_residuals(best), coefficients

    def residuals(self, targets: Tensor, fitted_to: Tensor | None = None, share: float = 1.0) -> Tensor:
        """(n, outputs), of all rows. `fitted_to` replaces the sampled rows' targets in the fit."""
        y = targets[self.rows].double() if fitted_to is None else fitted_to
        own, weights = self.held_out(y, share)
        predictions = torch.empty_like(targets, dtype=torch.float64)
        if len(y) < len(targets):
            parts = self.inputs.split(max(_CHUNK_VALUES // (self.inputs.shape[1] + _LANDMARKS), 1))
            predictions = torch.cat([self.features(part) @ weights for part in parts])
            predictions += y.nanmean(0).nan_to_num()
        return targets - predictions.index_copy_(0, self.rows, own)


def pilot_residuals(x: Tensor, y: Tensor, curved: Sequence[int] = (), knots: int = 0) -> Tensor:
    """Of a `Pilot` that is linear, or piecewise linear in the `curved` columns. A missing target gives 0."""
    pilot = Pilot.fit(x, _hinge_features(x, curved, knots) if curved and knots else None)
    return pilot.residuals(y, share=_PILOT_SHARE + len(curved) * knots / len(pilot.rows)).nan_to_num()


def _hinge_features(inputs: Tensor, columns: Sequence[int], knots: int) -> Callable[[Tensor], Tensor]:
    """A basis for piecewise linear functions of each of these columns, with knots at quantiles."""
    sample = inputs[:: math.ceil(len(inputs) / _MAX_ROWS), columns].double()
    places = sample.quantile(torch.linspace(0, 1, knots + 2, dtype=torch.float64)[1:-1], 0)
    scales = Scaler.of(sample).scale
    return lambda x: ((x[:, columns].double()[:, None] - places) / scales).clamp_min(0).flatten(1)


def gaussian_features(inputs: Tensor) -> Callable[[Tensor], Tensor]:
    """Gaussian kernel features, so that a curve in the data is not taken for noise."""
    sample = inputs[:: math.ceil(len(inputs) / _MAX_ROWS)]
    scaler, width = Scaler.of(sample), inputs.shape[1]
    landmarks = scaler.apply(sample[:: math.ceil(len(sample) / _LANDMARKS)], torch.float64)
    return lambda x: (torch.cdist(scaler.apply(x, torch.float64), landmarks).square() / -width).exp()


def skew_score(values: Tensor) -> Tensor:
    """The skewness down the rows, in standard errors of a normal sample's. NaN is left out."""
    centred, count = values - values.nanmean(0), (~values.isnan()).sum(0)
    return centred.pow(3).nanmean(0) / centred.square().nanmean(0) ** 1.5 * (count / 6) ** 0.5


def label_sums(values: Tensor, labels: Tensor) -> Tensor:
    return values.new_zeros(len(labels.bincount()), values.shape[1]).index_add_(0, labels, values)


def label_means(values: Tensor, labels: Tensor) -> Tensor:
    return label_sums(values, labels) / labels.bincount()[:, None]


def first_rows(labels: Tensor) -> Tensor:
    """The first row with each of the labels from 0 up."""
    first = labels.new_full((int(labels.max()) + 1,), len(labels))
    return first.scatter_reduce_(0, labels, torch.arange(len(labels)), "amin")


def row_hashes(rows: Tensor) -> Tensor:
    """A 64-bit hash of each row, which is the same for rows that are equal in float32."""
    factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    parts = rows.split(max(_CHUNK_VALUES // rows.shape[1], 1))
    # Adding 0 turns −0 into 0.
    bits = ((part.to("cpu", torch.float32) + 0.0).view(torch.int32) for part in parts)
    return torch.cat([(part * factors).sum(1) for part in bits])
