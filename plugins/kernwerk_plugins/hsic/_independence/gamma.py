"""The gamma null: tr(KHLH) and its moments over all reorderings of y, from one pass over the rows.

With A, B, a and b as in `_backends.common`, the statistic varies as ΣA∘B + (1 − 2/m)·Σab. Those terms are
uncorrelated, and each moment is a sum of products of one number from each side. The mean and variance are
exact. The third moment has its leading terms, from a weighted sample of rows, as tr(A³) would cost m³.

A wide kernel sees smooth dependence best, such as a weak linear signal, and a narrow one local structure.
A narrow kernel on one side with a wide one on the other sees a mean that oscillates.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.common import (
    POWERS,
    augment_features,
    centred_diagonal,
    centring_shifts,
    feature_terms,
)
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel
from kernwerk_plugins.hsic._independence.products import Pairs, products_of
from kernwerk_plugins.hsic._independence.resampling import Features, order_by_value, orders_of
from kernwerk_plugins.linalg import gaussian_factor

# A statistic that varies by less than this share of its mean is the same for every pairing.
_ROUNDING = 1e-10
# The sample's cost grows with the cube of this.
_SAMPLE_ROWS = 256
# Half the sample will do for many rows of which none is ten times as far out as the average.
_MANY_ROWS, _RARE_SIZE = 2048, 11
_MIN_CARRYING_ROWS = 50

_WIDE, _MEDIAN, _NARROW = range(3)
# On the median bandwidth: √6, 1 and ½.
_FACTORS = tuple(math.sqrt(POWERS[_MEDIAN] / power) for power in POWERS)
# Each pair's share of the level. A signal that a narrow kernel sees is usually far beyond its threshold, so
# a small share costs it little, while weak smooth signals gain from every bit. Chosen on simulations.
_WEIGHTS = {
    (_MEDIAN, _MEDIAN): 0.1,
    (_WIDE, _WIDE): 0.7,
    (_NARROW, _NARROW): 0.1,
    (_NARROW, _WIDE): 0.05,
    (_WIDE, _NARROW): 0.05,
}
# The classical least expected count for a chi-square approximation.
_MIN_EXPECTED_COUNT = 5
# Permutations that are scored at a time.
_BLOCK = 25


@dataclass(frozen=True)
class RowSample:
    """A priority sample (Duffield, Lund and Thorup), whose weighted sums estimate those over all rows."""

    #: All rows, from the highest priority down.
    order: Tensor
    index: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Tensor, distances: Tensor) -> "RowSample":
        """Half of it goes by the squared `distances`, (kernels, m), from the kernels' means: rare events."""
        m, order, sizes = len(rows), order_by_value(rows).cpu().numpy(), np.abs(distances.cpu().numpy())
        sizes = 1 + (sizes / np.maximum(sizes.mean(1, keepdims=True), 1e-300)).mean(0)[order]
        is_even = m >= _MANY_ROWS and sizes.max() < _RARE_SIZE
        count = _SAMPLE_ROWS // 2 if is_even else _SAMPLE_ROWS
        # A row's place in the random order serves as its uniform number.
        priorities = sizes * m / np.arange(1, m + 1)
        places = (-priorities).argsort()
        weights = np.maximum((priorities[places[count]] if m > count else 0) / sizes[places[:count]], 1)
        ranked = torch.from_numpy(order[places]).to(rows.device)
        return cls(ranked, ranked[:count], torch.from_numpy(weights).to(rows.device))


@dataclass(frozen=True)
class SideMoments:
    """What one kernel brings to the moments."""

    #: tr(HKH), ΣA∘A and Σ(a − ā)².
    trace: float
    squares: float
    spread: float
    #: All rows, from the highest priority down.
    order: Tensor
    #: The sums in the third moment, for a matrix scaled to `squares + spread` = 1.
    cubes: list[float]
    #: The sum of that matrix's fourth powers: one over the number of entries that carry it.
    concentration: float


def side_moments(exact: Tensor, sample: RowSample, grams: Tensor, a: Tensor) -> list[SideMoments]:
    """For several kernels on one argument.

    `exact` is (kernels, 3), the first fields of `SideMoments`. `grams`, which is overwritten, and `a` are
    those of the sampled rows, with the kernels first.
    """
    m, shifts = len(sample.order), (grams.diagonal(0, 1, 2) - a) / 2
    grams.sub_(shifts[:, None]).sub_(shifts[:, :, None]).diagonal(0, 1, 2).zero_()
    a = a - exact[:, :1] / (m - 1)
    # Once centred and scaled, the entries need few digits. Tiny ones would make subnormal powers.
    scale = (exact[:, 1:].sum(1).clamp_min(1e-200) ** -0.5)[:, None]
    off = torch.nn.functional.hardshrink(grams.mul_(scale[:, None]).float(), 1e-9)
    a, weights = (a * scale).float(), sample.weights.float()
    squared, weighted, weighted_a = off.square(), off * weights, a * weights
    square_sums = squared @ weights
    sums = [
        square_sums @ weights + a.square() @ weights,
        (weighted @ weighted).mul_(weighted.mT).sum((1, 2)),
        torch.linalg.vecdot(squared, weighted) @ weights,
        torch.linalg.vecdot(square_sums, weighted_a),
        (weighted_a[:, None] @ off @ weighted_a[:, :, None]).flatten(),
        a**3 @ weights,
        squared.square_() @ weights @ weights + a**4 @ weights,
    ]
    sides = []
    for (trace, squares, spread), (seen, *cubes, fourth) in zip(
        exact.tolist(), torch.stack(sums, 1).tolist(), strict=True
    ):
        is_seen = 1e-9 < seen < 1e9 and all(map(math.isfinite, [*cubes, fourth]))
        cubes = [each / seen**1.5 if is_seen else 0.0 for each in cubes]
        # Otherwise most of the matrix is in so few entries that the sample missed them.
        concentration = fourth / seen**2 if is_seen and seen > 0.5 else 1.0
        sides.append(SideMoments(trace, max(squares, 0), max(spread, 0), sample.order, cubes, concentration))
    return sides


