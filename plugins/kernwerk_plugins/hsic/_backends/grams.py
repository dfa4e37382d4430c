"""Gram matrices that are computed one tile at a time, with their backward passes.

A tile on the diagonal has zeros on that diagonal, which is kept separately: the estimators treat it
differently, and in a sum it would swamp the small entries of a narrow kernel.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.hsic._backends.gaussian import BASE_TWO, LOWEST_EXPONENT, close_gaps
from kernwerk_plugins.hsic._backends.inputs import GaussianInput, KernelInput
from kernwerk_plugins.linalg import gaussian_block, gaussian_factor

Tiles = Sequence[tuple[slice, slice]]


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

    def __init__(self, side: GaussianInput, dtype: torch.dtype, has_outlier: bool) -> None:
        self.sources, self.needs_gradient, self._sigma = side.sources, side.needs_gradient, side.sigma
        source = side.source.detach().double()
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
            own = self._rows[rows]
            self._block = rows, torch.cat([own[:, :-2], own[:, -2:].flip(1)], 1)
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

    def __init__(self, side: KernelInput, name: str) -> None:
        self._side, self._name, self.sources = side, name, side.sources
        self.largest_norm = side.sources[0].new_zeros(())
        wanted = [source.requires_grad and torch.is_grad_enabled() for source in self.sources]
        self.needs_gradient = any(wanted)
        self._x, *self._state = (
            s.detach().requires_grad_(w) for s, w in zip(self.sources, wanted, strict=True)
        )
        self._x_gradient = torch.zeros_like(self._x) if wanted[0] else None
        self.diagonal = self._x.new_empty(len(self._x))

    def tile(self, rows: slice, columns: slice) -> Tensor:
        tile = self._side.block(self._x[rows], self._x[columns], *self._state).to(torch.float64, copy=True)
        if rows != columns:
            return tile
        self.diagonal[rows] = tile.diagonal()
        return tile.fill_diagonal_(0)

    def backward_tile(self, product: Tensor, rows: slice, columns: slice) -> None:
        """Do nothing. Autograd needs the weights themselves, so `gradients` does all the work."""

    def _backward(self, weight: Tensor, rows: slice, columns: slice) -> None:
        # Slices are leaves of their own: a gradient in all of x for each tile would cost m³.
        ends = [self._x[span].detach().requires_grad_(self._x.requires_grad) for span in (rows, columns)]
        with torch.enable_grad():
            tile = self._side.block(*ends, *self._state)
        if not tile.requires_grad:
            return
        tile.backward(weight, inputs=[leaf for leaf in (*ends, *self._state) if leaf.requires_grad])
        for end, span in zip(ends, (rows, columns), strict=True):
            if self._x_gradient is not None and end.grad is not None:
                self._x_gradient[span] += end.grad

    def gradients(
        self, tiles: Tiles, other_gram: Gram, offset: Tensor, shift: Tensor, unbiased: bool
    ) -> list[Tensor | None]:
        for rows, columns in tiles if self.needs_gradient else ():
            weight = other_gram.tile(rows, columns).sub_(shift[columns]).sub_(shift[rows, None] + offset)
            if rows != columns:
                weight *= 2
            elif unbiased:
                weight.fill_diagonal_(0)
            else:
                weight.diagonal().add_(other_gram.diagonal[rows])
            self._backward(weight, rows, columns)
        gradients = [self._x_gradient, *(leaf.grad for leaf in self._state)]
        if not all(gradient is None or gradient.isfinite().all() for gradient in gradients):
            raise KernwerkError(
                f"The gradient of {type(self._side.kernel).__name__} on {self._name} is not finite. If it "
                "takes the square root of a distance, which is 0 between equal rows, use torch.cdist instead."
            )
        return gradients
