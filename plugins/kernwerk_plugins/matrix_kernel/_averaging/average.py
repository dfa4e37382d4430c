"""Fits the candidates, and averages them with block descent's fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._averaging.choices import choose_shares, is_clear_gain, noise_levels
from kernwerk_plugins.matrix_kernel._averaging.fitting import (
    CandidateProblem,
    fit_candidate,
    observed_patterns,
)
from kernwerk_plugins.matrix_kernel._dictionary.candidates import Candidate
from kernwerk_plugins.matrix_kernel._routes.memory import USE_LOW_RANK, require_memory
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._selection.folds import Validation
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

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


def should_average(settings: FitSettings, data: TrainingData, y: Tensor) -> bool:
    """By default, only if the user has said nothing about the form of the model. It must be affordable."""
    is_free = settings.learn_weights and settings._learns_outputs() and settings._given_penalties() is None
    is_wanted = (
        is_free and data.is_default and data.standardize if settings.average == "auto" else settings.average
    )
    if not is_wanted or len(y) < _MIN_ROWS:
        return False
    work = (min(len(y), _MAX_EXACT_ROWS) / 1000) ** 3 * max(1, len(y) / 100_000)
    return (len(observed_patterns(y)) - 1) * work <= _MAX_DECOMPOSITIONS


def fit_average(
    settings: FitSettings, data: TrainingData, y: Tensor, validation: Validation, allowed: float
) -> "Average":
    """Fit the data's candidates in place to the targets y, in at most `allowed` bytes."""
    rank = _candidate_rank(settings, len(y), data.rank, allowed)
    problem = CandidateProblem(data.x, y, RowWeights.from_given(data.weights, y), validation, rank, data.seed)
    residuals = torch.stack([fit_candidate(candidate, problem) for candidate in data.candidates])
    return Average(data.candidates, problem, residuals)


def _candidate_rank(settings: FitSettings, rows: int, rank: int | None, allowed: float) -> int | None:
    """The number of Nyström features, or None for whole Gram matrices."""
    needed = 8 * _WORKING_MATRICES * rows**2
    if settings.route == "exact":
        require_memory(needed, allowed, f"An exact fit of {rows:,} rows", USE_LOW_RANK)
        return None
    if settings.route == "auto" and rank is None and rows <= _MAX_EXACT_ROWS and needed <= allowed:
        return None
    return rank or max(min(_DEFAULT_RANK, int(allowed / (8 * _WORKING_MATRICES * 4096))), _LEAST_RANK)


@dataclass(frozen=True)
class Average:
    """The candidates' fits, while block descent's is still to come."""

    candidates: Sequence[Candidate]
    problem: CandidateProblem
    #: (candidates, held-out rows, outputs)
    residuals: Tensor

    def noise(self, variances: Tensor) -> Tensor:
        """(outputs,), the standard deviation that the best candidate leaves."""
        weights = self.problem.weights[self.problem.validation.rows]
        errors = torch.stack([weights.mean(each.square()) for each in self.residuals]).amin(0)
        return noise_levels(errors.where(~self.residuals.isnan().all(1).all(0), torch.nan), variances)

    def combine(self, descent: Tensor, classifies: bool, to_outputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Scale each candidate by its share, given block descent's held-out residuals.

        Return the shares, (1 + candidates, outputs) with block descent's first, and the average's residuals.
        """
        residuals = torch.cat([descent[None], self.residuals])
        roots = self.problem.weights.roots[self.problem.validation.rows]
        shares = choose_shares(residuals * roots, classifies)
        # A lower squared error on one-hot targets need not mean fewer wrong classes.
        if classifies and not is_clear_gain(
            self._mistakes(descent) - self._mistakes((residuals * shares[:, None]).sum(0))
        ):
            shares = torch.zeros_like(shares).index_fill_(0, shares.new_zeros(1, dtype=torch.long), 1)
        for candidate, own in zip(self.candidates, shares[1:], strict=True):
            parts = candidate.coefficients * own, candidate.intercept * own
            if not own.any():
                candidate.landmarks, parts = own.new_empty(0), (own.new_empty(0), own.new_empty(0))
            elif to_outputs is not None:
                parts = parts[0] @ to_outputs, parts[1] @ to_outputs
            candidate.coefficients, candidate.intercept = parts
        return shares, (residuals * shares[:, None]).where(shares[:, None] > 0, 0).sum(0)

    def _mistakes(self, residuals: Tensor) -> Tensor:
        rows = self.problem.validation.rows
        y, weights = self.problem.y[rows], self.problem.weights.values[rows, 0]
        return weights * ((y - residuals).argmax(1) != y.argmax(1))
