"""The objective J = |KCL − Y|²/l + λ·tr(CᵀKCL) + λ·ω(η), and the duality gaps of its blocks."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._grams.sharded import AnyGramStack
from kernwerk_plugins.matrix_kernel._grams.stack import ProjectedTargets
from kernwerk_plugins.matrix_kernel._solvers.spectral import symmetric, top_eigenpair
from kernwerk_plugins.matrix_kernel._solvers.sylvester import inner
from kernwerk_plugins.matrix_kernel._solvers.weights import Penalty


@dataclass(frozen=True)
class SolverOptions:
    """Which blocks are learned, and by which method."""

    penalty: Penalty
    learn_weights: bool
    output_step: Literal["fixed", "closed_form", "hazan", "frobenius"]
    tau: float
    rho: float
    ridge_step: str
    hazan_steps: int
    accelerate: bool
    prune: bool


@dataclass(frozen=True)
class Iterate:
    """η, L and C, with the objective and the gaps there. The field names are checkpoint keys."""

    weights: Tensor
    output_kernel: Tensor
    coefficients: Tensor
    #: CᵀKC, which is −1/λ of the derivative in L, and tr(CᵀKⱼCL), the same for each weight.
    moments: Tensor
    traces: Tensor
    #: For `refit_moments`: the negative gradient RᵀKC at the residual R, and the curvature (KC)ᵀKC, over
    #: λl.
    pull: Tensor
    stiffness: Tensor
    objective: float
    #: How much J could still fall in each block, as a share of `scale`.
    gaps: dict[str, float]
    scale: float

    @property
    def gap(self) -> float:
        return max(self.gaps.values())


def make_iterate(
    stack: AnyGramStack,
    targets: ProjectedTargets,
    options: SolverOptions,
    lam: float,
    weights: Tensor,
    output_kernel: Tensor,
    coefficients: Tensor,
    gram_times_coefficients: Tensor,
) -> Iterate:
    """J and its gaps. They are valid at any C, because for every C and s, with t = tr(CᵀKCL),

    min over C of J ≥ λ·(2s⟨Y, C⟩ − s²λl|C|² − s²t + ω),

    and the right side is linear in η and in L, so that its minimum over either is known.
    """
    c, ridge = coefficients, lam * targets.rows
    misfit = targets.values - targets.project(gram_times_coefficients @ output_kernel)
    moments = symmetric(c.T @ gram_times_coefficients)
    traces = stack.traces(c, output_kernel)
    pairs = (misfit, misfit), (targets.values, c), (c, c), (moments, output_kernel), (misfit - ridge * c,) * 2
    error, y_dot_c, size, norm, residual = torch.stack(
        [inner(a.double(), b.double()) for a, b in pairs]
    ).tolist()
    omega = options.penalty.omega(weights) if options.learn_weights else 0.0
    frobenius = (
        options.rho * output_kernel.square().sum().item() if options.output_step == "frobenius" else 0.0
    )
    primal = error / ridge + norm + omega + frobenius

    def gap(s: float, most: float) -> float:
        return lam * (primal - (2 * s * y_dot_c - s * s * ridge * size - most))

    gaps = {"coefficients": residual / targets.rows}
    if options.learn_weights:
        # Shrinking C until no trace is above the threshold gives the lasso's dual a finite value.
        shrunk = math.sqrt(options.penalty.threshold(weights, traces) / (traces.max().item() or 1)) * (
            1 - 1e-7
        )
        choices = {1.0, min(shrunk, 1.0)}
        gaps["weights"] = min(gap(s, options.penalty.conjugate(s * s * traces) - frobenius) for s in choices)
    if options.output_step == "frobenius":
        gaps["output_kernel"] = gap(1, moments.square().sum().item() / (4 * options.rho) - omega)
    elif options.output_step != "fixed":
        gaps["output_kernel"] = gap(1, options.tau * top_eigenpair(moments)[0].item() - omega)
    objective = lam * primal + targets.unexplained / targets.rows
    # With many rows J is nearly all noise, and a small share of it says little about η and L.
    scale = min(objective, max(10 * lam * (norm + omega + frobenius), 1e-3 * objective)) or 1.0
    gaps = {name: max(value, 0.0) / scale for name, value in gaps.items()}
    fitted = gram_times_coefficients - targets.intercept * gram_times_coefficients.mean(0)
    pull, stiffness = misfit.T @ fitted / ridge, fitted.T @ fitted / ridge
    return Iterate(weights, output_kernel, c, moments, traces, pull, stiffness, objective, gaps, scale)
