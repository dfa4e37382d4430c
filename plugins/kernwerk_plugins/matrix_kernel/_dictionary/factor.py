"""Pivoted Cholesky: a factor K ≈ FᵀF from a few rows of K, which makes it Nyström with chosen landmarks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._dictionary.terms import Term

_CANDIDATES = 64
# A pivot far below the largest residual would amplify rounding in the other rows.
_PIVOT_RANGE = 1e-4
_DIAGONAL_BLOCK = 128


class Factor(NamedTuple):
    #: (rank, l). Its columns at the pivots form an upper triangle.
    rows: Tensor
    pivots: Tensor
    #: The residual is within the tolerance everywhere.
    complete: bool


def pivoted_cholesky(
    block: Callable[[Tensor, Tensor | slice], Tensor], diagonal: Tensor, tolerance: float, most: int
) -> Factor:
    """At most `most` rows, or fewer once no residual is above `tolerance` times the mean diagonal.

    `block(i, j)` gives K[i][:, j] in float64. Each round draws candidates in proportion to their residual,
    which favours neither the outliers nor the bulk, and keeps those that add something.
    """
    from scipy.linalg.lapack import dpstrf

    generator = torch.Generator().manual_seed(0)  # On a GPU, the same seed would give other landmarks.
    rows, pivots = diagonal.new_empty(0, len(diagonal)), diagonal.new_empty(0, dtype=torch.long)
    residual, floor = diagonal.clone(), tolerance * diagonal.mean().item()
    while (largest := residual.max().item()) > floor and len(rows) < most:
        draws = torch.empty(len(residual), dtype=residual.dtype).exponential_(generator=generator)
        race = residual / draws.to(residual.device)
        drawn = race.topk(min(_CANDIDATES, len(race))).indices
        core = torch.addmm(block(drawn, drawn), rows[:, drawn].T, rows[:, drawn], alpha=-1)
        upper, order, rank, _ = dpstrf(core.cpu().numpy(), tol=max(floor / 2, _PIVOT_RANGE * largest))
        rank = min(rank, most - len(rows))
        if rank == 0:
            break
        chosen = drawn[torch.from_numpy(order[:rank] - 1).long()]
        lower = torch.from_numpy(upper[:rank, :rank].T).to(rows)
        remainder = torch.addmm(block(chosen, slice(None)), rows[:, chosen].T, rows, alpha=-1)
        new = torch.linalg.solve_triangular(lower, remainder, upper=False)
        rows, pivots = torch.cat([rows, new]), torch.cat([pivots, chosen])
        residual -= new.square().sum(0)
    return Factor(rows, pivots, residual.abs().max().item() <= floor * 10)


def factor_term(term: Term, view: Tensor, tolerance: float, most: int) -> Factor:
    if term.is_gaussian(view):
        diagonal = view.new_ones(len(view))
    else:
        diagonal = torch.cat([term.gram(part, part).diagonal() for part in view.split(_DIAGONAL_BLOCK)])
    return pivoted_cholesky(lambda i, j: term.gram(view[i], view[j]), diagonal, tolerance, most)
