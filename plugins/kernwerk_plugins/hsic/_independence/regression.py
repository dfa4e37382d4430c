"""The regression on `given` that a conditional test rests on.

It is a Gaussian process on a basis: linear terms, a curve for each column, jumps at thresholds, surfaces on
the pairs of columns that interact most, a kernel on all columns, and one on the directions that a first fit
found to matter. Each kernel's eigenfunctions fall into bands from smooth to rough, and the evidence sets each
band's prior variance, so there is no bandwidth to choose.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from kernwerk import check_memory
from kernwerk.utils import permutation

#: A share of a variance that only rounding leaves.
ROUNDING = 1e-10
# The landmarks of a kernel are 6·n^0.4, up to this many.
_MAX_LANDMARKS = 256
# A curve needs a few landmarks, so of very many columns only the first have one.
_MIN_CURVE = 4
# A finer basis adds a kernel that is so many times narrower, with as many times the landmarks.
_FINER = 4
# Each band has so many times the functions of the one before it.
_BAND_GROWTH = 3
# How often the directions are found again, from a fit along the last ones.
_ROUNDS = 3
# The pairs of columns that get a surface, the most landmarks of one, and the most jumps.
_PAIRS, _MAX_SURFACE, _JUMPS = 3, 40, 8
# What each of a curve's smoothest functions counts in the search for pairs.
_SMOOTHEST = (1, 0.7, 0.5)
# So many columns of each side lead the search for pairs and jumps.
_SEARCHED = 3
# The share of the rows that count as steep, and the fewest that tell of an edge. They do so if the
# correlation of their residuals exceeds the others' by so many standard errors.
_STEEP, _MIN_STEEP, _AGREEING = 0.2, 10, 1.5
# MacKay's updates. The variances need only be right within a factor of two.
_UPDATES = 8
# The rows at which a fit's slopes are taken, and among which landmarks are chosen.
_SAMPLE_ROWS = 1024
# Neighbours are sought for so many rows, along so many directions. Their residuals are alike beyond so many
# standard errors.
_PROBED_ROWS, _PROBED_DIRECTIONS, _ALIKE = 8192, 4, 3.0


class Part(NamedTuple):
    """Some functions of the basis."""

    #: From (n, d) rows to their (n, functions) values.
    values: Callable[[Tensor], Tensor]
    #: (functions,), each one's band, from 0 up.
    bands: Tensor


class Fit(NamedTuple):
    #: (functions, targets), in units of each target's noise, times the root of its share.
    coefficients: Tensor
    #: (functions,), the coefficients' prior variances, in units of the noise.
    variances: Tensor
    #: For each side, in its own shape and units.
    residuals: Sequence[Tensor]


class Basis:
    """Functions of (n, d) standardised rows, centred on those rows.

    Its methods take `sides`, which are centred (n, t) targets. Each side counts alike, however wide it is.
    """

    def __init__(self, rows: Tensor, parts: list[Part], directions: Tensor) -> None:
        self._rows, self._parts, self._directions = rows, parts, directions
        names = [1000 * number + part.bands for number, part in enumerate(parts)]
        self._bands = torch.cat(names).unique(return_inverse=True)[1]
        # The values of this basis and the last, in their parts and joined; and a few square matrices.
        needed = (32 * len(rows) + 64 * len(self._bands)) * len(self._bands)
        check_memory(needed, "cpu", f"This test of {len(rows):,} rows", "Give it fewer rows or categories.")
        self._values = self._at(rows)
        self._values -= self._values.mean(0)
        self._gram = self._values.T @ self._values

    @classmethod
    def of(cls, rows: Tensor, amounts: int, sides: Sequence[Tensor]) -> Self:
        """The first `amounts` columns are numbers, and the others the 0/1 columns of categories."""
        # From five numbers to eight the landmarks double, which costs power but keeps the level.
        d, landmarks = rows.shape[1], _landmarks_for(rows)
        count = int(landmarks * min(max(amounts - 2, 3), 6) / 3)
        identity, curves = torch.eye(d, dtype=rows.dtype), min(amounts, count // _MIN_CURVE)
        parts = [Part(torch.clone, (torch.arange(d) >= amounts).long())]
        each = max(landmarks // max(curves, 2), _MIN_CURVE)
        parts += [kernel_part(rows, identity[:, [k]], each) for k in range(curves)]
        additive = cls(rows, parts, identity)
        means = additive.fit(sides)
        errors = torch.cat([side[:, :_SEARCHED] for side in means.residuals], 1)
        errors = errors / errors.std(0).clamp_min(1e-300)
        pairs = _interacting_pairs(rows, parts[1:], errors) if curves > 2 else []
        parts = [*parts, *_jumps(rows, errors, additive._smoother(means.variances))]
        parts += [kernel_part(rows, identity[:, pair], min(count // 2, _MAX_SURFACE)) for pair in pairs]
        if d == 1:
            return cls(rows, parts, identity)
        basis = cls(rows, [*parts, kernel_part(rows, identity, count)], identity)
        parts.append(kernel_part(rows, identity, count // 2))
        for _ in range(_ROUNDS):
            directions = basis._steepest_directions(sides)
            basis = cls(rows, [*parts, kernel_part(rows, directions, count)], directions)
        return basis

    def finer(self) -> "Basis":
        narrow = kernel_part(self._rows, self._directions, _FINER * _landmarks_for(self._rows), 1 / _FINER)
        return Basis(self._rows, [*self._parts, narrow], self._directions)

    def _at(self, rows: Tensor) -> Tensor:
        return torch.cat([part.values(rows) for part in self._parts], 1)

    def _by_band(self, values: Tensor) -> Tensor:
        """For each function, the sum over its band."""
        return torch.bincount(self._bands, values)[self._bands]

    def fit(self, sides: Sequence[Tensor]) -> Fit:
        """All targets share the prior, in units of each one's own noise."""
        targets, widths = torch.cat([*sides], 1), [side.shape[1] for side in sides]
        shares = targets.new_tensor([1 / (width * len(sides)) for width in widths for _ in range(width)])
        n, products, totals = len(targets), self._values.T @ targets, targets.square().sum(0)
        sizes = self._by_band(self._gram.diagonal()).clamp_min(ROUNDING)
        variances = n / sizes / (self._bands.max() + 1)
        for _ in range(_UPDATES):
            roots = variances.sqrt()[:, None]
            system = roots * self._gram * roots.T
            system.diagonal().add_(1)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
            solution = roots * (inverse @ (roots * products))
            noise = (totals - (solution * products).sum(0)).maximum(ROUNDING * totals) / (n - 1)
            coefficients = solution * (shares / noise.clamp_min(1e-200)).sqrt()
            freedom = self._by_band(1 - inverse.diagonal()).clamp_min(ROUNDING)
            variances = self._by_band(coefficients.square().sum(1)) / freedom
            variances = variances.clamp(1e-4 / sizes, 1 / ROUNDING / sizes)
        return Fit(coefficients, variances, (targets - self._values @ solution).split(widths, 1))

    def _smoother(self, variances: Tensor) -> Tensor:
        """An (n, k) matrix S, with which the fit of any values v is S Sᵀv."""
        roots, n = variances.sqrt(), len(self._rows)
        factor = torch.linalg.cholesky(roots[:, None] * self._gram * roots + torch.eye(len(roots)))
        whitened = torch.linalg.solve_triangular(factor.T, self._values * roots, upper=True, left=False)
        return torch.cat([whitened, whitened.new_full((n, 1), n**-0.5)], 1)

    def _slopes(self, rows: Tensor, *coefficients: Tensor) -> list[Tensor]:
        """The (n, d) gradients of fits, each with (functions,) coefficients, or with its own for each row."""
        with torch.enable_grad():
            values = self._at(rows := rows.clone().requires_grad_())
            return [torch.autograd.grad(values, rows, c.expand_as(values), True)[0] for c in coefficients]

    def _steepest_directions(self, sides: Sequence[Tensor]) -> Tensor:
        """(d, e), a root of the mean outer product of a fit's gradients, with the steepest column first."""
        coefficients, sample = self.fit(sides).coefficients, _sample_of(self._rows)
        # Random signs mix the targets, so that one backward pass serves all.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(sample), coefficients.shape[1]))
        (slopes,) = self._slopes(sample, torch.from_numpy(signs) @ coefficients.T)
        _, sizes, axes = torch.linalg.svd(slopes, full_matrices=False)
        return axes.T * sizes

    def near_an_edge(self, fit: Fit) -> Tensor | None:
        """A mask of the steepest rows, if the two sides' residuals agree more there than elsewhere.

        That is the mark of a jump along a slanted or curved edge, which the basis can only blur.
        """
        firsts = fit.coefficients.T[[0, fit.residuals[0].shape[1]]]
        slopes = torch.cat([torch.cat(self._slopes(part, *firsts), 1) for part in self._rows.split(4096)])
        steepness = (slopes - slopes.median(0).values).norm(dim=1)
        is_steep = steepness > steepness.kthvalue(math.ceil((1 - _STEEP) * len(slopes))).values
        if (count := int(is_steep.sum())) < _MIN_STEEP:
            return None
        x, y = (side[:, :_SEARCHED] for side in fit.residuals)
        steep, flat = (normalize(x[own], dim=0).T @ normalize(y[own], dim=0) for own in (is_steep, ~is_steep))
        standard_errors = ((steep - flat) * steep.sign()).max() * math.sqrt(count * (1 - _STEEP))
        return is_steep if standard_errors > _AGREEING else None

    def misses(self, residuals: Sequence[Tensor]) -> bool:
        """Whether neighbouring rows have like residuals on every side. Missing one side only does no harm."""
        from scipy.spatial import KDTree

        probed = permutation(len(self._rows))[:_PROBED_ROWS]
        points = (self._rows @ self._directions[:, :_PROBED_DIRECTIONS]).numpy()
        first, second = torch.from_numpy(KDTree(points).query(points[probed], 2)[1]).T
        neighbours = first.where(first != probed, second)
        products = [torch.linalg.vecdot(side[probed], side[neighbours]) for side in residuals]
        # Two rows are often each other's neighbours, and then count twice.
        return all(each.sum() > _ALIKE * math.sqrt(2) * each.norm() for each in products)

    def leading(self, variances: Tensor, allowance: float, most: int) -> tuple[Tensor, float]:
        """A prior's leading directions among the rows, as (n, k) orthonormal columns, and what they leave.

        They are the fewest that leave at most `allowance` of the prior's variance, but no more than `most`.
        """
        roots = variances.sqrt()[:, None]
        sizes, axes = torch.linalg.eigh(roots * self._gram * roots.T)
        left = sizes.clamp_min(0).cumsum(0)
        dropped = len(sizes) - min(int((left > allowance).sum()), most)
        directions = torch.linalg.qr(self._values @ (roots * axes[:, dropped:]))[0]
        return directions, left[dropped - 1].item() if dropped else 0.0


