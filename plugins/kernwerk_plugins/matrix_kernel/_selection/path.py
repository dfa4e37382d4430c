"""Chooses λ by cross-validation, going down a path on which each fit starts from the last."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._selection.fold_path import (
    FoldPath,
    FoldProblem,
    StartingPoint,
    may_search_in_float32,
)
from kernwerk_plugins.matrix_kernel._solvers.objective import SolverOptions

# Two values of λ a decade. A parabola then interpolates between them.
_RATIO = 10**0.5
# The end of the path, relative to `lam_scale`. Below it the ridge term nears the dtype's rounding error.
_MIN_RELATIVE_LAM = {torch.float32: 1e-6, torch.float64: 1e-10}
# Down to this multiple of `lam_scale`, float32 gives the held-out error to a few digits.
_MIN_FLOAT32_LAM = 3e-5
# Heuristic error ratios that end the path: a small rise after a deep fall, any clear rise, or no gain once
# λ is small relative to `lam_scale`.
_SMALL_RISE, _DEEP_FALL, _CLEAR_RISE, _NO_GAIN, _SMALL_LAM = 1.02, 0.7, 1.05, 0.998, 0.01
_STALLED = 0.995
# In an average, other fits make up for so much more error, and a larger λ leaves fewer idle kernels a weight.
_SPARSITY_ALLOWANCE = 0.01


@dataclass(frozen=True)
class PenaltyChoice:
    lam: float
    start: StartingPoint
    #: Each λ that was tried, with its held-out squared error.
    path: list[tuple[float, float]]
    #: The least error on the first fold alone.
    first_error: float
    #: Of all folds, at the best λ on the path.
    residuals: Tensor

    @property
    def error(self) -> float:
        return min(error for _, error in self.path)


def choose_penalty(
    folds: Sequence[Callable[[], FoldProblem]],
    options: SolverOptions,
    cold: StartingPoint,
    given: list[float] | None,
    lam_scale: float,
    max_bytes: float,
    unexplained: float | None = None,
) -> PenaltyChoice:
    """Choose the best of the `given` values, or follow a path until the error stops falling.

    `lam_scale` is the λ at which the ridge term equals the trace of K⊗L over the number of outputs. The folds
    are cached from one λ to the next if they fit in `max_bytes`. If other fits have shown what share of the
    targets is `unexplained`, the path starts near its best λ, and ends at the first step without a gain.
    """
    fold_paths = [FoldPath(make, options, cold, max_bytes / len(folds)) for make in folds]
    path: list[tuple[float, float]] = []
    best_start, first_error = cold, math.inf
    for lam in sorted(set(given), reverse=True) if given else _penalty_grid(lam_scale, cold[1], unexplained):
        use_float32 = lam >= _MIN_FLOAT32_LAM * lam_scale and may_search_in_float32(lam_scale)
        residuals = [fold_path.residuals(lam, use_float32) for fold_path in fold_paths]
        path.append((lam, _mean_square(torch.cat(residuals))))
        first_error = min(first_error, _mean_square(residuals[0]))
        if path[-1][1] <= min(error for _, error in path):
            best_residuals = torch.cat(residuals)
            starts = zip(*(fold_path.start for fold_path in fold_paths), strict=True)
            weights, output_kernel = (torch.stack(parts).mean(0) for parts in starts)
            best_start = options.penalty.feasible(weights), output_kernel
        errors = [error for _, error in path]
        is_stalled = unexplained is not None and len(path) > 2 and errors[-1] > _STALLED * errors[-2]
        if not given and (is_stalled or _has_plateaued(errors, lam / lam_scale)):
            break
    allowance = 0.0 if unexplained is None else _SPARSITY_ALLOWANCE
    lam = min(path, key=lambda pair: pair[1])[0] if given else _parabolic_minimum(path, allowance)
    return PenaltyChoice(lam, best_start, path, first_error, best_residuals)


def _mean_square(residuals: Tensor) -> float:
    return residuals.square().nansum().item() / max(int((~residuals.isnan()).sum()), 1)


def _penalty_grid(lam_scale: float, output_kernel: Tensor, unexplained: float | None) -> Iterable[float]:
    """A decreasing sequence of λ, from one that shrinks even a dominant direction of L nearly to zero."""
    highest = math.sqrt(len(output_kernel)) * (10 if unexplained is None else 3 * max(unexplained, 1e-3))
    steps = math.floor(math.log(highest / _MIN_RELATIVE_LAM[output_kernel.dtype], _RATIO))
    return (lam_scale * highest / _RATIO**step for step in range(steps + 1))


def _has_plateaued(errors: list[float], relative_lam: float) -> bool:
    if len(errors) < 3:
        return False
    # The lowest values cost the most, so one clear rise after a deep fall is enough.
    if errors[-1] > _SMALL_RISE * min(errors) and min(errors) < _DEEP_FALL * errors[0]:
        return True
    before, lately = min(errors[:-2]), min(errors[-2:])
    # At the top of the path the error is flat too, and may wobble before it falls.
    return lately > _CLEAR_RISE * before or (relative_lam < _SMALL_LAM and lately > _NO_GAIN * before)


def _parabolic_minimum(path: list[tuple[float, float]], allowance: float) -> float:
    """The lowest point of the parabola, in log λ, through the best grid point and its neighbours.

    With an `allowance`, λ rises by up to half a step, until the error is that share higher.
    """
    index = min(range(len(path)), key=lambda i: path[i][1])
    if index in (0, len(path) - 1):
        return path[index][0]
    above, middle, below = (error for _, error in path[index - 1 : index + 2])
    curvature = (above - 2 * middle + below) / 2 or 1
    rise = min(math.sqrt(allowance * middle / abs(curvature)), 0.5)
    return path[index][0] * _RATIO ** ((below - above) / (4 * curvature) + rise)