class NullMoments:
    """The mean, variance and skewness of tr(KHLH) under independence."""

    def __init__(self, x: SideMoments, y: SideMoments) -> None:
        self.sides, m = (x, y), len(x.order)
        self.mean = x.trace * y.trace / (m - 1)
        self.variance = 2 * x.squares * y.squares / (m * (m - 3))
        self.variance += (1 - 2 / m) ** 2 * x.spread * y.spread / (m - 1)
        self._constant = not (x.trace > 0 and y.trace > 0 and self.variance > (_ROUNDING * self.mean) ** 2)
        # For three entries, the ways to share rows: a triangle, one pair, a pair and one of its rows,
        # a pair and both, and one row.
        pairs = m * (m - 1)
        ways = (8 / (pairs * (m - 2)), 4 / pairs, 12 / pairs, 6 / pairs, 1 / m)
        third = sum(map(math.prod, zip(ways, x.cubes, y.cubes, strict=True)))
        scale = (x.squares + x.spread) * (y.squares + y.spread)
        self.skewness = 0.0 if self._constant else third * (scale / self.variance) ** 1.5
        #: For two rare events, this is about the number of coincidences that chance gives.
        self.carrying_rows = (
            math.inf if self._constant else 1 / (m * math.sqrt(x.concentration * y.concentration))
        )
        #: Whether enough rows carry the statistic for three moments to describe it. The pairing has no say.
        self.suffice = self.carrying_rows >= _MIN_CARRYING_ROWS

    def p_value(self, total: float | np.ndarray) -> np.ndarray:
        if self._constant:
            return np.ones_like(total)
        return gamma_tail(total, self.mean, self.variance, self.skewness)


def gamma_tail(total: float | np.ndarray, mean: float, variance: float, skewness: float) -> np.ndarray:
    """The probability of at least `total`, in a shifted gamma distribution with these moments."""
    from scipy.special import gammaincc

    deviation = math.sqrt(variance)
    # No sum of squared normal variables is less skewed than the gamma distribution that starts at zero.
    shape = min(mean / deviation, 2 / skewness if skewness > 0 else math.inf) ** 2
    return gammaincc(shape, np.maximum(shape + (total - mean) / deviation * math.sqrt(shape), 0))