def kernel_part(rows: Tensor, directions: Tensor, count: int, width: float = 1.0) -> Part:
    """The eigenfunctions of the inverse multiquadric kernel along (d, e) directions, on `count` landmarks.

    That kernel is smooth enough to fit a polynomial closely, and keeps more rough functions than a Gaussian.
    Its `width` is in units of the rows' spread.
    """
    spread = (rows @ directions).var(0).sum().sqrt()
    directions = directions / (width * spread) if spread > 0 else 0 * directions
    landmarks = _spread_out(_sample_of(rows) @ directions, count)

    def gram(points: Tensor) -> Tensor:
        offsets = 1 + points.square().sum(1, keepdim=True) + landmarks.square().sum(1)
        return torch.addmm(offsets, points, landmarks.T, alpha=-2).rsqrt()

    sizes, axes = torch.linalg.eigh(gram(landmarks))
    kept = (sizes > 1e-13 * sizes[-1]).nonzero()[:, 0].flip(0)
    projection = axes[:, kept] / sizes[kept].sqrt()
    bands = ((torch.arange(len(kept)) / 2 + 1).log() / math.log(_BAND_GROWTH) + 1e-6).long()
    return Part(lambda rows: gram(rows @ directions) @ projection, bands)


def _interacting_pairs(rows: Tensor, curves: Sequence[Part], errors: Tensor) -> list[list[int]]:
    """The pairs of columns whose curves' products explain most of an additive fit's (n, t) errors."""
    smooth = rows.new_zeros(len(rows), len(curves), len(_SMOOTHEST))
    for k, curve in enumerate(curves):
        values = curve.values(rows)
        leading = torch.linalg.svd(values - values.mean(0), full_matrices=False).U[:, : len(_SMOOTHEST)]
        smooth[:, k, : leading.shape[1]] = leading
    flat = (smooth * smooth.new_tensor(_SMOOTHEST)).flatten(1)
    explained = torch.stack([flat.T @ (flat * column[:, None]) for column in errors.T]).square().sum(0)
    explained = explained.view(2 * smooth.shape[1:]).sum((1, 3))
    pairs = torch.triu_indices(len(curves), len(curves), 1)
    return pairs.T[explained[*pairs].argsort(descending=True, stable=True)[:_PAIRS]].tolist()


