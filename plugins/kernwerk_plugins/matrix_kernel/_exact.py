"""The exact route: every kernel on all pairs of training rows, from a dictionary or precomputed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._dictionary import Term
from kernwerk_plugins.matrix_kernel._expansion import Solution
from kernwerk_plugins.matrix_kernel._factor import Factor, factor_term, pivoted_cholesky
from kernwerk_plugins.matrix_kernel._memory import require_memory
from kernwerk_plugins.matrix_kernel._objective import Point
from kernwerk_plugins.matrix_kernel._path import Fold
from kernwerk_plugins.matrix_kernel._stack import Stack, Targets, unit_scales

# A factor stands in for a Gram matrix only where they differ by little more than rounding.
_TOLERANCE = {torch.float32: 1e-7, torch.float64: 1e-12}
_MOST_FACTOR_ROWS = 128
# A stack of fewer entries than this is quicker to use as it is than to factor.
_WORTH_FACTORING = 4e6
# Square arrays beside the stack and a fold's copy of it: the combined kernel, CLCᵀ, eigenvectors.
_WORKING_MATRICES = 4
_ROWS_AT_ONCE = 512


class ExactRoute:
    name = "exact"

    def __init__(self, stack: Stack, y: Tensor, standardize: bool) -> None:
        if standardize:
            stack = replace(
                stack, scales=unit_scales(stack.variances(len(y), True), stack.variances(len(y), False))
            )
        self.stack, self.targets, self._y = stack, Targets.of(y, standardize), y

    def fold(self, train: Tensor, test: Tensor) -> Callable[[], Fold]:
        def held_out_residuals(point: Point) -> Tensor:
            coefficients = torch.zeros_like(self._y)
            coefficients[train] = point.coefficients @ point.output_kernel
            residuals = self._y - self.stack.combine(point.weights) @ coefficients
            return residuals[test] - self._intercept(residuals[train])

        # Made anew for each λ, so that only one fold's copy of the stack exists at a time.
        intercept = self.targets.intercept
        return lambda: Fold(
            self.stack.subset(train), Targets.of(self._y[train], intercept), held_out_residuals
        )

    def solution(self, point: Point) -> Solution:
        coefficients = point.coefficients @ point.output_kernel
        intercept = self._intercept(self._y - self.stack.combine(point.weights) @ coefficients)
        return Solution(coefficients, intercept, point.weights * self.stack.scales)

    def _intercept(self, residuals: Tensor) -> Tensor:
        return residuals.nanmean(0).nan_to_num() * self.targets.intercept


def stack_of_terms(terms: Sequence[Term], x: Tensor, dtype: torch.dtype, allowed: float) -> Stack:
    def gram(j: int) -> Tensor:
        view = terms[j].view(x)
        whole = torch.cat([terms[j].gram(part, view).to(dtype) for part in view.split(_ROWS_AT_ONCE)])
        _check_definite(whole, repr(terms[j].name))
        return whole

    def factor(j: int, most: int) -> Factor:
        return factor_term(terms[j], terms[j].view(x), _TOLERANCE[dtype], most)

    advice = "Use route='low_rank' (on the command line, solver.route=low_rank)."
    return _stack(len(terms), x, dtype, factor, gram, allowed, advice)


def stack_of_grams(grams: Tensor, dtype: torch.dtype, allowed: float) -> Stack:
    probe = torch.randn(grams.shape[1], generator=torch.Generator().manual_seed(0)).to(grams)
    images = grams @ probe
    for j, (image, mirrored) in enumerate(zip(images, probe @ grams, strict=True)):
        if not image.isfinite().all():
            raise KernwerkError(f"The precomputed kernel {j} holds NaN or infinity. Compute it anew.")
        if (image - mirrored).norm() > 1e-4 * image.norm():
            raise KernwerkError(
                f"The precomputed kernel {j} is not symmetric. Give k(X, X) on the same rows."
            )

    def gram(j: int) -> Tensor:
        _check_definite(grams[j], str(j))
        return grams[j]

    def factor(j: int, most: int) -> Factor:
        tolerance = max(_TOLERANCE[dtype], _TOLERANCE[grams.dtype])
        whole = grams[j]
        found = pivoted_cholesky(
            lambda a, b: whole[a][:, b].double(), whole.diagonal().double(), tolerance, most
        )
        # The diagonal bounds the other residuals only if the matrix is a kernel, which is not known yet.
        error = (found.rows @ probe.double() @ found.rows - images[j]).norm()
        return found._replace(complete=found.complete and bool(error <= 100 * tolerance * images[j].norm()))

    advice = "Give the columns and a dictionary in place of precomputed kernels, with route='low_rank'."
    return _stack(len(grams), grams[0], dtype, factor, gram, allowed, advice)


def _stack(
    count: int,
    like: Tensor,
    dtype: torch.dtype,
    factor: Callable[[int, int], Factor],
    gram: Callable[[int], Tensor],
    allowed: float,
    advice: str,
) -> Stack:
    rows, device = len(like), like.device
    most = min(rows // 4, _MOST_FACTOR_ROWS) if count * rows**2 >= _WORTH_FACTORING else 0
    dense: list[int] = []
    factors, owners = [like.new_empty(0, rows, dtype=dtype)], list[int]()

    def check_memory() -> None:
        entries = rows**2 * (2 * len(dense) + _WORKING_MATRICES) + 3 * rows * len(owners)
        require_memory(entries * dtype.itemsize, allowed, f"An exact fit of {rows:,} rows", advice)

    check_memory()
    for j in range(count):
        if most and (found := factor(j, most)).complete:
            factors.append(found.rows.to(dtype))
            owners += [j] * len(found.rows)
        else:
            dense.append(j)
        check_memory()
    matrices = torch.empty(len(dense), rows, rows, dtype=dtype, device=device)
    for matrix, j in zip(matrices, dense, strict=True):
        matrix.copy_(gram(j))
    dense_owner, factor_owner = (torch.tensor(v, dtype=torch.long, device=device) for v in (dense, owners))
    return Stack(matrices, dense_owner, torch.cat(factors), factor_owner, matrices.new_ones(count))


def _check_definite(gram: Tensor, name: str) -> None:
    """With room for the rounding of a kernel that was computed in float32."""
    shifted = gram.clone()
    shifted.diagonal().add_(1e-5 * math.sqrt(len(gram)) * gram.diagonal().abs().mean())
    if gram.any() and torch.linalg.cholesky_ex(shifted).info:
        raise KernwerkError(
            f"The kernel {name} is not positive semi-definite on these rows, so the fit has no minimum. "
            "Give similarities rather than distances, or clip its negative eigenvalues at 0."
        )
