"""Chooses the kernels' weights and bandwidths by their held-out error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from kernwerk_plugins.matrix_kernel._fields.interface import MatrixValuedKernel
from kernwerk_plugins.matrix_kernel._fields.mixture import Mixture
from kernwerk_plugins.matrix_kernel._fields.samples import FieldSamples
from kernwerk_plugins.matrix_kernel._fields.validation import HeldOutFit, validate_kernel

# The search sees this many values, through this many features for each kernel. Both bound its time.
_SEARCH_VALUES, _SEARCH_RANK = 3000, 384
# The range of the bandwidths, as multiples of the samples' spread, and where the halving starts.
_NARROWEST, _WIDEST, _START = 2.0**-12, 16.0, 4.0
# The halving ends once two bandwidths in a row have this many times the best error.
_CLEARLY_WORSE = 1.05
# Nelder and Mead's method works on logarithms: its first steps, and the changes at which it stops.
_BANDWIDTH_STEP, _WEIGHT_STEP, _X_TOLERANCE, _ERROR_TOLERANCE = -0.35, 1.5, 0.25, 0.002
_TRIALS_PER_PARAMETER, _MAX_LOG_RATIO = 12, 14.0
# A narrower bandwidth needs more features, so it must lower the error by this factor.
_NARROWING_GAIN, _MAX_NARROWINGS = 0.995, 6


@dataclass(frozen=True)
class Trial:
    weights: Sequence[float]
    bandwidths: Sequence[float]
    fit: HeldOutFit

    @property
    def error(self) -> float:
        return self.fit.error


def measure_spread(x: Tensor) -> float:
    """The root mean square distance from the centre: one length for all axes."""
    return x.var(0, correction=0).sum().sqrt().item() or 1.0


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
            mixed = self._search_mix(best, weights, own, bandwidths is None)
            # As in Schwarz's criterion, each further parameter costs a factor of n^(1/n).
            count, further = best.fit.residuals.numel(), (len(used) - 1) * (1 + (bandwidths is None))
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
        self, single: Trial, weights: Sequence[float] | None, own: Sequence[float], free: bool
    ) -> Trial:
        """Descend from the best of a few starts, over the logarithms of whatever is to be learned."""
        from scipy.optimize import minimize

        count = len(own)
        mixes = [weights] if weights else [[1.0] * count, [each + 0.03 for each in single.weights]]
        starts = dict.fromkeys((tuple(w), tuple(b)) for w in mixes for b in (own, single.bandwidths))
        best = min((self._try(*start) for start in starts), key=_error)
        # The weights' sum is fixed, so the first is not a parameter.
        steps = np.array(
            [0, *[_WEIGHT_STEP * (weights is None)] * (count - 1), *[_BANDWIDTH_STEP * free] * count]
        )
        steps[count:] *= np.sign(best.weights)
        start, moving = np.array([*best.weights, *best.bandwidths]), np.flatnonzero(steps)

        first_error = best.error

        def log_error(shifts: np.ndarray) -> float:
            nonlocal best
            if not shifts.any():
                return math.log(first_error or 1)
            point = start.copy()
            point[moving] *= np.exp(shifts.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
            if free:
                point[count:] = point[count:].clip(_NARROWEST * self._spread, _WIDEST * self._spread)
            found = self._try(point[:count].tolist(), point[count:].tolist())
            best = min(best, found, key=_error)
            return math.log(found.error or 1)

        if 0 < first_error < math.inf:
            simplex = np.vstack([np.zeros(len(moving)), np.diag(steps[moving])])
            limits = {
                "xatol": _X_TOLERANCE,
                "fatol": _ERROR_TOLERANCE,
                "maxfev": _TRIALS_PER_PARAMETER * len(moving),
            }
            minimize(
                log_error, simplex[0], method="Nelder-Mead", options={"initial_simplex": simplex, **limits}
            )
        return best

    def _refit_to_all_samples(self, found: Trial, free: bool) -> Trial:
        """More samples and features resolve more detail, so narrow the bandwidths while that helps."""
        limited = self._is_saturated(found) and len(found.fit.landmarks) < min(
            self._rank, self._data.y.numel()
        )
        if len(self._sample) == len(self._data) and not limited:
            return found
        self._guess = self._ridges[found.fit.best].item()
        best = self._try(found.weights, found.bandwidths, final=True)
        for _ in range(_MAX_NARROWINGS * free):
            narrower = self._try(best.weights, [each / 2**0.5 for each in best.bandwidths], final=True)
            if not narrower.error < _NARROWING_GAIN * best.error:
                break
            best = narrower
        return best

    def _try(self, weights: Sequence[float], bandwidths: Sequence[float], final: bool = False) -> Trial:
        weights = [weight / sum(weights) for weight in weights]
        kernel = Mixture.from_kernels(
            self._kernels, weights, bandwidths, self._sample.x, self._data.y.shape[1]
        )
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
