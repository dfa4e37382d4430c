"""The exact route: every kernel on all pairs of training rows, from a dictionary or precomputed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk import KernwerkError, Ranks
from kernwerk_plugins.kernels import Linear
from kernwerk_plugins.linalg import CholeskyFactor, kernel_cholesky, pivoted_cholesky
from kernwerk_plugins.matrix_kernel._expansion import Solution
from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._grams.sharded import AnyGramStack, ShardedGramStack
from kernwerk_plugins.matrix_kernel._grams.stack import GramStack, ProjectedTargets, unit_scales
from kernwerk_plugins.matrix_kernel._routes.memory import USE_LOW_RANK, require_memory
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._selection.fold_path import FoldProblem
from kernwerk_plugins.matrix_kernel._selection.leave_one_out import leave_one_out_residuals
from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate
from kernwerk_plugins.matrix_kernel._solvers.random import seeded_normal

# A factor stands in for a Gram matrix only where they differ by little more than rounding.
_FACTOR_TOLERANCE = {torch.float32: 1e-7, torch.float64: 1e-12}
# Pivots amplify the rounding of a matrix that was given in float32.
_ROUNDED_TOLERANCE = 1e-6
# Kernels on one or two columns usually need a lower rank. This bounds the cost of a failed attempt.
_MAX_FACTOR_ROWS = 128
# A stack of fewer entries than this is quicker to use as it is than to factor.
_MIN_ENTRIES_TO_FACTOR = 4e6
# Square arrays beside the stack and a fold's copy of it: the combined kernel, CLCᵀ, eigenvectors.
_EXACT_MATRICES = 4
# Bounds the temporaries of one kernel evaluation.
_GRAM_CHUNK_ROWS = 512


class ExactRoute:
    """Every kernel on all pairs of training rows, from a dictionary or precomputed."""

    name = "exact"

    def __init__(self, stack: AnyGramStack, y: Tensor, standardize: bool, weights: Tensor | None) -> None:
        self._weights, self._kernel_means = RowWeights.from_given(weights, y), None
        magnitudes, has_intercept = stack.variances(len(y), False), standardize and weights is None
        if weights is not None:
            self._kernel_means, self._mean = stack.weigh(self._weights, standardize), self._weights.mean(y)
            self._mean *= standardize
            y = (y - self._mean) * self._weights.roots
        if standardize:
            stack = replace(stack, scales=unit_scales(stack.variances(len(y), has_intercept), magnitudes))
        self.stack, self.targets, self._y = stack, ProjectedTargets.from_targets(y, has_intercept), y

    def fold(self, train: Tensor, test: Tensor) -> Callable[[], FoldProblem]:
        def held_out_residuals(iterate: Iterate, *_: object) -> Tensor:
            coefficients = torch.zeros_like(self._y)
            coefficients[train] = iterate.coefficients.to(self._y) @ iterate.output_kernel.to(self._y)
            residuals = self._y - self.stack.combine(iterate.weights.to(self._y)) @ coefficients
            return residuals[test] - self._intercept(residuals[train])

        # Made on demand, so that where memory is short only one fold's copy of the stack exists at a time.
        intercept = self.targets.intercept
        return lambda: FoldProblem(
            self.stack.subset(train),
            ProjectedTargets.from_targets(self._y[train], intercept),
            held_out_residuals,
        )

    def leave_one_out(self, copies: Tensor, learns_weights: bool) -> Callable[[], FoldProblem]:
        def residuals(iterate: Iterate, lam: float, stack: AnyGramStack, y: Tensor) -> Tensor:
            roots = self._weights.roots
            return leave_one_out_residuals(stack, y, iterate, lam * len(y), roots, copies, learns_weights)

        return lambda: FoldProblem(self.stack, self.targets, residuals)

    def solution(self, iterate: Iterate) -> Solution:
        coefficients, gains = (
            iterate.coefficients @ iterate.output_kernel,
            iterate.weights * self.stack.scales,
        )
        if self._kernel_means is None:
            intercept = self._intercept(self._y - self.stack.combine(iterate.weights) @ coefficients)
            return Solution(coefficients, intercept, gains)
        coefficients, weights = coefficients * self._weights.roots, self._weights.values
        coefficients -= self._kernel_means.any() * weights / weights.sum() * coefficients.sum(0)
        return Solution(coefficients, self._mean - gains @ self._kernel_means @ coefficients, gains)

    def _intercept(self, residuals: Tensor) -> Tensor:
        return residuals.nanmean(0).nan_to_num() * self.targets.intercept


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that an exact fit may take, and how its need is counted."""

    size: float
    #: With several ranks the need is counted per rank, including the ridge step's eigenvectors.
    ranks: int = 1
    eigenvectors: int = 0

    def check(self, rows: int, dense: int, features: int, dtype: torch.dtype, advice: str) -> None:
        columns, what = rows * (2 * dense + _EXACT_MATRICES), f"An exact fit of {rows:,} rows"
        if self.ranks > 1:  # Folds have no copy, and the combined kernel and CLCᵀ are divided too.
            columns = math.ceil(rows / self.ranks) * (dense + 2) + _EXACT_MATRICES * self.eigenvectors
            what = f"Each of {self.ranks} ranks in an exact fit of {rows:,} rows"
        require_memory(rows * (columns + 3 * features) * dtype.itemsize, self.size, what, advice)


