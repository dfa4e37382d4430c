"""Cuts a symmetric matrix into tiles, so that a sum over it takes memory linear in its rows."""

import math

import torch

# Two float32 tiles of 1 MB stay in a core's cache. A GPU needs large ones to outweigh its launches.
_CPU_TILE, _ACCELERATOR_TILE = 512, 4096


def tile_side(device: torch.device) -> int:
    """The number of rows in a tile that suits this device."""
    return _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE


def upper_tiles(rows: int, side: int) -> list[tuple[slice, slice]]:
    """List the tiles on and above the diagonal, row by row. Their sides differ by one at most.

    Args:
        rows: The size of the square matrix.
        side: The maximum number of rows in a tile.

    Returns:
        Each tile's row and column slices. They are equal for a tile on the diagonal.

    Examples:
        >>> [(rows.start, columns.start) for rows, columns in upper_tiles(10, 5)]
        [(0, 0), (0, 5), (5, 5)]
    """
    count = math.ceil(rows / side)
    spans = [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]
    return [(own, other) for index, own in enumerate(spans) for other in spans[index:]]
