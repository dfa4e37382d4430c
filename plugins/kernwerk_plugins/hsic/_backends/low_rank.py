"""HSIC and its gradient in time linear in the rows.

Nyström features give Gram matrices K̂ and L̂, whose HSIC on all rows comes from one small matrix of moments.
That alone falls short in many dimensions. So the rows are also dealt at random into blocks, and the exact
HSIC of each block, less that of K̂ and L̂ on it, estimates without bias what the features miss.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, KernwerkWarning, Ranks
from kernwerk_plugins.hsic._backends.nystrom import Space, nystrom_features, shuffled
from kernwerk_plugins.hsic._backends.result import Outcome
from kernwerk_plugins.hsic._centring import centre, centring_shifts, extended, feature_terms, mixed, split
from kernwerk_plugins.linalg import NystromFeatures

_BLOCK = 256
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1024, 32768
# A block needs no correction if the features miss less than this share of the kernel's variance on it.
_NEGLIGIBLE = 1e-6
_TRUSTED_ERROR, _TRUSTED_SHARE = 0.05, 0.5

#: Tensors, each with the total's gradient in it.
Pulls = list[tuple[Tensor, Tensor]]


class _Chunk(NamedTuple):
    """Some blocks of one argument."""

    space: Space
    rows: Tensor
    points: Tensor
    #: The features, their squared norm, and 1.
    columns: Tensor


class _Side:
    """One argument, and the gradients gathered for it."""

    def __init__(self, space: Space, features: NystromFeatures, rows: Tensor, dtype: torch.dtype) -> None:
        # The projection depends on the kernel's parameters. A leaf in its place gathers its gradient.
        self.space, self._projection = space, features.projection
        leaf = features.projection.detach().requires_grad_(features.projection.requires_grad)
        self.features = replace(features, projection=leaf)
        self.sources = [rows, *self.space.parameters]
        self._wanted = [source.requires_grad and torch.is_grad_enabled() for source in self.sources]
        self.needs_gradient = any(self._wanted)
        self._rows_gradient = torch.zeros_like(rows, dtype=dtype) if self._wanted[0] else None
        self._leaves = [*self.space.parameters, *[leaf] * leaf.requires_grad]
        self._sums = [torch.zeros_like(leaf, dtype=torch.float64) for leaf in self._leaves]

    def chunk(self, index: Tensor) -> _Chunk:
        rows = self.space.rows.index_select(0, index).double().requires_grad_(self._wanted[0])
        points = self.space.points(rows)
        return _Chunk(self.space, rows, points, extended(self.features(points)))

    def pull(self, pulls: Pulls, chunk: _Chunk, index: Tensor) -> None:
        found = _gradients(pulls, [*self._leaves, *[chunk.rows] * self._wanted[0]])
        if self._rows_gradient is not None:
            self._rows_gradient.index_copy_(0, index, found.pop().to(self._rows_gradient.dtype))
        for total, part in zip(self._sums, found, strict=True):
            total += part

    def gradients(self, ranks: Ranks) -> list[Tensor | None]:
        if not self.needs_gradient:
            return [None] * len(self.sources)
        sums = self._sums
        if self._projection.requires_grad:
            parts = _gradients([(self._projection, sums[-1])], self.space.parameters)
            sums = [total + part for total, part in zip(sums[:-1], parts, strict=True)]
        gradients = [None if part is None else ranks.sum(part) for part in (self._rows_gradient, *sums)]
        if not all(gradient is None or gradient.sum().isfinite() for gradient in gradients):
            raise KernwerkError(
                f"The gradient of {type(self.space.kernel).__name__} on {self.space.name} is not finite. "
                "If it takes the square root of a distance, which can be 0, use torch.cdist instead."
            )
        return gradients


def _gradients(pulls: Pulls, leaves: list[Tensor]) -> list[Tensor]:
    pulls = [pull for pull in pulls if pull[0].requires_grad]
    if not pulls:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, weights = zip(*pulls, strict=True)
    return list(torch.autograd.grad(outputs, leaves, weights, retain_graph=True, materialize_grads=True))


def low_rank(
    rows: tuple[Tensor, Tensor],
    kernels: tuple[Kernel, Kernel],
    unbiased: bool,
    dtype: torch.dtype,
    rank: int,
    ranks: Ranks,
    names: tuple[str, str],
) -> Outcome:
    m, order, block = len(rows[0]), shuffled(rows[0]), max(int(rank), _BLOCK)
    rank = int(rank) if m > block else 0  # A single block is exact, and features would add nothing.
    spaces = [Space(*each) for each in zip(kernels, rows, names, strict=True)]
    x, y = sides = [
        _Side(space, nystrom_features(space, rank, order, ranks), each, dtype)
        for space, each in zip(spaces, rows, strict=True)
    ]
    needs_gradient = x.needs_gradient or y.needs_gradient
    moments = x.features.projection.new_zeros([len(side.features.projection) + 2 for side in sides])
    correction = _Correction(m, unbiased, moments)
    with torch.no_grad():
        for index, sizes in _chunks(order, block, ranks):
            chunks = [side.chunk(index) for side in sides]
            moments.addmm_(chunks[0].columns.T, chunks[1].columns)
            if not needs_gradient:
                correction.add(chunks, sizes)
    moments = ranks.sum(moments).requires_grad_(needs_gradient)
    off, diagonal = feature_terms(moments, m)
    if needs_gradient:
        (slope,) = torch.autograd.grad(off if unbiased else off + diagonal, moments)
        for index, sizes in _chunks(order, block, ranks):
            chunks = [side.chunk(index) for side in sides]
            pulls = correction.add(chunks, sizes)
            for own, (side, matrix) in enumerate(zip(sides, (slope.T, slope), strict=True)):
                if side.needs_gradient:
                    weight = chunks[1 - own].columns.detach() @ matrix
                    side.pull([(chunks[own].columns, weight), *pulls[own]], chunks[own], index)
    more_off, more_diagonal, variance, *missed = ranks.sum(correction.sums).tolist()
    total = off.item() + more_off
    biased = total + diagonal.item() + more_diagonal
    for side, each in zip(sides, missed, strict=True):
        if (
            variance > (_TRUSTED_ERROR * biased) ** 2
            and each > (1 - _TRUSTED_SHARE) * m * side.space.variance
        ):
            message = (
                f"rank={rank} captures too little of the kernel on {side.space.name}, so HSIC may be off "
                f"by more than {_TRUSTED_ERROR:.0%}. Raise the rank, or widen the bandwidth."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=5)
    return Outcome(
        total if unbiased else max(biased, 0.0),
        [*x.sources, *y.sources],
        [*x.gradients(ranks), *y.gradients(ranks)],
        [side.space.contrast for side in sides],
    )


def _chunks(order: Tensor, block: int, ranks: Ranks) -> Iterator[tuple[Tensor, list[int]]]:
    """This rank's rows, a few blocks at a time, with the sizes of those blocks."""
    count = math.ceil(len(order) / block)
    own = range(count)[ranks.share(count)]
    step = math.ceil((_CPU_CHUNK if order.device.type == "cpu" else _ACCELERATOR_CHUNK) / block)
    for first in own[::step]:
        edges = [len(order) * each // count for each in range(first, min(first + step, own.stop) + 1)]
        yield order[edges[0] : edges[-1]], [end - start for start, end in pairwise(edges)]


class _Correction:
    """What the features miss, from exact blocks."""

    def __init__(self, m: int, unbiased: bool, like: Tensor) -> None:
        self._m, self._unbiased = m, unbiased
        #: To ΣA∘B; to the diagonal term; the variance of the first; the trace of K − K̂ and of L − L̂.
        self.sums = like.new_zeros(5)

    def add(self, chunks: list[_Chunk], sizes: list[int]) -> tuple[Pulls, Pulls]:
        pulls: tuple[Pulls, Pulls] = [], []
        missed = torch.stack([c.space.diagonal(c.points) - c.columns.detach()[:, -2] for c in chunks])
        self.sums[3:] += missed.sum(1)
        means = torch.stack([part.mean(1) for part in missed.abs().split(sizes, 1)]).tolist()
        blocks = (zip(c.points.split(sizes), c.columns[:, :-2].split(sizes), strict=True) for c in chunks)
        for shortfalls, *pair in zip(means, *blocks, strict=True):
            held = [s <= _NEGLIGIBLE * c.space.variance for s, c in zip(shortfalls, chunks, strict=True)]
            if not all(held):
                exact = [
                    None if skip else chunk.space.gram(points, points)
                    for skip, chunk, (points, _) in zip(held, chunks, pair, strict=True)
                ]
                self._add_block(exact, [features for _, features in pair], pulls)
        return pulls

    @torch.no_grad()
    def _add_block(
        self, exact: list[Tensor | None], features: list[Tensor], pulls: tuple[Pulls, Pulls]
    ) -> None:
        m, n = self._m, len(features[0])
        # A block's weight is its share of the rows, times how much each term grows from n rows to m.
        off_scale, diagonal_scale = (m - 3) / (n - 3) if n < m else 1, n * (m - 1) / (m * (n - 1))
        near = [split(each @ each.T) for each in features]
        true = [
            parts if gram is None else split(gram.clone()) for parts, gram in zip(near, exact, strict=True)
        ]
        difference = (true[0][0] * true[1][0]).addcmul_(near[0][0], near[1][0], value=-1).view(-1)
        self.sums[0] += off_scale * difference.sum()
        self.sums[1] += diagonal_scale * (true[0][1] @ mixed(true[1][1]) - near[0][1] @ mixed(near[1][1]))
        self.sums[2] += 2 * off_scale * (off_scale - 1) * (difference @ difference)

        def slope(off: Tensor, diagonal: Tensor) -> Tensor:
            """The gradient in one Gram matrix, from the parts of the other."""
            weight = off * off_scale
            if not self._unbiased:  # Add H·diag(b)·H.
                diagonal = diagonal * diagonal_scale
                shifts = centring_shifts(diagonal, diagonal.sum(), n, unbiased=False)
                centre(weight, shifts).diagonal().add_(diagonal)
            return weight

        for own, (gram, each) in enumerate(zip(exact, features, strict=True)):
            if gram is not None and gram.requires_grad:
                pulls[own].append((gram, slope(*true[1 - own])))
            if each.requires_grad:
                other = near[1 - own]
                if gram is None:  # The features stand for the exact block too.
                    other = other[0] - true[1 - own][0], other[1] - true[1 - own][1]
                pulls[own].append((each, (slope(*other) @ each).mul_(-2)))