def stack_terms(shard: Shard, dtype: torch.dtype, budget: MemoryBudget) -> AnyGramStack:
    local = shard.dispatch(_make_local_stack, dtype, budget)
    return local if shard.ranks.count == 1 else ShardedGramStack.from_shard(shard)


def _make_local_stack(shard: Shard, dtype: torch.dtype, budget: MemoryBudget) -> GramStack:
    terms, x, ranks = shard.terms, shard.x, shard.ranks

    def fill(j: int, matrix: Tensor) -> None:
        view = terms[j].view(x)
        own = view[ranks.share(len(x))]
        for part, block in zip(view.split(_GRAM_CHUNK_ROWS), matrix.split(_GRAM_CHUNK_ROWS), strict=True):
            if len(own):
                block.copy_(terms[j].gram(part, own))

    def gram(j: int, matrix: Tensor) -> None:
        with ranks.failing_together():
            fill(j, matrix)
        if not terms[j].is_gaussian(terms[j].view(x[:1])):
            _check_definite(matrix, repr(terms[j].name), ranks)

    def factor(j: int, max_rank: int) -> CholeskyFactor:
        view = terms[j].view(x)
        if type(terms[j].kernel) is Linear and view.shape[1] <= max_rank:
            return CholeskyFactor(view.T, view.new_empty(0), True)
        return kernel_cholesky(terms[j].kernel, view, _FACTOR_TOLERANCE[dtype], max_rank, terms[j].name)

    shard.stack = _assemble_stack(len(terms), x, dtype, factor, gram, budget, USE_LOW_RANK, ranks)
    return shard.stack


def stack_grams(grams: Tensor, dtype: torch.dtype, allowed: float) -> GramStack:
    probe = seeded_normal(grams.shape[1]).to(grams)
    images = grams @ probe
    for j, (image, mirrored) in enumerate(zip(images, probe @ grams, strict=True)):
        if not image.isfinite().all():
            raise KernwerkError(f"The precomputed kernel {j} holds NaN or infinity. Compute it anew.")
        if (image - mirrored).norm() > 1e-4 * image.norm():
            raise KernwerkError(
                f"The precomputed kernel {j} is not symmetric. Give k(X, X) on the same rows."
            )

    def gram(j: int, matrix: Tensor) -> None:
        _check_definite(grams[j], str(j), Ranks())
        matrix.copy_(grams[j])

    def factor(j: int, max_rank: int) -> CholeskyFactor:
        tolerance = _ROUNDED_TOLERANCE if grams.dtype == torch.float32 else _FACTOR_TOLERANCE[dtype]
        whole = grams[j]
        found = pivoted_cholesky(
            lambda a, b: whole[a][:, b].double(), whole.diagonal().double(), tolerance, max_rank
        )
        # The diagonal bounds the other residuals only if the matrix is a kernel, which is not known yet.
        error = (found.rows @ probe.double() @ found.rows - images[j]).norm()
        return found._replace(complete=found.complete and bool(error <= 100 * tolerance * images[j].norm()))

    advice = "Give the columns and a dictionary in place of precomputed kernels, with route='low_rank'."
    return _assemble_stack(len(grams), grams[0], dtype, factor, gram, MemoryBudget(allowed), advice, Ranks())


