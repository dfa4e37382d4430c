"""A kernel on one argument's rows, in float64, and the landmarks of its Nyström features."""

import math
from typing import Any

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks
from kernwerk.utils import permutation
from kernwerk_plugins.hsic._backends.gaussian import NOT_FINITE_GRAM, not_finite_error
from kernwerk_plugins.hsic._backends.inputs import block_with, float64_state
from kernwerk_plugins.hsic._backends.result import GramSummary
from kernwerk_plugins.hsic._options import SINGLE_RANK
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
        self._state = float64_state(kernel)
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
    if rank == 0:
        return pool[:0]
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
