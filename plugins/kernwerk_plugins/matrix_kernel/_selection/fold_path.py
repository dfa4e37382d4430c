"""One fold's way down the path of λ. Each fit starts from the last, and is no closer than a choice needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._grams.sharded import AnyStack
from kernwerk_plugins.matrix_kernel._grams.stack import Stack, Targets
from kernwerk_plugins.matrix_kernel._solvers.descent import Descent
from kernwerk_plugins.matrix_kernel._solvers.objective import Blocks, Point
from kernwerk_plugins.matrix_kernel._solvers.ridge_step import RidgeStep

Start = tuple[Tensor, Tensor]

# Held-out error settles long before the gaps close. So a fit also ends when a step gains little, unless a
# large gap says that a kernel is only just coming in.
_TOL, _MAX_ITER = 1e-2, 30
_LITTLE, _NEAR = 3e-3, 0.05
# The closed forms cannot regain what is exactly lost, so a warm start takes in a little of the cold one.
_FRESH_SHARE = 0.01
# A smaller stack is no quicker in float32.
_WORTH_ROUNDING = 100_000


class Fold(NamedTuple):
    stack: AnyStack
    targets: Targets
    #: From the weights and CL.
    held_out_residuals: Callable[[Tensor, Tensor], Tensor]


class Walk:
    def __init__(self, make: Callable[[], Fold], blocks: Blocks, cold: Start, room: float) -> None:
        """Only kernels with a weight in the `cold` start take part. Between fits it may hold `room` bytes."""
        self._make, self._blocks, self._cold, self._room = make, blocks, cold, room
        self.start = cold
        self._coefficients: Tensor | None = None
        self._held: tuple[bool, Fold, RidgeStep] | None = None

    def errors(self, lam: float, rough: bool) -> tuple[float, float]:
        """The sum of the held-out squared errors at this λ, and their number. `rough` allows float32."""
        fold, ridge = self._prepared(rough)
        like, dtype = fold.targets.values, self._cold[0].dtype
        weights, output_kernel = (part.to(like) for part in self.start)
        descent = Descent(fold.stack, fold.targets, self._blocks, lam, _TOL, (weights, output_kernel))
        descent.inherit(ridge, self._coefficients)
        point = _settled(descent)
        self._coefficients = point.coefficients
        weights, output_kernel = point.weights.to(dtype), point.output_kernel.to(dtype)
        self.start = (
            self._blocks.penalty.feasible(torch.lerp(weights, self._cold[0], _FRESH_SHARE)),
            torch.lerp(output_kernel, self._cold[1], _FRESH_SHARE),
        )
        residuals = fold.held_out_residuals(weights, point.coefficients.to(dtype) @ output_kernel).double()
        return residuals.square().nansum().item(), (~residuals.isnan()).sum().item()

    def _prepared(self, rough: bool) -> tuple[Fold, RidgeStep]:
        if self._held is not None and self._held[0] == rough:
            return self._held[1:]
        self._held, fold = None, self._make()
        stack, targets = fold.stack.restricted(self._cold[0] > 0), fold.targets
        entries = stack.dense.numel() + stack.factors.numel() if isinstance(stack, Stack) else 0
        if (
            rough
            and isinstance(stack, Stack)
            and entries >= _WORTH_ROUNDING
            and is_moderate(targets.values.norm())
        ):
            observed = None if targets.observed is None else targets.observed.float()
            stack, targets = (
                stack.rounded(targets.intercept),
                replace(targets, values=targets.values.float(), observed=observed),
            )
        fold, ridge = (
            fold._replace(stack=stack, targets=targets),
            RidgeStep(stack, targets, self._blocks.ridge_step),
        )
        if (entries + ridge.most_entries) * targets.values.itemsize <= self._room:
            self._held = rough, fold, ridge
        return fold, ridge


def is_moderate(size: float | Tensor) -> bool:
    """Its powers stay well within the range of float32."""
    return bool(1e-5 < size < 1e5)


def _settled(descent: Descent) -> Point:
    point = descent.step()
    for _ in range(_MAX_ITER - 1):
        if descent.converged:
            break
        last, point = point, descent.step()
        if abs(last.objective - point.objective) < _LITTLE * point.scale and point.gap < _NEAR:
            break
    return point
