"""HSIC and its gradient in time linear in the rows.

Nyström features give Gram matrices K̂ and L̂, whose HSIC on all rows comes from one small matrix of moments.
That alone is too low in high dimensions. So the samples are also split into random blocks, and the exact
HSIC of each block, minus that of K̂ and L̂ on it, estimates without bias what the features miss.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks
from kernwerk.utils import warn
from kernwerk_plugins.hsic._backends.nystrom import BoundKernel, nystrom_features, seeded_permutation
from kernwerk_plugins.hsic._backends.result import BackendResult
from kernwerk_plugins.hsic._centring import (
    augment_features,
    centre,
    centred_diagonal,
    centring_shifts,
    feature_terms,
    split_terms,
)
from kernwerk_plugins.linalg import NystromFeatures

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


def low_rank_hsic(
    rows: tuple[Tensor, Tensor],
    kernels: tuple[Kernel, Kernel],
    unbiased: bool,
    dtype: torch.dtype,
    rank: int,
    ranks: Ranks,
    names: tuple[str, str],
) -> BackendResult:
    m, order, block = len(rows[0]), seeded_permutation(rows[0]), max(int(rank), _BLOCK)
    rank = int(rank) if m > block else 0  # A single block is exact, and features would add nothing.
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
        off_scale, diagonal_scale = (m - 3) / (n - 3) if n < m else 1, n * (m - 1) / (m * (n - 1))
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
