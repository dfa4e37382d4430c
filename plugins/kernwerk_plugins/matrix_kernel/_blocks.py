"""The three blocks of the descent, each solved with the other two held.

- C, the coefficients: the Sylvester equation KCL + ridge·C = Y, where K and L are positive semi-definite.
- η, the kernel weights: penalties in their variational form Σ aⱼ²/ηⱼ + ω(η). Throughout, `traces` are
  tⱼ = tr(CᵀKⱼCL), and aⱼ = ηⱼ√tⱼ is the norm of component j.
- L, the output kernel: three ways to learn it, and two to fix it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from kernwerk import KernwerkError, as_tensor
from kernwerk.utils import warn
from kernwerk_plugins.linalg import conjugate_gradients, may_sync
from kernwerk_plugins.matrix_kernel._grams import AnyCombinedGram, AnyGramStack, ProjectedTargets

Operator = Callable[[Tensor], Tensor]

# Up to this size, an eigendecomposition costs no more than a few iterations.
_MAX_DIRECT_RANK = 128
# The preconditioner's rank doubles from the first to the second, which bounds its memory.
_FIRST_RANK, _MAX_RANK = 64, 2048
# A safeguard against conjugate gradients that stall.
_MAX_CG_STEPS = 1000

# The outer iteration continues from wherever the projected steps stop.
_PROJECTED_STEPS = 300

# Below this size a full eigendecomposition is quicker than an iteration that approximates one vector.
_MAX_EIGH_SIZE = 96
# Fixed counts, since a convergence test would be a host sync. The top eigenvalue converges first in Lanczos.
_LANCZOS_STEPS = 24
# The power 2²⁴ separates eigenvalues down to about float32's precision.
_SQUARINGS = 24
# Each step grows a small eigenvalue by 1.5, and 1.5⁻⁵⁰ is about 1e-9.
_SIGN_STEPS = 50


# The block C.


class RidgeStep:
    """Solves for C. The preconditioner is reused, because K changes little between outer iterations."""

    def __init__(self, stack: AnyGramStack, targets: ProjectedTargets, method: str) -> None:
        self._stack, self._targets, self._method = stack, targets, method
        self._spectrum: Spectrum | None = None
        self._built_for: Tensor | None = None
        self._rank = _FIRST_RANK
        #: The method of the last solve.
        self.used = method

    @property
    def max_entries(self) -> int:
        """How large the preconditioner may grow."""
        rows, outputs = self._targets.values.shape
        return rows * max_eigenvectors(self._method, rows, outputs)

    def solve(
        self,
        gram: AnyCombinedGram,
        weights: Tensor,
        output_kernel: Tensor,
        ridge: float,
        start: Tensor,
        accuracy: float,
    ) -> Tensor:
        """Solve KCL + ridge·C = Y, to a residual of at most `accuracy` times |ridge·C|."""
        y, project = self._targets.values, self._targets.project
        limit = 10 * torch.finfo(y.dtype).eps * y.norm()

        def iterate(start: Tensor, steps: int, spectrum: Spectrum | None) -> tuple[Tensor, bool]:
            inverse: Operator = spectrum.inverse(output_kernel, ridge) if spectrum else lambda r: r
            return conjugate_gradients(
                lambda c: project(gram @ c @ output_kernel).add_(c, alpha=ridge),
                y,
                start,
                lambda c, residual: bool(residual.norm() <= accuracy * ridge * c.norm() + limit),
                steps,
                lambda residual: project(inverse(residual)),
            )

        is_small = gram.rank_bound <= max(_MAX_DIRECT_RANK, 2 * y.shape[1])
        self.used = self._method if self._method != "auto" else "eigen" if is_small else "preconditioned_cg"
        if self.used == "cg":
            return iterate(start, _MAX_CG_STEPS, None)[0]
        if self.used == "eigen":
            spectrum = self._whole_spectrum(gram)
            if self._targets.observed is None:
                return project(spectrum.inverse(output_kernel, ridge)(y))
            return iterate(start, _MAX_CG_STEPS, spectrum)[0]  # A mask breaks the Kronecker form.
        # Iterate for about as long as a new preconditioner would take; if that is not enough, build one.
        fresh = False
        while True:
            at_limit = fresh and self._rank >= min(_MAX_RANK, gram.rank_bound / 3)
            steps = _MAX_CG_STEPS if at_limit else 8 + 2 * self._rank // max(y.shape[1], 16)
            start, converged = iterate(start, steps, self._spectrum)
            if converged or at_limit:
                return start
            if fresh:
                self._rank *= 2
            self._build(gram, weights)
            fresh = True

    def _build(self, gram: AnyCombinedGram, weights: Tensor) -> None:
        self._built_for = weights
        if self._rank >= gram.rank_bound / 3:
            self._spectrum = self._whole_spectrum(gram)
        else:
            centre = self._centre
            self._spectrum = Spectrum.from_sketch(
                lambda v: centre(gram @ centre(v)), self._targets.values, self._rank
            )

    def _whole_spectrum(self, gram: AnyCombinedGram) -> Spectrum:
        if gram.rank_bound < len(self._targets.values):
            return Spectrum.from_factor(self._centre(gram.factor.T).T)
        return Spectrum.from_matrix(self._centre(self._centre(gram.matrix()).T))

    def _centre(self, v: Tensor) -> Tensor:
        return v - v.mean(0) if self._targets.intercept else v

    def state(self) -> dict[str, Any]:
        return {"built_for": self._built_for, "rank": self._rank}

    def restore(self, state: dict[str, Any]) -> None:
        self._rank = state["rank"]
        if state["built_for"] is not None:
            self._build(self._stack.combine(state["built_for"]), state["built_for"])


@dataclass(frozen=True)
class Spectrum:
    """Eigenpairs of K, or its leading ones. On the rest of the space K counts as `floor` times I."""

    values: Tensor
    vectors: Tensor
    floor: float = 0.0

    @classmethod
    def from_matrix(cls, gram: Tensor) -> Spectrum:
        values, vectors = torch.linalg.eigh(gram)
        return cls(values.clamp_min(0), vectors)

    @classmethod
    def from_factor(cls, factor: Tensor) -> Spectrum:
        """Of factorᵀ·factor, from the small matrix. That squares the condition number, hence float64."""
        wide = factor.double()
        values, vectors = significant_eigenpairs(wide @ wide.T)
        return cls(values.to(factor.dtype), (wide.T @ (vectors / values.sqrt())).to(factor.dtype))

    @classmethod
    def from_sketch(cls, operator: Operator, like: Tensor, rank: int) -> Spectrum:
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


def max_eigenvectors(method: str, rows: int, outputs: int) -> int:
    """How many eigenvectors of K the step may come to hold."""
    if method == "cg":
        return 0
    return rows if method == "eigen" or rows <= max(3 * _MAX_RANK, 2 * outputs) else _MAX_RANK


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


def _check_equation(terms: Sequence[tuple[Tensor, Tensor]], targets: Tensor, ridge: float) -> None:
    if targets.ndim != 2 or not targets.isfinite().all() or not 0 < ridge < math.inf:
        raise KernwerkError("The targets must be a finite (rows, outputs) tensor, and ridge positive.")
    for pair in terms:
        for name, matrix, size in zip("KL", pair, targets.shape, strict=True):
            if isinstance(matrix, Tensor) and (matrix.shape != (size, size) or not matrix.sum().isfinite()):
                raise KernwerkError(f"{name} must be finite and {size}×{size}; it is {tuple(matrix.shape)}.")


# The block η.


@dataclass(frozen=True)
class Lp:
    """(Σ aⱼᵖ)^(2/p), for which ω confines η to the unit ball of the norm q = p/(2−p)."""

    p: float

    def feasible(self, weights: Tensor) -> Tensor:
        if self.p == 2:
            return (weights > 0).to(weights.dtype)
        weights = weights / weights.max().clamp_min(torch.finfo(weights.dtype).tiny)
        return weights / weights.norm(self.p / (2 - self.p)).clamp_min(1)

    def optimal_weights(self, norms: Tensor) -> Tensor:
        return self.feasible(norms ** (2 - self.p) * (norms > 0))

    def omega(self, weights: Tensor) -> float:
        return 0.0

    def conjugate(self, traces: Tensor) -> float:
        """The convex conjugate: the maximum of η·t − ω(η)."""
        largest = traces.max().clamp_min(torch.finfo(traces.dtype).tiny)
        dual = math.inf if self.p == 1 else self.p / (2 * self.p - 2)
        return (largest * (traces / largest).norm(dual)).item()

    def threshold(self, weights: Tensor, traces: Tensor) -> float:
        """The trace below which a kernel is best left out."""
        return (weights @ traces).item() if self.p == 1 else 0.0


@dataclass(frozen=True)
class ElasticNet:
    """Σ 2(1−μ)aⱼ + μaⱼ², for which ω(η) = Σ (1−μ)²ηⱼ/(1−μηⱼ)."""

    mu: float

    def feasible(self, weights: Tensor) -> Tensor:
        return weights.clamp_max((1 - 1e-6) / self.mu) if self.mu else weights

    def optimal_weights(self, norms: Tensor) -> Tensor:
        return self.feasible(norms / (1 - self.mu + self.mu * norms))

    def omega(self, weights: Tensor) -> float:
        return (1 - self.mu) ** 2 * (weights / (1 - self.mu * weights)).sum().item()

    def conjugate(self, traces: Tensor) -> float:
        excess = (traces.sqrt() - (1 - self.mu)).clamp_min(0).square().sum().item()
        if self.mu:
            return excess / self.mu
        return math.inf if excess else 0.0

    def threshold(self, weights: Tensor, traces: Tensor) -> float:
        return (1 - self.mu) ** 2


Penalty = Lp | ElasticNet


def make_penalty(p: float, mu: float | None) -> Penalty:
    if mu is None:
        return Lp(p)
    return Lp(2) if mu == 1 else ElasticNet(mu)


def uniform_weights(penalty: Penalty, usable: Tensor) -> Tensor:
    return penalty.feasible(usable / usable.sum().clamp_min(1))


# The block L.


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
    def from_products(cls, a: Tensor, b: Tensor, targets: ProjectedTargets, lam: float) -> Quadratic:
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


# Eigenvectors for inner loops. On a GPU they come from matrix products, because `eigh` is a host sync.


def inner(a: Tensor, b: Tensor) -> Tensor:
    return a.flatten() @ b.flatten()


def symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.T) / 2


def significant_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenpairs whose values are above rounding error, in ascending order."""
    values, vectors = torch.linalg.eigh(matrix)
    keep = values > 10 * torch.finfo(matrix.dtype).eps * values[-1:].clamp_min(0)
    return values[keep], vectors[:, keep]


