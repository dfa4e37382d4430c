"""The moments of tr(KHLH) over all reorderings of y, and the shifted gamma distribution that has them.

With A, B, a and b as in `_centring`, the statistic varies as ΣA∘B + (1 − 2/m)·Σab. Those terms are
uncorrelated, and each moment is a sum of products of one number from each side. The mean and variance are
exact. The third moment has its leading terms, from a weighted sample of rows, as tr(A³) would cost m³.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.hsic._independence.features import order_by_value

# A statistic that varies by less than this share of its mean is the same for every pairing.
_ROUNDING = 1e-10
# The sample's cost grows with the cube of this.
_SAMPLE_ROWS = 256
# Half the sample will do for many rows of which none is ten times as far out as the average.
_MANY_ROWS, _RARE_SIZE = 2048, 11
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
        from scipy.special import gammaincc

        if self._constant:
            return np.ones_like(total)
        deviation = math.sqrt(self.variance)
        # No sum of squared normal variables is less skewed than the gamma distribution that starts at zero.
        shape = min(self.mean / deviation, 2 / self.skewness if self.skewness > 0 else math.inf) ** 2
        return gammaincc(shape, np.maximum(shape + (total - self.mean) / deviation * math.sqrt(shape), 0))
