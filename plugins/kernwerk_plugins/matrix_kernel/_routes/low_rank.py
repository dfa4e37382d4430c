"""The low-rank route: Nyström features for each kernel, and a pass over the rows that keeps only moments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._dictionary.landmarks import feature_owners
from kernwerk_plugins.matrix_kernel._expansion import Solution, stack_features
from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._grams.stack import GramStack, ProjectedTargets, unit_scales
from kernwerk_plugins.matrix_kernel._routes.memory import require_memory
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._selection.fold_path import FoldProblem
from kernwerk_plugins.matrix_kernel._selection.folds import MAX_JUDGED_ROWS
from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate
from kernwerk_plugins.matrix_kernel._solvers.sylvester import significant_eigenpairs

# The samples whose features are held at a time, and the rows of one strip of moments.
_FEATURE_CHUNK_ROWS, _STRIP = 1024, 256
# A rough count of the (features, features) arrays that the fit and its folds hold at once.
_LOW_RANK_MATRICES = 12
# Relative to the diagonal. Slightly above float64's rounding, so that Cholesky passes on singular moments.
_JITTER = 1e-11


@dataclass(frozen=True)
class _FeatureMoments:
    """Weighted sums over rows of the products within [features, targets, 1]."""

    products: Tensor
    features: int

    def compress(
        self, intercept: bool, dtype: torch.dtype, cholesky: bool
    ) -> tuple[Tensor, ProjectedTargets, Tensor]:
        """Features and targets on as few rows as there are features, with the same fit; and their means."""
        rows = self.products[-1, -1].item()
        means = self.products[-1, :-1] / rows * intercept
        products, r = self.products[:-1, :-1] - rows * torch.outer(means, means), self.features
        root, y = _square_root(products[:r, :r], products[:r, r:], cholesky)
        unexplained = max((products[r:, r:].trace() - y.square().sum()).item(), 0.0)
        return root.to(dtype), ProjectedTargets(y.to(dtype), None, False, rows, unexplained), means


def _square_root(covariance: Tensor, cross: Tensor, cholesky: bool) -> tuple[Tensor, Tensor]:
    """R with RRᵀ = covariance, and R⁻¹·cross. Checkpoints rely on eigenvectors; folds need not."""
    if cholesky:
        lower, failed = torch.linalg.cholesky_ex(covariance + (_JITTER * covariance.diagonal()).diag())
        if not failed:
            return lower.contiguous(), torch.linalg.solve_triangular(lower, cross, upper=False)
    values, vectors = significant_eigenpairs(covariance)
    return vectors * values.sqrt(), (vectors / values.sqrt()).T @ cross


def _compresses(features: int, y: Tensor) -> bool:
    """With missing targets each output would need its own moments, so the features are kept instead."""
    return len(y) > features and not y.isnan().any()


def low_rank_bytes(features: int, y: Tensor) -> int:
    held = min(len(y), MAX_JUDGED_ROWS) if _compresses(features, y) else len(y)
    return 8 * (_LOW_RANK_MATRICES * min(features, len(y)) ** 2 + 3 * features * held)


class LowRankRoute:
    """Nyström features for each kernel, and a pass over the rows that keeps only their moments."""

    name = "low_rank"

    def __init__(
        self, shard: Shard, y: Tensor, standardize: bool, allowed: float, weights: Tensor | None
    ) -> None:
        """The terms on rank 0 must already have their landmarks."""
        terms, x = shard.terms, shard.x
        self._shard, self._y, self._standardize = shard, y, standardize
        self._weights, self._is_weighted = RowWeights.from_given(weights, y), weights is not None
        owner = self._owner = feature_owners(terms)
        shard.broadcast_terms()
        self._compress = _compresses(len(owner), y)
        what = f"A fit with {len(owner):,} features"
        require_memory(low_rank_bytes(len(owner), y), allowed, what, "Use a lower rank.")
        self._all = torch.arange(len(x), device=x.device)
        self._total = self._moments(self._all) if self._compress else self._features(self._all).to(y.dtype)
        factors, self.targets, self._means = self._problem(self._all)
        self.stack = GramStack(y.new_empty(0, 0, 0), owner[:0], factors, owner, y.new_ones(len(terms)))
        if standardize:
            variances = self.stack.variances(len(x), self.targets.intercept)
            magnitudes = variances.index_add(0, owner, self._means[: len(owner)].square().to(y.dtype))
            self.stack = replace(self.stack, scales=unit_scales(variances, 100 * magnitudes))

    def fold(self, train: Tensor, test: Tensor) -> Callable[[], FoldProblem]:
        def make() -> FoldProblem:
            factors, targets, means = self._problem(train)
            stack = replace(self.stack, factors=factors)
            features = self._features(test).to(factors.dtype)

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
        return _FeatureMoments(products, len(self._owner)).compress(
            self._standardize, self._y.dtype, cholesky=rows is not self._all
        )

    def _features(self, rows: Tensor) -> Tensor:
        return self._shard.dispatch(_features, rows)

    def _moments(self, rows: Tensor) -> Tensor:
        return self._shard.dispatch(_moments, rows, self._y, self._weights.roots)


def _features(shard: Shard, rows: Tensor) -> Tensor:
    blocks = [shard.x.new_empty(0, _width(shard), dtype=torch.float64)]
    _pass_over(shard, rows, lambda _, features: blocks.append(features))
    return shard.ranks.gather(torch.cat(blocks))


def _moments(shard: Shard, rows: Tensor, y: Tensor, roots: Tensor) -> Tensor:
    size = _width(shard) + y.shape[1] + 1
    products = y.new_zeros(size, size, dtype=torch.float64)

    def add(part: Tensor, features: Tensor) -> None:
        block = torch.cat([features, y[part].double(), features.new_ones(len(part), 1)], 1).mul_(roots[part])
        for start in range(0, size, _STRIP):  # Only the upper triangle, which is half the work.
            products[start : start + _STRIP, start:].addmm_(
                block[:, start : start + _STRIP].T, block[:, start:]
            )

    _pass_over(shard, rows, add)
    return shard.ranks.sum(products.triu() + products.triu(1).T)


def _pass_over(shard: Shard, rows: Tensor, visit: Callable[[Tensor, Tensor], None]) -> None:
    """Visit this rank's share of the rows, with their features, a few at a time."""
    own = rows[shard.ranks.share(len(rows))]
    with shard.ranks.failing_together():
        for part in own.split(_FEATURE_CHUNK_ROWS) if len(own) else ():
            visit(part, stack_features(shard.terms, shard.x[part]))


def _width(shard: Shard) -> int:
    return sum(len(term.projection) for term in shard.terms)
