"""Standardisation, in float64 so that a large mean costs no precision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

# Keeps each float64 intermediate at 32 MB.
_MAX_CHUNK_VALUES = 2**22
# Rounding gives a constant column a standard deviation of a few float64 epsilons, relative to its mean.
_CONSTANT_RTOL = 1e-14
# A column that varies only in rows of almost no weight keeps its plain scale.
_WEIGHTED_RTOL = 1e-8


@dataclass(frozen=True)
class Scaler:
    """The standardisation (x − mean) / scale that runs apply, for estimators that must do the same.

    Attributes:
        mean: The float64 means: (d,) for a table, or (channels, 1, 1) for images.
        scale: The standard deviations, in the same shape. `of` gives a constant column the scale 1.
    """

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> "Scaler":
        """Fit a mean and a standard deviation to each column or image channel, ignoring NaN.

        Args:
            values: A table, (n, d), or images, (n, channels, height, width).
            weights: (n,), how much each sample counts. By default all count alike.

        Returns:
            The fitted scaler.
        """
        plain = Moments.of(values).scaler()
        if weights is None:
            return plain
        weighted = Moments.weighted(values, weights)
        scale = (weighted.squares / weighted.count).sqrt()
        return cls(weighted.mean, scale.where(scale > _WEIGHTED_RTOL * plain.scale, plain.scale))

    @classmethod
    def identity(cls) -> "Scaler":
        """Make a scaler that changes nothing.

        Returns:
            A scaler with mean 0 and scale 1.
        """
        return cls(torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64))

    def apply(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Standardise values.

        Args:
            values: Samples in their original units, (n, ...).
            dtype: The dtype of the result.

        Returns:
            The standardised values, in the same shape and on the same device.
        """
        mean, scale = self.mean.to(values.device), self.scale.to(values.device)
        parts = [(part - mean).div_(scale).to(dtype) for part in _chunks(values)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def undo(self, values: Tensor) -> Tensor:
        """Convert standardised values back to their original units.

        Args:
            values: Standardised samples, (n, ...).

        Returns:
            The values in float64, in the same shape and on the same device.
        """
        return values.double() * self.scale.to(values.device) + self.mean.to(values.device)


@dataclass(frozen=True)
class Moments:
    """Count, mean and sum of squares. `+` merges those of two batches (Chan's parallel formula)."""

    count: Tensor
    mean: Tensor
    #: The sum of the squared deviations from the mean.
    squares: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        axes = [0, *range(2, values.ndim)]
        count = sum((~part.isnan()).sum(axes, keepdim=True) for part in _chunks(values))
        mean = sum(part.double().nansum(axes, keepdim=True) for part in _chunks(values)) / count
        squares = sum((part - mean).square_().nansum(axes, keepdim=True) for part in _chunks(values))
        return cls(*(cast(Tensor, each)[0] for each in (count, mean, squares)))

    @classmethod
    def weighted(cls, values: Tensor, weights: Tensor) -> "Moments":
        axes, parts = [0, *range(2, values.ndim)], _chunks(values)
        shares = weights.to(values.device, torch.float64).view(-1, *[1] * (values.ndim - 1))

        def total(term: Callable[[Tensor], Tensor]) -> Tensor:
            pairs = zip(parts, shares.split(len(parts[0])), strict=True)
            sums = [(term(part) * share).nansum(axes, keepdim=True)[0] for part, share in pairs]
            return torch.stack(sums).sum(0)

        count = total(lambda part: ~part.isnan())
        mean = total(lambda part: part) / count
        return cls(count, mean, total(lambda part: (part - mean).square()))

    def __add__(self, other: "Moments") -> "Moments":
        count, delta = self.count + other.count, other.mean - self.mean
        between = delta.square() * self.count * other.count / count
        return Moments(count, self.mean + delta * other.count / count, self.squares + other.squares + between)

    def scaler(self) -> Scaler:
        scale = (self.squares / self.count).sqrt()
        varies = scale > _CONSTANT_RTOL * self.mean.abs()
        return Scaler(self.mean, torch.where(varies, scale, 1))


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    rows = _MAX_CHUNK_VALUES // max(values.shape[1:].numel(), 1)
    return values.split(max(rows, 1)) if values.ndim > 1 else (values,)
