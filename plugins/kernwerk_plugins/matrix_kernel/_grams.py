"""The base kernels' Gram matrices on the training rows, whole or sharded among ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.matrix_kernel._candidates import Candidate
from kernwerk_plugins.matrix_kernel._dictionary import Term
from kernwerk_plugins.matrix_kernel._problem import RowWeights

# A feature below this fraction of its kernel's variance is close to float32's rounding error.
_NEGLIGIBLE = 1e-6
# CLCᵀ is made in strips that stay in the CPU's cache.
_CACHED_ENTRIES = 2**18

T = TypeVar("T")


@dataclass(frozen=True)
class ProjectedTargets:
    """Y, in the subspace where the coefficients C live.

    A missing target confines C to be 0 there, and a free intercept confines each column of C to sum to 0.
    So one projection carries both, and the solvers need to know nothing else of them.
    """

    values: Tensor
    #: 1 or 0 for each entry, or None where all are observed.
    observed: Tensor | None
    intercept: bool
    #: The number of samples l, or their weight. If they were compressed it exceeds len(values), and
    #: `unexplained` is the part of |Y|² that was lost.
    rows: float
    unexplained: float = 0.0

    @classmethod
    def from_targets(cls, y: Tensor, intercept: bool) -> "ProjectedTargets":
        missing = y.isnan()
        raw = cls(y.nan_to_num(), (~missing).to(y.dtype) if missing.any() else None, intercept, len(y))
        return replace(raw, values=raw.project(raw.values))

    def project(self, v: Tensor) -> Tensor:
        if self.observed is None:
            return v - v.mean(0) if self.intercept else v
        v = v * self.observed
        return v - self.observed * (v.sum(0) / self.observed.sum(0).clamp_min(1)) if self.intercept else v


@dataclass(frozen=True)
class CombinedGram:
    """A weighted sum of base kernels: `dense` + factorᵀ·factor."""

    dense: Tensor | None
    factor: Tensor
    #: The first column of `dense`, if this is one rank's shard.
    start: int = 0

    def __matmul__(self, v: Tensor) -> Tensor:
        # Transposed, because BLAS is up to twice as fast with the thin matrix on the left.
        product = v.T @ self.factor.T @ self.factor
        if self.dense is not None:
            product.narrow(1, self.start, self.dense.shape[1]).addmm_(v.T, self.dense)
        return product.T

    @property
    def rank_bound(self) -> int:
        return min(self.factor.shape) if self.dense is None else len(self.dense)

    def matrix(self) -> Tensor:
        product = self.factor.T @ self.factor
        if self.dense is not None:
            product.narrow(1, self.start, self.dense.shape[1]).add_(self.dense)
        return product


@dataclass(frozen=True)
class GramStack:
    """m Gram matrices. Those of low rank, such as kernels on one column, are held as factors."""

    #: (kernels, l, l), and the position of each in the dictionary.
    dense: Tensor
    dense_owner: Tensor
    #: (features, l), and the position of the kernel that each feature belongs to.
    factors: Tensor
    factor_owner: Tensor
    #: What each kernel is multiplied by.
    scales: Tensor
    #: In one rank's shard, `dense` has only some columns, from this one on.
    start: int = 0

    def combine(self, weights: Tensor) -> CombinedGram:
        weights = weights * self.scales
        feature_weights, dense_weights = weights[self.factor_owner], weights[self.dense_owner]
        alive = feature_weights.nonzero()[:, 0]
        factor = self.factors.index_select(0, alive).mul_(feature_weights[alive, None].sqrt())
        in_use = [(j, weight) for j, weight in enumerate(dense_weights.tolist()) if weight]
        if not in_use:
            return CombinedGram(None, factor)
        (first, weight), *others = in_use
        dense = weight * self.dense[first]
        for j, weight in others:
            dense.add_(self.dense[j], alpha=weight)
        return CombinedGram(dense, factor, self.start)

    def traces(self, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
        """tr(CᵀKⱼCL) for each kernel."""
        return (self.raw_traces(coefficients, output_kernel) * self.scales).clamp_min_(0)

    def raw_traces(self, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
        loadings = coefficients.T @ self.factors.T
        traces = torch.zeros_like(self.scales)
        traces.index_add_(0, self.factor_owner, (output_kernel @ loadings).mul_(loadings).sum(0))
        if len(self.dense):
            left = coefficients @ output_kernel
            right = coefficients.narrow(0, self.start, self.dense.shape[2])
            rows = max(1, _CACHED_ENTRIES // max(len(right), 1)) if left.is_cpu else len(left)
            for block, part in zip(self.dense.split(rows, 1), left.split(rows), strict=True):
                traces.index_add_(0, self.dense_owner, block.flatten(1) @ (part @ right.T).flatten())
        return traces

    def images(self, v: Tensor, kernels: Tensor) -> Tensor:
        """(kernels, rows, k): Kⱼ·v for each of these kernels."""
        found = v.new_zeros(len(kernels), *v.shape)
        places = {kernel: place for place, kernel in enumerate(self.dense_owner.tolist())}
        ends = (torch.searchsorted(self.factor_owner, kernels + shift).tolist() for shift in (0, 1))
        for image, kernel, first, last in zip(found, kernels.tolist(), *ends, strict=True):
            if kernel in places:
                image.narrow(0, self.start, self.dense.shape[2]).copy_((v.T @ self.dense[places[kernel]]).T)
            else:
                image.copy_(self.factors[first:last].T @ (self.factors[first:last] @ v))
        return found * self.scales[kernels, None, None]

    def weigh(self, weights: RowWeights, centred: bool, ranks: Ranks | None = None) -> Tensor:
        """In place, centre each kernel if asked for, and scale its rows and columns by √weight.

        Return the (kernels, rows) weighted means that were taken out, before `scales`. The `ranks` that hold
        the other shards make the same call.
        """
        shares, roots = centred * weights.values[:, 0] / weights.values.sum(), weights.roots
        own, centres = slice(self.start, self.start + self.dense.shape[2]), (self.factors @ shares)[:, None]
        means = self.factors.new_zeros(len(self.scales), len(roots))
        means.index_add_(0, self.factor_owner, centres * self.factors)
        means[self.dense_owner] = self.dense @ shares[own]
        means = means if ranks is None else ranks.sum(means)
        self.factors.sub_(centres).mul_(roots.T)
        for matrix, mean in zip(self.dense, means[self.dense_owner], strict=True):
            matrix.sub_(mean[own]).sub_((mean - mean @ shares)[:, None]).mul_(roots).mul_(roots[own].T)
        return means

    def variances(self, rows: float, centred: bool) -> Tensor:
        """The mean diagonal of each kernel, after centring if asked for."""
        factors = self.factors - self.factors.mean(1, keepdim=True) if centred else self.factors
        totals = torch.zeros_like(self.scales).index_add_(0, self.factor_owner, factors.square().sum(1))
        totals[self.dense_owner] = self.dense.diagonal(-self.start, 1, 2).sum(1)
        if centred:
            totals[self.dense_owner] -= self.dense.sum((1, 2)) / rows
        return totals * self.scales / rows

    def restrict(self, kept: Tensor) -> "GramStack":
        """Set the other kernels to 0. They keep their indices, and cost no work."""
        if kept.all():
            return self
        dense, features = kept[self.dense_owner], kept[self.factor_owner]
        matrices = self.dense if dense.all() else self.dense[dense]
        factors = self.factors[features], self.factor_owner[features]
        return GramStack(matrices, self.dense_owner[dense], *factors, self.scales * kept)

    def to_float32(self, centred: bool) -> "GramStack":
        """Convert to float32, and drop the features that are a negligible part of their kernel.

        An intercept makes centring free, and a nearly constant kernel would lose its digits without it.
        """
        factors = self.factors - centred * self.factors.mean(1, keepdim=True)
        sizes = factors.square().sum(1)
        totals = torch.zeros_like(self.scales).index_add_(0, self.factor_owner, sizes)
        kept = sizes > _NEGLIGIBLE * totals[self.factor_owner]
        dense = torch.empty_like(self.dense, dtype=torch.float32)
        for source, part in zip(self.dense, dense, strict=True):
            means = centred * source.mean(0)
            part.copy_((source - means).sub_((means - means.mean())[:, None]))
        return GramStack(
            dense, self.dense_owner, factors.float()[kept], self.factor_owner[kept], self.scales.float()
        )

    def subset(self, rows: Tensor) -> "GramStack":
        dense = self.dense.new_empty(len(self.dense), len(rows), len(rows))
        for source, part in zip(self.dense, dense, strict=True):
            torch.index_select(source[rows], 1, rows, out=part)
        return replace(self, dense=dense, factors=self.factors[:, rows])


def unit_scales(variances: Tensor, magnitudes: Tensor) -> Tensor:
    """The factors that bring each kernel to variance 1, or 0 for one that is constant up to rounding."""
    varies = variances > 100 * torch.finfo(variances.dtype).eps * magnitudes
    return torch.where(varies, 1 / variances, 0)


# Several ranks.


@dataclass
class Shard:
    """What one rank holds. Rank 0 runs the descent, and dispatches the large products to all ranks.

    The descent branches on rounded numbers. If every rank ran it, machines that round differently would take
    different branches and deadlock.
    """

    ranks: Ranks
    terms: Sequence[Term]
    x: Tensor
    candidates: Sequence[Candidate] = ()
    #: On the exact route: this rank's part of the kernels, and its last weighted sum with those weights.
    stack: GramStack | None = None
    combined: tuple[Tensor, CombinedGram] | None = None

    @torch.no_grad()
    def coordinate(self, work: Callable[[], Sequence[Any] | None]) -> Sequence[Any]:
        return self.ranks.coordinate(work, self, self.x.device)

    def dispatch(self, job: Callable[..., T], *arguments: Any) -> T:
        return self.ranks.dispatch(job, self, *arguments)

    def broadcast_terms(self) -> None:
        """Within `coordinate`, give all ranks the first one's bandwidths, landmarks and candidates."""
        if self.ranks.count > 1:
            self.dispatch(_take_terms, [tensor.detach().cpu() for tensor in _tensors(self)])


