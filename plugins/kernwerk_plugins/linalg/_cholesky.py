"""Pivoted Cholesky: a factor K ≈ FᵀF from a few rows of K."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel
from kernwerk_plugins.linalg._gram import kernel_block

# Pivots are drawn in blocks, so that the work is matrix products.
_PIVOTS_PER_ROUND = 64
# A pivot far below the largest residual would amplify rounding in the other rows.
_PIVOT_RANGE = 1e-4
# A kernel gives only whole blocks, so its diagonal costs this many entries per row.
_DIAGONAL_BLOCK = 128


class CholeskyFactor(NamedTuple):
    """A low-rank factor, K ≈ rowsᵀ·rows.

    Attributes:
        rows: (rank, n). Its columns at the pivots form an upper triangle.
        pivots: (rank,), the indices of the rows of K that were used.
        complete: Whether no diagonal residual is above ten times the tolerance, which allows for rounding.
    """

    rows: Tensor
    pivots: Tensor
    complete: bool


def cholesky_pivots(gram: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Factor a dense matrix by LAPACK's Cholesky method with pivoting.

    Args:
        gram: (n, n), positive semi-definite, in float64.
        tolerance: Stop at the first pivot below this.

    Returns:
        The (rank,) pivots in order, and a (rank, rank) matrix whose upper triangle is their factor. Both are
            on the CPU.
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
        block: `block(i, j)` gives the rows i and columns j of K, in float64.
        diagonal: (n,), the diagonal of K.
        tolerance: Stop once no diagonal residual is above this times the mean diagonal.
        rank: The maximum rank of the factor.

    Returns:
        The factor, with at most `rank` rows.
    """
    generator = torch.Generator().manual_seed(0)
    rows, pivots = diagonal.new_empty(0, len(diagonal)), diagonal.new_empty(0, dtype=torch.long)
    residual, floor = diagonal.clone(), tolerance * diagonal.mean().item()
    while len(rows) < rank:
        largest = residual.max().item()
        if not largest > floor:
            break
        draws = torch.empty(len(residual), dtype=residual.dtype).exponential_(generator=generator)
        keys = residual / draws.to(residual.device)
        drawn = keys.topk(min(_PIVOTS_PER_ROUND, len(keys))).indices
        core = torch.addmm(block(drawn, drawn), rows[:, drawn].T, rows[:, drawn], alpha=-1)
        order, upper = cholesky_pivots(core, max(floor / 2, _PIVOT_RANGE * largest))
        count = min(len(order), rank - len(rows))
        if count == 0:
            break
        chosen = drawn[order[:count]]
        remainder = torch.addmm(block(chosen, slice(None)), rows[:, chosen].T, rows, alpha=-1)
        new = torch.linalg.solve_triangular(upper[:count, :count].T.to(rows), remainder, upper=False)
        rows, pivots = torch.cat([rows, new]), torch.cat([pivots, chosen])
        residual -= new.square().sum(0)
    return CholeskyFactor(rows, pivots, residual.abs().max().item() <= floor * 10)


def kernel_cholesky(kernel: Kernel, x: Tensor, tolerance: float, rank: int, name: str) -> CholeskyFactor:
    """Apply `pivoted_cholesky` to a kernel's Gram matrix, without forming that matrix.

    Args:
        kernel: A fitted kernel.
        x: (n, d), in float64.
        tolerance: Stop once no diagonal residual is above this times the mean diagonal.
        rank: The maximum rank of the factor.
        name: The kernel's name in error messages.

    Returns:
        The factor, with at most `rank` rows.
    """
    if kernel.gaussian_features(x[:1]) is not None:
        diagonal = x.new_ones(len(x))
    else:
        parts = x.split(_DIAGONAL_BLOCK)
        diagonal = torch.cat([kernel_block(kernel, part, part, name).diagonal() for part in parts])
    return pivoted_cholesky(lambda i, j: kernel_block(kernel, x[i], x[j], name), diagonal, tolerance, rank)