def _jumps(rows: Tensor, errors: Tensor, smoother: Tensor) -> list[Part]:
    """The 0/1 functions of boxes at whose edges a fit's (n, t) errors jump. Smooth data has none.

    As in a tree, each box is an earlier one cut along a column. A box is (2, d) lower and upper bounds.
    """
    (n, d), orders = rows.shape, rows.argsort(0).T
    parents = [rows.new_tensor([[-math.inf], [math.inf]]).repeat(1, d)]
    for _ in range(_JUMPS):
        # The gain that the best of so many cuts reaches by chance, with a margin.
        best, halves = 2 * math.log(n * d * len(parents)) + 4, []
        for parent in parents:
            is_inside = _within(rows, parent[None])[:, 0].bool()
            for k, order in enumerate(orders):
                gain, edge = _best_cut(rows[:, k], order[is_inside[order]], errors, smoother)
                if gain > best:
                    best, halves = gain, [parent.clone(), parent.clone()]
                    halves[0][1, k] = halves[1][0, k] = edge
        if not halves:
            break
        parents += halves
        step = _within(rows, halves[0][None])
        new = step - smoother @ (smoother.T @ step)
        size = (step * new).sum()
        errors = errors - new @ (step.T @ errors) / size
        errors, smoother = (
            errors / errors.std(0).clamp_min(1e-300),
            torch.cat([smoother, new / size.sqrt()], 1),
        )
    if len(parents) == 1:
        return []
    boxes = torch.stack(parents[1::2])
    return [Part(lambda rows: _within(rows, boxes), torch.arange(len(boxes)))]


