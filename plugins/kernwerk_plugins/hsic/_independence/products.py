"""Three ways to the sums over Gram matrices that the test needs, for one bandwidth or for several.

The matrices are numbered: x's, then y's. Sums leave out the diagonal, and a matrix may be less any constant.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.common import gaussian_input
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel
from kernwerk_plugins.linalg import tile_side, upper_tiles

if TYPE_CHECKING:
    from kernwerk_plugins.hsic._backends.cpu.products import Bumps

Pairs = Sequence[tuple[int, int]]

# Float32 takes half the time. That matters from so many rows, and is accurate while the kernel is not nearly
# constant and the points' squared norms leave the exponent its digits.
_FLOAT32_ROWS, _FLOAT32_VARIANCE, _FLOAT32_NORM = 2048, 0.05, 200.0
# Below this, rounding would show in the grid's uncentred sums.
_GRID_VARIANCE = 0.01
# With fewer rows, the fused kernel is as quick.
_GRID_ROWS = 512
# A bound on the grid's memory, which is then 200 MB.
_MAX_NODES = 1400


class Products(Protocol):
    #: A bound on the rounding of Σ A∘B, for each of its entries, beyond that which is relative to the result.
    rounding: float

    def with_sums(self, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        """Each matrix's row sums and its diagonal, both (matrices, m), and Σ A∘B for each pair.

        The pairs start with each matrix and itself.
        """

    def reordered(self, pairs: Pairs, order: Tensor) -> Tensor:
        """Σ A∘B for pairs of one of x's matrices and one of y's, with y's rows in this order."""


def products_of(
    kernels: Sequence[BoundKernel], points: Sequence[Tensor], factors: Sequence[float], permutes: bool
) -> Products:
    """The quickest way. `factors` multiply the bandwidths. Permutations need float64 to see their ties."""
    if not all(bound.gaussian for bound in kernels):
        return _Tiles(kernels, points, factors)
    if all(
        len(p) >= _GRID_ROWS and bound.variance > _GRID_VARIANCE and p.shape[1] == 1
        for bound, p in zip(kernels, points, strict=True)
    ):
        from kernwerk_plugins.hsic._backends.cpu.products import bumps

        # Beyond this, the products of nodes would cost more than those of the rows.
        most = min(0.7 * len(points[0]) ** (2 / 3), _MAX_NODES)
        x, y = (bumps(each[:, 0].cpu().numpy(), factors, most) for each in points)
        if x and y:
            return _OnGrid(x, y, points[0].device)
    if not points[0].is_cpu:
        return _Tiles(kernels, points, factors)
    return _Fused(
        points,
        factors,
        np.float64 if permutes or not all(map(_suits_float32, kernels, points)) else np.float32,
    )


class _Tiles:
    """Any kernel on any device."""

    rounding = 0.0

    def __init__(
        self, kernels: Sequence[BoundKernel], points: Sequence[Tensor], factors: Sequence[float]
    ) -> None:
        self._matrices = [
            (bound, each / f) for bound, each in zip(kernels, points, strict=True) for f in factors
        ]

    def with_sums(self, pairs: Pairs, order: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        count, like = len(self._matrices), self._matrices[0][1]
        sums, diagonals = like.new_zeros(2, count, len(like))
        products = like.new_zeros(len(pairs))
        matrices = [
            (bound, points if order is None or index < count / 2 else points[order])
            for index, (bound, points) in enumerate(self._matrices)
        ]
        for rows, columns in upper_tiles(len(like), tile_side(like.device)):
            tiles = [b.gram(p[rows], p[columns]) - b.summary.off_diagonal_mean for b, p in matrices]
            for index, tile in enumerate(tiles):
                if rows == columns:
                    diagonals[index, rows] = tile.diagonal()
                    tile.fill_diagonal_(0)
                else:
                    sums[index, columns] += tile.sum(0)
                sums[index, rows] += tile.sum(1)
            dots = torch.stack([tiles[a].flatten() @ tiles[b].flatten() for a, b in pairs])
            products.add_(dots, alpha=1 if rows == columns else 2)
        return sums, diagonals, products

    def reordered(self, pairs: Pairs, order: Tensor) -> Tensor:
        return self.with_sums(pairs, order)[2]


class _Fused:
    """Gaussian kernels on the CPU."""

    rounding = 0.0

    def __init__(self, points: Sequence[Tensor], factors: Sequence[float], dtype: type) -> None:
        from kernwerk_plugins.hsic._backends.cpu.packing import pack, pack_pair
        from kernwerk_plugins.hsic._backends.cpu.products import offsets_of, sums_and_products

        self._pack, self._sweep = pack, sums_and_products
        self._y_points, self._widest, self._count = points[1], factors[0], len(factors)
        x, y = (gaussian_input(each, self._widest) for each in points)
        self._x, self._y = pack_pair(x, y, dtype, ("x", "y"))
        self._offsets = offsets_of(self._x, self._y, self._count)

    def with_sums(self, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        sums, products = map(
            torch.from_numpy, self._sweep(self._x, self._y, self._offsets, np.array(pairs), True)
        )
        return sums, 1 - torch.from_numpy(self._offsets).double().view(-1, 1).expand_as(sums), products

    def reordered(self, pairs: Pairs, order: Tensor) -> Tensor:
        y = self._pack(gaussian_input(self._y_points[order], self._widest), self._y.rows.dtype.type, "y")
        return torch.from_numpy(self._sweep(self._x, y, self._offsets, np.array(pairs), False)[1])


def _suits_float32(bound: BoundKernel, points: Tensor) -> bool:
    return (
        len(points) >= _FLOAT32_ROWS
        and min(bound.variance, bound.summary.off_diagonal_mean) > _FLOAT32_VARIANCE
        and torch.linalg.vecdot(points, points).max().item() < _FLOAT32_NORM
    )


class _OnGrid:
    """Gaussian kernels on single columns."""

    rounding = 1e-12  # Its sums are not centred.

    def __init__(self, x: "Bumps", y: "Bumps", device: torch.device) -> None:
        from kernwerk_plugins.hsic._backends.cpu.products import moments, row_sums

        self._moments, self._row_sums, self._sides, self._device = moments, row_sums, (x, y), device
        self._middles = torch.from_numpy(x.middles), torch.from_numpy(y.middles)

    def with_sums(self, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        sums = torch.from_numpy(np.concatenate([*map(self._row_sums, self._sides)])).to(self._device)
        return sums, torch.ones_like(sums), self.reordered(pairs, torch.arange(sums.shape[1]))

    def reordered(self, pairs: Pairs, order: Tensor) -> Tensor:
        """Σ A∘B is tr(Tₐ·M·Tᵦ·Mᵀ) for the sides' moments M, less the diagonal's ones."""
        count, tables = len(self._middles[0]), {}
        for first, second in {(a // count, b // count) for a, b in pairs}:
            rows = order.cpu().numpy() if first != second else np.arange(len(order))
            moments = torch.from_numpy(self._moments(self._sides[first], self._sides[second], rows))
            left, right = self._middles[first] @ moments, moments @ self._middles[second]
            tables[first, second] = (left.flatten(1) @ right.flatten(1).T).tolist()
        products = [tables[a // count, b // count][a % count][b % count] - len(order) for a, b in pairs]
        return torch.tensor(products, dtype=torch.float64, device=self._device)
