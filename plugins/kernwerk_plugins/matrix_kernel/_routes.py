"""The exact and the low-rank route from a dictionary to Gram matrices, folds and a solution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kernwerk import KernwerkError, Ranks
from kernwerk.utils import permutation
from kernwerk_plugins.kernels import Linear
from kernwerk_plugins.linalg import CholeskyFactor, kernel_cholesky, pivoted_cholesky, symmetric_product
from kernwerk_plugins.matrix_kernel._blocks import max_eigenvectors, seeded_normal, significant_eigenpairs
from kernwerk_plugins.matrix_kernel._descent import Iterate
from kernwerk_plugins.matrix_kernel._dictionary import choose_landmarks, feature_owners
from kernwerk_plugins.matrix_kernel._expansion import Solution, stack_features
from kernwerk_plugins.matrix_kernel._grams import (
    AnyGramStack,
    GramStack,
    ProjectedTargets,
    Shard,
    ShardedGramStack,
    unit_scales,
)
from kernwerk_plugins.matrix_kernel._problem import (
    GB,
    USE_LOW_RANK,
    FitSettings,
    MemoryLimitError,
    RowWeights,
    TrainingData,
    require_memory,
)
from kernwerk_plugins.matrix_kernel._selection import MAX_JUDGED_ROWS, FoldProblem

# Beyond this much memory the exact route is also slow, so "auto" switches to the low-rank route.
AUTO_EXACT_BYTES = 1.5 * GB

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

# A median distance among so many rows is good to a few percent, and the default bandwidths differ far more.
_ROUGH_BANDWIDTH_ROWS = 500
# With fewer rows, their moments would cost more than they save.
_ROWS_PER_FEATURE = 2
# The samples whose features are held at a time.
_FEATURE_CHUNK_ROWS = 2048
# A rough count of the (features, features) arrays that the fit and its folds hold at once.
_LOW_RANK_MATRICES = 12
# Relative to the diagonal. Slightly above float64's rounding, so that Cholesky passes on singular moments.
_JITTER = 1e-11


def choose_route(
    settings: FitSettings,
    data: TrainingData,
    y: Tensor,
    shard: Shard,
    allowed: float,
    allowed_each: float,
    state: dict[str, Any] | None,
    keeps_rows: bool | None = None,
    limits: Sequence[int] | None = None,
) -> ExactRoute | LowRankRoute:
    """Fit the base kernels, and build the route to the targets y. The bytes are `memory_budgets`'.

    `limits` asks for the low-rank route, with so many features for each kernel. `keeps_rows` says whether
    that route holds the rows' features or only their moments; by default, whichever is quicker.
    """
    if data.terms is None:
        if settings.route == "low_rank":
            raise KernwerkError("Precomputed kernels take the exact route. Leave route out.")
        return ExactRoute(_stack_precomputed(data.x, y.dtype, allowed), data, y)
    route = settings.route
    # The stored coefficients belong to the stored route and landmarks, whatever this machine would choose.
    if state is not None:
        keeps_rows = len(state["descent"]["point"]["coefficients"]) == len(y)
        if any(term.projection.numel() for term in data.terms):
            return LowRankRoute(shard, data, y, allowed, keeps_rows)
        route = "low_rank" if "loadings" in state else "exact"
    shard.dispatch(_fit_terms, limits)
    shard.broadcast_terms()
    if route == "exact":
        if data.on_centroids:
            raise KernwerkError("The exact route keeps the training rows. Leave route or centroids out.")
        eigenvectors = max_eigenvectors(settings.ridge_step, *y.shape)
        budget = _ExactBudget(allowed_each, y.dtype, shard.ranks.count, eigenvectors)
        return ExactRoute(_stack_terms(shard, budget), data, y)
    if route == "auto" and data.rank is None and not data.on_centroids and limits is None:
        # Counted as for one process, so that the number of ranks does not change the model.
        budget = _ExactBudget(min(allowed, AUTO_EXACT_BYTES), y.dtype)
        with suppress(MemoryLimitError):
            return ExactRoute(_stack_terms(shard, budget), data, y)

    def fits(features: int) -> bool:
        return _low_rank_bytes(features, y, keeps_rows) <= allowed

    choose_landmarks(shard.terms, shard.x, data.rank, data.on_centroids, fits, limits)
    return LowRankRoute(shard, data, y, allowed, keeps_rows)


def _fit_terms(shard: Shard, limits: Sequence[int] | None) -> None:
    x = shard.x if limits is None else shard.x[permutation(len(shard.x))[:_ROUGH_BANDWIDTH_ROWS]]
    with shard.ranks.failing_together():
        for j, term in enumerate(shard.terms):
            if limits is None or limits[j]:
                term.fit(x)


# The exact route.


class ExactRoute:
    """Every kernel on all pairs of training rows, from a dictionary or precomputed."""

    name = "exact"

    def __init__(self, stack: AnyGramStack, data: TrainingData, y: Tensor) -> None:
        self._weights, self._kernel_means = RowWeights.from_given(data.weights, y), None
        magnitudes = stack.variances(len(y), False)
        # Weighted kernels and targets are centred here, so the descent needs no intercept for them.
        has_intercept = data.standardize and data.weights is None
        if data.weights is not None:
            self._kernel_means = stack.weigh(self._weights, data.standardize)
            self._mean = self._weights.mean(y) if data.standardize else torch.zeros_like(y[0])
            y = (y - self._mean) * self._weights.roots
        if data.standardize:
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

    def solution(self, iterate: Iterate) -> Solution:
        coefficients = iterate.coefficients @ iterate.output_kernel
        gains = iterate.weights * self.stack.scales
        if self._kernel_means is None:
            intercept = self._intercept(self._y - self.stack.combine(iterate.weights) @ coefficients)
            return Solution(coefficients, intercept, gains)
        coefficients, weights = coefficients * self._weights.roots, self._weights.values
        if self._kernel_means.any():
            coefficients -= weights / weights.sum() * coefficients.sum(0)
        return Solution(coefficients, self._mean - gains @ self._kernel_means @ coefficients, gains)

    def _intercept(self, residuals: Tensor) -> Tensor:
        return residuals.nanmean(0).nan_to_num() * self.targets.intercept


@dataclass(frozen=True)
class _ExactBudget:
    """The bytes that an exact fit may take, and how its need is counted."""

    allowed: float
    dtype: torch.dtype
    #: With several ranks the need is counted per rank, including the ridge step's eigenvectors.
    ranks: int = 1
    eigenvectors: int = 0
    advice: str = USE_LOW_RANK

    def check(self, rows: int, dense: int, features: int) -> None:
        columns, what = rows * (2 * dense + _EXACT_MATRICES), f"An exact fit of {rows:,} rows"
        if self.ranks > 1:  # Folds have no copy, and the combined kernel and CLCᵀ are divided too.
            columns = math.ceil(rows / self.ranks) * (dense + 2) + _EXACT_MATRICES * self.eigenvectors
            what = f"Each of {self.ranks} ranks in an exact fit of {rows:,} rows"
        require_memory(rows * (columns + 3 * features) * self.dtype.itemsize, self.allowed, what, self.advice)


def _stack_terms(shard: Shard, budget: _ExactBudget) -> AnyGramStack:
    local = shard.dispatch(_make_local_stack, budget)
    return local if shard.ranks.count == 1 else ShardedGramStack.from_shard(shard)


def _make_local_stack(shard: Shard, budget: _ExactBudget) -> GramStack:
    terms, x, ranks = shard.terms, shard.x, shard.ranks

    def gram(j: int, matrix: Tensor) -> None:
        view = terms[j].view(x)
        own = view[ranks.share(len(x))]
        with ranks.failing_together():
            for part, block in zip(view.split(_GRAM_CHUNK_ROWS), matrix.split(_GRAM_CHUNK_ROWS), strict=True):
                if len(own):
                    block.copy_(terms[j].gram(part, own))
        if terms[j].kernel.gaussian_features(view[:1]) is None:  # A Gaussian kernel is known to pass.
            _check_definite(matrix, repr(terms[j].name), ranks)

    def factor(j: int, max_rank: int) -> CholeskyFactor:
        view = terms[j].view(x)
        if type(terms[j].kernel) is Linear and view.shape[1] <= max_rank:
            return CholeskyFactor(view.T, view.new_empty(0), True)
        return kernel_cholesky(
            terms[j].kernel, view, _FACTOR_TOLERANCE[budget.dtype], max_rank, terms[j].name
        )

    shard.stack = _assemble_stack(len(terms), x, factor, gram, budget, ranks)
    return shard.stack


def _stack_precomputed(grams: Tensor, dtype: torch.dtype, allowed: float) -> GramStack:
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
    budget = _ExactBudget(allowed, dtype, advice=advice)
    return _assemble_stack(len(grams), grams[0], factor, gram, budget, Ranks())


def _assemble_stack(
    count: int,
    like: Tensor,
    factor: Callable[[int, int], CholeskyFactor],
    gram: Callable[[int, Tensor], None],
    budget: _ExactBudget,
    ranks: Ranks,
) -> GramStack:
    """Build this rank's shard: factors of its share of the kernels, and its columns of all dense ones."""
    rows, device, dtype, own = len(like), like.device, budget.dtype, ranks.share(len(like))
    max_rank = min(rows // 4, _MAX_FACTOR_ROWS) if count * rows**2 >= _MIN_ENTRIES_TO_FACTOR else 0
    factors, owners = [like.new_empty(0, rows, dtype=dtype)], list[int]()
    unfactored: list[int] = []
    with ranks.failing_together():
        budget.check(rows, 0, 0)
        for j in range(count)[ranks.share(count)]:
            found = factor(j, max_rank) if max_rank else None
            if found is not None and found.complete:
                factors.append(found.rows.to(dtype))
                owners.extend([j] * len(found.rows))
            else:
                unfactored.append(j)
            budget.check(rows, len(unfactored), len(owners))
    shares, features = zip(*ranks.collect((unfactored, len(owners))), strict=True)
    dense = [j for share in shares for j in share]
    budget.check(rows, len(dense), max(features) if budget.ranks > 1 else sum(features))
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


# The low-rank route.


class LowRankRoute:
    """Nyström features for each kernel, and a pass over the rows that keeps only their moments."""

    name = "low_rank"

    def __init__(
        self, shard: Shard, data: TrainingData, y: Tensor, allowed: float, keeps_rows: bool | None
    ) -> None:
        """The terms on rank 0 must already have their landmarks."""
        terms, x = shard.terms, shard.x
        self._shard, self._y, self._standardize = shard, y, data.standardize
        self._weights, self._is_weighted = RowWeights.from_given(data.weights, y), data.weights is not None
        owner = self._owner = feature_owners(terms)
        shard.broadcast_terms()
        self._compress = _compresses(len(owner), y, keeps_rows)
        what = f"A fit with {len(owner):,} features"
        require_memory(_low_rank_bytes(len(owner), y, keeps_rows), allowed, what, "Use a lower rank.")
        self._all = torch.arange(len(x), device=x.device)
        #: The moments of all rows, or their features if they are not compressed.
        self._total = self._moments(self._all) if self._compress else self._features(self._all).to(y.dtype)
        factors, self.targets, self._means = self._problem(self._all)
        self.stack = GramStack(y.new_empty(0, 0, 0), owner[:0], factors, owner, y.new_ones(len(terms)))
        if data.standardize:
            variances = self.stack.variances(len(x), self.targets.intercept)
            magnitudes = variances.index_add(0, owner, self._means[: len(owner)].square().to(y.dtype))
            self.stack = replace(self.stack, scales=unit_scales(variances, 100 * magnitudes))

    def fold(self, train: Tensor, test: Tensor) -> Callable[[], FoldProblem]:
        def make() -> FoldProblem:
            factors, targets, means = self._problem(train)
            stack = replace(self.stack, factors=factors)
            features = self._features(test).to(factors.dtype) if self._compress else self._total[test]

            def residuals(iterate: Iterate, *_: object) -> Tensor:
                fitted = iterate.coefficients.to(factors) @ iterate.output_kernel.to(factors)
                found = self._solution(iterate.weights.to(factors), fitted, stack, train, means)
                errors = self._y[test] - features @ found.coefficients - found.intercept
                return errors * self._weights.roots[test]

            return FoldProblem(stack, targets, residuals)

        return cache(make) if self._compress else make

    def solution(self, iterate: Iterate) -> Solution:
        fitted = iterate.coefficients @ iterate.output_kernel
        return self._solution(iterate.weights, fitted, self.stack, self._all, self._means)

    def missed_variances(self) -> Tensor:
        """(kernels,): the part of each scaled Gaussian kernel's variance that its features leave out."""
        variances = self.stack.variances(self.targets.rows, False)
        if not self.targets.intercept:  # The features have been centred.
            means = self._means[: len(self._owner)].square().to(variances)
            variances = variances.index_add(0, self._owner, means * self.stack.scales[self._owner])
        return (self.stack.scales - variances).clamp_min(0)

    def restore_coefficients(self, coefficients: Tensor, loadings: Tensor) -> Tensor:
        """Stored coefficients on the present compressed rows, given their `loadings` on the features.

        Those rows are eigenvectors, which can flip or turn when other ranks sum the moments.
        """
        factors = self.stack.factors
        coefficients, loadings = coefficients.to(factors), loadings.to(factors)
        same = len(coefficients) == factors.shape[1] and torch.equal(factors @ coefficients, loadings)
        if same or not self._compress:
            return coefficients
        return factors.T @ loadings / factors.square().sum(0)[:, None]

    def _solution(
        self, weights: Tensor, fitted: Tensor, stack: GramStack, rows: Tensor, means: Tensor
    ) -> Solution:
        gains = (weights * stack.scales)[self._owner, None]
        coefficients = gains * (stack.factors @ fitted)
        if self._compress or self._is_weighted:
            intercept = means[len(gains) :] - means[: len(gains)] @ coefficients.to(means)
        else:
            intercept = (self._y[rows] - stack.factors.T @ coefficients).nanmean(0).nan_to_num()
        return Solution(coefficients, intercept.to(coefficients.dtype) * self._standardize, None)

    def _problem(self, rows: Tensor) -> tuple[Tensor, ProjectedTargets, Tensor]:
        """The factors and the targets of a fit to these rows, and the means of the features and of y."""
        if not self._compress and self._is_weighted:
            both, weights = torch.cat([self._total[rows], self._y[rows]], 1), self._weights[rows]
            means = weights.mean(both) * self._standardize
            features, y = ((both - means) * weights.roots).tensor_split([len(self._owner)], 1)
            return features.T.contiguous(), ProjectedTargets.from_targets(y, False), means
        if not self._compress:
            factors = (self._total if rows is self._all else self._total[rows]).T.contiguous()
            return factors, ProjectedTargets.from_targets(self._y[rows], self._standardize), factors.mean(1)
        others = self._all[~torch.isin(self._all, rows)]
        by_difference = len(others) < len(rows) and len(others) + len(rows) == len(self._all)
        products = self._total - self._moments(others) if by_difference else self._moments(rows)
        return self._compress_rows(products, cholesky=rows is not self._all)

    def _compress_rows(self, products: Tensor, cholesky: bool) -> tuple[Tensor, ProjectedTargets, Tensor]:
        """From `_moments`, a problem with the same fit that has as few rows as there are features."""
        rows, r, dtype = products[-1, -1].item(), len(self._owner), self._y.dtype
        means = products[-1, :-1] / rows * self._standardize
        products = products[:-1, :-1] - rows * torch.outer(means, means)
        root, y = _square_root(products[:r, :r], products[:r, r:], cholesky)
        unexplained = max((products[r:, r:].trace() - y.square().sum()).item(), 0.0)
        return root.to(dtype), ProjectedTargets(y.to(dtype), None, False, rows, unexplained), means

    def _features(self, rows: Tensor) -> Tensor:
        return self._shard.dispatch(_features, rows)

    def _moments(self, rows: Tensor) -> Tensor:
        return self._shard.dispatch(_moments, rows, self._y, self._weights.roots)


def _low_rank_bytes(features: int, y: Tensor, keeps_rows: bool | None) -> int:
    held = min(len(y), MAX_JUDGED_ROWS) if _compresses(features, y, keeps_rows) else len(y)
    return 8 * (_LOW_RANK_MATRICES * min(features, len(y)) ** 2 + 3 * features * held)


def _compresses(features: int, y: Tensor, keeps_rows: bool | None) -> bool:
    """With missing targets each output would need its own moments, so the features are kept instead."""
    keeps_rows = len(y) <= _ROWS_PER_FEATURE * features if keeps_rows is None else keeps_rows
    return len(y) > features and not keeps_rows and not y.isnan().any()


def _square_root(covariance: Tensor, cross: Tensor, cholesky: bool) -> tuple[Tensor, Tensor]:
    """R with RRᵀ = covariance, and R⁻¹·cross. Checkpoints rely on eigenvectors; folds need not."""
    if cholesky:
        lower, failed = torch.linalg.cholesky_ex(covariance + (_JITTER * covariance.diagonal()).diag())
        if not failed:
            return lower.contiguous(), torch.linalg.solve_triangular(lower, cross, upper=False)
    values, vectors = significant_eigenpairs(covariance)
    return vectors * values.sqrt(), (vectors / values.sqrt()).T @ cross


def _features(shard: Shard, rows: Tensor) -> Tensor:
    blocks = [shard.x.new_empty(0, len(feature_owners(shard.terms)), dtype=torch.float64)]
    with shard.ranks.failing_together():
        blocks += [stack_features(shard.terms, shard.x[part]) for part in _own_chunks(shard, rows)]
    return shard.ranks.gather(torch.cat(blocks))


def _moments(shard: Shard, rows: Tensor, y: Tensor, roots: Tensor) -> Tensor:
    """The weighted sums over these rows of the products within [features, targets, 1]."""
    size = len(feature_owners(shard.terms)) + y.shape[1] + 1
    products = y.new_zeros(size, size, dtype=torch.float64)
    with shard.ranks.failing_together():
        for part in _own_chunks(shard, rows):
            features = stack_features(shard.terms, shard.x[part])
            block = torch.cat([features, y[part].double(), features.new_ones(len(part), 1)], 1)
            block *= roots[part]
            products += symmetric_product(block.T, block)
    return shard.ranks.sum(products)


def _own_chunks(shard: Shard, rows: Tensor) -> tuple[Tensor, ...]:
    """This rank's share of the rows, a few at a time."""
    own = rows[shard.ranks.share(len(rows))]
    return own.split(_FEATURE_CHUNK_ROWS) if len(own) else ()