@dataclass(frozen=True)
class ShardedGramStack:
    """A `GramStack` that is sharded over the ranks, as seen from rank 0.

    Each rank's local stack has some columns of every dense kernel, and some of the factored kernels. The
    local stacks add up to the whole, and so do their products, traces and variances.
    """

    shard: Shard
    dense_owner: Tensor
    factor_owner: Tensor
    scales: Tensor
    #: The training rows that it stands for. A fold needs no copy: its other rows get coefficients of 0.
    rows: Tensor

    @classmethod
    def from_shard(cls, shard: Shard) -> "ShardedGramStack":
        local, rows = _local_stack(shard), torch.arange(len(shard.x), device=shard.x.device)
        return cls(shard, local.dense_owner, shard.dispatch(_factor_owner), local.scales, rows)

    def combine(self, weights: Tensor) -> "ShardedCombinedGram":
        return ShardedCombinedGram(self, weights * self.scales)

    def traces(self, coefficients: Tensor, output_kernel: Tensor) -> Tensor:
        traces = self.shard.dispatch(_sum_stacks, GramStack.raw_traces, self.pad(coefficients), output_kernel)
        return (traces * self.scales).clamp_min_(0)

    def images(self, v: Tensor, kernels: Tensor) -> Tensor:
        found = self.shard.dispatch(_sum_stacks, GramStack.images, self.pad(v), kernels)
        return found[:, self.rows] * self.scales[kernels, None, None]

    def weigh(self, weights: RowWeights, centred: bool) -> Tensor:
        return self.shard.dispatch(_weigh, weights.values, centred)

    def variances(self, rows: float, centred: bool) -> Tensor:
        assert rows == len(self.shard.x), "only for all rows"
        return self.shard.dispatch(_sum_stacks, GramStack.variances, rows, centred) * self.scales

    def restrict(self, kept: Tensor) -> "ShardedGramStack":
        return replace(self, scales=self.scales * kept)

    def subset(self, rows: Tensor) -> "ShardedGramStack":
        return replace(self, rows=self.rows[rows])

    def pad(self, v: Tensor) -> Tensor:
        return v.new_zeros(len(self.shard.x), v.shape[1]).index_add_(0, self.rows, v)


