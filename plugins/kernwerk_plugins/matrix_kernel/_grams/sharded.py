"""A stack that is spread over the ranks, as the first one sees it.

Each rank's portion is a `Stack` with some columns of every dense kernel, and some of the factored kernels.
The portions add up to the whole, and so do their products, traces and variances.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._grams.shard import Team
from kernwerk_plugins.matrix_kernel._grams.stack import Combined, Stack


@dataclass(frozen=True)
class DividedStack:
    team: Team
    dense_owner: Tensor
    factor_owner: Tensor
    scales: Tensor
    #: The training rows that it stands for. A fold needs no copy: its other rows get coefficients of 0.
    rows: Tensor

    @classmethod
    def of(cls, team: Team) -> "DividedStack":
        portion, rows = _portion(team), torch.arange(len(team.x), device=team.x.device)
        return cls(team, portion.dense_owner, team.ask(_factor_owner), portion.scales, rows)

    def combine(self, weights: Tensor) -> "DividedCombined":
        return DividedCombined(self, weights * self.scales)

    def traces(self, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
        return (self.team.ask(_traces, self.padded(coefficients), output_kernel) * self.scales).clamp_min_(0)

    def variances(self, rows: int, centred: bool) -> Tensor:
        assert rows == len(self.team.x), "only for all rows"
        return self.team.ask(_variances, rows, centred) * self.scales

    def restricted(self, kept: Tensor) -> "DividedStack":
        return replace(self, scales=self.scales * kept)

    def subset(self, rows: Tensor) -> "DividedStack":
        return replace(self, rows=self.rows[rows])

    def padded(self, v: Tensor) -> Tensor:
        return v.new_zeros(len(self.team.x), v.shape[1]).index_add_(0, self.rows, v)


@dataclass(frozen=True)
class DividedCombined:
    stack: DividedStack
    weights: Tensor

    def __matmul__(self, v: Tensor) -> Tensor:
        return self.stack.team.ask(_product, self.weights, self.stack.padded(v))[self.stack.rows]

    @property
    def rank_bound(self) -> int:
        stack, weights = self.stack, self.weights
        if weights[stack.dense_owner].any():
            return len(stack.rows)
        return min(len(stack.rows), int(weights[stack.factor_owner].count_nonzero()))

    @property
    def factor(self) -> Tensor:
        return self.stack.team.ask(_factor, self.weights)[:, self.stack.rows]

    def matrix(self) -> Tensor:
        return self.stack.team.ask(_matrix, self.weights)[self.stack.rows[:, None], self.stack.rows]


AnyStack = Stack | DividedStack
AnyCombined = Combined | DividedCombined


def _portion(team: Team) -> Stack:
    assert team.portion is not None
    return team.portion


def _combined(team: Team, weights: Tensor) -> Combined:
    if team.combined is None or not torch.equal(team.combined[0], weights):
        team.combined = None  # Frees the last sum before the next is made.
        team.combined = weights, _portion(team).combine(weights)
    return team.combined[1]


def _product(team: Team, weights: Tensor, v: Tensor) -> Tensor:
    return team.ranks.sum(_combined(team, weights) @ v)


def _matrix(team: Team, weights: Tensor) -> Tensor:
    return team.ranks.sum(_combined(team, weights).matrix())


def _factor(team: Team, weights: Tensor) -> Tensor:
    return team.ranks.gather(_combined(team, weights).factor)


def _factor_owner(team: Team) -> Tensor:
    return team.ranks.gather(_portion(team).factor_owner)


def _traces(team: Team, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
    return team.ranks.sum(_portion(team).raw_traces(coefficients, output_kernel))


def _variances(team: Team, rows: int, centred: bool) -> Tensor:
    return team.ranks.sum(_portion(team).variances(rows, centred))
