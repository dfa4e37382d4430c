"""The moments and the range of a split's inputs, in one pass where it is lazy."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor

from kernwerk._data.lazy import Samples
from kernwerk._data.scaling import Moments, Scaler
from kernwerk._distributed.ranks import Ranks
from kernwerk._interfaces.data import Split


@dataclass(frozen=True)
class InputStatistics:
    moments: Moments
    #: (2, *input_shape): the minimum and maximum of each input.
    min_max: Tensor

    @classmethod
    def of(cls, split: Samples, ranks: Ranks) -> "InputStatistics":
        def of_batches(batches: Iterable[Split]) -> InputStatistics:
            return reduce(add, (cls(Moments.of(batch.inputs), _min_max(batch.inputs)) for batch in batches))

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
