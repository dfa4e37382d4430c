"""Low-rank factors of a kernel: pivoted Cholesky, and Nyström features on its pivots."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError
from kernwerk.utils import permutation
from kernwerk_plugins.linalg._gram import kernel_block

# Pivots are drawn in blocks, so that the work is matrix products.
_PIVOTS_PER_ROUND = 64
# A pivot far below the largest residual would amplify rounding in the other rows.
_PIVOT_RANGE = 1e-4
# A kernel gives only whole blocks, so its diagonal costs this many entries per row.
_DIAGONAL_BLOCK = 128

# Landmarks are chosen among this many samples, which bounds the cost on large data.
_CANDIDATES = 4096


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

    def projection(self) -> Tensor:
        """The (rank, rank) matrix that turns K's columns at the pivots into the transposed factor."""
        return _inverse(self.rows[:, self.pivots])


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
    """
    generator = torch.Generator().manual_seed(0)
    store = diagonal.new_empty(min(rank, len(diagonal)), len(diagonal))
    rows, pivots = store[:0], diagonal.new_empty(0, dtype=torch.long)
    residual, floor = diagonal.clone(), tolerance * diagonal.mean().item()
    while len(rows) < len(store):
        largest = residual.max().item()
        if not largest > floor:
            break
        draws = torch.empty(len(residual), dtype=residual.dtype).exponential_(generator=generator)
        keys = residual / draws.to(residual.device)
        drawn = keys.topk(min(_PIVOTS_PER_ROUND, len(keys))).indices
        core = torch.addmm(block(drawn, drawn), rows[:, drawn].T, rows[:, drawn], alpha=-1)
        order, upper = cholesky_pivots(core, max(floor / 2, _PIVOT_RANGE * largest))
        count = min(len(order), len(store) - len(rows))
        if count == 0:
            break
        chosen = drawn[order[:count]]
        remainder = torch.addmm(block(chosen, slice(None)), rows[:, chosen].T, rows, alpha=-1)
        new = torch.linalg.solve_triangular(upper[:count, :count].T.to(rows), remainder, upper=False)
        store[len(rows) : len(rows) + count] = new
        rows, pivots = store[: len(rows) + count], torch.cat([pivots, chosen])
        residual -= new.square().sum(0)
    rows = rows if len(rows) == len(store) else rows.clone()
    return CholeskyFactor(rows, pivots, residual.abs().max().item() <= floor * 10)


def kernel_cholesky(kernel: Kernel, x: Tensor, tolerance: float, rank: int, name: str) -> CholeskyFactor:
    """Apply `pivoted_cholesky` to a kernel's Gram matrix, without forming that matrix.

    Args:
        kernel: A fitted kernel.
        x: (n, d), in float64.
        tolerance: Stop once no diagonal residual is above this times the mean diagonal.
        rank: The maximum rank of the factor.
        name: The kernel's name in error messages.
    """
    if kernel.gaussian_features(x[:1]) is not None:
        diagonal = x.new_ones(len(x))
    else:
        parts = x.split(_DIAGONAL_BLOCK)
        diagonal = torch.cat([kernel_block(kernel, part, part, name).diagonal() for part in parts])
    return pivoted_cholesky(lambda i, j: kernel_block(kernel, x[i], x[j], name), diagonal, tolerance, rank)


@dataclass(frozen=True)
class NystromFeatures:
    """The map x ↦ k(x, landmarks)·projection, whose inner products approximate the kernel.

    Call it with (rows, d) for (rows, rank) features. Work in float64: the landmarks' Gram matrix is nearly
    singular wherever the approximation is good.

    Attributes:
        gram: The kernel, from (a, d) and (b, d) to (a, b).
        landmarks: (rank, d).
        projection: (rank, rank), the inverse of the upper Cholesky factor of the landmarks' Gram matrix.
    """

    gram: Callable[[Tensor, Tensor], Tensor]
    landmarks: Tensor
    projection: Tensor

    @classmethod
    def of_landmarks(cls, gram: Callable[[Tensor, Tensor], Tensor], landmarks: Tensor) -> Self:
        """Build the features on given landmarks, differentiably in the kernel's parameters.

        Args:
            gram: The kernel, from (a, d) and (b, d) to (a, b).
            landmarks: (rank, d), with a positive definite Gram matrix.
        """
        if not len(landmarks):
            return cls(gram, landmarks, landmarks.new_empty(0, 0))
        return cls(gram, landmarks, _inverse(torch.linalg.cholesky(gram(landmarks, landmarks), upper=True)))

    @staticmethod
    def candidates(x: Tensor) -> Tensor:
        """Draw up to 4,096 rows among which landmarks are chosen, identically on every device."""
        return x[permutation(len(x))[:_CANDIDATES]]

    @classmethod
    def by_pivoting(cls, kernel: Kernel, x: Tensor, rank: int, name: str, tolerance: float = 1e-5) -> Self:
        """Build the features on the landmarks that `pivoted_cholesky` chooses.

        Args:
            kernel: A fitted kernel.
            x: (n, d), the result of `candidates`, in float64.
            rank: The maximum number of features.
            name: The kernel's name in error messages.
            tolerance: Stop early once no diagonal residual is above this times the mean diagonal.

        Raises:
            KernwerkError: If the kernel is not positive semi-definite on `x`.
        """
        factor = kernel_cholesky(kernel, x, tolerance, rank, name)
        if not factor.complete and len(factor.rows) < rank:
            raise KernwerkError(f"The kernel {name!r} is not positive semi-definite. Check its formula.")
        gram = partial(kernel_block, kernel, name=name)
        return cls(gram, x[factor.pivots], factor.projection())

    def __call__(self, x: Tensor) -> Tensor:
        if self.projection.numel() == 0:
            return x[:, :0]
        return self.gram(x, self.landmarks) @ self.projection

    def truncated(self, rank: int) -> Self:
        """A new feature map with only the first `rank` landmarks."""
        return replace(
            self, landmarks=self.landmarks[:rank], projection=self.projection[:rank, :rank].clone()
        )


def _inverse(upper: Tensor) -> Tensor:
    identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)
