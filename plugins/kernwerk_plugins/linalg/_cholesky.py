"""Pivoted Cholesky: a factor K ≈ FᵀF from a few rows of K."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel
from kernwerk_plugins.linalg._gram import kernel_block

# Pivots are taken in blocks, so that the work is matrix products.
_CANDIDATES = 64
# A pivot far below the largest residual would amplify rounding in the other rows.
_PIVOT_RANGE = 1e-4
# A kernel gives only whole blocks, so its diagonal costs this many entries a row.
_DIAGONAL_BLOCK = 128


class CholeskyFactor(NamedTuple):
    """K ≈ rowsᵀ·rows.

    Attributes:
        rows: (rank, n). Its columns at the pivots form an upper triangle.
        pivots: (rank,), the rows of K that it was made from.
        complete: Whether the residual is within the tolerance everywhere.
    """

    rows: Tensor
    pivots: Tensor
    complete: bool


def cholesky_pivots(gram: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """LAPACK's Cholesky factorisation with pivoting, of a matrix that is at hand.

    Args:
        gram: (n, n), positive semi-definite, in float64.
        tolerance: It stops at the first pivot below this.

    Returns:
        The (rank,) pivots in their order, and a (rank, rank) matrix whose upper triangle is their factor.
        Both are on the CPU.
    """
    from scipy.linalg.lapack import dpstrf

    upper, order, rank, _ = dpstrf(gram.cpu().numpy(), tol=tolerance)
    return torch.from_numpy(order[:rank] - 1).long(), torch.from_numpy(upper[:rank, :rank])


def pivoted_cholesky(
    block: Callable[[Tensor, Tensor | slice], Tensor], diagonal: Tensor, tolerance: float, rank: int
) -> CholeskyFactor:
    """Randomly pivoted Cholesky, which reads only the rows of K that it chooses.

    Each round draws candidates in proportion to their residual, which favours neither the outliers nor the
    bulk, and keeps those that add something. The draws are seeded, and the same on every device.

    Args:
        block: `block(i, j)` gives K[i][:, j] in float64.
        diagonal: (n,), that of K.
        tolerance: It stops once no residual is above this times the mean diagonal.
        rank: The most rows of the factor.
    """
    generator = torch.Generator().manual_seed(0)
    rows, pivots = diagonal.new_empty(0, len(diagonal)), diagonal.new_empty(0, dtype=torch.long)
    residual, floor = diagonal.clone(), tolerance * diagonal.mean().item()
    while (largest := residual.max().item()) > floor and len(rows) < rank:
        draws = torch.empty(len(residual), dtype=residual.dtype).exponential_(generator=generator)
        keys = residual / draws.to(residual.device)
        drawn = keys.topk(min(_CANDIDATES, len(keys))).indices
        core = torch.addmm(block(drawn, drawn), rows[:, drawn].T, rows[:, drawn], alpha=-1)
        order, upper = cholesky_pivots(core, max(floor / 2, _PIVOT_RANGE * largest))
        if (count := min(len(order), rank - len(rows))) == 0:
            break
        chosen = drawn[order[:count]]
        remainder = torch.addmm(block(chosen, slice(None)), rows[:, chosen].T, rows, alpha=-1)
        new = torch.linalg.solve_triangular(upper[:count, :count].T.to(rows), remainder, upper=False)
        rows, pivots = torch.cat([rows, new]), torch.cat([pivots, chosen])
        residual -= new.square().sum(0)
    return CholeskyFactor(rows, pivots, residual.abs().max().item() <= floor * 10)


def kernel_cholesky(kernel: Kernel, x: Tensor, tolerance: float, rank: int, name: str) -> CholeskyFactor:
    """`pivoted_cholesky` of a kernel's Gram matrix.

    Args:
        kernel: A fitted kernel.
        x: (n, d), in float64.
        tolerance: As in `pivoted_cholesky`.
        rank: The most rows of the factor.
        name: What an error calls the kernel.
    """
    if kernel.gaussian_features(x[:1]) is not None:
        diagonal = x.new_ones(len(x))
    else:
        parts = x.split(_DIAGONAL_BLOCK)
        diagonal = torch.cat([kernel_block(kernel, part, part, name).diagonal() for part in parts])
    return pivoted_cholesky(lambda i, j: kernel_block(kernel, x[i], x[j], name), diagonal, tolerance, rank)
