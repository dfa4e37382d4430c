"""The block L: three ways to learn the output kernel, and two to fix it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernwerk import KernwerkError, as_tensor
from kernwerk_plugins.linalg import may_sync
from kernwerk_plugins.matrix_kernel._grams.stack import ProjectedTargets
from kernwerk_plugins.matrix_kernel._solvers.spectral import (
    matrix_function,
    positive_part,
    symmetric,
    top_eigenpair,
)
from kernwerk_plugins.matrix_kernel._solvers.sylvester import Operator, inner

# The outer iteration continues from wherever the projected steps stop.
_PROJECTED_STEPS = 300


def closed_form(moments: Tensor, tau: float) -> Tensor:
    """The L of trace τ that minimises tr(L⁻¹M): τ·M^½ / tr M^½. It cannot regain a lost direction."""
    return matrix_function(moments, lambda values: rescale_to_sum(values.clamp_min(0).sqrt(), tau))


def refit_moments(
    output_kernel: Tensor, moments: Tensor, pull: Tensor, stiffness: Tensor, tau: float
) -> Tensor:
    """The M for `closed_form`, after refitting the outputs' loadings.

    With L = AAᵀ the prediction is HAᵀ for latent functions H = KCA. For fixed H, the best A is a ridge
    regression. The closed form alone keeps the range of L, and stalls once L has low rank; this step rotates
    the range. The arguments are fields of `Iterate`. With missing targets, `stiffness` overestimates the
    curvature, which is safe.
    """
    loadings = matrix_function(output_kernel.double(), lambda values: values.clamp_min(0).sqrt())
    norms = loadings @ moments.double() @ loadings
    ridge = (norms.trace() / tau).item()
    if ridge <= 0:
        return output_kernel.double().matrix_power(2)
    inverse = matrix_function(
        loadings @ stiffness.double() @ loadings, lambda v: 1 / (v.clamp_min(0) + ridge)
    )
    loadings = loadings + (pull.double() @ loadings - ridge * loadings) @ inverse
    return loadings @ norms @ loadings.T


def rescale_to_sum(values: Tensor, total: float) -> Tensor:
    values = values + torch.finfo(values.dtype).tiny
    return values / values.sum() * total


@dataclass(frozen=True)
class Quadratic:
    """The objective in L alone, with C held: |AL − Y|²/l + λ⟨B, L⟩, where A = KC and B = CᵀKC."""

    #: The derivative at L = 0, and the second derivative as a map on symmetric matrices.
    slope: Tensor
    curvature: Operator
    #: AᵀA·2/l, which gives the curvature exactly where no target is missing, and bounds it otherwise.
    gram: Tensor

    @classmethod
    def from_products(cls, a: Tensor, b: Tensor, targets: ProjectedTargets, lam: float) -> "Quadratic":
        factor = 2 / targets.rows
        a = a - a.mean(0) if targets.intercept else a
        gram = factor * a.T @ a

        def curvature(direction: Tensor) -> Tensor:
            whole = targets.observed is None
            return symmetric(gram @ direction if whole else factor * a.T @ targets.project(a @ direction))

        return cls(symmetric(lam * b - factor * a.T @ targets.values), curvature, gram)


def hazan(
    objective: Quadratic, output_kernel: Tensor, tau: float, steps: int, tolerance: float = 0.0
) -> Tensor:
    """Frank-Wolfe steps on L ⪰ 0, tr L ≤ τ, with exact line search, until the gap is within `tolerance`."""
    gradient = objective.slope + objective.curvature(output_kernel)
    for count in range(steps):
        value, vector = top_eigenpair(-gradient)
        direction = torch.outer(vector, vector) * (value > 0) * tau - output_kernel
        gap = -inner(gradient, direction)
        if may_sync(count, gap) and gap <= tolerance:
            break
        change = objective.curvature(direction)
        step = torch.where(gap > tolerance, gap / inner(direction, change).maximum(gap), 0)
        output_kernel, gradient = output_kernel.addcmul(direction, step), gradient.addcmul(change, step)
    return output_kernel


def frobenius(objective: Quadratic, output_kernel: Tensor, weight: float) -> Tensor:
    """Dinuzzo's step: the L ⪰ 0 that minimises the objective plus weight·|L|²."""
    values, vectors = torch.linalg.eigh(objective.gram)
    divisors = (values[:, None] + values).clamp_min(0) / 2 + 2 * weight
    free = symmetric(vectors @ (vectors.T @ -objective.slope @ vectors / divisors) @ vectors.T)

    def gradient(iterate: Tensor) -> Tensor:
        return objective.slope + objective.curvature(iterate) + 2 * weight * iterate

    def value(iterate: Tensor) -> float:
        return inner(iterate, objective.slope + gradient(iterate)).item() / 2

    # That Lyapunov solution ignores the cone and the mask. Where they matter, projected steps finish.
    start = best = ahead = min(matrix_function(free, torch.relu), output_kernel, key=value)
    rounding = 1000 * torch.finfo(best.dtype).eps
    for count in range(_PROJECTED_STEPS):
        previous, best = best, positive_part(ahead - gradient(ahead) / divisors.max())
        if may_sync(count, best) and (best - ahead).norm() <= rounding * best.norm():
            break
        ahead = best + count / (count + 3) * (best - previous)
    return min(best, start, key=value)


def check_output_kernel(matrix: Any, outputs: int) -> Tensor:
    output_kernel = _check_output_matrix("output_kernel", matrix, outputs)
    values = torch.linalg.eigvalsh(output_kernel)
    if not values[0] >= -1e-6 * values[-1] or not values[-1] > 0:
        raise KernwerkError(
            f"output_kernel must be positive semi-definite and not 0, but has the eigenvalue {values[0]:.3g}."
        )
    return output_kernel


def graph_output_kernel(edges: Any, outputs: int) -> Tensor:
    """The inverse of D − G + diag(Gᵢᵢ). An output whose self-loop Gᵢᵢ is 0 gets one of weight 1.

    Without self-loops the Laplacian is singular, and its pseudo-inverse makes predictions sum to zero.
    """
    graph = _check_output_matrix("output_graph", edges, outputs)
    if (graph < 0).any():
        raise KernwerkError("output_graph has a negative weight. Use 0 for no edge.")
    loops = torch.where(graph.diagonal() > 0, graph.diagonal(), 1)
    return symmetric(torch.linalg.inv((graph.sum(1) + loops).diag() - graph))


def _check_output_matrix(name: str, given: Any, outputs: int) -> Tensor:
    wanted = f"{name} must be a symmetric {outputs}×{outputs} matrix of numbers, a row for each output."
    try:
        matrix = as_tensor(given).detach().to("cpu", torch.float64)
    except KernwerkError as error:
        raise KernwerkError(wanted) from error
    if matrix.shape != (outputs, outputs) or not (matrix - matrix.T).norm() <= 1e-6 * matrix.norm():
        raise KernwerkError(wanted)
    return symmetric(matrix)
