"""One pass over the rows gives tr(KHLH) and the moments of its gamma null."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.gaussian import LOWEST_EXPONENT, float32_products_are_exact
from kernwerk_plugins.hsic._backends.nystrom import BoundKernel
from kernwerk_plugins.hsic._centring import augment_features, centred_diagonal, centring_shifts, feature_terms
from kernwerk_plugins.hsic._independence.features import Features
from kernwerk_plugins.hsic._independence.moments import NullMoments, RowSample, SideMoments
from kernwerk_plugins.linalg import gaussian_block, gaussian_factor, tile_side, upper_tiles

# Gaussian tiles take half the time in float32. That matters from so many rows, and is accurate while the
# kernel is not nearly constant and the points' squared norms leave the exponent its digits.
_FLOAT32_ROWS, _FLOAT32_VARIANCE, _FLOAT32_NORM = 2048, 0.05, 200.0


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
    sample = RowSample.of(rows, norms)
    centred = features(rows[sample.index]) - origin - own[:-2, -1] / m
    gram = centred @ centred.T
    return SideMoments(
        trace, squares, spread, sample, gram, (m * gram.diagonal() - trace / (m - 1)) / (m - 2)
    )


def gamma_of_tiles(bound_kernels: Sequence[BoundKernel]) -> tuple[float, NullMoments]:
    """tr(KHLH) and its moments, from tiles of the upper triangle."""
    m, device = len(bound_kernels[0].rows), bound_kernels[0].rows.device
    points = [bound.points(bound.rows) for bound in bound_kernels]
    dtype = torch.float32 if all(map(_fits_float32, bound_kernels, points)) else torch.float64
    side = min(m, tile_side(device))
    make_k, make_l = (_tile_maker(*pair, dtype) for pair in zip(bound_kernels, points, strict=True))
    buffer = torch.empty(2 * side**2, dtype=dtype, device=device)

    @cache
    def views(height: int, width: int) -> tuple[Tensor, ...]:
        tiles = buffer[: 2 * height * width].view(2, height, width)
        return tiles, *tiles, *tiles.view(2, -1)

    sums, diagonals = points[0].new_zeros(2, m), points[0].new_empty(2, m)
    products = points[0].new_zeros(3)
    for rows, strip_tiles in groupby(upper_tiles(m, side), key=lambda tile: tile[0]):
        across, down, dots = [], [], []
        for _, columns in strip_tiles:
            tiles, k_tile, l_tile, k, other = views(rows.stop - rows.start, columns.stop - columns.start)
            make_k(rows, columns, k_tile)
            make_l(rows, columns, l_tile)
            if rows == columns:
                diagonals[:, rows] = tiles.diagonal(0, 1, 2)
                tiles.diagonal(0, 1, 2).zero_()
            else:
                down.append(tiles.sum(1))
            across.append(tiles.sum(2))
            squares = k.dot(k), other.dot(other)
            # This sum cancels, and a dot product would round it with a bias where values repeat.
            dots += [k.mul_(other).sum(), *squares]
        # Sums within a tile round at random; those over the tiles are in float64.
        sums[:, rows] += torch.stack(across).sum(0, dtype=torch.float64)
        if down:
            sums[:, rows.stop :] += torch.cat(down, 1)
        strip = torch.stack(dots).view(-1, 3).double()
        products += 2 * strip.sum(0) - strip[0]
    x_shift, y_shift = (centring_shifts(each, each.sum(), m, unbiased=True) for each in sums)
    overlaps = torch.stack([x_shift @ sums[1], x_shift @ sums[0], y_shift @ sums[1]])
    cross, *owns = (products - 2 * overlaps).tolist()
    a, b = diagonals[0] - 2 * x_shift, diagonals[1] - 2 * y_shift
    total = cross + (a @ centred_diagonal(b)).item()
    return total, NullMoments(*map(_side_of_tiles, bound_kernels, points, owns, (a, b)))


def _side_of_tiles(bound: BoundKernel, points: Tensor, squares: float, a: Tensor) -> SideMoments:
    trace, spread = a.sum().item() * (1 - 1 / len(a)), (a - a.mean()).square().sum().item()
    sample = RowSample.of(bound.rows, a)
    chosen = points[sample.index]
    return SideMoments(trace, squares, spread, sample, bound.gram(chosen, chosen), a[sample.index])


def _fits_float32(bound: BoundKernel, points: Tensor) -> bool:
    return (
        bound.gaussian
        and len(points) >= _FLOAT32_ROWS
        and bound.variance > _FLOAT32_VARIANCE
        and bound.summary.off_diagonal_mean > _FLOAT32_VARIANCE
        and torch.linalg.vecdot(points, points).max().item() < _FLOAT32_NORM
        and float32_products_are_exact()
    )


def _tile_maker(
    bound: BoundKernel, points: Tensor, dtype: torch.dtype
) -> Callable[[slice, slice, Tensor], object]:
    """Return a function that writes a tile minus the kernel's mean, which reduces cancellation."""
    offset = torch.tensor(bound.summary.off_diagonal_mean, dtype=dtype)
    if not bound.gaussian:
        return lambda rows, columns, out: torch.sub(
            bound.gram(points[rows], points[columns]), offset, out=out
        )
    left, right = (gaussian_factor(points, left=is_left).to(dtype) for is_left in (True, False))
    right = right.T.contiguous().T  # BLAS is faster where it need not transpose.
    lowest = LOWEST_EXPONENT[dtype] if 4 * right[:, -1].min().item() < LOWEST_EXPONENT[dtype] else None

    def make(rows: slice, columns: slice, out: Tensor) -> None:
        gaussian_block(left[rows], right[columns], lowest, out)
        if rows == columns:
            out.fill_diagonal_(1)
        out.sub_(offset)

    return make
