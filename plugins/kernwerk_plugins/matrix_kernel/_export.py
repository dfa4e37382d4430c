"""The fitted function in a form that `torch.export` can trace."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from kernwerk_plugins.matrix_kernel._dictionary.terms import Term
from kernwerk_plugins.matrix_kernel._expansion import Expansion


class TraceableExpansion(nn.Module):
    """An `Expansion` that takes all rows at once, and whose control flow depends on no tensor."""

    rows: Tensor

    def __init__(self, expansion: Expansion) -> None:
        super().__init__()
        self.coefficients, self.intercept = expansion.coefficients, expansion.intercept
        self.register_buffer("rows", expansion.rows)
        exact, terms = expansion.rows.numel() > 0, expansion.terms
        weights = expansion.weights.tolist() if exact else [float(t.projection.numel() > 0) for t in terms]
        self._weights = [weight for weight in weights if weight]
        self.terms = nn.ModuleList(term for term, weight in zip(terms, weights, strict=True) if weight)
        self.candidates = nn.ModuleList(each for each in expansion.candidates if each.is_used)

    def forward(self, x: Tensor) -> Tensor:
        return sum((each(x) for each in self.candidates), self.basis(x) @ self.coefficients + self.intercept)

    def basis(self, x: Tensor) -> Tensor:
        terms = cast("Sequence[Term]", self.terms)
        total = x.new_zeros(x.shape[0], len(self.rows), dtype=torch.float64)
        if self.rows.numel() == 0:
            return torch.cat([total, *(t.kernel(t.view(x), t.landmarks) @ t.projection for t in terms)], 1)
        for term, weight in zip(terms, self._weights, strict=True):
            total = total + weight * term.kernel(term.view(x), term.view(self.rows))
        return total
