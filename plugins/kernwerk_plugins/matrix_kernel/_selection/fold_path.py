"""Fit one cross-validation fold along a decreasing sequence of λ, with warm starts and loose tolerances."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._grams.sharded import AnyGramStack
from kernwerk_plugins.matrix_kernel._grams.stack import GramStack, ProjectedTargets
from kernwerk_plugins.matrix_kernel._solvers.descent import Descent
from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate, SolverOptions
from kernwerk_plugins.matrix_kernel._solvers.ridge_step import RidgeStep

#: The kernel weights η and the output kernel L.
StartingPoint = tuple[Tensor, Tensor]

# The held-out error converges long before the gaps close, so these limits are much looser than a final fit's.
_FOLD_TOL, _FOLD_MAX_ITER = 1e-2, 30
# A fit also ends when a step gains less than this, unless a larger gap shows that a kernel is just entering.
_PLATEAU_GAIN, _PLATEAU_GAP = 3e-3, 0.05
# The closed forms cannot revive a zero weight or direction, so a warm start mixes in some of the cold one.
_COLD_START_MIX = 0.01
# A smaller stack is no quicker in float32.
_MIN_ENTRIES_FOR_FLOAT32 = 100_000


class FoldProblem(NamedTuple):
    stack: AnyGramStack
    targets: ProjectedTargets
    #: Weighted, from the fit at some λ and this problem's stack and targets, which may be in float32.
    held_out_residuals: Callable[[Iterate, float, AnyGramStack, Tensor], Tensor]


class FoldPath:
    """Fits one fold along a decreasing sequence of λ, with warm starts and loose tolerances."""

    def __init__(
        self, make: Callable[[], FoldProblem], options: SolverOptions, cold: StartingPoint, max_bytes: float
    ) -> None:
        """Only kernels with a weight in `cold` take part. Up to `max_bytes` are cached between fits."""
        self._make, self._options, self._cold_start, self._max_bytes = make, options, cold, max_bytes
        self.start = cold
        self._coefficients: Tensor | None = None
        self._cached: tuple[bool, FoldProblem, RidgeStep] | None = None

    def residuals(self, lam: float, use_float32: bool) -> Tensor:
        """Fit at this λ, and return the held-out residuals."""
        fold, ridge = self._prepare(use_float32)
        like, dtype = fold.targets.values, self._cold_start[0].dtype
        weights, output_kernel = (part.to(like) for part in self.start)
        descent = Descent(fold.stack, fold.targets, self._options, lam, _FOLD_TOL, (weights, output_kernel))
        descent.warm_start(ridge, self._coefficients)
        iterate = _run_to_plateau(descent)
        self._coefficients = iterate.coefficients
        weights, output_kernel = iterate.weights.to(dtype), iterate.output_kernel.to(dtype)
        self.start = (
            self._options.penalty.feasible(torch.lerp(weights, self._cold_start[0], _COLD_START_MIX)),
            torch.lerp(output_kernel, self._cold_start[1], _COLD_START_MIX),
        )
        return fold.held_out_residuals(iterate, lam, fold.stack, fold.targets.values).double()

    def _prepare(self, use_float32: bool) -> tuple[FoldProblem, RidgeStep]:
        if self._cached is not None and self._cached[0] == use_float32:
            return self._cached[1:]
        self._cached, fold = None, self._make()
        stack, targets = fold.stack.restrict(self._cold_start[0] > 0), fold.targets
        entries = stack.dense.numel() + stack.factors.numel() if isinstance(stack, GramStack) else 0
        if (
            use_float32
            and isinstance(stack, GramStack)
            and entries >= _MIN_ENTRIES_FOR_FLOAT32
            and may_search_in_float32(targets.values.norm())
        ):
            observed = None if targets.observed is None else targets.observed.float()
            stack, targets = (
                stack.to_float32(targets.intercept),
                replace(targets, values=targets.values.float(), observed=observed),
            )
        fold, ridge = (
            fold._replace(stack=stack, targets=targets),
            RidgeStep(stack, targets, self._options.ridge_step),
        )
        if (entries + ridge.max_entries) * targets.values.itemsize <= self._max_bytes:
            self._cached = use_float32, fold, ridge
        return fold, ridge


def may_search_in_float32(size: float | Tensor) -> bool:
    """Whether low powers of this magnitude stay well within the range of float32."""
    return bool(1e-5 < size < 1e5)


def _run_to_plateau(descent: Descent) -> Iterate:
    iterate = descent.step()
    for _ in range(_FOLD_MAX_ITER - 1):
        if descent.converged:
            break
        last, iterate = iterate, descent.step()
        if (
            abs(last.objective - iterate.objective) < _PLATEAU_GAIN * iterate.scale
            and iterate.gap < _PLATEAU_GAP
        ):
            break
    return iterate
