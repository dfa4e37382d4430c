"""A `GramStack` that is sharded over the ranks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._grams.stack import CombinedGram, GramStack
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights


@dataclass(frozen=True)
class ShardedGramStack:
    """A `GramStack` that is sharded over the ranks, as seen from rank 0.

    Each rank's local stack has some columns of every dense kernel, and some of the factored kernels. The
    local stacks add up to the whole, and so do their products, traces and variances.
    """

    shard: Shard
    dense_owner: Tensor
    factor_owner: Tensor
    scales: Tensor
    #: The training rows that it stands for. A fold needs no copy: its other rows get coefficients of 0.
    rows: Tensor

    @classmethod
    def from_shard(cls, shard: Shard) -> "ShardedGramStack":
        local, rows = _local_stack(shard), torch.arange(len(shard.x), device=shard.x.device)
        return cls(shard, local.dense_owner, shard.dispatch(_factor_owner), local.scales, rows)

    def combine(self, weights: Tensor) -> "ShardedCombinedGram":
        return ShardedCombinedGram(self, weights * self.scales)

    def traces(self, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
        return (self.shard.dispatch(_traces, self.pad(coefficients), output_kernel) * self.scales).clamp_min_(
            0
        )

    def images(self, v: Tensor, kernels: Tensor) -> Tensor:
        found = self.shard.dispatch(_images, self.pad(v), kernels)
        return found[:, self.rows] * self.scales[kernels, None, None]

    def weigh(self, weights: RowWeights, centred: bool) -> Tensor:
        return self.shard.dispatch(_weigh, weights.values, centred)

    def variances(self, rows: float, centred: bool) -> Tensor:
        assert rows == len(self.shard.x), "only for all rows"
        return self.shard.dispatch(_variances, rows, centred) * self.scales

    def restrict(self, kept: Tensor) -> "ShardedGramStack":
        return replace(self, scales=self.scales * kept)

    def subset(self, rows: Tensor) -> "ShardedGramStack":
        return replace(self, rows=self.rows[rows])

    def pad(self, v: Tensor) -> Tensor:
        return v.new_zeros(len(self.shard.x), v.shape[1]).index_add_(0, self.rows, v)


@dataclass(frozen=True)
class ShardedCombinedGram:
    stack: ShardedGramStack
    weights: Tensor

    def __matmul__(self, v: Tensor) -> Tensor:
        return self.stack.shard.dispatch(_product, self.weights, self.stack.pad(v))[self.stack.rows]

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


AnyGramStack = GramStack | ShardedGramStack
AnyCombinedGram = CombinedGram | ShardedCombinedGram


def _local_stack(shard: Shard) -> GramStack:
    assert shard.stack is not None
    return shard.stack


def _combine(shard: Shard, weights: Tensor) -> CombinedGram:
    if shard.combined is None or not torch.equal(shard.combined[0], weights):
        shard.combined = None  # Frees the last sum before the next is made.
        shard.combined = weights, _local_stack(shard).combine(weights)
    return shard.combined[1]


def _product(shard: Shard, weights: Tensor, v: Tensor) -> Tensor:
    return shard.ranks.sum(_combine(shard, weights) @ v)


def _matrix(shard: Shard, weights: Tensor) -> Tensor:
    return shard.ranks.sum(_combine(shard, weights).matrix())


def _factor(shard: Shard, weights: Tensor) -> Tensor:
    return shard.ranks.gather(_combine(shard, weights).factor)


def _factor_owner(shard: Shard) -> Tensor:
    return shard.ranks.gather(_local_stack(shard).factor_owner)


def _traces(shard: Shard, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
    return shard.ranks.sum(_local_stack(shard).raw_traces(coefficients, output_kernel))


def _images(shard: Shard, v: Tensor, kernels: Tensor) -> Tensor:
    return shard.ranks.sum(_local_stack(shard).images(v, kernels))


def _weigh(shard: Shard, weights: Tensor, centred: bool) -> Tensor:
    shard.combined = None
    return _local_stack(shard).weigh(RowWeights(weights), centred, shard.ranks)


def _variances(shard: Shard, rows: float, centred: bool) -> Tensor:
    return shard.ranks.sum(_local_stack(shard).variances(rows, centred))
