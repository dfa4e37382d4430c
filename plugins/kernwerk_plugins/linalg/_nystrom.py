"""Nyström features for any kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError
from kernwerk.utils import permutation
from kernwerk_plugins.linalg._cholesky import kernel_cholesky
from kernwerk_plugins.linalg._gram import kernel_block

# Landmarks are chosen among this many samples, which bounds the cost on large data.
_CANDIDATES = 4096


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

        Returns:
            The feature map.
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

        Returns:
            The feature map.

        Raises:
            KernwerkError: If the kernel is not positive semi-definite on `x`.
        """
        factor = kernel_cholesky(kernel, x, tolerance, rank, name)
        if not factor.complete and len(factor.rows) < rank:
            raise KernwerkError(f"The kernel {name!r} is not positive semi-definite. Check its formula.")
        gram = partial(kernel_block, kernel, name=name)
        return cls(gram, x[factor.pivots], _inverse(factor.rows[:, factor.pivots]))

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
