"""Standardisation, in float64 so that a large offset costs no digits."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

_NUMBERS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Scaler:
    """The standardisation that runs apply, for estimators that must do the same."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Scaler":
        """One mean and deviation for each column of a table, or each channel of an image. NaN is skipped."""
        return Moments.of(values).scaler()

    @classmethod
    def identity(cls) -> "Scaler":
        return cls(torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64))

    def apply(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        mean, scale = self.mean.to(values.device), self.scale.to(values.device)
        parts = [(part - mean).div_(scale).to(dtype) for part in _parts(values)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def undo(self, values: Tensor) -> Tensor:
        return values.double() * self.scale.to(values.device) + self.mean.to(values.device)


@dataclass(frozen=True)
class Moments:
    """What a `Scaler` is made from. Those of two batches add up to those of all their rows."""

    count: Tensor
    mean: Tensor
    #: The sum of the squared deviations from the mean.
    squares: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        axes = [0, *range(2, values.ndim)]
        count = sum((~part.isnan()).sum(axes, keepdim=True) for part in _parts(values))
        mean = sum(part.double().nansum(axes, keepdim=True) for part in _parts(values)) / count
        squares = sum((part - mean).square_().nansum(axes, keepdim=True) for part in _parts(values))
        return cls(*(cast(Tensor, each)[0] for each in (count, mean, squares)))

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap.square() * self.count * other.count / count
        return Moments(count, self.mean + gap * other.count / count, self.squares + other.squares + between)

    def scaler(self) -> Scaler:
        scale = (self.squares / self.count).sqrt()
        varies = scale > 1e-14 * self.mean.abs()  # A constant column's deviation is rounding, not always 0.
        return Scaler(self.mean, torch.where(varies, scale, 1))


def _parts(values: Tensor) -> tuple[Tensor, ...]:
    """So that the float64 intermediates of a large table stay small."""
    rows = _NUMBERS_AT_ONCE // max(values.shape[1:].numel(), 1)
    return values.split(max(rows, 1)) if values.ndim > 1 else (values,)
