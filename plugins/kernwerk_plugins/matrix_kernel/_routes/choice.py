"""Chooses the route of a fit, and builds it."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._dictionary.landmarks import choose_landmarks
from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._routes.exact import (
    ExactRoute,
    MemoryBudget,
    stack_grams,
    stack_terms,
)
from kernwerk_plugins.matrix_kernel._routes.low_rank import LowRankRoute, low_rank_bytes
from kernwerk_plugins.matrix_kernel._routes.memory import GB, MemoryLimitError
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._solvers.ridge_step import max_eigenvectors
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

# Beyond this much memory the exact route is also slow, so "auto" switches to the low-rank route.
AUTO_EXACT_BYTES = 1.5 * GB


def choose_route(
    settings: FitSettings,
    data: TrainingData,
    y: Tensor,
    shard: Shard,
    allowed: float,
    allowed_each: float,
    state: dict[str, Any] | None,
) -> ExactRoute | LowRankRoute:
    """Fit the base kernels, and build the route. The byte limits are those of `memory_budgets`."""
    if data.terms is None:
        if settings.route == "low_rank":
            raise KernwerkError("Precomputed kernels take the exact route. Leave route out.")
        return ExactRoute(stack_grams(data.x, y.dtype, allowed), y, data.standardize, data.weights)
    shard.dispatch(_fit_terms)
    shard.broadcast_terms()
    route = settings.route
    # The stored coefficients belong to the stored route and landmarks, whatever this machine would choose.
    if state is not None:
        if any(term.projection.numel() for term in data.terms):
            return LowRankRoute(shard, y, data.standardize, allowed, data.weights)
        route = "low_rank" if "loadings" in state else "exact"
    if route == "exact":
        if data.on_centroids:
            raise KernwerkError("The exact route keeps the training rows. Leave route or centroids out.")
        budget = MemoryBudget(
            allowed_each, shard.ranks.count, max_eigenvectors(settings.ridge_step, *y.shape)
        )
        return ExactRoute(stack_terms(shard, y.dtype, budget), y, data.standardize, data.weights)
    if route == "auto" and data.rank is None and not data.on_centroids:
        # Counted as for one process, so that the number of ranks does not change the model.
        with suppress(MemoryLimitError):
            stack = stack_terms(shard, y.dtype, MemoryBudget(min(allowed, AUTO_EXACT_BYTES)))
            return ExactRoute(stack, y, data.standardize, data.weights)
    choose_landmarks(
        shard.terms, shard.x, data.rank, data.on_centroids, lambda count: low_rank_bytes(count, y) <= allowed
    )
    return LowRankRoute(shard, y, data.standardize, allowed, data.weights)


def _fit_terms(shard: Shard) -> None:
    with shard.ranks.failing_together():
        for term in shard.terms:
            term.fit(shard.x)
