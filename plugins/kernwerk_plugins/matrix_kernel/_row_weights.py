"""Weights on the training rows. A weighted fit is a plain one to the centred rows times √weight."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowWeights:
    #: (rows, 1), all positive.
    values: Tensor

    @classmethod
    def from_given(cls, given: Tensor | None, like: Tensor) -> "RowWeights":
        return cls(like.new_ones(len(like), 1) if given is None else given[:, None].to(like))

    def __getitem__(self, rows: Tensor) -> "RowWeights":
        return RowWeights(self.values[rows])

    @property
    def roots(self) -> Tensor:
        return self.values.sqrt()

    def mean(self, v: Tensor) -> Tensor:
        """Of each column of (rows, k), without its NaN."""
        tiny = torch.finfo(v.dtype).tiny
        return (self.values * v).nansum(0) / (self.values * ~v.isnan()).sum(0).clamp_min(tiny)

    def variance(self, v: Tensor) -> Tensor:
        return self.mean((v - self.mean(v)).square())