@dataclass(frozen=True)
class ShardedCombinedGram:
    stack: ShardedGramStack
    weights: Tensor

    def __matmul__(self, v: Tensor) -> Tensor:
        return self.stack.shard.dispatch(_product, self.weights, self.stack.pad(v))[self.stack.rows]

    @property
    def rank_bound(self) -> int:
        stack, weights = self.stack, self.weights
        if weights[stack.dense_owner].any():
            return len(stack.rows)
        return min(len(stack.rows), int(weights[stack.factor_owner].count_nonzero()))

    @property
    def factor(self) -> Tensor:
        return self.stack.shard.dispatch(_factor, self.weights)[:, self.stack.rows]

    def matrix(self) -> Tensor:
        return self.stack.shard.dispatch(_matrix, self.weights)[self.stack.rows[:, None], self.stack.rows]


AnyGramStack = GramStack | ShardedGramStack
AnyCombinedGram = CombinedGram | ShardedCombinedGram


# The jobs that rank 0 dispatches. Each runs on all ranks.


def _local_stack(shard: Shard) -> GramStack:
    assert shard.stack is not None
    return shard.stack


def _sum_stacks(shard: Shard, method: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return shard.ranks.sum(method(_local_stack(shard), *arguments))


def _combine(shard: Shard, weights: Tensor) -> CombinedGram:
    if shard.combined is None or not torch.equal(shard.combined[0], weights):
        shard.combined = None  # Frees the last sum before the next is made.
        shard.combined = weights, _local_stack(shard).combine(weights)
    return shard.combined[1]


def _product(shard: Shard, weights: Tensor, v: Tensor) -> Tensor:
    return shard.ranks.sum(_combine(shard, weights) @ v)


def _matrix(shard: Shard, weights: Tensor) -> Tensor:
    return shard.ranks.sum(_combine(shard, weights).matrix())


def _factor(shard: Shard, weights: Tensor) -> Tensor:
    return shard.ranks.gather(_combine(shard, weights).factor)


def _factor_owner(shard: Shard) -> Tensor:
    return shard.ranks.gather(_local_stack(shard).factor_owner)


def _weigh(shard: Shard, weights: Tensor, centred: bool) -> Tensor:
    shard.combined = None
    return _local_stack(shard).weigh(RowWeights(weights), centred, shard.ranks)


def _take_terms(shard: Shard, values: list[Tensor]) -> None:
    if shard.ranks.index:
        for tensor, value in zip(_tensors(shard), values, strict=True):
            tensor.data = value.to(shard.x.device)


def _tensors(shard: Shard) -> list[Tensor]:
    whole = torch.nn.ModuleList([*shard.terms, *shard.candidates])
    return [*whole.parameters(), *whole.buffers()]
