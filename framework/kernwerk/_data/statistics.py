"""The moments and the range of a split's inputs, in one pass where it is lazy."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor

from kernwerk._data.lazy import LazySplit
from kernwerk._data.scaling import Moments, Scaler
from kernwerk._distributed.ranks import Ranks
from kernwerk._interfaces.data import Split


@dataclass(frozen=True)
class InputStatistics:
    moments: Moments
    #: (2, *input shape): the least and the greatest value of each input.
    ends: Tensor

    @classmethod
    def of(cls, rows: Split | LazySplit, ranks: Ranks) -> "InputStatistics":
        def of_batches(batches: Iterable[Split]) -> InputStatistics:
            return reduce(add, (cls(Moments.of(batch.inputs), _ends(batch.inputs)) for batch in batches))

        return (
            of_batches([rows])
            if isinstance(rows, Split)
            else reduce(add, rows._summarised(of_batches, ranks))
        )

    def __add__(self, other: "InputStatistics") -> "InputStatistics":
        return InputStatistics(self.moments + other.moments, _ends(torch.cat([self.ends, other.ends])))

    def scaler(self) -> Scaler:
        """A column that never varied has untrained weights, so a later change must not reach the model."""
        scaler, (least, greatest) = self.moments.scaler(), self.ends
        if least.ndim != 1:
            return scaler
        return Scaler(scaler.mean, scaler.scale.masked_fill(least == greatest, torch.inf))


def _ends(values: Tensor) -> Tensor:
    return torch.stack(values.aminmax(dim=0))
