"""The moments of tr(KHLH) over all reorderings of y, and the shifted gamma distribution that has them.

With A, B, a and b as in `_centring`, the statistic varies as ΣA∘B + (1 − 2/m)·Σab. Those terms are
uncorrelated, and each moment is a sum of products of one number from each side. The mean and variance are
exact. The third moment has its leading terms, from a weighted sample of rows, as tr(A³) would cost m³.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.hsic._independence.features import shuffled

# A statistic that varies by less than this share of its mean is the same for every pairing.
_ROUNDING = 1e-10
# The sample's cost grows with the cube of this, and it is then small beside a pass over thousands of rows.
_SAMPLE_ROWS = 256
# For two rare events, `carrying_rows` is about the number of coincidences that chance gives.
_MIN_CARRYING_ROWS = 50


@dataclass(frozen=True)
class RowSample:
    """A priority sample (Duffield, Lund and Thorup), whose weighted sums estimate those over all rows."""

    #: All rows, from the highest priority down.
    order: Tensor
    index: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Tensor, distances: Tensor) -> "RowSample":
        """Half of it goes by squared distance from the kernel's mean, so that no rare event is missed."""
        m, order = len(rows), shuffled(rows)
        sizes = distances[order].abs()
        sizes = 1 + (sizes / sizes.mean()).nan_to_num()
        # A row's place in the random order serves as its uniform number.
        uniform = torch.arange(1, m + 1, dtype=sizes.dtype, device=rows.device) / m
        priorities, places = (sizes / uniform).sort(descending=True)
        threshold = priorities[_SAMPLE_ROWS] if m > _SAMPLE_ROWS else 0
        chosen = places[:_SAMPLE_ROWS]
        return cls(order[places], order[chosen], (threshold / sizes[chosen]).clamp_min(1))


class SideMoments:
    """What one kernel brings to the moments.

    `trace` is tr(HKH), `squares` ΣA∘A and `spread` Σ(a − ā)². `gram` and `a` are those of the sampled rows.
    """

    def __init__(
        self, trace: float, squares: float, spread: float, sample: RowSample, gram: Tensor, a: Tensor
    ) -> None:
        m, weights = len(sample.order), sample.weights
        self.trace, self.squares, self.spread = trace, max(squares, 0), max(spread, 0)
        self.order = sample.order
        #: The sums in the third moment, for a matrix scaled to `squares + spread` = 1.
        self.cubes = [0.0] * 5
        #: The sum of that matrix's fourth powers: one over the number of entries that carry it.
        self.concentration = 1.0
        shifts = (gram.diagonal() - a) / 2
        off = (gram - shifts).sub_(shifts[:, None]).fill_diagonal_(0)
        a = a - trace / (m - 1)
        seen = (weights @ off.square() @ weights + weights @ a.square()).item()
        if not seen > 0:
            return
        off, a = off.div_(math.sqrt(seen)), a / math.sqrt(seen)
        squared, weighted, weighted_a = off.square(), off * weights, a * weights
        self.cubes = torch.stack(
            [
                (weighted @ weighted).mul_(weighted.T).sum(),
                weights @ (squared * off) @ weights,
                weighted_a @ squared @ weights,
                weighted_a @ off @ weighted_a,
                weights @ a**3,
            ]
        ).tolist()
        # Otherwise most of the matrix is in so few entries that the sample missed them.
        if 2 * seen > self.squares + self.spread:
            self.concentration = (weights @ squared.square_() @ weights + weights @ a**4).item()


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
        carrying_rows = 1 / (m * math.sqrt(x.concentration * y.concentration))
        #: Whether enough rows carry the statistic for three moments to describe it. The pairing has no say.
        self.suffice = self._constant or carrying_rows >= _MIN_CARRYING_ROWS

    def p_value(self, total: float) -> float:
        from scipy.special import gammaincc

        if self._constant:
            return 1.0
        deviation = math.sqrt(self.variance)
        # No sum of squared normal variables is less skewed than the gamma distribution that starts at zero.
        shape = min(self.mean / deviation, 2 / self.skewness if self.skewness > 0 else math.inf) ** 2
        return float(gammaincc(shape, max(shape + (total - self.mean) / deviation * math.sqrt(shape), 0)))
