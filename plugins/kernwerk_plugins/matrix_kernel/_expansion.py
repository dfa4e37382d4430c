"""The fitted function, as a module."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from kernwerk_plugins.matrix_kernel._dictionary.terms import Term

# Bounds the Gram block that a prediction holds at a time.
_CHUNK_ROWS = 1024


class Solution(NamedTuple):
    """f(x) = (Σ weightsⱼ·kⱼ(x, X))·coefficients + intercept. Without weights, features replace the sum."""

    coefficients: Tensor
    intercept: Tensor
    weights: Tensor | None


class Expansion(nn.Module):
    """The kernel expansion f(x), in float64 because coefficients can be large and of mixed sign."""

    rows: Tensor
    weights: Tensor

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__()
        self.terms = cast(Sequence[Term], nn.ModuleList(terms))
        self.coefficients = nn.Parameter(torch.empty(0))
        self.intercept = nn.Parameter(torch.empty(0))
        # The exact route's training rows and kernel weights.
        self.register_buffer("rows", torch.empty(0))
        self.register_buffer("weights", torch.empty(0))

    def assign(self, solution: Solution, x: Tensor) -> None:
        self.coefficients.data, self.intercept.data = (
            solution.coefficients.double(),
            solution.intercept.double(),
        )
        if solution.weights is not None:
            self.rows, self.weights = x, solution.weights.double()

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.basis(part) @ self.coefficients for part in x.split(_CHUNK_ROWS)]
        return torch.cat(parts) + self.intercept

    def basis(self, x: Tensor) -> Tensor:
        if self.rows.numel() == 0:
            return features_of(self.terms, x)
        total = x.new_zeros(len(x), len(self.rows), dtype=torch.float64)
        for term, weight in zip(self.terms, self.weights.tolist(), strict=True):
            if weight:
                total.add_(term.gram(term.view(x), term.view(self.rows)), alpha=weight)
        return total


def features_of(terms: Sequence[Term], x: Tensor) -> Tensor:
    return torch.cat([term.features(x) for term in terms], 1)
