"""HSIC and its gradient from tiles of the upper triangle, in memory linear in the batch.

Both estimators are Σ K̃∘L over a normaliser, with K̃ᵢⱼ = Kᵢⱼ − sᵢ − sⱼ for a shift s made of K's row sums. So
the value is Σ K∘L − 2 sᵀL1, which takes one pass. The derivative in L is K̃: the first pass backpropagates
its part K through the kernel, and a second pass, over L alone, the shifts. The same holds with K and L
swapped. Both passes are sums over tiles, so ranks can divide the tiles and add their results.

A tile on the diagonal has zeros on that diagonal, which is kept separately: the estimators treat it
differently, and in a sum it would swamp the small entries of a narrow kernel.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.hsic._backends.common import (
    BASE_TWO,
    LOWEST_EXPONENT,
    MAX_NORM,
    BackendResult,
    FormInput,
    GramSummary,
    Input,
    KernelInput,
    centring_shifts,
    check_finite,
    close_gaps,
    float32_products_are_exact,
    suits_float32,
    swap_ends,
)
from kernwerk_plugins.hsic._backends.forward import ForwardKernel, backward, is_accurate, may_try_float32
from kernwerk_plugins.linalg import gaussian_block, gaussian_factor, tile_side, upper_tiles

Tiles = Sequence[tuple[slice, slice]]

# Below about this size, a tile's time is mostly call overhead.
_MIN_TILE = 128
# A corner of this size is enough to estimate a Gram matrix's mean.
_SUMMARY_ROWS = 256
# So many entries of a kernel's tiles are kept, and not computed again: 34 MB in float32.
_KEPT_ENTRIES = 2**23


class Gram(Protocol):
    #: The autograd tensors that the matrix depends on.
    sources: list[Tensor]
    needs_gradient: bool
    #: In the tiles' dtype. A part is known once its tile has been made.
    diagonal: Tensor
    #: Of the centred and scaled rows of a Gaussian kernel, which shows whether the dtype was enough.
    largest_norm: Tensor

    def tile(self, rows: slice, columns: slice) -> Tensor:
        """A block of the matrix, which the caller may change."""

    def backward_tile(self, product: Tensor, rows: slice, columns: slice) -> None:
        """Accumulate the gradient from `product`, which is this tile ∘ (the other matrix's − its offset)."""

    def gradients(
        self, tiles: Tiles, other_gram: "Gram", offset: Tensor, shift: Tensor, unbiased: bool
    ) -> list[Tensor | None]:
        """The gradient of Σ (other_gram − offset − shiftᵢ − shiftⱼ)∘matrix over `tiles`, for each source."""


class GaussianGram:
    """A tile is one product of rows augmented by their norms, then one exponential.

    With W = weight∘tile, the gradient in uᵢ is Σⱼ Wᵢⱼ(uⱼ − uᵢ), so W times [u, 1] is all it takes.
    """

    def __init__(self, side: FormInput, dtype: torch.dtype, has_outlier: bool) -> None:
        self.sources, self.needs_gradient, self._sigma = side.sources, side.needs_gradient, side.sigma
        source = side.rows.detach().double()
        source = close_gaps(source, side.sigma) if has_outlier else source - source.mean(0)
        #: [u, 1, −|u|²/2] for the centred and scaled rows u.
        self._rows = gaussian_factor(source.to(dtype), self._sigma)
        self.largest_norm = -2 * self._rows[:, -1].min()
        self.diagonal = self._rows[:, -2]
        self._block: tuple[slice, Tensor] | None = None
        if self.needs_gradient:
            # Transposed, because BLAS is faster with the thin matrix on the left.
            self._basis = self._rows[:, :-1].T.contiguous()
            self._weighted_sums = torch.zeros_like(self._basis, dtype=torch.float64)

    def tile(self, rows: slice, columns: slice) -> Tensor:
        if self._block is None or self._block[0] != rows:
            self._block = rows, swap_ends(self._rows[rows])
        tile = gaussian_block(self._block[1], self._rows[columns], LOWEST_EXPONENT[self._rows.dtype])
        return tile.fill_diagonal_(0) if rows == columns else tile

    def backward_tile(self, product: Tensor, rows: slice, columns: slice) -> None:
        _add_symmetric_product(self._weighted_sums, self._basis, product, rows, columns)

    def gradients(
        self, tiles: Tiles, other_gram: Gram, offset: Tensor, shift: Tensor, unbiased: bool
    ) -> list[Tensor | None]:
        if not self.needs_gradient:
            return [None]
        basis = torch.cat([self._basis, self._basis * shift.to(self._basis.dtype)])
        sums = torch.zeros_like(basis, dtype=torch.float64)
        for rows, columns in tiles:
            _add_symmetric_product(sums, basis, self.tile(rows, columns), rows, columns)
        plain, shifted = sums.chunk(2)
        weighted = self._weighted_sums.sub_(shifted).addcmul_(plain, shift, value=-1)
        gradient = torch.addcmul(weighted[:-1], weighted[-1], self._basis[:-1], value=-1)
        return [gradient.T.mul_(2 / (self._sigma * BASE_TWO))]


def _add_symmetric_product(sums: Tensor, basis: Tensor, tile: Tensor, rows: slice, columns: slice) -> None:
    """Add `basis` times the symmetric matrix that is this tile and its mirror image."""
    sums[:, columns].add_(basis[:, rows] @ tile)
    if rows != columns:
        sums[:, rows].add_(basis[:, columns] @ tile.T)


class RecomputedGram:
    """Any kernel, through autograd on one tile at a time."""

    def __init__(self, side: KernelInput, dtype: torch.dtype, name: str) -> None:
        self._kernel = kernel = ForwardKernel(side, dtype)
        self._name, self.sources, self.needs_gradient = name, side.sources, any(kernel.wanted)
        self.largest_norm = kernel.points.new_ones(())
        self.diagonal = kernel.points.new_empty(len(kernel.points))
        self._kept: dict[tuple[int, int], Tensor] = {}

    def tile(self, rows: slice, columns: slice) -> Tensor:
        points, key = self._kernel.points, (rows.start, columns.start)
        tile = self._kept.get(key)
        if tile is None or tile.shape != (rows.stop - rows.start, columns.stop - columns.start):
            tile = self._kernel.block(points[rows], points[columns])
            if (len(self._kept) + 1) * tile.numel() <= _KEPT_ENTRIES:
                self._kept[key] = tile
        if rows != columns:
            return tile.clone()
        self.diagonal[rows] = tile.diagonal()
        return tile.clone().fill_diagonal_(0)

    def backward_tile(self, product: Tensor, rows: slice, columns: slice) -> None:
        """Do nothing. Autograd needs the weights themselves, so `gradients` does all the work."""

    def gradients(
        self, tiles: Tiles, other_gram: Gram, offset: Tensor, shift: Tensor, unbiased: bool
    ) -> list[Tensor | None]:
        kernel, points = self._kernel, self._kernel.points
        totals = [torch.zeros_like(each, dtype=torch.float64) for each in (points, *kernel.learned)]
        shift = (shift + offset / 2).to(points.dtype)
        for rows, columns in tiles if self.needs_gradient else ():
            weight = other_gram.tile(rows, columns).sub_(shift[columns]).sub_(shift[rows, None])
            if rows == columns and unbiased:
                weight.fill_diagonal_(0)
            elif rows == columns:
                weight.diagonal().add_(other_gram.diagonal[rows])
            # Slices are leaves of their own: a gradient in all rows for each tile would cost m³.
            spans = [rows] if rows == columns else [rows, columns]
            with torch.enable_grad():
                found = backward(*kernel.graph(*(points[span] for span in spans)), weight)
            for span in spans if kernel.wanted[0] else ():
                totals[0][span].add_(found.pop(0), alpha=2)
            for total, part in zip(totals[1:], found, strict=True):
                total.add_(part, alpha=len(spans))
        kernel.check(totals, self._name)
        return kernel.for_sources(totals if kernel.wanted[0] else totals[1:])


def tiled_hsic(
    inputs: tuple[Input, Input], unbiased: bool, dtype: torch.dtype, ranks: Ranks, names: tuple[str, str]
) -> BackendResult:
    """For Gaussian kernels a GPU is waited for once, at the end, when the norms show if float32 sufficed."""
    others = [each for each in inputs if isinstance(each, KernelInput)]
    if others:
        _check_finite(inputs, names)  # First, or the kernel's gradient would get the blame.
    is_narrow = dtype == torch.float32 and float32_products_are_exact()
    is_narrow = is_narrow and all(may_try_float32(each) and is_accurate(each) for each in others)
    if others and ranks.count > 1:  # Machines may round differently, and must make the same attempts.
        is_narrow = ranks.first(is_narrow)

    def grams(dtype: torch.dtype, has_outlier: bool) -> tuple[Gram, Gram]:
        x, y = (
            GaussianGram(each, dtype, has_outlier)
            if isinstance(each, FormInput)
            else RecomputedGram(each, dtype, name)
            for each, name in zip(inputs, names, strict=True)
        )
        return x, y

    first = grams(torch.float32 if is_narrow else torch.float64, False)
    if others:  # Such a kernel must not be given the NaN of a failed attempt.
        result, norms = None, [gram.largest_norm.item() for gram in first]
    else:
        result, norms = _sum_tiles(*first, unbiased, ranks)
    if not all(map(math.isfinite, norms)):
        _check_finite(inputs, names)
    has_outlier = not all(norm < MAX_NORM for norm in norms)
    if has_outlier or (is_narrow and not all(map(suits_float32, norms))):
        return _sum_tiles(*grams(torch.float64, has_outlier), unbiased, ranks)[0]
    return result or _sum_tiles(*first, unbiased, ranks)[0]


def _check_finite(inputs: tuple[Input, Input], names: tuple[str, str]) -> None:
    for each, name in zip(inputs, names, strict=True):
        check_finite(each.sources[0], name)


def _shared_tile_side(m: int, device: torch.device, ranks: Ranks) -> int:
    side = tile_side(device)
    # Use smaller tiles if some ranks would otherwise get none.
    return side if ranks.count == 1 else min(side, max(_MIN_TILE, math.ceil(m / (2 * ranks.count))))


@torch.no_grad()
def _sum_tiles(x: Gram, y: Gram, unbiased: bool, ranks: Ranks) -> tuple[BackendResult, list[float]]:
    m, device = len(x.diagonal), x.diagonal.device
    tiles = upper_tiles(m, _shared_tile_side(m, device, ranks))
    ranks = ranks if len(tiles) > 1 else Ranks()
    tiles, corner = tiles[ranks.index :: ranks.count], slice(0, min(tiles[0][0].stop, _SUMMARY_ROWS))
    statistics = torch.stack(
        [_summarise(gram.tile(corner, corner), gram.diagonal[corner]) for gram in (x, y)]
    )
    # Subtracting a constant from either matrix leaves HSIC unchanged, and avoids most of the cancellation.
    x_offset, y_offset = (ranks.sum(statistics[:, 0]) / ranks.count).to(x.diagonal.dtype)

    # For each row: the off-diagonal sums of K − offset, of L and of their product; then the two diagonals.
    sums = torch.zeros(5, m, dtype=torch.float64, device=device)
    for rows, columns in tiles:
        k, other = x.tile(rows, columns), y.tile(rows, columns)
        if x.needs_gradient:
            x.backward_tile(_subtract_offset(other.clone(), y_offset, rows == columns).mul_(k), rows, columns)
        _add_sums(sums[0], _subtract_offset(k, x_offset, rows == columns), rows, columns)
        _add_sums(sums[1], other, rows, columns)
        product = k.mul_(other)
        sums[2, rows].add_(product.sum(1), alpha=1 if rows == columns else 2)
        if y.needs_gradient:
            y.backward_tile(product, rows, columns)
        if rows == columns and not unbiased:
            sums[3, rows], sums[4, rows] = x.diagonal[rows].double() - x_offset, y.diagonal[rows]
    x_sums, y_sums, products, x_diagonal, y_diagonal = ranks.sum(sums)
    x_shift = _shift(x_sums + x_diagonal, unbiased)
    total = products.sum() + x_diagonal @ y_diagonal - 2 * x_shift @ (y_sums + y_diagonal)

    gradients = []
    y_shift = _shift(y_sums + y_diagonal, unbiased) - y_offset / 2
    for gram, other_gram, offset, shift in ((x, y, y_offset, y_shift), (y, x, x_offset, x_shift)):
        found = gram.gradients(tiles, other_gram, offset, shift, unbiased)
        gradients += [_all_reduce(*pair, ranks) for pair in zip(found, gram.sources, strict=True)]
    norms = torch.stack([x.largest_norm, y.largest_norm]).double()
    value, *scalars = torch.cat([total[None], statistics.flatten(), norms]).tolist()
    summaries = [GramSummary(corner.stop, *each) for each in (scalars[:4], scalars[4:8])]
    return BackendResult(value, [*x.sources, *y.sources], gradients, summaries), scalars[8:]


def _summarise(tile: Tensor, diagonal: Tensor) -> Tensor:
    means = torch.stack([tile.sum(), tile.abs().sum()]) / max(len(tile) * (len(tile) - 1), 1)
    return torch.stack([*means, *diagonal.aminmax()]).double()


def _subtract_offset(tile: Tensor, offset: Tensor, on_diagonal: bool) -> Tensor:
    tile.sub_(offset)
    return tile.fill_diagonal_(0) if on_diagonal else tile


def _add_sums(sums: Tensor, tile: Tensor, rows: slice, columns: slice) -> None:
    """Short sums in the tile's dtype round at random; the long ones are in float64."""
    sums[rows].add_(tile.sum(1))
    if rows != columns:
        sums[columns].add_(tile.sum(0))


def _shift(sums: Tensor, unbiased: bool) -> Tensor:
    return centring_shifts(sums, sums.sum(), len(sums), unbiased)


def _all_reduce(gradient: Tensor | None, source: Tensor, ranks: Ranks) -> Tensor | None:
    if ranks.count == 1 or not source.requires_grad:
        return gradient
    # A rank without tiles has no gradient, but must take part.
    return ranks.sum(torch.zeros_like(source) if gradient is None else gradient.to(source.dtype))