def _best_cut(column: Tensor, order: Tensor, errors: Tensor, smoother: Tensor) -> tuple[float, float]:
    """The most that one jump among these sorted rows takes from the squared errors, and its threshold."""
    values, below = column[order], order[:-1]
    if len(order) < 2 or values[0] == values[-1]:
        return 0.0, 0.0
    # Only the part of a step counts that the smooth fit could not have made.
    sizes = torch.arange(1, len(order)) - smoother[below].cumsum_(0).square_().sum(1)
    gains = errors[below].cumsum(0).square().sum(1) / sizes.clamp_min(1) * (values.diff() > 0)
    at = int(gains.argmax())
    return gains[at].item(), values[at : at + 2].mean().item()


def _within(rows: Tensor, boxes: Tensor) -> Tensor:
    return ((rows[:, None] > boxes[:, 0]) & (rows[:, None] <= boxes[:, 1])).all(2).to(rows)


def _landmarks_for(rows: Tensor) -> int:
    return min(int(6 * len(rows) ** 0.4), _MAX_LANDMARKS)


def _sample_of(rows: Tensor) -> Tensor:
    return rows[permutation(len(rows))[:_SAMPLE_ROWS]]


def _spread_out(points: Tensor, count: int) -> Tensor:
    """Half of the landmarks lie as the rows do, and each of the rest is the farthest from all so far."""
    from scipy.spatial.distance import cdist

    chosen, values = [*range(min(count // 2, len(points)))], points.numpy()
    gaps = cdist(values[chosen], values).min(0)
    while len(chosen) < count and gaps.max() > 1e-6:
        chosen.append(int(gaps.argmax()))
        gaps = gaps.clip(max=cdist(values[chosen[-1:]], values)[0])
    return points[chosen]
