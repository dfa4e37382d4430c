"""A candidate's fitted function, as a module."""

from typing import Literal

import torch
from torch import Tensor, nn

from kernwerk_plugins.kernels import Laplacian, Linear, Matern

Kind = Literal["linear", "laplacian", "matern"]

#: Checkpoints hold the candidates in this order.
KINDS: tuple[Kind, ...] = ("linear", "laplacian", "matern")


class Candidate(nn.Module):
    """f(x) = k(u(x), landmarks)·coefficients + intercept, where u scales each column.

    For the Matérn kernel, u first takes the inverse hyperbolic sine, which shortens long tails. Where there
    are more coefficients than landmarks, the rest multiply x itself.
    """

    #: The first three are (columns,).
    centres: Tensor
    spreads: Tensor
    scales: Tensor
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor
    #: Whether a fit must leave no training row among the landmarks.
    on_centroids = False

    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.kind = kind
        self.kernel = {"linear": Linear(), "laplacian": Laplacian(1.0), "matern": Matern(1.0)}[kind]
        for name in ("centres", "spreads", "scales", "landmarks", "coefficients", "intercept"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def is_used(self) -> bool:
        return self.coefficients.numel() > 0

    def warp(self, x: Tensor) -> Tensor:
        x = x.double()
        return ((x - self.centres) / self.spreads).asinh() if self.kind == "matern" else x

    def forward(self, x: Tensor) -> Tensor:
        return (
            self.basis(x, self.scales, self.landmarks, len(self.coefficients)) @ self.coefficients
            + self.intercept
        )

    def basis(self, x: Tensor, scales: Tensor, landmarks: Tensor, width: int) -> Tensor:
        """(rows, width): the kernel at the landmarks, and then x if there is room for it."""
        found = self.kernel(self.warp(x) * scales, landmarks)
        return found if width == len(landmarks) else torch.cat([found, x.double()], 1)