class CombinedTest:
    """The test at the kernels' own bandwidths, or with `several` at the five pairs."""

    def __init__(self, kernels: Sequence[BoundKernel], several: bool, permutes: bool) -> None:
        factors, weights = (_FACTORS, _WEIGHTS) if several else ((1.0,), {(0, 0): 1.0})
        self._statistics, self._rows = GramStatistics(kernels, factors, [*weights], permutes), kernels[0].rows
        self._weights = np.array([*weights.values()])
        #: Those of the kernels' own bandwidths.
        self.total, self.moments = float(self._statistics.totals[0]), self._statistics.moments[0]

    def gamma_p_value(self) -> float:
        """Pairs that too few rows carry give their share to the rest. How x and y are paired has no say."""
        trusted = [
            index == 0 or each.carrying_rows >= _MIN_EXPECTED_COUNT
            for index, each in enumerate(self._statistics.moments)
        ]
        return float(self._combined(self._statistics.totals[None], self._weights * trusted)[0])

    def reached(self, count: int, seed: int) -> Iterator[bool]:
        """Whether each permutation's combined p-value is as small as the data's. Ties count."""
        slack = [
            1e-9 * (abs(each.mean) + len(self._rows) * math.sqrt(each.variance))
            for each in self._statistics.moments
        ]
        lowest = self._statistics.totals - slack - self._statistics.rounding
        bar = self._combined(lowest[None], self._weights)[0]
        orders = islice(orders_of(self._rows, count, seed), 1, None)
        while block := [*islice(orders, _BLOCK)]:
            yield from (self._combined(self._statistics.reordered(block), self._weights) <= bar).tolist()

    def _combined(self, totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
        p_values = np.stack(
            [each.p_value(total) for each, total in zip(self._statistics.moments, totals.T, strict=True)], 1
        )
        return simes(p_values[:, weights > 0], weights[weights > 0])


def simes(p_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Simes's weighted combination of each row (Benjamini and Hochberg, 1997)."""
    order = p_values.argsort(1)
    shares = weights[order].cumsum(1)
    return (np.take_along_axis(p_values, order, 1) / (shares / shares[:, -1:])).min(1)


def gamma_of_features(sides: Sequence[Features]) -> tuple[float, NullMoments]:
    """tr(KHLH) and its moments, from each side's features in chunks of rows."""
    m = len(sides[0].bound.rows)
    origins: list[Tensor] = []
    moments: list[Tensor] = []
    norms = []
    for chunks in zip(*sides, strict=True):
        # Near the mean, and such that constant features become exactly zero.
        origins = origins or [chunk[0] + (chunk - chunk[0]).mean(0) for chunk in chunks]
        x, y = (augment_features(chunk - origin) for chunk, origin in zip(chunks, origins, strict=True))
        parts = [x.T @ y, x.T @ x, y.T @ y]
        moments = [*map(torch.add, moments, parts)] if moments else parts
        norms.append(torch.stack([x[:, -2], y[:, -2]]))
    total = sum(term.item() for term in feature_terms(moments[0], m))
    return total, NullMoments(*map(_side_of_features, sides, origins, moments[1:], torch.cat(norms, 1)))


def _side_of_features(features: Features, origin: Tensor, own: Tensor, norms: Tensor) -> SideMoments:
    m, rows = len(norms), features.bound.rows
    trace = (own[-2, -1] - own[:-2, -1].square().sum() / m).item()
    squares, diagonal_term = (term.item() for term in feature_terms(own, m))
    spread = (diagonal_term - trace**2 / (m - 1)) / (1 - 2 / m)
    sample = RowSample.of(rows, norms[None])
    centred = features(rows[sample.index]) - origin - own[:-2, -1] / m
    gram = centred @ centred.T
    a = (m * gram.diagonal() - trace / (m - 1)) / (m - 2)
    return side_moments(gram.new_tensor([[trace, squares, spread]]), sample, gram[None], a[None])[0]


class GramStatistics:
    """tr(KHLH) and its moments for pairs of bandwidths, which are numbered by their `factors`."""

    @torch.inference_mode()
    def __init__(
        self, kernels: Sequence[BoundKernel], factors: Sequence[float], pairs: Pairs, permutes: bool
    ) -> None:
        count, points = len(factors), [bound.points(bound.rows) for bound in kernels]
        self._products = products_of(kernels, points, factors, permutes)
        self._pairs, m = [(a, count + b) for a, b in pairs], len(points[0])
        self.rounding = self._products.rounding * m**2
        sums, diagonals, products = self._products.with_sums(
            [*((n, n) for n in range(2 * count)), *self._pairs]
        )
        shifts = centring_shifts(sums, sums.sum(1, keepdim=True), m, unbiased=True)
        a = diagonals - 2 * shifts
        squares = products[: 2 * count] - 2 * torch.linalg.vecdot(shifts, sums)
        exact = torch.stack(
            [a.sum(1) * (1 - 1 / m), squares, (a - a.mean(1, keepdim=True)).square().sum(1)], 1
        )
        sides = []
        for bound, own, numbers in zip(kernels, points, (slice(count), slice(count, None)), strict=True):
            sample = RowSample.of(bound.rows, a[numbers])
            grams = _grams(bound, own[sample.index], factors)
            sides += side_moments(exact[numbers], sample, grams, a[numbers, sample.index])
        self.moments = [NullMoments(sides[k], sides[other]) for k, other in self._pairs]
        # The total is Σ K∘L plus products of these: for each pair, two terms for each of x's rows, and y's.
        first, second = map(list, zip(*self._pairs, strict=True))
        self._x_terms = torch.stack([-2 * shifts, a], 1)[first]
        self._y_terms = torch.stack([sums, centred_diagonal(a)], 1)[second]
        self.totals = (products[2 * count :] + (self._x_terms * self._y_terms).sum((1, 2))).cpu().numpy()

    @torch.inference_mode()
    def reordered(self, orders: Sequence[Tensor]) -> np.ndarray:
        """The totals with y's rows in each of these orders, (orders, pairs)."""
        products = torch.stack([self._products.reordered(self._pairs, order) for order in orders])
        terms = torch.einsum("ptm,ptom->op", self._x_terms, self._y_terms[:, :, torch.stack([*orders])])
        return (products + terms).cpu().numpy()


def _grams(bound: BoundKernel, points: Tensor, factors: Sequence[float]) -> Tensor:
    if not bound.gaussian:
        return bound.gram(points, points)[None].clone()
    exponents = gaussian_factor(points, left=True) @ gaussian_factor(points).T
    scales = points.new_tensor([factor**-2 for factor in factors])
    return (exponents.fill_diagonal_(0) * scales[:, None, None]).clamp_(-200, 0).exp2_()
