"""A stack that is spread over the ranks, as the first one sees it.

Each rank's portion is a `Stack` with some columns of every dense kernel, and some of the factored kernels.
The portions add up to the whole, and so do their products, traces and variances.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._grams.stack import Combined, Stack


@dataclass(frozen=True)
class ShardedStack:
    shard: Shard
    dense_owner: Tensor
    factor_owner: Tensor
    scales: Tensor
    #: The training rows that it stands for. A fold needs no copy: its other rows get coefficients of 0.
    rows: Tensor

    @classmethod
    def of(cls, shard: Shard) -> "ShardedStack":
        portion, rows = _portion(shard), torch.arange(len(shard.x), device=shard.x.device)
        return cls(shard, portion.dense_owner, shard.dispatch(_factor_owner), portion.scales, rows)

    def combine(self, weights: Tensor) -> "ShardedCombined":
        return ShardedCombined(self, weights * self.scales)

    def traces(self, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
        return (
            self.shard.dispatch(_traces, self.padded(coefficients), output_kernel) * self.scales
        ).clamp_min_(0)

    def variances(self, rows: int, centred: bool) -> Tensor:
        assert rows == len(self.shard.x), "only for all rows"
        return self.shard.dispatch(_variances, rows, centred) * self.scales

    def restricted(self, kept: Tensor) -> "ShardedStack":
        return replace(self, scales=self.scales * kept)

    def subset(self, rows: Tensor) -> "ShardedStack":
        return replace(self, rows=self.rows[rows])

    def padded(self, v: Tensor) -> Tensor:
        return v.new_zeros(len(self.shard.x), v.shape[1]).index_add_(0, self.rows, v)


@dataclass(frozen=True)
class ShardedCombined:
    stack: ShardedStack
    weights: Tensor

    def __matmul__(self, v: Tensor) -> Tensor:
        return self.stack.shard.dispatch(_product, self.weights, self.stack.padded(v))[self.stack.rows]

    @property
    def rank_bound(self) -> int:
        stack, weights = self.stack, self.weights
        if weights[stack.dense_owner].any():
            return len(stack.rows)
        return min(len(stack.rows), int(weights[stack.factor_owner].count_nonzero()))

    @property
    def factor(self) -> Tensor:
        return self.stack.shard.dispatch(_factor, self.weights)[:, self.stack.rows]

    def matrix(self) -> Tensor:
        return self.stack.shard.dispatch(_matrix, self.weights)[self.stack.rows[:, None], self.stack.rows]


AnyStack = Stack | ShardedStack
AnyCombined = Combined | ShardedCombined


def _portion(shard: Shard) -> Stack:
    assert shard.stack is not None
    return shard.stack


def _combined(shard: Shard, weights: Tensor) -> Combined:
    if shard.combined is None or not torch.equal(shard.combined[0], weights):
        shard.combined = None  # Frees the last sum before the next is made.
        shard.combined = weights, _portion(shard).combine(weights)
    return shard.combined[1]


def _product(shard: Shard, weights: Tensor, v: Tensor) -> Tensor:
    return shard.ranks.sum(_combined(shard, weights) @ v)


def _matrix(shard: Shard, weights: Tensor) -> Tensor:
    return shard.ranks.sum(_combined(shard, weights).matrix())


def _factor(shard: Shard, weights: Tensor) -> Tensor:
    return shard.ranks.gather(_combined(shard, weights).factor)


def _factor_owner(shard: Shard) -> Tensor:
    return shard.ranks.gather(_portion(shard).factor_owner)


def _traces(shard: Shard, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
    return shard.ranks.sum(_portion(shard).raw_traces(coefficients, output_kernel))


def _variances(shard: Shard, rows: int, centred: bool) -> Tensor:
    return shard.ranks.sum(_portion(shard).variances(rows, centred))
