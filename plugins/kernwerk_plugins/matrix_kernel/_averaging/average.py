"""Fits the candidates, and averages them with block descent's fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._averaging.choices import choose_shares, is_clear, noise_levels
from kernwerk_plugins.matrix_kernel._averaging.fitting import (
    CandidateProblem,
    fit_candidate,
    observed_patterns,
)
from kernwerk_plugins.matrix_kernel._dictionary.candidates import Candidate
from kernwerk_plugins.matrix_kernel._routes.memory import USE_LOW_RANK, require_memory
from kernwerk_plugins.matrix_kernel._settings import FitSettings

#: Of the rows of the shares.
CANDIDATE_NAMES = ("block descent", "linear", "Laplacian, learned metric", "Matérn, learned metric")

# Fewer rows cannot choose among candidates.
_MIN_ROWS = 12
# An eigendecomposition of more rows takes seconds, and one is needed for each candidate.
_MAX_EXACT_ROWS = 2000
# The default number of features, and the fewest that are worth a fit where memory is short.
_DEFAULT_RANK, _LEAST_RANK = 1024, 32
# Square arrays at once: Gram matrices under four metrics, two sets of eigenvectors, and LAPACK's own.
_WORKING_MATRICES = 12
# Outputs with different gaps need a decomposition each. All may take the work of so many of 1,000 rows.
_MAX_DECOMPOSITIONS = 50


def is_affordable(y: Tensor) -> bool:
    rows, patterns = len(y), len(observed_patterns(y))
    work = (min(rows, _MAX_EXACT_ROWS) / 1000) ** 3 * max(1, rows / 100_000)
    return rows >= _MIN_ROWS and (patterns - 1) * work <= _MAX_DECOMPOSITIONS


def candidate_rank(settings: FitSettings, rows: int, rank: int | None, allowed: float) -> int | None:
    """The number of Nyström features, or None for whole Gram matrices."""
    needed = 8 * _WORKING_MATRICES * rows**2
    if settings.route == "exact":
        require_memory(needed, allowed, f"An exact fit of {rows:,} rows", USE_LOW_RANK)
        return None
    if settings.route == "auto" and rank is None and rows <= _MAX_EXACT_ROWS and needed <= allowed:
        return None
    return rank or max(min(_DEFAULT_RANK, int(allowed / (8 * _WORKING_MATRICES * 4096))), _LEAST_RANK)


class Average:
    """The candidates' fits, while block descent's is still to come."""

    def __init__(self, candidates: Sequence[Candidate], problem: CandidateProblem) -> None:
        self._candidates, self._problem = candidates, problem
        #: (candidates, held-out rows, outputs)
        self._residuals = torch.stack([fit_candidate(each, problem) for each in candidates])

    def noise(self, variances: Tensor) -> Tensor:
        """(outputs,), the standard deviation that the best candidate leaves."""
        weights = self._problem.weights[self._problem.validation.rows]
        errors = torch.stack([weights.mean(each.square()) for each in self._residuals]).amin(0)
        return noise_levels(errors.where(~self._residuals.isnan().all(1).all(0), torch.nan), variances)

    def finish(self, descent: Tensor, classifies: bool, to_outputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Scale each candidate by its share, given block descent's held-out residuals.

        Return the shares, (1 + candidates, outputs) with block descent's first, and the average's residuals.
        """
        residuals = torch.cat([descent[None], self._residuals])
        roots = self._problem.weights.roots[self._problem.validation.rows]
        shares = choose_shares(residuals * roots, classifies)
        # A lower squared error on one-hot targets need not mean fewer wrong classes.
        if classifies and not is_clear(
            self._mistakes(descent) - self._mistakes((residuals * shares[:, None]).sum(0))
        ):
            shares = torch.zeros_like(shares).index_fill_(0, shares.new_zeros(1, dtype=torch.long), 1)
        for candidate, own in zip(self._candidates, shares[1:], strict=True):
            parts = candidate.coefficients * own, candidate.intercept * own
            if not own.any():
                candidate.landmarks, parts = own.new_empty(0), (own.new_empty(0), own.new_empty(0))
            elif to_outputs is not None:
                parts = parts[0] @ to_outputs, parts[1] @ to_outputs
            candidate.coefficients, candidate.intercept = parts
        return shares, (residuals * shares[:, None]).where(shares[:, None] > 0, 0).sum(0)

    def _mistakes(self, residuals: Tensor) -> Tensor:
        y, weights = (
            self._problem.y[rows := self._problem.validation.rows],
            self._problem.weights.values[rows, 0],
        )
        return weights * ((y - residuals).argmax(1) != y.argmax(1))
