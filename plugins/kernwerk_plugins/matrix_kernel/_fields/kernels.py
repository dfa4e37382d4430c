"""The curl-free and divergence-free kernels, which are second derivatives of a Gaussian."""

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._fields.interface import MatrixValuedKernel

# Exponentials that underflow are slow, and so are products of them. exp(−200) is as good as 0.
_MAX_SQUARED_DISTANCE = 400.0


class CurlFree(MatrixValuedKernel):
    """The matrix-valued kernel of gradient fields, (I − rrᵀ)·exp(−|r|²/2) for r = x − z.

    It is the negative Hessian of a Gaussian. `block` maps (a, d) and (b, d) to (a, b, d, d).

    Examples:
        >>> CurlFree().block(torch.zeros(1, 2), torch.tensor([[0.0, 2.0]]))[0, 0].diagonal()
        tensor([ 0.1353, -0.4060])
    """

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        gaussian, _, outer = _factors(x, z)
        return (_times_identity(gaussian, x.shape[1]) - outer).permute(2, 3, 0, 1)

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        gaussian, _, along = _product_factors(x, z, coefficients)
        return gaussian @ coefficients - along


class DivergenceFree(MatrixValuedKernel):
    """The matrix-valued kernel of flows without sources, (rrᵀ + (d − 1 − |r|²)·I)·exp(−|r|²/2) for r = x − z.

    It is a Gaussian's Hessian minus its Laplacian. `block` maps (a, d) and (b, d) to (a, b, d, d), for d ≥ 2.

    Examples:
        >>> DivergenceFree().block(torch.zeros(1, 2), torch.tensor([[0.0, 2.0]]))[0, 0].diagonal()
        tensor([-0.4060,  0.1353])
    """

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        gaussian, squares, outer = _factors(x, z)
        return (_times_identity(_diagonal_term(gaussian, squares, x), x.shape[1]) + outer).permute(2, 3, 0, 1)

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        gaussian, squares, along = _product_factors(x, z, coefficients)
        return _diagonal_term(gaussian, squares, x) @ coefficients + along


def _factors(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Gaussian, |r|², and the Gaussian times rrᵀ as (d, d, a, b): short axes are slow when last."""
    r = x.T.contiguous()[:, :, None] - z.T.contiguous()[:, None]
    squares = r.square().sum(0).clamp_max(_MAX_SQUARED_DISTANCE)
    gaussian = (squares / -2).exp()
    return gaussian, squares, (gaussian * r)[:, None] * r


def _product_factors(x: Tensor, z: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Gaussian, |r|², and the sum over z of the Gaussian times r·(r·c), all from matrix products."""
    centre = z.mean(0)  # The expansions below cancel far from the origin.
    x, z = x - centre, z - centre
    squares = torch.addmm(x.square().sum(1, keepdim=True) + z.square().sum(1), x, z.T, alpha=-2)
    squares = squares.clamp_max_(_MAX_SQUARED_DISTANCE)
    gaussian = (squares / -2).exp_()
    weights = gaussian * torch.addmm(-(z * coefficients).sum(1), x, coefficients.T)
    return gaussian, squares, x * weights.sum(1, keepdim=True) - weights @ z


def _times_identity(values: Tensor, dimensions: int) -> Tensor:
    return torch.eye(dimensions, dtype=values.dtype, device=values.device)[:, :, None, None] * values


def _diagonal_term(gaussian: Tensor, squares: Tensor, x: Tensor) -> Tensor:
    if x.shape[1] < 2:
        raise KernwerkError("The divergence-free kernel needs at least 2 columns, but has 1.")
    return gaussian * (x.shape[1] - 1 - squares)
