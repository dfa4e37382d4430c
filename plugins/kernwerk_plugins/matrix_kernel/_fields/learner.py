"""One fit of a field from start to end. The estimator and the solver both call it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkWarning, Ranks, check_count
from kernwerk_plugins.matrix_kernel._fields.exact import solve_exact
from kernwerk_plugins.matrix_kernel._fields.field import KernelField
from kernwerk_plugins.matrix_kernel._fields.low_rank import candidate_rows
from kernwerk_plugins.matrix_kernel._fields.samples import FieldSamples
from kernwerk_plugins.matrix_kernel._fields.search import MixtureSearch, spread_of
from kernwerk_plugins.matrix_kernel._routes.memory import memory_budgets, require_memory
from kernwerk_plugins.matrix_kernel._settings import FitSettings

# A product costs the square of the values, so beyond this many "auto" takes the low-rank route.
_AUTO_EXACT_VALUES = 10_000
# Round limits on the rank of the features and of the preconditioner, and a floor under both.
_DEFAULT_RANK, _PRECONDITIONER_RANK, _LEAST_RANK = 1024, 2048, 64
# From where float64 rounds the penalty away, to where the fit is a constant. Four values to a decade.
_LAMS = [10 ** (power / 4) for power in range(8, -49, -1)]
# The float64 copies of a factor, and of a matrix of moments, that are alive at once.
_FACTOR_COPIES, _MOMENT_COPIES = 4, 6


@dataclass(kw_only=True, eq=False, repr=False)
class FieldSettings:
    """The settings that the estimator and the solver share. Their docstrings describe each."""

    lam: float | Literal["auto"] | Sequence[float] = "auto"
    cv: Any = None
    route: Literal["auto", "exact", "low_rank"] = "auto"
    rank: int | None = None
    memory_gb: float | None = None
    tol: float = 1e-8
    max_iter: int = 1000

    def _lams(self) -> list[float]:
        """Check the settings, and return the penalties to choose from."""
        names = ("lam", "cv", "route", "memory_gb", "tol", "max_iter")
        FitSettings(**{name: getattr(self, name) for name in names})._check()
        if self.rank is not None:
            check_count("rank", self.rank)
        return _LAMS if isinstance(self.lam, str) else np.asarray(self.lam, float).ravel().tolist()


class FieldSummary(NamedTuple):
    lam: float
    route: str
    converged: bool
    #: Each penalty, and its held-out mean squared error.
    lams: list[float]
    errors: list[float]
    #: Row numbers, and their (rows, outputs) held-out residuals, on the CPU.
    rows: Tensor
    residuals: Tensor


@torch.no_grad()
def fit_field(
    field: KernelField, data: FieldSamples, settings: FieldSettings, category: type[Warning] = KernwerkWarning
) -> FieldSummary:
    """Fill `field`, which is on the samples' device. `category` is that of a warning about convergence."""
    lams, values = settings._lams(), data.y.numel()
    allowed, _ = memory_budgets(settings.memory_gb, data.x.device, Ranks())
    preconditioner_rank = min(_PRECONDITIONER_RANK, int(allowed / (8 * _FACTOR_COPIES * values)))
    least, route = min(_LEAST_RANK, values), settings.route
    if route == "auto":
        is_small = values <= _AUTO_EXACT_VALUES and preconditioner_rank >= least
        route = "exact" if is_small and settings.rank is None else "low_rank"
    if route == "exact":
        needed = 8 * _FACTOR_COPIES * values * least
        require_memory(needed, allowed, "The exact route", "Use route=low_rank.")

    units = field.given_bandwidths or [spread_of(data.x)] * len(field.names)
    for kernel, unit in zip(field.named_kernels.values(), units, strict=True):
        kernel.fit(data.x / unit)
    ridges = len(data) * data.x.new_tensor(lams)
    search = MixtureSearch(field.named_kernels, data, ridges, _rank(settings.rank, data, allowed))
    chosen = search.run(field.given_weights, field.given_bandwidths, field.selects)
    fit, lam, converged = chosen.fit, lams[chosen.fit.best], True

    field.centres, field.coefficients, field.intercept = fit.landmarks, fit.coefficients, fit.intercept
    if route == "exact":
        field.centres = data.x
        field.coefficients, field.intercept, converged = solve_exact(
            fit.kernel, data, lam * len(data), preconditioner_rank, settings.tol, settings.max_iter
        )
    if not converged:
        message = (
            f"Conjugate gradients did not reach tol={settings.tol:g} in {settings.max_iter} steps. "
            "Raise max_iter or lam, or use route=low_rank."
        )
        warnings.warn(message, category, stacklevel=4)
    factors = (term.factor for term in fit.kernel.terms)
    field.factors = data.x.new_tensor([next(factors) if weight else 0 for weight in chosen.weights])
    field.weights, field.bandwidths = data.x.new_tensor(chosen.weights), data.x.new_tensor(chosen.bandwidths)
    return FieldSummary(
        lam, route, converged, lams, fit.errors, data.index[fit.rows].cpu(), fit.residuals.cpu()
    )


def _rank(given: int | None, data: FieldSamples, allowed: float) -> int:
    """The number of features: as given, or as many as usual if those fit in memory."""
    rows, outputs = data.y.shape

    def needed(rank: int) -> int:
        factor = rank * outputs * min(rows, candidate_rows(rank, outputs))
        return 8 * (_FACTOR_COPIES * factor + (_MOMENT_COPIES + 3 * len(data.test)) * rank**2)

    rank = usual = min(given or _DEFAULT_RANK, rows * outputs)
    while given is None and rank > _LEAST_RANK and needed(rank) > allowed:
        rank = max(int(0.9 * rank), _LEAST_RANK)
    require_memory(needed(rank), allowed, f"A fit with {rank} features", "Lower rank, or use fewer folds.")
    if rank < usual:
        message = f"To fit in memory, there are {rank} features in place of {usual}, which may cost accuracy."
        warnings.warn(message, KernwerkWarning, stacklevel=5)
    return rank
