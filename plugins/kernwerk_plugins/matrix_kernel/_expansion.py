"""The fitted function, as a module."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from kernwerk_plugins.matrix_kernel._dictionary.candidates import KINDS, Candidate
from kernwerk_plugins.matrix_kernel._dictionary.terms import Term

# Bounds the Gram block that a prediction holds at a time.
_CHUNK_ROWS = 1024


class Solution(NamedTuple):
    """f(x) = (Σ weightsⱼ·kⱼ(x, X))·coefficients + intercept. Without weights, features replace the sum."""

    coefficients: Tensor
    intercept: Tensor
    weights: Tensor | None


class Expansion(nn.Module):
    """The dictionary's expansion plus the candidates', in float64 as coefficients can be large and cancel."""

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
        self.candidates = _unfitted_candidates()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Formats 1 and 2 hold no candidates, so theirs stay unused."""
        own = f"{prefix}candidates."
        if not any(name.startswith(own) for name in state_dict):
            state_dict.update(cast(nn.Module, _unfitted_candidates()).state_dict(prefix=own))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def assign(self, solution: Solution, x: Tensor) -> None:
        self.coefficients.data, self.intercept.data = (
            solution.coefficients.double(),
            solution.intercept.double(),
        )
        if solution.weights is not None:
            self.rows, self.weights = x, solution.weights.double()

    def forward(self, x: Tensor) -> Tensor:
        parts = [
            self.basis(part) @ self.coefficients + self.predict_candidates(part)
            for part in x.split(_CHUNK_ROWS)
        ]
        return torch.cat(parts) + self.intercept

    def predict_candidates(self, x: Tensor) -> Tensor | float:
        """What the candidates add."""
        return sum((candidate(x) for candidate in self.candidates if candidate.is_used), 0.0)

    def basis(self, x: Tensor) -> Tensor:
        if self.rows.numel() == 0:
            return stack_features(self.terms, x)
        return self._gram(x, range(len(self.terms)))

    def predict_terms(self, x: Tensor, terms: Sequence[int]) -> Tensor:
        """What these terms add."""
        if self.rows.numel():
            return self._gram(x, terms) @ self.coefficients
        own = self.coefficients.split([len(term.projection) for term in self.terms])
        nothing = self.coefficients.new_zeros(len(x), self.coefficients.shape[1])
        return sum((self.terms[j].features(x) @ own[j] for j in terms if own[j].any()), nothing)

    def _gram(self, x: Tensor, terms: Sequence[int]) -> Tensor:
        total, weights = x.new_zeros(len(x), len(self.rows), dtype=torch.float64), self.weights.tolist()
        for term, weight in ((self.terms[j], weights[j]) for j in terms if weights[j]):
            total.add_(term.gram(term.view(x), term.view(self.rows)), alpha=weight)
        return total


def _unfitted_candidates() -> Sequence[Candidate]:
    return cast(Sequence[Candidate], nn.ModuleList(map(Candidate, KINDS)))


def stack_features(terms: Sequence[Term], x: Tensor) -> Tensor:
    return torch.cat([term.features(x) for term in terms], 1)
