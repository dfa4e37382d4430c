"""Standardisation, in float64 so that a large mean costs no precision, and in one pass over lazy data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor

from kernwerk._arrays import as_tensor, paired_tensors
from kernwerk._data.lazy import Samples
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs, Split

# Keeps each float64 intermediate at 32 MB.
_MAX_CHUNK_VALUES = 2**22
# Rounding gives a constant column a standard deviation of a few float64 epsilons, relative to its mean.
_CONSTANT_RTOL = 1e-14
# A column that varies only in rows of almost no weight keeps its plain scale.
_WEIGHTED_RTOL = 1e-8


@dataclass(frozen=True)
class Scaler:
    """The standardisation (x − mean) / scale that runs apply, for estimators that must do the same.

    It takes arrays, series and tensors, and returns tensors.

    Attributes:
        mean: The float64 means: (d,) for a table, or (channels, 1, 1) for images.
        scale: The standard deviations, in the same shape. `of` gives a constant column the scale 1.
    """

    mean: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        vars(self).update(mean=as_tensor(self.mean, "mean"), scale=as_tensor(self.scale, "scale"))

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> "Scaler":
        """Fit a mean and a standard deviation to each column or image channel, ignoring NaN.

        Args:
            values: A table, (n, d), or images, (n, channels, height, width).
            weights: (n,), how much each sample counts. By default all count alike.
        """
        values, weights = paired_tensors(values=values, weights=weights)
        if weights is not None and weights.shape != values.shape[:1]:
            raise KernwerkError(f"There are {len(values)} samples, but weights of {tuple(weights.shape)}.")
        return Moments.measure(values).scaler(None if weights is None else Moments.measure(values, weights))

    @classmethod
    def identity(cls) -> "Scaler":
        """Make a scaler that changes nothing."""
        return cls(torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64))

    def apply(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Standardise (n, ...) samples. The result has this dtype, and their shape and device."""
        if isinstance(values, Inputs):  # They are never standardised, and integers stay integers.
            return values.map(lambda each: each.to(dtype) if each.is_floating_point() else each)
        (values,) = paired_tensors(values=values)
        mean, scale = self.mean.to(values.device), self.scale.to(values.device)
        parts = [(part - mean).div_(scale).to(dtype) for part in _chunks(values)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def undo(self, values: Tensor) -> Tensor:
        """Convert standardised (n, ...) samples back to their original units, in float64."""
        (values,) = paired_tensors(values=values)
        return values.double() * self.scale.to(values.device) + self.mean.to(values.device)


@dataclass(frozen=True)
class Moments:
    """Count, mean and sum of squares. `+` merges those of two batches (Chan's parallel formula)."""

    count: Tensor
    mean: Tensor
    #: The sum of the squared deviations from the mean.
    squares: Tensor

    @classmethod
    def measure(cls, values: Tensor, weights: Tensor | None = None) -> "Moments":
        axes, chunks = [0, *range(2, values.ndim)], _chunks(values)

        def total(term: Callable[[Tensor], Tensor]) -> Tensor:
            terms = map(term, chunks)
            if weights is not None:
                column = weights.to(values.device, torch.float64).view(-1, *[1] * (values.ndim - 1))
                terms = map(torch.mul, terms, column.split(len(chunks[0])))
            return reduce(torch.add, (each.nansum(axes, keepdim=True) for each in terms))

        count = total(lambda chunk: ~chunk.isnan())
        mean = total(lambda chunk: chunk.double()) / count
        squares = total(lambda chunk: (chunk - mean).square_())
        return cls(count[0], mean[0], squares[0])

    def __add__(self, other: "Moments") -> "Moments":
        count, delta = self.count + other.count, other.mean - self.mean
        between = delta.square() * self.count * other.count / count
        return Moments(count, self.mean + delta * other.count / count, self.squares + other.squares + between)

    @property
    def deviation(self) -> Tensor:
        return (self.squares / self.count).sqrt()

    def scaler(self, weighted: "Moments | None" = None) -> Scaler:
        """`weighted` has the same samples' moments under their weights, if they have any."""
        scale = self.deviation.where(self.deviation > _CONSTANT_RTOL * self.mean.abs(), 1)
        if weighted is None:
            return Scaler(self.mean, scale)
        varies = weighted.deviation > _WEIGHTED_RTOL * scale
        return Scaler(weighted.mean, weighted.deviation.where(varies, scale))


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    values = values.byte() if values.dtype == torch.bool else values  # torch subtracts from no booleans.
    rows = _MAX_CHUNK_VALUES // max(values.shape[1:].numel(), 1)
    return values.split(max(rows, 1)) if values.ndim > 1 else (values,)


@dataclass(frozen=True)
class InputStatistics:
    moments: Moments
    #: (2, *input_shape): the minimum and maximum of each input.
    min_max: Tensor

    @classmethod
    def measure(cls, split: Samples, ranks: Ranks) -> "InputStatistics":
        def of_batches(batches: Iterable[Split]) -> InputStatistics:
            return reduce(
                add, (cls(Moments.measure(batch.inputs), _min_max(batch.inputs)) for batch in batches)
            )

        return reduce(add, split._summarise(of_batches, ranks))

    def __add__(self, other: "InputStatistics") -> "InputStatistics":
        return InputStatistics(
            self.moments + other.moments, _min_max(torch.cat([self.min_max, other.min_max]))
        )

    def scaler(self, weighted: Moments | None = None) -> Scaler:
        """Constant columns get an infinite scale: their weights are untrained, so they must stay 0."""
        scaler, (low, high) = self.moments.scaler(weighted), self.min_max
        if low.ndim != 1:
            return scaler
        return Scaler(scaler.mean, scaler.scale.masked_fill(low == high, torch.inf))


def _min_max(values: Tensor) -> Tensor:
    return torch.stack(values.aminmax(dim=0))
