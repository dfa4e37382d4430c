"""One pass over the rows gives tr(KHLH) and the moments of its gamma null."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.nystrom import BoundKernel
from kernwerk_plugins.hsic._centring import augment_features, centred_diagonal, centring_shifts, feature_terms
from kernwerk_plugins.hsic._independence.features import Features
from kernwerk_plugins.hsic._independence.moments import NullMoments, RowSample, SideMoments, side_moments
from kernwerk_plugins.hsic._independence.products import Pairs, products_of
from kernwerk_plugins.linalg import gaussian_factor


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
