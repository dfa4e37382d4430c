"""Chooses λ by cross-validation, going down a path on which each fit starts from the last."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._descent import Descent
from kernwerk_plugins.matrix_kernel._divided import AnyStack
from kernwerk_plugins.matrix_kernel._objective import Blocks, Point
from kernwerk_plugins.matrix_kernel._stack import Targets

Start = tuple[Tensor, Tensor]

_RATIO = 10**0.5
_LOWEST = {torch.float32: 1e-6, torch.float64: 1e-10}
# Held-out error settles long before the gaps close.
_TOL, _MAX_ITER = 1e-2, 30
# The closed forms cannot regain what is exactly lost, so a warm start takes in a little of the cold one.
_FRESH_SHARE = 0.01


class Fold(NamedTuple):
    stack: AnyStack
    targets: Targets
    held_out_residuals: Callable[[Point], Tensor]


@dataclass(frozen=True)
class Choice:
    lam: float
    start: Start
    #: Each λ that was tried, with its held-out squared error.
    path: list[tuple[float, float]]

    @property
    def error(self) -> float:
        return min(error for _, error in self.path)


def choose_penalty(
    folds: Sequence[Callable[[], Fold]], blocks: Blocks, cold: Start, given: list[float] | None, unit: float
) -> Choice:
    """The best of the `given` values, or of a path that ends when the error has stopped falling.

    `unit` is the λ at which the ridge term is as large as the trace of K⊗L over the outputs. Only the
    kernels that have a weight in the `cold` start take part.
    """
    starts = [cold] * len(folds)
    path: list[tuple[float, float]] = []
    best_start = cold
    for lam in sorted(set(given), reverse=True) if given else _grid(unit, cold[1]):
        squares = count = 0.0
        for index, make in enumerate(folds):
            fold = make()
            point = _fit(fold.stack.restricted(cold[0] > 0), fold.targets, blocks, lam, starts[index])
            residuals = fold.held_out_residuals(point)
            squares += residuals.double().square().nansum().item()
            count += (~residuals.isnan()).sum().item()
            starts[index] = warm(point, cold, blocks)
        path.append((lam, squares / max(count, 1)))
        if path[-1][1] <= min(error for _, error in path):
            weights, output_kernel = (torch.stack(parts).mean(0) for parts in zip(*starts, strict=True))
            best_start = blocks.penalty.feasible(weights), output_kernel
        if not given and _has_levelled([error for _, error in path], lam / unit):
            break
    return Choice(min(path, key=lambda pair: pair[1])[0] if given else _vertex(path), best_start, path)


def warm(point: Point, cold: Start, blocks: Blocks) -> Start:
    weights = blocks.penalty.feasible(torch.lerp(point.weights, cold[0], _FRESH_SHARE))
    return weights, torch.lerp(point.output_kernel, cold[1], _FRESH_SHARE)


def _fit(stack: AnyStack, targets: Targets, blocks: Blocks, lam: float, start: Start) -> Point:
    descent = Descent(stack, targets, blocks, lam, _TOL, start)
    for _ in range(_MAX_ITER):
        point = descent.step()
        if descent.converged:
            break
    return point


def _grid(unit: float, output_kernel: Tensor) -> Iterable[float]:
    """From where even one strong direction of L is shrunk to nearly nothing."""
    highest = 10 * math.sqrt(len(output_kernel))
    steps = math.floor(math.log(highest / _LOWEST[output_kernel.dtype], _RATIO))
    return (unit * highest / _RATIO**step for step in range(steps + 1))


def _has_levelled(errors: list[float], relative_lam: float) -> bool:
    if len(errors) < 3:
        return False
    before, lately = min(errors[:-2]), min(errors[-2:])
    # At the top of the path the error is flat too, and may wobble before it falls.
    return lately > 1.05 * before or (relative_lam < 0.01 and lately > 0.998 * before)


def _vertex(path: list[tuple[float, float]]) -> float:
    """The lowest point of the parabola, in log λ, through the best grid point and its neighbours."""
    index = min(range(len(path)), key=lambda i: path[i][1])
    if index in (0, len(path) - 1):
        return path[index][0]
    above, middle, below = (error for _, error in path[index - 1 : index + 2])
    return path[index][0] * _RATIO ** ((below - above) / (2 * (above - 2 * middle + below) or 1))