def matrix_function(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix.double())
    return symmetric(vectors * function(values) @ vectors.T).to(matrix.dtype)


def positive_part(matrix: Tensor) -> Tensor:
    """Set the negative eigenvalues to 0; on a GPU, to within 1e-9 of the norm."""
    if matrix.is_cpu:
        return matrix_function(matrix, torch.relu)
    sign = _unit(matrix.double())
    for _ in range(_SIGN_STEPS):  # Newton and Schulz's iteration takes each eigenvalue to ±1.
        sign = torch.addmm(sign, sign @ sign.T, sign, beta=1.5, alpha=-0.5)
    return symmetric(matrix + matrix @ sign.to(matrix.dtype)) / 2


def top_eigenpair(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The largest eigenvalue of a symmetric matrix and its vector; by Lanczos if the matrix is large."""
    if len(matrix) <= _MAX_EIGH_SIZE:
        return _top_of_small(matrix)
    basis = _random_rows(len(matrix), matrix.device).to(matrix.dtype, copy=True)
    basis[0] /= basis[0].norm()
    for count in range(1, _LANCZOS_STEPS):
        known, vector = basis[:count], matrix @ basis[count - 1]
        # A trace of the random row keeps the basis growing when the Krylov space is exhausted.
        vector = vector + (1e-6 * vector.abs().mean() + 1e-15) * basis[count]
        for _ in range(2):
            vector = vector - known.T @ (known @ vector)
        basis[count] = vector / vector.norm()
    value, vector = _top_of_small(basis @ matrix @ basis.T)
    return value, vector @ basis


@lru_cache(maxsize=4)
def _random_rows(width: int, device: torch.device) -> Tensor:
    """Cached, because a copy to a GPU is a host sync."""
    return seeded_normal(_LANCZOS_STEPS, width).to(device)


def _top_of_small(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.is_cpu:
        values, vectors = torch.linalg.eigh(matrix)
        return values[-1], vectors[:, -1]
    power = _unit(matrix.double())
    power.diagonal().add_(2)  # Now the highest eigenvalue is also the largest in size.
    for _ in range(_SQUARINGS):
        power = _unit(power @ power.T)
    vector = _unit(power.index_select(0, power.diagonal().argmax()[None])[0]).to(matrix.dtype)
    return vector @ matrix @ vector, vector


def _unit(values: Tensor) -> Tensor:
    return values / values.norm().clamp_min(torch.finfo(values.dtype).tiny)


def seeded_normal(*shape: int) -> Tensor:
    """In float32 on the CPU. One seed gives other numbers on a GPU, and under another default dtype."""
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