def _assemble_stack(
    count: int,
    like: Tensor,
    dtype: torch.dtype,
    factor: Callable[[int, int], CholeskyFactor],
    gram: Callable[[int, Tensor], None],
    budget: MemoryBudget,
    advice: str,
    ranks: Ranks,
) -> GramStack:
    """Build this rank's shard: factors of its share of the kernels, and its columns of all dense ones."""
    rows, device, own = len(like), like.device, ranks.share(len(like))
    max_rank = min(rows // 4, _MAX_FACTOR_ROWS) if count * rows**2 >= _MIN_ENTRIES_TO_FACTOR else 0
    factors, owners = [like.new_empty(0, rows, dtype=dtype)], list[int]()
    unfactored: list[int] = []
    with ranks.failing_together():
        budget.check(rows, 0, 0, dtype, advice)
        for j in range(count)[ranks.share(count)]:
            found = factor(j, max_rank) if max_rank else None
            if found is not None and found.complete:
                factors.append(found.rows.to(dtype))
                owners.extend([j] * len(found.rows))
            else:
                unfactored.append(j)
            budget.check(rows, len(unfactored), len(owners), dtype, advice)
    shares, features = zip(*ranks.collect((unfactored, len(owners))), strict=True)
    dense = [j for share in shares for j in share]
    budget.check(rows, len(dense), max(features) if budget.ranks > 1 else sum(features), dtype, advice)
    matrices = torch.empty(len(dense), rows, own.stop - own.start, dtype=dtype, device=device)
    for matrix, j in zip(matrices, dense, strict=True):
        gram(j, matrix)
    dense_owner, factor_owner = (torch.tensor(v, dtype=torch.long, device=device) for v in (dense, owners))
    return GramStack(
        matrices, dense_owner, torch.cat(factors), factor_owner, matrices.new_ones(count), own.start
    )


def _check_definite(columns: Tensor, name: str, ranks: Ranks) -> None:
    """Check positive semi-definiteness, with a jitter that allows for kernels computed in float32.

    This is a block Cholesky factorisation: each rank in turn factors its block, and later ranks subtract it.
    """
    rows, own, rest = len(columns), ranks.share(len(columns)), columns.clone()
    if not ranks.sum(columns.any().long()):
        return
    rest[own].diagonal().add_(1e-5 / math.sqrt(rows) * ranks.sum(columns[own].diagonal().abs().sum()))
    for turn in range(ranks.count):
        block = Ranks(turn, ranks.count).share(rows)
        panel, failed = rest.new_zeros(rows - block.stop, block.stop - block.start), rest.new_zeros(())
        if turn == ranks.index:
            lower, info = torch.linalg.cholesky_ex(rest[block])
            torch.linalg.solve_triangular(lower.T, rest[block.stop :], upper=True, left=False, out=panel)
            failed += info
        if ranks.sum(failed):
            raise KernwerkError(
                f"The kernel {name} is not positive semi-definite on these rows, so the fit has no minimum. "
                "Give similarities rather than distances, or clip its negative eigenvalues at 0."
            )
        panel = ranks.sum(panel) if panel.numel() else panel
        if turn < ranks.index:
            rest[block.stop :].addmm_(
                panel, panel[own.start - block.stop : own.stop - block.stop].T, alpha=-1
            )
