"""HSIC and its gradient in time linear in the rows.

Nyström features give Gram matrices K̂ and L̂, whose HSIC on all rows comes from one small matrix of moments.
That alone is too low in high dimensions. So the samples are also split into random blocks, and the exact
HSIC of each block, minus that of K̂ and L̂ on it, estimates without bias what the features miss.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks
from kernwerk.utils import permutation, warn
from kernwerk_plugins.hsic._backends.common import (
    NOT_FINITE_GRAM,
    SINGLE_RANK,
    BackendResult,
    GramSummary,
    augment_features,
    block_with,
    centre,
    centred_diagonal,
    centring_shifts,
    feature_terms,
    not_finite_error,
    real_state,
    split_terms,
)
from kernwerk_plugins.linalg import NystromFeatures, cholesky_pivots, gaussian_block, gaussian_factor

# Landmarks are chosen among about this many samples, which bounds the cost on large batches.
_CANDIDATES = 4096
# Enough samples for a rough centre and variance of the kernel.
_SUMMARY_ROWS = 128
# A limit on the rounds that replace redundant landmarks. Each costs a pass over the candidates.
_GREEDY_ROUNDS = 3
# A landmark must add this share of the kernel's variance, and more than rounding can.
_MIN_RELATIVE_PIVOT, _ROUNDING = 1e-9, 1e-11
_LOWEST_EXPONENT = -200.0  # Exponentials that underflow cost twenty times more.

# The smallest exact block. Larger blocks lower the correction's variance, and cost more.
_BLOCK = 256
# Samples processed at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1024, 32768
# A block needs no correction if the features miss less than this share of the kernel's variance on it.
_NEGLIGIBLE = 1e-6
# Warn if the correction's standard error is above the first and the features capture less of a kernel's
# variance than the second.
_MAX_RELATIVE_ERROR, _MIN_CAPTURED_VARIANCE = 0.05, 0.5

#: Pairs of an intermediate tensor and the total's gradient with respect to it.
Cotangents = list[tuple[Tensor, Tensor]]


def seeded_permutation(rows: Tensor) -> Tensor:
    """A permutation that depends only on the number of rows."""
    return permutation(len(rows)).to(rows.device)


class BoundKernel:
    """A kernel bound to one argument's samples.

    Its points are the samples in float64, or their Gaussian features if it has them, centred where allowed.
    """

    def __init__(self, kernel: Kernel, rows: Tensor, name: str) -> None:
        self.kernel, self.rows, self.name = kernel, rows.detach(), name
        if rows.is_floating_point() and not all(map(math.isfinite, self.rows.aminmax())):
            raise not_finite_error(name)
        self._state = {name: each.double() for name, each in real_state(kernel).items()}
        self.parameters = [each for each in (*kernel.parameters(), *kernel.buffers()) if each.requires_grad]
        with torch.no_grad():
            sample = self.rows[:: math.ceil(len(rows) / _SUMMARY_ROWS)].double()
            features = kernel.gaussian_features(sample)
            self.gaussian = features is not None
            # The median. On CUDA, `median` itself is refused under deterministic algorithms.
            centre = (sample if features is None else features).sort(0).values[(len(sample) - 1) // 2]
            self._centre = centre if self.gaussian or kernel.shift_free else torch.zeros_like(centre)
            points = self.points(sample)
            gram = self.gram(points, points)
        n, diagonal = len(gram), gram.diagonal()
        off = gram.flatten()[1:].view(n - 1, n + 1)[:, :-1]
        self.summary = GramSummary(
            n, *torch.stack([off.mean(), off.abs().mean(), *diagonal.aminmax()]).tolist()
        )
        if not all(map(math.isfinite, self.summary)):
            raise KernwerkError(NOT_FINITE_GRAM)
        #: The mean squared distance of a point from the mean, in the kernel's space.
        self.variance = max(diagonal.mean().item() - self.summary.off_diagonal_mean, 0)

    def points(self, rows: Tensor) -> Tensor:
        features = self.kernel.gaussian_features(rows.double()) if self.gaussian else None
        return (rows.double() if features is None else features) - self._centre

    def gram(self, a: Tensor, b: Tensor) -> Tensor:
        if self.gaussian:
            return _GaussianBlock.apply(a, b) if torch.is_grad_enabled() else _gaussian_gram(a, b)
        return block_with(self.kernel, self._state, a, b).double()

    @torch.no_grad()
    def diagonal(self, points: Tensor) -> Tensor:
        if self.gaussian:
            return points.new_ones(len(points))
        return torch.cat([self.gram(part, part).diagonal() for part in points.split(_SUMMARY_ROWS // 2)])


def _gaussian_gram(a: Tensor, b: Tensor) -> Tensor:
    gram = gaussian_block(gaussian_factor(a, left=True), gaussian_factor(b), _LOWEST_EXPONENT)
    return gram.fill_diagonal_(1) if a is b else gram


class _GaussianBlock(torch.autograd.Function):
    """exp(−|a − b|² / 2) in one product and one exponential, and one more product for each gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, gram := _gaussian_gram(a, b))
        return gram

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        a, b, gram = ctx.saved_tensors
        weights = outer[0] * gram
        return tuple(
            (w.sum(1, keepdim=True) * own).addmm_(w, other, beta=-1) if wanted else None
            for wanted, w, own, other in zip(
                ctx.needs_input_grad, (weights, weights.T), (a, b), (b, a), strict=True
            )
        )


