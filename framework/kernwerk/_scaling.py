"""Standardisation, in float64 so that a large offset costs no digits."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scaler:
    """The standardisation that runs apply, for estimators that must do the same."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Scaler":
        """One mean and deviation for each column of a table, or each channel of an image. NaN is skipped."""
        values, axes = values.double(), [0, *range(2, values.ndim)]
        mean = values.nanmean(axes, keepdim=True)
        scale = (values - mean).square_().nanmean(axes, keepdim=True).sqrt()
        varies = scale > 1e-14 * mean.abs()  # A constant column's deviation is rounding, not always 0.
        return cls(mean[0], torch.where(varies, scale, 1)[0])

    @classmethod
    def identity(cls) -> "Scaler":
        return cls(torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64))

    def apply(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return (values - self.mean).div_(self.scale).to(dtype)

    def undo(self, values: Tensor) -> Tensor:
        return values.double() * self.scale + self.mean
