"""Blocks of Gram matrices, and tiles that cut a sum over one to memory linear in its rows."""

import math

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError

# exp2 costs half of what exp does.
_TO_BASE_TWO = math.sqrt(math.log2(math.e))

# Two float32 tiles of 1 MB stay in a core's cache. A GPU needs large ones to outweigh its launches.
_CPU_TILE, _ACCELERATOR_TILE = 512, 4096
# The rows of one strip of a symmetric product.
_STRIP = 128


def gaussian_gram(x: Tensor, z: Tensor, sigma: float | Tensor = 1.0) -> Tensor:
    """exp(−|x − z|² / 2σ²), accurate also far from the origin, and differentiable in all arguments.

    Args:
        x: (a, d).
        z: (b, d).
        sigma: The bandwidth.

    Returns:
        (a, b), in the dtype of `x`.

    Examples:
        >>> gaussian_gram(torch.tensor([[1e6, 0.0]]), torch.tensor([[1e6, 0.0], [1e6, 2.0]]), 2.0)
        tensor([[1.0000, 0.6065]])
    """
    if x.shape[1] == 1:
        return ((x - z.T).square() * (-0.5 / sigma**2)).exp()
    # The expansion |x|² − 2x·z + |z|² cancels: centre first, and keep the digits of float64.
    centre = z.detach().double().mean(0)
    left = gaussian_factor(x.double() - centre, sigma, left=True)
    exponents = left @ gaussian_factor(z.double() - centre, sigma).T
    if exponents.requires_grad:  # A clamp would cost equal rows their second derivative.
        return exponents.sub_(exponents.detach().clamp_min(0)).exp2_().to(x.dtype)
    return exponents.clamp_max_(0).exp2_().to(x.dtype)


def gaussian_factor(x: Tensor, sigma: float | Tensor = 1.0, left: bool = False) -> Tensor:
    """Augment samples so that their inner products are the exponents of a Gaussian kernel.

    Compute this once for many calls of `gaussian_block`.

    Args:
        x: (n, d). Centre the samples first, because large norms cost the exponents precision.
        sigma: The bandwidth.
        left: True for the rows of a block, false for its columns.

    Returns:
        (n, d + 2), the columns [u, 1, −|u|²/2] with u = x·√(log₂e)/σ. With `left`, the last two are swapped.
    """
    u = x * (_TO_BASE_TWO / sigma)
    half = torch.linalg.vecdot(u, u).unsqueeze(1) / -2
    ends = [half, torch.ones_like(half)]
    return torch.cat([u, *(ends if left else ends[::-1])], 1)


def gaussian_block(
    left: Tensor, right: Tensor, lowest: float | None = -math.inf, out: Tensor | None = None
) -> Tensor:
    """A block of a Gaussian Gram matrix, in one matrix product and one exponential.

    Args:
        left: (a, d + 2), from `gaussian_factor` with `left=True`.
        right: (b, d + 2), from `gaussian_factor`.
        lowest: Base-2 exponents are clamped to [lowest, 0], because exponentials that underflow cost twenty
            times as much as others. None skips the clamp.
        out: (a, b), to write into.

    Returns:
        (a, b).
    """
    exponents = torch.mm(left, right.T, out=out)
    return (exponents if lowest is None else exponents.clamp_(lowest, 0)).exp2_()


def kernel_block(kernel: Kernel, x: Tensor, z: Tensor, name: str) -> Tensor:
    """Evaluate `kernel(x, z)`. A wrong shape, NaN or infinity raises a `KernwerkError` with its `name`."""
    block = kernel(x, z)
    if block.shape != (len(x), len(z)) or not math.isfinite(block.detach().sum()):
        raise KernwerkError(
            f"The kernel {name!r} gave NaN, infinity or a wrong shape. Check its formula, "
            "and the data for extreme values."
        )
    return block


def symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """(d, n) times (n, d), if the result is known to be symmetric: in strips of its upper half."""
    if not left.is_cpu or len(left) <= 2 * _STRIP:
        return left @ right
    product = left.new_empty(len(left), len(left))
    for start in range(0, len(left), _STRIP):
        strip, rest = slice(start, start + _STRIP), slice(start + _STRIP, None)
        product[strip, start:] = left[strip] @ right[:, start:]
        product[rest, strip] = product[strip, rest].T
    return product


def tile_side(device: torch.device) -> int:
    """The number of rows in a tile that suits this device."""
    return _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE


def upper_tiles(rows: int, side: int) -> list[tuple[slice, slice]]:
    """List the tiles on and above the diagonal, row by row. Their sides differ by one at most.

    Each tile is a slice of rows and one of columns, of at most `side`. The two are equal on the diagonal.

    Examples:
        >>> [(rows.start, columns.start) for rows, columns in upper_tiles(10, 5)]
        [(0, 0), (0, 5), (5, 5)]
    """
    count = math.ceil(rows / side)
    spans = [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]
    return [(own, other) for index, own in enumerate(spans) for other in spans[index:]]
