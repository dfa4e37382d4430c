"""The gamma null. One pass over the rows gives tr(KHLH) and all that its p-value needs."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.nystrom import Space, exponent_factors
from kernwerk_plugins.hsic._centring import extended, feature_terms, mixed, shifts
from kernwerk_plugins.hsic._statistic import float32_products_are_exact

_CPU_TILE, _ACCELERATOR_TILE = 512, 4096
# Gaussian tiles take half the time in float32. That matters from so many rows, and is accurate while the
# kernel is not nearly constant and the points' squared norms leave the exponent its digits.
_FLOAT32_ROWS, _FLOAT32_VARIANCE, _FLOAT32_NORM = 2048, 0.05, 200.0
# Exponentials that underflow cost twenty times more.
_LOWEST_EXPONENT = {torch.float32: -60.0, torch.float64: -500.0}


def gamma_of_features(sides: Sequence[Iterable[Tensor]], m: int) -> tuple[float, float]:
    """tr(KHLH) and its p-value, from each side's features in chunks of rows."""
    origins: list[Tensor] = []
    moments: list[Tensor] = []
    for chunks in zip(*sides, strict=True):
        # From an origin among the rows, constant features are zeros and not rounding.
        origins = origins or [chunk[0] for chunk in chunks]
        x, y = (extended(chunk - origin) for chunk, origin in zip(chunks, origins, strict=True))
        parts = [x.T @ y, x.T @ x, y.T @ y]
        moments = [*map(torch.add, moments, parts)] if moments else parts
    total = sum(term.item() for term in feature_terms(moments[0], m))
    traces = [(own[-2, -1] - own[:-2, -1].square().sum() / m).item() for own in moments[1:]]
    return total, _tail(total, traces, [feature_terms(own, m)[0].item() for own in moments[1:]], m)


def gamma_of_tiles(spaces: Sequence[Space]) -> tuple[float, float]:
    """tr(KHLH) and its p-value, from tiles of the upper triangle."""
    m, device = len(spaces[0].rows), spaces[0].rows.device
    points = [space.points(space.rows) for space in spaces]
    dtype = torch.float32 if all(map(_fits_float32, spaces, points)) else torch.float64
    side = min(m, _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE)
    make_k, make_l = (_tile_maker(*pair, side, dtype) for pair in zip(spaces, points, strict=True))
    sizes = [len(part) for part in points[0].split(side)]
    room = torch.empty(2 * side**2, dtype=dtype, device=device)

    @cache
    def views(height: int, width: int) -> tuple[Tensor, ...]:
        tiles = room[: 2 * height * width].view(2, height, width)
        return tiles, *tiles, *tiles.view(2, -1)

    sums, diagonals = points[0].new_zeros(2, m), points[0].new_empty(2, m)
    products = points[0].new_zeros(3)
    for i, height in enumerate(sizes):
        rows = slice(i * side, i * side + height)
        across, down, dots = [], [], []
        for j in range(i, len(sizes)):
            tiles, k_tile, l_tile, k, other = views(height, sizes[j])
            make_k(i, j, k_tile)
            make_l(i, j, l_tile)
            if i == j:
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
    x_shift, y_shift = map(shifts, sums)
    overlaps = torch.stack([x_shift @ sums[1], x_shift @ sums[0], y_shift @ sums[1]])
    cross, *owns = (products - 2 * overlaps).tolist()
    a, b = diagonals[0] - 2 * x_shift, diagonals[1] - 2 * y_shift
    total = cross + (a @ mixed(b)).item()
    return total, _tail(total, [each.sum().item() * (1 - 1 / m) for each in (a, b)], owns, m)


def _fits_float32(space: Space, points: Tensor) -> bool:
    return (
        space.gaussian
        and len(points) >= _FLOAT32_ROWS
        and space.variance > _FLOAT32_VARIANCE
        and space.contrast.off_diagonal_mean > _FLOAT32_VARIANCE
        and torch.linalg.vecdot(points, points).max().item() < _FLOAT32_NORM
        and float32_products_are_exact()
    )


def _tile_maker(
    space: Space, points: Tensor, side: int, dtype: torch.dtype
) -> Callable[[int, int, Tensor], object]:
    """It writes a tile less the kernel's level, which changes no result but leaves less to cancel."""
    level = torch.tensor(space.contrast.off_diagonal_mean, dtype=dtype)
    if not space.gaussian:
        parts = points.split(side)
        return lambda i, j, out: torch.sub(space.gram(parts[i], parts[j]), level, out=out)
    left, right = (factor.to(dtype) for factor in exponent_factors(points, points))
    lefts, rights = left.split(side), [part.T.contiguous() for part in right.split(side)]
    lowest = _LOWEST_EXPONENT[dtype]
    may_underflow = 4 * right[:, -1].min().item() < lowest

    def make(i: int, j: int, out: Tensor) -> None:
        torch.mm(lefts[i], rights[j], out=out)
        if may_underflow:
            out.clamp_(lowest, 0)
        if i == j:
            out.fill_diagonal_(0)
        out.exp2_().sub_(level)

    return make


def _tail(total: float, traces: list[float], squares: list[float], m: int) -> float:
    """The gamma law with the mean and variance that tr(KHLH) has over permutations, for many rows.

    For each kernel it takes tr(HKH) and ΣA∘A.
    """
    from scipy.special import gammaincc

    if not all(each > 0 for each in (*traces, *squares)):
        return 1.0
    mean, variance = traces[0] * traces[1] / (m - 1), 2 * squares[0] * squares[1] / (m * (m - 3))
    return float(gammaincc(mean**2 / variance, max(total, 0) * mean / variance)) if variance else 1.0
