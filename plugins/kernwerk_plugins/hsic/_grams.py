"""A Gram matrix that exists one tile at a time, and the gradient that flows back through its tiles.

A tile on the diagonal comes with zeros on that diagonal, which is kept apart: the estimators treat it
differently, and in a sum it would drown the small entries of a narrow kernel.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError

# The largest squared norms of centred Gaussian features for which float32 tiles are accurate. Below
# this range every entry rounds to nearly 1; above it the exponent loses its digits to cancellation.
_FLOAT32_NORMS = (0.1, 1000.0)
# Exponentials that underflow cost twenty times more, and so do products of two tiny entries.
_LOWEST_EXPONENT = {torch.float32: -60.0, torch.float64: -500.0}
_LOG2_E = math.log2(math.e)


class Gram(Protocol):
    #: The tensors that the matrix depends on, as autograd knows them.
    sources: list[Tensor]
    needs_gradient: bool
    #: Complete once each tile on the diagonal has been made.
    diagonal: Tensor

    def tile(self, rows: slice, columns: slice, differentiable: bool) -> Tensor:
        """A block of the matrix. If it is `differentiable`, `pull` may follow."""

    def pull(self, weight: Tensor, product: Tensor, rows: slice, columns: slice) -> None:
        """Add the gradient of Σ weight∘block, its diagonal and its mirror image included.

        `product` is weight∘tile, which the caller has at hand.
        """

    def gradients(self) -> list[Tensor | None]:
        """One for each source."""


class GaussianGram:
    """exp(−|uᵢ − uⱼ|² / 2): a tile is one product of rows augmented by their norms, then one exponential.

    With W = weight∘tile, the gradient in uᵢ is Σⱼ Wᵢⱼ(uⱼ − uᵢ), so W times [u, 1] is all it takes.
    """

    def __init__(self, features: Tensor, dtype: torch.dtype, name: str) -> None:
        self.sources = [features]
        self.needs_gradient = features.requires_grad and torch.is_grad_enabled()
        features = features.detach()
        centred = features - features.mean(0)
        norms = torch.linalg.vecdot(centred, centred).unsqueeze(1)
        largest = norms.max().item()
        if not math.isfinite(largest):
            raise _not_finite(name)
        if not _FLOAT32_NORMS[0] < largest < _FLOAT32_NORMS[1]:
            dtype = torch.float64
        if largest > _FLOAT32_NORMS[1] ** 2:  # An outlier has dragged the mean away from all other rows.
            centred = features - features.median(0).values
            norms = torch.linalg.vecdot(centred, centred).unsqueeze(1)
        centred, halves = centred.to(dtype), norms.mul_(-0.5).to(dtype)
        ones = torch.ones_like(halves)
        self.diagonal = ones[:, 0]
        self._left = torch.cat([centred, ones, halves], 1)
        self._right = torch.cat([centred, halves, ones], 1).mul_(_LOG2_E)
        self._lowest = _LOWEST_EXPONENT[dtype]
        if self.needs_gradient:
            self._sums = torch.zeros_like(self._left)

    def tile(self, rows: slice, columns: slice, differentiable: bool) -> Tensor:
        tile = (self._left[rows] @ self._right[columns].T).clamp_(self._lowest, 0).exp2_()
        return tile.fill_diagonal_(0) if rows == columns else tile

    def pull(self, weight: Tensor, product: Tensor, rows: slice, columns: slice) -> None:
        product = product.to(self._left.dtype)
        self._sums[rows].addmm_(product, self._left[columns])
        if rows != columns:
            self._sums[columns].addmm_(product.T, self._left[rows])

    def gradients(self) -> list[Tensor | None]:
        if not self.needs_gradient:
            return [None]
        half = torch.addcmul(self._sums[:, :-2], self._sums[:, -2:-1], self._left[:, :-2], value=-1)
        return [half.mul_(2)]


class RecomputedGram:
    """Any kernel, through autograd on one tile at a time.

    It works in float64, because nothing is known about how the kernel's formula cancels.
    """

    def __init__(self, kernel: Kernel, x: Tensor, name: str) -> None:
        if not x.isfinite().all():
            raise _not_finite(name)
        if kernel.shift_free:
            x = x - x.detach().median(0).values
        self._kernel, self._name = kernel, name
        state = {**dict(kernel.named_parameters()), **dict(kernel.named_buffers())}
        state = {key: value.double() for key, value in state.items() if value.is_floating_point()}
        self.sources = [x, *state.values()]
        wanted = [source.requires_grad and torch.is_grad_enabled() for source in self.sources]
        self.needs_gradient = any(wanted)
        self._x, *leaves = (s.detach().requires_grad_(w) for s, w in zip(self.sources, wanted, strict=True))
        self._state = dict(zip(state, leaves, strict=True))
        self._x_gradient = torch.zeros_like(self._x) if wanted[0] else None
        self.diagonal = x.new_empty(len(x))

    def tile(self, rows: slice, columns: slice, differentiable: bool) -> Tensor:
        # Slices are leaves of their own: a gradient in all of x for each tile would cost m³.
        self._ends = [self._x[s].detach().requires_grad_(self._x.requires_grad) for s in (rows, columns)]
        with torch.set_grad_enabled(differentiable and self.needs_gradient):
            self._tile = torch.func.functional_call(self._kernel, self._state, tuple(self._ends))
        expected = tuple(len(end) for end in self._ends)
        if self._tile.shape != expected:
            raise KernwerkError(
                f"{type(self._kernel).__name__}.forward gave {tuple(self._tile.shape)}, not {expected}."
            )
        if rows != columns:
            return self._tile.detach()
        self.diagonal[rows] = self._tile.detach().diagonal()
        return self._tile.detach().clone().fill_diagonal_(0)

    def pull(self, weight: Tensor, product: Tensor, rows: slice, columns: slice) -> None:
        if not self._tile.requires_grad:
            return
        weight = weight.double() * (1 if rows == columns else 2)
        leaves = [leaf for leaf in (*self._ends, *self._state.values()) if leaf.requires_grad]
        self._tile.backward(weight, inputs=leaves)
        for end, span in zip(self._ends, (rows, columns), strict=True):
            if self._x_gradient is not None and end.grad is not None:
                self._x_gradient[span] += end.grad

    def gradients(self) -> list[Tensor | None]:
        gradients = [self._x_gradient, *(leaf.grad for leaf in self._state.values())]
        if not all(gradient is None or gradient.isfinite().all() for gradient in gradients):
            raise KernwerkError(
                f"The gradient of {type(self._kernel).__name__} on {self._name} is not finite. If it takes "
                "the square root of a distance, which is 0 between equal rows, use torch.cdist instead."
            )
        return gradients


def _not_finite(name: str) -> KernwerkError:
    return KernwerkError(f"HSIC found NaN or infinity in {name}. Remove or fill those values.")
