"""One fit of a field from start to end. The estimator and the solver both call it."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from kernwerk import KernwerkWarning, Ranks
from kernwerk.utils import as_list, warn
from kernwerk_plugins.matrix_kernel._fields.exact import solve_exact
from kernwerk_plugins.matrix_kernel._fields.field import KernelField
from kernwerk_plugins.matrix_kernel._fields.low_rank import candidate_rows
from kernwerk_plugins.matrix_kernel._fields.samples import FieldSamples
from kernwerk_plugins.matrix_kernel._fields.search import MixtureSearch, measure_spread
from kernwerk_plugins.matrix_kernel._routes.memory import memory_budgets, require_memory
from kernwerk_plugins.matrix_kernel._settings import Lam, Positive, Route, check_fit_settings

# A product costs the square of the values, so beyond this many "auto" takes the low-rank route.
_AUTO_EXACT_VALUES = 10_000
# Limits on the rank of the features and of the preconditioner, and a floor under both.
_DEFAULT_RANK, _PRECONDITIONER_RANK, _LEAST_RANK = 1024, 2048, 64
# From where float64 rounds the penalty away, to where the fit is a constant. Four values to a decade.
_LAMS = [10 ** (power / 4) for power in range(8, -49, -1)]
# The float64 copies of a factor, and of a matrix of moments, that are alive at once.
_FACTOR_COPIES, _MOMENT_COPIES = 4, 6


@dataclass(kw_only=True, eq=False, repr=False)
class FieldSettings:
    """The settings that the estimator and the solver share. Their docstrings describe each."""

    lam: Lam = "auto"
    cv: Any = None
    route: Route = "auto"
    rank: PositiveInt | None = None
    memory_gb: Positive | None = None
    tol: Positive = 1e-8
    max_iter: PositiveInt = 1000

    def _validate_settings(self) -> "FieldSettings":
        """Return a copy of these settings alone, or refuse them."""
        values = {each.name: getattr(self, each.name) for each in fields(FieldSettings)}
        return FieldSettings(**check_fit_settings(FieldSettings, values))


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
    lams = _LAMS if isinstance(settings.lam, str) else [float(lam) for lam in as_list(settings.lam)]
    allowed, _ = memory_budgets(settings.memory_gb, data.x.device, Ranks())
    route, preconditioner_rank = _choose_route(settings, data.y.numel(), allowed)

    units = field.given_bandwidths or [measure_spread(data.x)] * len(field.names)
    for kernel, unit in zip(field.named_kernels.values(), units, strict=True):
        kernel.fit(data.x / unit)
    ridges = len(data) * data.x.new_tensor(lams)
    search = MixtureSearch(field.named_kernels, data, ridges, _choose_rank(settings.rank, data, allowed))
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
        warn(message, category)
    factors = (term.factor for term in fit.kernel.terms)
    field.factors = data.x.new_tensor([next(factors) if weight else 0 for weight in chosen.weights])
    field.weights, field.bandwidths = data.x.new_tensor(chosen.weights), data.x.new_tensor(chosen.bandwidths)
    return FieldSummary(
        lam, route, converged, lams, fit.errors, data.index[fit.rows].cpu(), fit.residuals.cpu()
    )


def _choose_route(settings: FieldSettings, values: int, allowed: float) -> tuple[str, int]:
    """The route for so many target values, and the rank that the exact route's preconditioner may have."""
    preconditioner_rank = min(_PRECONDITIONER_RANK, int(allowed / (8 * _FACTOR_COPIES * values)))
    least, route = min(_LEAST_RANK, values), settings.route
    if route == "auto":
        is_small = values <= _AUTO_EXACT_VALUES and preconditioner_rank >= least
        route = "exact" if is_small and settings.rank is None else "low_rank"
    if route == "exact":
        require_memory(8 * _FACTOR_COPIES * values * least, allowed, "The exact route", "Use route=low_rank.")
    return route, preconditioner_rank


def _choose_rank(given: int | None, data: FieldSamples, allowed: float) -> int:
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
        warn(f"To fit in memory, there are {rank} features in place of {usual}, which may cost accuracy.")
    return rank
