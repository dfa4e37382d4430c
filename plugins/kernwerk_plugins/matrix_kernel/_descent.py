"""Block descent on J = |KCL − Y|²/l + λ·tr(CᵀKCL) + λ·ω(η) at one λ, with its duality gaps and momentum."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._blocks import (
    Penalty,
    Quadratic,
    RidgeStep,
    closed_form,
    frobenius,
    hazan,
    inner,
    matrix_function,
    refit_moments,
    rescale_to_sum,
    symmetric,
    top_eigenpair,
)
from kernwerk_plugins.matrix_kernel._grams import AnyGramStack, ProjectedTargets

# Scales the weight below which a kernel is pruned. It is heuristic: pruning that raises J is undone.
_PRUNE_SCALE = 0.1
# The loosest relative residuals for C: while η and L still move, in the final solve, and when only C is
# learned, which makes the fit plain kernel ridge regression.
_STEP_ACCURACY, _FINAL_ACCURACY, _RIDGE_ACCURACY = 0.03, 1e-3, 1e-10

# Heuristic step-size control: the cap, the growth after an accepted proposal, and the cuts after a rejection
# that ends a long or a short streak.
_MAX_STEP_SIZE, _GROWTH, _MILD_CUT, _SHARP_CUT = 0.05, 1.2, 0.8, 0.3
# Keeps momentum from changing a weight by more than a factor of e² in one step.
_MAX_LOG_STEP = 2.0
# Keeps log L finite. It is just above float64's rounding error.
_MIN_EIGENVALUE = 1e-14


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
    #: For `refit_moments`: the negative gradient RᵀKC at the residual R, and the curvature (KC)ᵀKC, over λl.
    pull: Tensor
    stiffness: Tensor
    objective: float
    #: How much J could still fall in each block, as a share of `scale`.
    gaps: dict[str, float]
    scale: float

    @property
    def gap(self) -> float:
        return max(self.gaps.values())


class Descent:
    """Block descent on C, η and L at one λ."""

    def __init__(
        self,
        stack: AnyGramStack,
        targets: ProjectedTargets,
        options: SolverOptions,
        lam: float,
        tol: float,
        start: tuple[Tensor, Tensor],
    ) -> None:
        self._stack, self._targets, self.options = stack, targets, options
        self._lam, self._tol, self._start = lam, tol, start
        self._ridge = RidgeStep(stack, targets, options.ridge_step)
        self._momentum = Momentum()
        self._guess = torch.zeros_like(targets.values)
        self.iterate: Iterate | None = None

    @property
    def ridge_step(self) -> str:
        return self._ridge.used

    def warm_start(self, ridge: RidgeStep, coefficients: Tensor | None) -> None:
        """Start with the preconditioner and the C of a fit to the same rows at another λ."""
        self._ridge = ridge
        if coefficients is not None:
            self._guess = coefficients.to(self._guess)

    @property
    def converged(self) -> bool:
        return self.iterate is not None and self.iterate.gap <= self._tol

    def step(self) -> Iterate:
        """One outer iteration: new η and L, then the C that goes with them."""
        last = self.iterate
        self.iterate = self._solve_coefficients(*self._start) if last is None else self._next_iterate(last)
        if not math.isfinite(self.iterate.objective):
            raise KernwerkError("The fit gave NaN or infinity. Standardise the data, or use a larger lam.")
        return self.iterate

    def refine(self) -> Iterate:
        """Solve for C accurately. During the descent it is only as accurate as the next step needs."""
        assert self.iterate is not None
        weights, output_kernel = self.iterate.weights, self.iterate.output_kernel
        gram, ridge = self._stack.combine(weights), self._lam * self._targets.rows
        learns_weights = len(self._stack.scales) > 1 and self.options.learn_weights
        is_plain_ridge = not learns_weights and self.options.output_step == "fixed"
        accuracy = _RIDGE_ACCURACY if is_plain_ridge else min(self._tol, _FINAL_ACCURACY)
        c = self._ridge.solve(gram, weights, output_kernel, ridge, self.iterate.coefficients, accuracy)
        self.iterate = self._evaluate(weights, output_kernel, c, gram @ c)
        return self.iterate

    def _next_iterate(self, iterate: Iterate) -> Iterate:
        """Try momentum and pruning first. If J would rise, take the plain step, under which it cannot."""
        options, momentum = self.options, self._momentum
        closed = options.output_step == "closed_form"
        if (options.learn_weights or closed) and (options.accelerate or self._has_pruned_too_much(iterate)):
            weights = momentum.weights(iterate, options) if options.learn_weights else iterate.weights
            output_kernel = momentum.output_kernel(iterate, options) if closed else iterate.output_kernel
            proposal = self._solve_coefficients(self._prune(weights, iterate), output_kernel)
            if _is_no_worse(proposal, iterate):
                momentum.accept(proposal.objective < iterate.objective)
                return proposal
            momentum.reject()
        # The plain step: the weights and the output kernel, and then the coefficients.
        weights, output_kernel = self._update_weights_and_output_kernel(iterate)
        pruned = weights if options.accelerate else self._prune(weights, iterate)
        if not options.accelerate and not torch.equal(pruned, weights):
            proposal = self._solve_coefficients(pruned, output_kernel)
            if _is_no_worse(proposal, iterate):
                return proposal
        return self._solve_coefficients(weights, output_kernel)

    def _update_weights_and_output_kernel(self, iterate: Iterate) -> tuple[Tensor, Tensor]:
        """The best η, and then L, for the present component functions. With the next C, J cannot rise."""
        options, weights, output_kernel = self.options, iterate.weights, iterate.output_kernel
        moments = iterate.moments
        if options.learn_weights and iterate.traces.any():
            weights = options.penalty.optimal_weights(iterate.weights * iterate.traces.sqrt())
        if options.output_step != "closed_form":
            return weights, output_kernel
        if options.learn_weights:
            reweighted = self._stack.combine(torch.where(weights > 0, iterate.weights.square() / weights, 0))
            moments = iterate.coefficients.T @ (reweighted @ iterate.coefficients)
        refitted = refit_moments(output_kernel, moments, iterate.pull, iterate.stiffness, options.tau)
        return weights, closed_form(refitted, options.tau).to(output_kernel.dtype)

    def _prune(self, weights: Tensor, iterate: Iterate) -> Tensor:
        if not (self.options.prune and self.options.learn_weights):
            return weights
        threshold = self.options.penalty.threshold(iterate.weights, iterate.traces)
        # The further a kernel's trace is below the threshold, the larger the weight at which it is pruned.
        shortfall = (1 - iterate.traces / threshold).clamp_min(0) if threshold else 0
        dead = weights < _PRUNE_SCALE * self._momentum.boldness * shortfall * weights.max().clamp_min(0.1)
        return torch.where(dead.any(), self.options.penalty.feasible(weights * ~dead), weights)

    def _has_pruned_too_much(self, iterate: Iterate) -> bool:
        threshold = self.options.penalty.threshold(iterate.weights, iterate.traces)
        is_missed = (iterate.weights == 0) & (iterate.traces > threshold)
        return self.options.learn_weights and bool(is_missed.any())

    def _solve_coefficients(self, weights: Tensor, output_kernel: Tensor) -> Iterate:
        options, targets, last = self.options, self._targets, self.iterate
        gram = self._stack.combine(weights)
        accuracy = min(_STEP_ACCURACY, max(last.gap if last else 1, self._tol))
        start = last.coefficients if last else self._guess
        c = self._ridge.solve(gram, weights, output_kernel, self._lam * targets.rows, start, accuracy)
        gram_c = gram @ c
        if options.output_step in ("hazan", "frobenius"):
            quadratic = Quadratic.from_products(gram_c, c.T @ gram_c, targets, self._lam)
            if options.output_step == "hazan":
                tolerance = 0.1 * self._tol * last.scale if last else 0.0
                output_kernel = hazan(quadratic, output_kernel, options.tau, options.hazan_steps, tolerance)
            else:
                output_kernel = frobenius(quadratic, output_kernel, self._lam * options.rho)
        return self._evaluate(weights, output_kernel, c, gram_c)

    def _evaluate(self, weights: Tensor, output_kernel: Tensor, c: Tensor, gram_c: Tensor) -> Iterate:
        """J and its gaps. They are valid at any C, because for every C and s, with t = tr(CᵀKCL),

        min over C of J ≥ λ·(2s⟨Y, C⟩ − s²λl|C|² − s²t + ω),

        and the right side is linear in η and in L, so that its minimum over either is known.
        """
        options, penalty, targets, lam = self.options, self.options.penalty, self._targets, self._lam
        ridge = lam * targets.rows
        misfit = targets.values - targets.project(gram_c @ output_kernel)
        moments, traces = symmetric(c.T @ gram_c), self._stack.traces(c, output_kernel)
        excess = misfit - ridge * c
        pairs = (misfit, misfit), (targets.values, c), (c, c), (moments, output_kernel), (excess, excess)
        products = torch.stack([inner(a.double(), b.double()) for a, b in pairs])
        error, y_dot_c, size, norm, residual = products.tolist()
        omega = penalty.omega(weights) if options.learn_weights else 0.0
        is_penalised = options.output_step == "frobenius"
        output_penalty = options.rho * output_kernel.square().sum().item() if is_penalised else 0.0
        primal = error / ridge + norm + omega + output_penalty

        def gap(s: float, most: float) -> float:
            return lam * (primal - (2 * s * y_dot_c - s * s * ridge * size - most))

        gaps = {"coefficients": residual / targets.rows}
        if options.learn_weights:
            # Shrinking C until no trace is above the threshold gives the lasso's dual a finite value.
            shrunk = math.sqrt(penalty.threshold(weights, traces) / (traces.max().item() or 1)) * (1 - 1e-7)
            choices = {1.0, min(shrunk, 1.0)}
            gaps["weights"] = min(gap(s, penalty.conjugate(s * s * traces) - output_penalty) for s in choices)
        if is_penalised:
            gaps["output_kernel"] = gap(1, moments.square().sum().item() / (4 * options.rho) - omega)
        elif options.output_step != "fixed":
            gaps["output_kernel"] = gap(1, options.tau * top_eigenpair(moments)[0].item() - omega)
        objective = lam * primal + targets.unexplained / targets.rows
        # With many rows J is nearly all noise, and a small share of it says little about η and L.
        scale = min(objective, max(10 * lam * (norm + omega + output_penalty), 1e-3 * objective)) or 1.0
        gaps = {name: max(value, 0.0) / scale for name, value in gaps.items()}
        fitted = gram_c - gram_c.mean(0) if targets.intercept else gram_c
        pull, stiffness = misfit.T @ fitted / ridge, fitted.T @ fitted / ridge
        return Iterate(weights, output_kernel, c, moments, traces, pull, stiffness, objective, gaps, scale)

    def state(self) -> dict[str, Any]:
        assert self.iterate is not None
        return {
            "point": asdict(self.iterate),
            "momentum": asdict(self._momentum),
            "ridge": self._ridge.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        def to_device(part: dict[str, Any]) -> dict[str, Any]:
            device = self._targets.values.device
            return {key: v.to(device) if isinstance(v, Tensor) else v for key, v in part.items()}

        self.iterate = Iterate(**to_device(state["point"]))
        self._momentum = Momentum(**to_device(state["momentum"]))
        self._ridge.restore(to_device(state["ridge"]))


def _is_no_worse(proposal: Iterate, iterate: Iterate) -> bool:
    """Compare the objectives, allowing for the error of an inexact C."""
    return proposal.objective - proposal.gaps["coefficients"] * proposal.scale <= iterate.objective


@dataclass
class Momentum:
    """Accelerated proposals for η and L. The descent accepts one only if J does not rise.

    The closed forms are gradient steps in log η and log L, so Nesterov's momentum applies there. They are
    multiplicative and cannot revive a zero weight or direction, so the proposal does that too. The field
    names are checkpoint keys.
    """

    #: The number of consecutive accepted proposals.
    streak: int = 0
    #: The step size: the share that a revived kernel or direction gets, per unit of optimality violation.
    boldness: float = _MAX_STEP_SIZE
    log_weights: Tensor | None = None
    log_output_kernel: Tensor | None = None

    def accept(self, gained: bool) -> None:
        self.streak = self.streak + 1 if gained else self.streak // 2
        self.boldness = min(_GROWTH * self.boldness, _MAX_STEP_SIZE)

    def reject(self) -> None:
        self.boldness *= _MILD_CUT if self.streak > 2 else _SHARP_CUT
        self.streak, self.log_weights, self.log_output_kernel = 0, None, None

    def weights(self, iterate: Iterate, options: SolverOptions) -> Tensor:
        weights = options.penalty.optimal_weights(iterate.weights * iterate.traces.sqrt())
        logs = weights.log()
        if options.accelerate and self.log_weights is not None:
            velocity = (logs - self.log_weights).nan_to_num(0, 0, 0).clamp(-_MAX_LOG_STEP, _MAX_LOG_STEP)
            weights = weights * (self._beta * velocity).exp()
        threshold = options.penalty.threshold(iterate.weights, iterate.traces)
        if threshold > 0:
            violation = (iterate.traces / threshold - 1).clamp(0, 1)
            total = self.boldness * weights.sum().clamp_min(0.1)
            floor = total * violation / violation.count_nonzero().clamp_min(1)
            logs = torch.where(weights < floor, floor.log(), logs)
            weights = torch.maximum(weights, floor)
        self.log_weights = logs
        return options.penalty.feasible(weights)

    def output_kernel(self, iterate: Iterate, options: SolverOptions) -> Tensor:
        tau, current, moments = options.tau, iterate.output_kernel.double(), iterate.moments.double()
        squared = refit_moments(current, moments, iterate.pull, iterate.stiffness, tau)
        logs = matrix_function(
            squared, lambda v: rescale_to_sum(v.clamp_min(0), 1).clamp_min(_MIN_EIGENVALUE).log() / 2
        )
        extrapolated = logs
        if options.accelerate and self.log_output_kernel is not None:
            extrapolated = logs + self._beta * (logs - self.log_output_kernel)
        proposal = matrix_function(extrapolated, lambda values: tau * values.softmax(0))
        self.log_output_kernel = logs
        value, vector = top_eigenpair(moments)
        numbers = torch.stack([value, inner(moments, current), vector @ proposal @ vector])
        top, used, present = numbers.tolist()  # One host sync for all three.
        share = self.boldness * min(tau * top / (used or 1) - 1, 1)
        if present < 0.1 * share * tau:
            proposal = torch.lerp(proposal, tau * torch.outer(vector, vector), share)
        return proposal.to(iterate.output_kernel.dtype)

    @property
    def _beta(self) -> float:
        return (self.streak + 1) / (self.streak + 3)
