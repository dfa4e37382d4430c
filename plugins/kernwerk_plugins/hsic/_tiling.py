"""HSIC and its gradient from tiles of the upper triangle, in memory linear in the batch.

Both estimators are Σ K̃∘L over a normaliser, with K̃ᵢⱼ = Kᵢⱼ − sᵢ − sⱼ for a shift s made of row sums.
The sum is symmetric in K and L, so its derivative in L is K̃ and its derivative in K is L̃. One pass
finds the shifts; a second finds the value and pulls both derivatives back through the kernels. Both are
sums over tiles, so several ranks each take some of the tiles and add up what they find.
"""

import math

import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.hsic._grams import Gram
from kernwerk_plugins.hsic._outcome import Contrast, Outcome

_CPU_TILE = 384
_ACCELERATOR_TILE = 4096
_SMALLEST_TILE = 128

Tiles = list[tuple[slice, slice]]


def _upper_tiles(m: int, device: torch.device, ranks: Ranks) -> Tiles:
    side = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    if ranks.count > 1:  # Smaller tiles, if there would be too few to go round.
        side = min(side, max(_SMALLEST_TILE, math.ceil(m / (2 * ranks.count))))
    spans = [slice(start, min(start + side, m)) for start in range(0, m, side)]
    return [(rows, columns) for i, rows in enumerate(spans) for columns in spans[i:]]


@torch.no_grad()
def tiled(x: Gram, y: Gram, unbiased: bool, ranks: Ranks) -> Outcome:
    tiles = _upper_tiles(len(x.diagonal), x.diagonal.device, ranks)
    first = x.tile(*tiles[0], differentiable=True), y.tile(*tiles[0], differentiable=True)
    single = len(tiles) == 1
    ranks = Ranks() if single else ranks
    tiles = tiles[ranks.index :: ranks.count]
    x_shift = _shift(x, tiles, unbiased, first[0], ranks)
    y_shift = _shift(y, tiles, unbiased, first[1], ranks) if x.needs_gradient else None
    # ΣK̃ is 0 but for rounding, so taking L's level off L changes nothing but removes that rounding.
    level = first[1].sum() / (first[1].numel() - len(first[1]))
    level = level if ranks.count == 1 else ranks.sum(level) / ranks.count
    parts = [level.new_zeros((), dtype=torch.float64)]
    for rows, columns in tiles:
        x_tile = first[0] if single else x.tile(rows, columns, differentiable=True)
        y_tile = first[1] if single else y.tile(rows, columns, differentiable=True)
        if y_shift is not None:
            weight = _centre(y_tile, y, y_shift, rows, columns, unbiased)
            x.pull(weight, weight * x_tile, rows, columns)
        weight = _centre(x_tile, x, x_shift, rows, columns, unbiased)
        product = weight * y_tile
        if y.needs_gradient:
            y.pull(weight, product, rows, columns)
        # Short sums in the tile's dtype round at random; the long one is in float64.
        sums = product.sum(1) - level * weight.sum(1)
        if rows == columns:
            parts.append(torch.addcmul(sums, weight.diagonal(), y.diagonal[rows]).sum(dtype=torch.float64))
        else:
            parts.append(sums.sum(dtype=torch.float64) * 2)
    sources = [*x.sources, *y.sources]
    return Outcome(
        ranks.sum(torch.stack(parts).sum()).item(),
        sources,
        [_whole(*pair, ranks) for pair in zip([*x.gradients(), *y.gradients()], sources, strict=True)],
        [_contrast(tile, gram) for tile, gram in zip(first, (x, y), strict=True)],
    )


def _whole(gradient: Tensor | None, source: Tensor, ranks: Ranks) -> Tensor | None:
    if ranks.count == 1 or not source.requires_grad:
        return gradient
    # A rank without tiles has no gradient, but must take part.
    return ranks.sum(torch.zeros_like(source) if gradient is None else gradient.to(source.dtype))


def _contrast(tile: Tensor, gram: Gram) -> Contrast:
    rows = len(tile)
    means = torch.stack([tile.sum(), tile.abs().sum()]) / (rows * (rows - 1))
    return Contrast(rows, *torch.stack([*means, *gram.diagonal[:rows].aminmax()]).tolist())


def _shift(gram: Gram, tiles: Tiles, unbiased: bool, first: Tensor, ranks: Ranks) -> Tensor:
    m = len(gram.diagonal)
    sums = first.new_zeros(m, dtype=torch.float64)
    for rows, columns in tiles:
        tile = gram.tile(rows, columns, differentiable=False) if columns.start else first
        sums[rows].add_(tile.sum(1))
        if rows != columns:
            sums[columns].add_(tile.sum(0))
        elif not unbiased:
            sums[rows].add_(gram.diagonal[rows])
    sums = ranks.sum(sums)
    if unbiased:
        return torch.sub(sums, sums.sum(), alpha=0.5 / (m - 1)).div_(m - 2).to(first.dtype)
    return torch.sub(sums, sums.sum(), alpha=0.5 / m).div_(m).to(first.dtype)


def _centre(tile: Tensor, gram: Gram, shift: Tensor, rows: slice, columns: slice, unbiased: bool) -> Tensor:
    centred = (tile - shift[columns]).sub_(shift[rows, None])
    if rows == columns and unbiased:
        centred.fill_diagonal_(0)
    elif rows == columns:
        centred.diagonal().add_(gram.diagonal[rows])
    return centred