def nystrom_features(
    bound: BoundKernel, rank: int, order: Tensor, ranks: Ranks = SINGLE_RANK
) -> NystromFeatures:
    """Build at most `rank` features. Landmarks are detached: an exact fit has no gradient in them."""
    with torch.no_grad():
        pool = bound.points(bound.rows[order[:: max(len(order) // max(_CANDIDATES, rank), 1)]])
        # Ranks with different processors might choose differently.
        landmarks = ranks.first(_choose_landmarks(bound, pool, rank).cpu()).to(pool.device)
    return NystromFeatures.of_landmarks(bound.gram, landmarks)


def _choose_landmarks(bound: BoundKernel, pool: Tensor, rank: int) -> Tensor:
    """Start from random points, and replace redundant ones by the points that are approximated worst."""
    chosen = _independent_points(bound, pool[:rank])
    if len(chosen) == rank < len(pool) and bound.gaussian:
        # One k-means step lowers the error. Other kernels may be undefined between the samples.
        nearest = torch.cat([torch.cdist(part, chosen).argmin(1) for part in pool.split(_CANDIDATES // 8)])
        members = torch.nn.functional.one_hot(nearest, rank).T.double()
        return _independent_points(bound, members @ pool / members.sum(1, keepdim=True).clamp_min(1))
    diagonal = bound.diagonal(pool)
    for _ in range(_GREEDY_ROUNDS):
        if len(chosen) == rank:
            break
        projected = NystromFeatures.of_landmarks(bound.gram, chosen)(pool)
        worst = (diagonal - torch.linalg.vecdot(projected, projected)).topk(
            min(rank - len(chosen), len(pool))
        )
        offered = worst.indices[worst.values > 10 * _min_pivot(bound, diagonal)]
        if not len(offered):
            break
        chosen = _independent_points(bound, torch.cat([chosen, pool[offered]]))
    return chosen


def _independent_points(bound: BoundKernel, points: Tensor) -> Tensor:
    """Keep the points that a pivoted Cholesky factorisation selects, in its order."""
    gram = bound.gram(points, points)
    kept = points[cholesky_pivots(gram, _min_pivot(bound, gram.diagonal()))[0].tolist()]
    # A kernel that rounds coarsely can pass in one order of operations and fail in the projection's.
    while len(kept) and (failed := int(torch.linalg.cholesky_ex(bound.gram(kept, kept), upper=True).info)):
        kept = kept[: failed - 1]
    return kept


def _min_pivot(bound: BoundKernel, diagonal: Tensor) -> float:
    return max(_MIN_RELATIVE_PIVOT * bound.variance, _ROUNDING * diagonal.max().item())


class _Chunk(NamedTuple):
    """Some blocks of one argument."""

    bound: BoundKernel
    rows: Tensor
    points: Tensor
    #: The features, their squared norm, and 1.
    columns: Tensor


class _LowRankInput:
    """One argument of HSIC, with its features and its accumulated gradients."""

    def __init__(
        self, bound: BoundKernel, features: NystromFeatures, rows: Tensor, dtype: torch.dtype
    ) -> None:
        # The projection depends on the kernel's parameters. A leaf in its place gathers its gradient.
        self.bound, self._projection = bound, features.projection
        leaf = features.projection.detach().requires_grad_(features.projection.requires_grad)
        self.features = replace(features, projection=leaf)
        self.sources = [rows, *self.bound.parameters]
        self._wanted = [source.requires_grad and torch.is_grad_enabled() for source in self.sources]
        self.needs_gradient = any(self._wanted)
        self._rows_gradient = torch.zeros_like(rows, dtype=dtype) if self._wanted[0] else None
        self._leaves = [*self.bound.parameters, leaf] if leaf.requires_grad else self.bound.parameters
        self._sums = [torch.zeros_like(leaf, dtype=torch.float64) for leaf in self._leaves]

    def chunk(self, index: Tensor) -> _Chunk:
        rows = self.bound.rows.index_select(0, index).double().requires_grad_(self._wanted[0])
        points = self.bound.points(rows)
        return _Chunk(self.bound, rows, points, augment_features(self.features(points)))

    def backward(self, cotangents: Cotangents, chunk: _Chunk, index: Tensor) -> None:
        found = _gradients(cotangents, [*self._leaves, chunk.rows] if self._wanted[0] else self._leaves)
        if self._rows_gradient is not None:
            self._rows_gradient.index_copy_(0, index, found.pop().to(self._rows_gradient.dtype))
        for total, part in zip(self._sums, found, strict=True):
            total += part

    def gradients(self, ranks: Ranks) -> list[Tensor | None]:
        if not self.needs_gradient:
            return [None] * len(self.sources)
        sums = self._sums
        if self._projection.requires_grad:
            parts = _gradients([(self._projection, sums[-1])], self.bound.parameters)
            sums = [total + part for total, part in zip(sums[:-1], parts, strict=True)]
        gradients = [None if part is None else ranks.sum(part) for part in (self._rows_gradient, *sums)]
        if not all(gradient is None or gradient.sum().isfinite() for gradient in gradients):
            raise KernwerkError(
                f"The gradient of {type(self.bound.kernel).__name__} on {self.bound.name} is not finite. "
                "If it takes the square root of a distance, which can be 0, use torch.cdist instead."
            )
        return gradients


def _gradients(cotangents: Cotangents, leaves: list[Tensor]) -> list[Tensor]:
    cotangents = [cotangent for cotangent in cotangents if cotangent[0].requires_grad]
    if not cotangents:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, weights = zip(*cotangents, strict=True)
    return list(torch.autograd.grad(outputs, leaves, weights, retain_graph=True, materialize_grads=True))


def block_size(rank: int) -> int:
    """A batch that is no larger would be one exact block, to which features add nothing."""
    return max(rank, _BLOCK)


def low_rank_hsic(
    rows: tuple[Tensor, Tensor],
    kernels: tuple[Kernel, Kernel],
    unbiased: bool,
    dtype: torch.dtype,
    rank: int,
    ranks: Ranks,
    names: tuple[str, str],
) -> BackendResult:
    m, order, block = len(rows[0]), seeded_permutation(rows[0]), block_size(rank := int(rank))
    bound_kernels = [BoundKernel(*each) for each in zip(kernels, rows, names, strict=True)]
    x, y = sides = [
        _LowRankInput(bound, nystrom_features(bound, rank, order, ranks), each, dtype)
        for bound, each in zip(bound_kernels, rows, strict=True)
    ]
    needs_gradient = x.needs_gradient or y.needs_gradient
    moments = x.features.projection.new_zeros([len(side.features.projection) + 2 for side in sides])
    correction = _BlockCorrection(m, unbiased, moments)
    with torch.no_grad():
        for index, sizes in _chunks(order, block, ranks):
            chunks = [side.chunk(index) for side in sides]
            moments.addmm_(chunks[0].columns.T, chunks[1].columns)
            if not needs_gradient:
                correction.add(chunks, sizes)
    moments = ranks.sum(moments).requires_grad_(needs_gradient)
    off, diagonal = feature_terms(moments, m)
    if needs_gradient:
        (grad,) = torch.autograd.grad(off if unbiased else off + diagonal, moments)
        for index, sizes in _chunks(order, block, ranks):
            chunks = [side.chunk(index) for side in sides]
            cotangents = correction.add(chunks, sizes)
            for own, (side, matrix) in enumerate(zip(sides, (grad.T, grad), strict=True)):
                if side.needs_gradient:
                    weight = chunks[1 - own].columns.detach() @ matrix
                    side.backward([(chunks[own].columns, weight), *cotangents[own]], chunks[own], index)
    more_off, more_diagonal, variance, *missed = ranks.sum(correction.sums).tolist()
    total = off.item() + more_off
    biased = total + diagonal.item() + more_diagonal
    for side, each in zip(sides, missed, strict=True):
        if (
            variance > (_MAX_RELATIVE_ERROR * biased) ** 2
            and each > (1 - _MIN_CAPTURED_VARIANCE) * m * side.bound.variance
        ):
            message = (
                f"rank={rank} captures too little of the kernel on {side.bound.name}, so HSIC may be off "
                f"by more than {_MAX_RELATIVE_ERROR:.0%}. Raise the rank, or widen the bandwidth."
            )
            warn(message)
    return BackendResult(
        total if unbiased else max(biased, 0.0),
        [*x.sources, *y.sources],
        [*x.gradients(ranks), *y.gradients(ranks)],
        [side.bound.summary for side in sides],
    )


def _chunks(order: Tensor, block: int, ranks: Ranks) -> Iterator[tuple[Tensor, list[int]]]:
    """This rank's rows, a few blocks at a time, with the sizes of those blocks."""
    count = math.ceil(len(order) / block)
    own = range(count)[ranks.share(count)]
    step = math.ceil((_CPU_CHUNK if order.device.type == "cpu" else _ACCELERATOR_CHUNK) / block)
    for first in own[::step]:
        edges = [len(order) * each // count for each in range(first, min(first + step, own.stop) + 1)]
        yield order[edges[0] : edges[-1]], [end - start for start, end in pairwise(edges)]


class _BlockCorrection:
    """Estimates from exact blocks the part of HSIC that the features miss."""

    def __init__(self, m: int, unbiased: bool, like: Tensor) -> None:
        self._m, self._unbiased = m, unbiased
        #: The corrections to ΣA∘B and to the diagonal term, the variance of the first, and then
        #: tr(K − K̂) and tr(L − L̂).
        self.sums = like.new_zeros(5)

    def add(self, chunks: list[_Chunk], sizes: list[int]) -> tuple[Cotangents, Cotangents]:
        cotangents: tuple[Cotangents, Cotangents] = [], []
        missed = torch.stack([c.bound.diagonal(c.points) - c.columns.detach()[:, -2] for c in chunks])
        self.sums[3:] += missed.sum(1)
        means = torch.stack([part.mean(1) for part in missed.abs().split(sizes, 1)]).tolist()
        blocks = (zip(c.points.split(sizes), c.columns[:, :-2].split(sizes), strict=True) for c in chunks)
        for shortfalls, *pair in zip(means, *blocks, strict=True):
            captured = [s <= _NEGLIGIBLE * c.bound.variance for s, c in zip(shortfalls, chunks, strict=True)]
            if not all(captured):
                exact = [
                    None if skip else chunk.bound.gram(points, points)
                    for skip, chunk, (points, _) in zip(captured, chunks, pair, strict=True)
                ]
                self._add_block(exact, [features for _, features in pair], cotangents)
        return cotangents

    @torch.no_grad()
    def _add_block(
        self, exact: list[Tensor | None], features: list[Tensor], cotangents: tuple[Cotangents, Cotangents]
    ) -> None:
        m, n = self._m, len(features[0])
        # A block's weight is its share of the rows, times how much each term grows from n rows to m.
        off_scale, diagonal_scale = (m - 3) / (n - 3), n * (m - 1) / (m * (n - 1))
        approx = [split_terms(each @ each.T) for each in features]
        actual = [
            parts if gram is None else split_terms(gram.clone())
            for parts, gram in zip(approx, exact, strict=True)
        ]
        difference = (actual[0][0] * actual[1][0]).addcmul_(approx[0][0], approx[1][0], value=-1).view(-1)
        self.sums[0] += off_scale * difference.sum()
        self.sums[1] += diagonal_scale * (
            actual[0][1] @ centred_diagonal(actual[1][1]) - approx[0][1] @ centred_diagonal(approx[1][1])
        )
        self.sums[2] += 2 * off_scale * (off_scale - 1) * (difference @ difference)

        def grad(off: Tensor, diagonal: Tensor) -> Tensor:
            """The gradient in one Gram matrix, from the parts of the other."""
            weight = off * off_scale
            if not self._unbiased:  # Add H·diag(b)·H.
                diagonal = diagonal * diagonal_scale
                shifts = centring_shifts(diagonal, diagonal.sum(), n, unbiased=False)
                centre(weight, shifts).diagonal().add_(diagonal)
            return weight

        for own, (gram, each) in enumerate(zip(exact, features, strict=True)):
            if gram is not None and gram.requires_grad:
                cotangents[own].append((gram, grad(*actual[1 - own])))
            if each.requires_grad:
                other = approx[1 - own]
                if gram is None:  # The features stand for the exact block too.
                    other = other[0] - actual[1 - own][0], other[1] - actual[1 - own][1]
                cotangents[own].append((each, (grad(*other) @ each).mul_(-2)))
