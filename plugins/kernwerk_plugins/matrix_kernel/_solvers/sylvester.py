"""Solvers for the Sylvester equation KCL + ridge·C = Y, where K and L are positive semi-definite."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk.utils import warn
from kernwerk_plugins.linalg import conjugate_gradients
from kernwerk_plugins.matrix_kernel._solvers.random import seeded_normal

Operator = Callable[[Tensor], Tensor]


def solve_sylvester_eigen(gram: Tensor, output_kernel: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Solve KCL + ridge·C = Y by the eigendecompositions of K and L.

    Args:
        gram: K, (n, n), positive semi-definite.
        output_kernel: L, (outputs, outputs), positive semi-definite.
        targets: Y, (n, outputs).
        ridge: A positive number. For the objective of `MatrixKernelRegressor` it is λ·n.

    Returns:
        C, (n, outputs).

    Raises:
        KernwerkError: If the shapes do not match, or a value is not finite.
    """
    _check_equation([(gram, output_kernel)], targets, ridge)
    return Spectrum.from_matrix(gram).inverse(output_kernel, ridge)(targets)


def solve_sylvester_cg(
    terms: Sequence[tuple[Tensor, Tensor]],
    targets: Tensor,
    ridge: float,
    start: Tensor | None = None,
    tol: float = 1e-8,
    max_iter: int = 1000,
) -> Tensor:
    """Solve Σ KᵢCLᵢ + ridge·C = Y by conjugate gradients, and warn if they do not converge.

    Args:
        terms: Positive semi-definite pairs (Kᵢ, Lᵢ), of shapes (n, n) and (outputs, outputs). A Kᵢ need only
            support `@`.
        targets: Y, (n, outputs).
        ridge: A positive number.
        start: (n, outputs), the first iterate. By default zero.
        tol: Stop when the residual's norm is at most this times |Y|.
        max_iter: The maximum number of steps.

    Returns:
        C, (n, outputs).

    Raises:
        KernwerkError: If the shapes do not match, or a value is not finite.
    """
    _check_equation(terms, targets, ridge)
    if start is not None and start.shape != targets.shape:
        raise KernwerkError(f"start has shape {tuple(start.shape)}, but must have that of the targets.")
    limit = tol * targets.norm().item()
    solution, converged = conjugate_gradients(
        lambda c: sum((gram @ c @ output_kernel for gram, output_kernel in terms), ridge * c),
        targets,
        torch.zeros_like(targets) if start is None else start,
        lambda _, residual: residual.norm().item() <= limit,
        max_iter,
    )
    if not converged:
        warn(f"Conjugate gradients did not reach tol={tol:g} in {max_iter} steps. Raise max_iter.")
    return solution


def inner(a: Tensor, b: Tensor) -> Tensor:
    return a.flatten() @ b.flatten()


@dataclass(frozen=True)
class Spectrum:
    """Eigenpairs of K, or its leading ones. On the rest of the space K counts as `floor` times I."""

    values: Tensor
    vectors: Tensor
    floor: float = 0.0

    @classmethod
    def from_matrix(cls, gram: Tensor) -> "Spectrum":
        values, vectors = torch.linalg.eigh(gram)
        return cls(values.clamp_min(0), vectors)

    @classmethod
    def from_factor(cls, factor: Tensor) -> "Spectrum":
        """Of factorᵀ·factor, from the small matrix. That squares the condition number, hence float64."""
        wide = factor.double()
        values, vectors = significant_eigenpairs(wide @ wide.T)
        return cls(values.to(factor.dtype), (wide.T @ (vectors / values.sqrt())).to(factor.dtype))

    @classmethod
    def from_sketch(cls, operator: Operator, like: Tensor, rank: int) -> "Spectrum":
        """The leading pairs of a randomised Nyström approximation. `like` has a row for each of K's."""
        probes = seeded_normal(len(like), rank).to(like)
        images = operator(probes)
        values, vectors = significant_eigenpairs(probes.T @ images)
        found = cls.from_factor((vectors / values.sqrt()).T @ images.T)
        return cls(found.values, found.vectors, found.values[0].item() if len(found.values) else 0.0)

    def inverse(self, output_kernel: Tensor, ridge: float) -> Operator:
        """The map from Y to C."""
        output_values, output_vectors = torch.linalg.eigh(output_kernel)
        output_values = output_values.clamp_min(0)
        inside = 1 / (self.values[:, None] * output_values + ridge)
        outside = 1 / (self.floor * output_values + ridge)
        spans_all = self.vectors.shape[0] == self.vectors.shape[1]
        gains = inside if spans_all else inside - outside

        def solve(right: Tensor) -> Tensor:
            turned = right @ output_vectors
            solved = ((turned.T @ self.vectors * gains.T) @ self.vectors.T).T
            return (solved if spans_all else solved.addcmul_(turned, outside)) @ output_vectors.T

        return solve


def significant_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenpairs whose values are above rounding error, in ascending order."""
    values, vectors = torch.linalg.eigh(matrix)
    keep = values > 10 * torch.finfo(matrix.dtype).eps * values[-1:].clamp_min(0)
    return values[keep], vectors[:, keep]


def _check_equation(terms: Sequence[tuple[Tensor, Tensor]], targets: Tensor, ridge: float) -> None:
    if targets.ndim != 2 or not targets.isfinite().all() or not 0 < ridge < math.inf:
        raise KernwerkError("The targets must be a finite (rows, outputs) tensor, and ridge positive.")
    for pair in terms:
        for name, matrix, size in zip("KL", pair, targets.shape, strict=True):
            if isinstance(matrix, Tensor) and (matrix.shape != (size, size) or not matrix.sum().isfinite()):
                raise KernwerkError(f"{name} must be finite and {size}×{size}; it is {tuple(matrix.shape)}.")
