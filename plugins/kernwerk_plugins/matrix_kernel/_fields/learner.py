"""One fit of a field from start to end, with the search for its kernels' weights and bandwidths."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from kernwerk import KernwerkError, KernwerkWarning, Ranks
from kernwerk.utils import Positive, as_list, warn
from kernwerk_plugins.matrix_kernel._fields.kernels import KernelField, MatrixValuedKernel, Mixture
from kernwerk_plugins.matrix_kernel._fields.likelihood import LikelihoodSearch
from kernwerk_plugins.matrix_kernel._fields.routes import (
    FieldSamples,
    HeldOutFit,
    candidate_rows,
    solve_exact,
    validate_kernel,
)
from kernwerk_plugins.matrix_kernel._problem import Lam, Route, memory_budgets, require_memory

# A product costs the square of the values, so beyond this many "auto" takes the low-rank route.
_AUTO_EXACT_VALUES = 10_000
# Limits on the rank of the features and of the preconditioner, and a floor under both.
_DEFAULT_RANK, _PRECONDITIONER_RANK, _LEAST_RANK = 1024, 2048, 64
# From where float64 rounds the penalty away, to where the fit is a constant. Four values to a decade.
_LAMS = [10 ** (power / 4) for power in range(8, -49, -1)]
# The float64 copies of a factor, and of a matrix of moments, that are alive at once.
_FACTOR_COPIES, _MOMENT_COPIES = 4, 6

# Up to so many values, whole Gram matrices make the likelihood quicker to climb than the held-out error.
_MAX_LIKELIHOOD_VALUES = 600
# The search sees this many values, through this many features for each kernel. Both bound its time.
_SEARCH_VALUES, _SEARCH_RANK = 3000, 384
# The range of the bandwidths, as multiples of the samples' spread, and where the halving starts.
_NARROWEST, _WIDEST, _START = 2.0**-12, 16.0, 4.0
# The halving ends once two bandwidths in a row have this many times the best error.
_CLEARLY_WORSE = 1.05
# Nelder and Mead's method works on logarithms: its first steps, and the changes at which it stops.
_BANDWIDTH_STEP, _WEIGHT_STEP, _X_TOLERANCE, _ERROR_TOLERANCE = -0.35, 1.5, 0.25, 0.002
_TRIALS_PER_PARAMETER, _MAX_LOG_RATIO = 12, 14.0
# Where one kernel alone may be chosen, a sum must be ahead of it after so many trials for each parameter.
_TRIALS_TO_LEAD = 3
# A narrower bandwidth needs more features, so it must lower the error by this factor.
_NARROWING_GAIN, _MAX_NARROWINGS = 0.995, 6


@dataclass(kw_only=True, eq=False, repr=False)
class FieldSettings:
    """The settings that the estimator and the solver share. `VectorFieldRegressor` describes each."""

    lam: Lam = "auto"
    cv: Any = None
    route: Route = "auto"
    rank: PositiveInt | None = None
    memory_gb: Positive | None = None
    tol: Positive = 1e-8
    max_iter: PositiveInt = 1000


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
    rank = _choose_rank(settings.rank, data, allowed)
    weights, bandwidths = field.given_weights, field.given_bandwidths
    is_free = bandwidths is None and (weights is None or np.count_nonzero(weights) == 1) and lams is _LAMS
    # Folds may stand for rows that depend on each other, whose shared noise would pass for signal.
    if is_free and not len(data.test) and data.y.numel() <= min(rank, _MAX_LIKELIHOOD_VALUES):
        weights, bandwidths = _maximise_likelihood(field, data)
    chosen = MixtureSearch(field.named_kernels, data, ridges, rank).run(weights, bandwidths, field.selects)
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
    rows, residuals = data.index[fit.rows].cpu(), fit.residuals.cpu()
    return FieldSummary(lam, route, converged, lams, fit.errors, rows, residuals)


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


def measure_spread(x: Tensor) -> float:
    """The root mean square distance from the centre: one length for all axes."""
    spread = x.var(0, correction=0).sum().sqrt().item()
    if not math.isfinite(spread):
        raise KernwerkError(
            "The squared distances between the positions overflow. Check X for extreme values."
        )
    return spread or 1.0


# The search.


def _maximise_likelihood(field: KernelField, data: FieldSamples) -> tuple[list[float], list[float]]:
    """The weight and the bandwidth of each kernel."""
    names, spread = field.names, measure_spread(data.x)
    used = [name for j, name in enumerate(names) if field.given_weights is None or field.given_weights[j]]
    search = LikelihoodSearch(field.named_kernels, data, (_NARROWEST * spread, _WIDEST * spread))
    best = search.run(used, spread, field.selects)
    weights, bandwidths = (dict(zip(best.names, each, strict=True)) for each in best.logs.exp().tolist())
    return [weights.get(name, 0.0) for name in names], [bandwidths.get(name, spread) for name in names]


@dataclass(frozen=True)
class Trial:
    weights: Sequence[float]
    bandwidths: Sequence[float]
    fit: HeldOutFit

    @property
    def error(self) -> float:
        return self.fit.error


class MixtureSearch:
    """Searches each kernel's bandwidth on a subsample, then their mix, and then refits to all samples."""

    def __init__(
        self, kernels: Mapping[str, MatrixValuedKernel], data: FieldSamples, ridges: Tensor, rank: int
    ) -> None:
        self._kernels, self._data, self._ridges, self._rank = kernels, data, ridges, rank
        self._sample = data.head(max(2, _SEARCH_VALUES // data.y.shape[1]))
        self._spread, self._guess = measure_spread(data.x), ridges.max().item()

    def run(self, weights: Sequence[float] | None, bandwidths: Sequence[float] | None, select: bool) -> Trial:
        """Learn what is None, and fit all samples. With `select`, one kernel alone may beat the sum."""
        if weights is not None and bandwidths is not None:
            return self._try(weights, bandwidths, final=True)
        used = [j for j in range(len(self._kernels)) if weights is None or weights[j]]
        alone = [self._search_one_kernel(j, bandwidths) for j in used]
        best = min(alone, key=_error)
        if len(used) > 1:
            own = list(best.bandwidths)
            for j, trial in zip(used, alone, strict=True):
                own[j] = trial.bandwidths[j]
            mixed = self._search_mix(best, weights, own, bandwidths is None, select)
            # As in Schwarz's criterion, each further parameter costs a factor of n^(1/n).
            count, further = best.fit.residuals.numel(), (len(used) - 1) * (2 if bandwidths is None else 1)
            if not select or mixed.error * count ** (further / count) < best.error:
                best = mixed
        return self._refit_to_all_samples(best, bandwidths is None)

    def _search_one_kernel(self, kernel: int, given: Sequence[float] | None) -> Trial:
        weights = [float(j == kernel) for j in range(len(self._kernels))]
        if given is not None:
            return self._try(weights, given)
        bandwidth, worse = _START * self._spread, 0
        best = self._try(weights, [bandwidth] * len(weights))
        while worse < 2 and bandwidth / 2 >= _NARROWEST * self._spread:
            bandwidth /= 2
            found = self._try(weights, [bandwidth] * len(weights))
            worse = worse + 1 if found.error >= _CLEARLY_WORSE * best.error else 0
            # The error can be level over many halvings before it falls, but not once the features run out.
            if found.error >= best.error and self._is_saturated(found):
                break
            best = min(best, found, key=_error)
        for factor in (2**0.5, 2**0.25):
            near = [[each * factor**sign for each in best.bandwidths] for sign in (1, -1)]
            best = min(best, *(self._try(weights, each) for each in near), key=_error)
        return best

    def _search_mix(
        self, single: Trial, weights: Sequence[float] | None, own: Sequence[float], free: bool, select: bool
    ) -> Trial:
        """Descend from the best of a few starts, over the logarithms of whatever is to be learned."""
        from scipy.optimize import minimize

        count = len(own)
        mixes = [weights] if weights else [[1.0] * count, [each + 0.03 for each in single.weights]]
        starts = dict.fromkeys((tuple(w), tuple(b)) for w in mixes for b in (own, single.bandwidths))
        best = min((self._try(*start) for start in starts), key=_error)
        # The weights' sum is fixed, so the first is not a parameter.
        steps = np.zeros(2 * count)
        if weights is None:
            steps[1:count] = _WEIGHT_STEP
        if free:
            steps[count:] = _BANDWIDTH_STEP * np.sign(best.weights)
        start, moving = np.array([*best.weights, *best.bandwidths]), np.flatnonzero(steps)
        first_error, trials = best.error, 0

        def log_error(shifts: np.ndarray) -> float:
            nonlocal best, trials
            if not shifts.any():
                return math.log(first_error or 1)
            trials += 1
            if select and trials > _TRIALS_TO_LEAD * len(moving) and best.error >= single.error:
                raise StopIteration
            point = start.copy()
            point[moving] *= np.exp(shifts.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
            if free:
                point[count:] = point[count:].clip(_NARROWEST * self._spread, _WIDEST * self._spread)
            found = self._try(point[:count].tolist(), point[count:].tolist())
            best = min(best, found, key=_error)
            return math.log(found.error or 1)

        if 0 < first_error < math.inf:
            simplex = np.vstack([np.zeros(len(moving)), np.diag(steps[moving])])
            options = {
                "initial_simplex": simplex,
                "xatol": _X_TOLERANCE,
                "fatol": _ERROR_TOLERANCE,
                "maxfev": _TRIALS_PER_PARAMETER * len(moving),
            }
            with suppress(StopIteration):
                minimize(log_error, simplex[0], method="Nelder-Mead", options=options)
        return best

    def _refit_to_all_samples(self, found: Trial, free: bool) -> Trial:
        """More samples and features resolve more detail, so narrow the bandwidths while that helps."""
        final_rank = min(self._rank, self._data.y.numel())
        lacks_features = self._is_saturated(found) and len(found.fit.landmarks) < final_rank
        if len(self._sample) == len(self._data) and not lacks_features:
            return found
        self._guess = self._ridges[found.fit.best].item()
        best = self._try(found.weights, found.bandwidths, final=True)
        for _ in range(_MAX_NARROWINGS if free else 0):
            narrower = self._try(best.weights, [each / 2**0.5 for each in best.bandwidths], final=True)
            if not narrower.error < _NARROWING_GAIN * best.error:
                break
            best = narrower
        return best

    def _try(self, weights: Sequence[float], bandwidths: Sequence[float], final: bool = False) -> Trial:
        weights, outputs = [weight / sum(weights) for weight in weights], self._data.y.shape[1]
        kernel = Mixture.from_kernels(self._kernels, weights, bandwidths, self._sample.x, outputs)
        data, rank = (self._data, self._rank) if final else (self._sample, self._search_rank(kernel))
        fit = validate_kernel(kernel, data, self._ridges, rank, self._guess)
        self._guess = self._ridges[fit.best].item()
        return Trial(weights, bandwidths, fit)

    def _search_rank(self, kernel: Mixture) -> int:
        return min(self._rank, _SEARCH_RANK * len(kernel.terms))

    def _is_saturated(self, found: Trial) -> bool:
        return len(found.fit.landmarks) >= min(self._search_rank(found.fit.kernel), self._sample.y.numel())


def _error(trial: Trial) -> float:
    return trial.error
