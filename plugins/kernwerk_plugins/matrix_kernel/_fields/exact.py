"""The exact route: conjugate gradients on the kernel's products, in memory linear in the rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernwerk_plugins.linalg import conjugate_gradients
from kernwerk_plugins.matrix_kernel._fields.low_rank import choose_tolerance
from kernwerk_plugins.matrix_kernel._fields.mixture import Mixture
from kernwerk_plugins.matrix_kernel._fields.samples import FieldSamples


def solve_exact(
    kernel: Mixture, data: FieldSamples, ridge: float, rank: int, tol: float, steps: int
) -> tuple[Tensor, Tensor, bool]:
    """Minimise Σ wᵢ|f(xᵢ) + b − yᵢ|² + ridge·|f|², with a preconditioner of at most this `rank`.

    With S = √W, and P the projection that removes what an intercept can fit, C = SZ for the solution Z of
    (PSKSP + ridge·I)·Z = PSY. Returns C, b, and whether the relative residual fell below `tol`.
    """
    x, roots = data.x, data.weights.sqrt()[:, None]
    unit = roots / torch.linalg.vector_norm(roots)

    def project(values: Tensor) -> Tensor:
        return values - unit * (unit.T @ values)

    def operator(values: Tensor) -> Tensor:
        return project(roots * kernel.product(x, x, roots * project(values))) + ridge * values

    factor, missed = kernel.cholesky(x, roots[:, 0], choose_tolerance(ridge, len(x)), rank)
    columns = project(factor.rows.T.reshape(len(x), -1)).view(data.y.numel(), len(factor.rows))
    del factor
    right = project(roots * data.y)
    enough = tol * torch.linalg.vector_norm(right)
    solution, converged = conjugate_gradients(
        operator,
        right,
        torch.zeros_like(right),
        lambda _, residual: bool(torch.linalg.vector_norm(residual) <= enough),
        steps,
        _preconditioner(columns, ridge + missed),
    )
    coefficients = roots * project(solution)
    intercept = data.weights @ (data.y - kernel.product(x, x, coefficients)) / data.weights.sum()
    return coefficients, intercept, converged


def _preconditioner(columns: Tensor, shift: float) -> Callable[[Tensor], Tensor]:
    """A multiple of (FFᵀ + shift·I)⁻¹. Woodbury's formula would lose its digits under a small shift."""
    identity = torch.eye(columns.shape[1], dtype=columns.dtype, device=columns.device)
    basis = torch.linalg.qr(torch.cat([columns, shift**0.5 * identity])).Q[: len(columns)]
    return lambda residual: residual - (basis @ (residual.flatten() @ basis)).view_as(residual)
