"""Block descent on C, η and L at one λ."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._grams.sharded import AnyGramStack
from kernwerk_plugins.matrix_kernel._grams.stack import ProjectedTargets
from kernwerk_plugins.matrix_kernel._solvers.momentum import Momentum
from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate, SolverOptions, make_iterate
from kernwerk_plugins.matrix_kernel._solvers.output_step import (
    Quadratic,
    closed_form,
    frobenius,
    hazan,
    refit_moments,
)
from kernwerk_plugins.matrix_kernel._solvers.ridge_step import RidgeStep

# Scales the weight below which a kernel is pruned. It is heuristic: pruning that raises J is undone.
_PRUNE_SCALE = 0.1
# The loosest relative residuals for C: while η and L still move, in the final solve, and when only C is
# learned, which makes the fit plain kernel ridge regression.
_STEP_ACCURACY, _FINAL_ACCURACY, _RIDGE_ACCURACY = 0.03, 1e-3, 1e-10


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
        self._stack, self._targets, self._options = stack, targets, options
        self._lam, self._tol, self._start = lam, tol, start
        self._ridge = RidgeStep(stack, targets, options.ridge_step)
        self._momentum = Momentum()
        self._guess = torch.zeros_like(targets.values)
        self.iterate: Iterate | None = None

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
        self.iterate = (
            self._solve_coefficients(*self._start)
            if self.iterate is None
            else self._next_iterate(self.iterate)
        )
        if not math.isfinite(self.iterate.objective):
            raise KernwerkError("The fit gave NaN or infinity. Standardise the data, or use a larger lam.")
        return self.iterate

    def refine(self) -> Iterate:
        """Solve for C accurately. During the descent it is only as accurate as the next step needs."""
        iterate, stack, targets = self.iterate, self._stack, self._targets
        assert iterate is not None
        gram, ridge = stack.combine(iterate.weights), self._lam * targets.rows
        several = len(stack.scales) > 1 and self._options.learn_weights
        learned = several or self._options.output_step != "fixed"
        accuracy = min(self._tol, _FINAL_ACCURACY) if learned else _RIDGE_ACCURACY
        c = self._ridge.solve(
            gram, iterate.weights, iterate.output_kernel, ridge, iterate.coefficients, accuracy
        )
        self.iterate = make_iterate(
            stack, targets, self._options, self._lam, iterate.weights, iterate.output_kernel, c, gram @ c
        )
        return self.iterate

    def _next_iterate(self, iterate: Iterate) -> Iterate:
        options = self._options
        closed = options.output_step == "closed_form"
        if (options.learn_weights or closed) and (options.accelerate or self._has_pruned_too_much(iterate)):
            weights = self._momentum.weights(iterate, options) if options.learn_weights else iterate.weights
            output_kernel = (
                self._momentum.output_kernel(iterate, options) if closed else iterate.output_kernel
            )
            proposal = self._solve_coefficients(self._prune(weights, iterate), output_kernel)
            if _is_no_worse(proposal, iterate):
                self._momentum.accept(proposal.objective < iterate.objective)
                return proposal
            self._momentum.reject()
        weights, output_kernel = self._closed_forms(iterate)
        pruned = weights if options.accelerate else self._prune(weights, iterate)
        if not options.accelerate and not torch.equal(pruned, weights):
            proposal = self._solve_coefficients(pruned, output_kernel)
            if _is_no_worse(proposal, iterate):
                return proposal
        return self._solve_coefficients(weights, output_kernel)

    def _closed_forms(self, iterate: Iterate) -> tuple[Tensor, Tensor]:
        """The best η, and then L, for the present component functions. With the next C, J cannot rise."""
        options, weights, output_kernel = self._options, iterate.weights, iterate.output_kernel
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
        if not (self._options.prune and self._options.learn_weights):
            return weights
        threshold = self._options.penalty.threshold(iterate.weights, iterate.traces)
        # The further a kernel's trace is below the threshold, the larger the weight at which it is pruned.
        shortfall = (1 - iterate.traces / threshold).clamp_min(0) if threshold else 0
        dead = weights < _PRUNE_SCALE * self._momentum.boldness * shortfall * weights.max().clamp_min(0.1)
        return torch.where(dead.any(), self._options.penalty.feasible(weights * ~dead), weights)

    def _has_pruned_too_much(self, iterate: Iterate) -> bool:
        threshold = self._options.penalty.threshold(iterate.weights, iterate.traces)
        return self._options.learn_weights and bool(
            ((iterate.weights == 0) & (iterate.traces > threshold)).any()
        )

    def _solve_coefficients(self, weights: Tensor, output_kernel: Tensor) -> Iterate:
        options, targets, last = self._options, self._targets, self.iterate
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
        return make_iterate(self._stack, targets, options, self._lam, weights, output_kernel, c, gram_c)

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

        self.iterate, self._momentum = (
            Iterate(**to_device(state["point"])),
            Momentum(**to_device(state["momentum"])),
        )
        self._ridge.restore(to_device(state["ridge"]))


def _is_no_worse(proposal: Iterate, iterate: Iterate) -> bool:
    """Compare the objectives, allowing for the error of an inexact C."""
    return proposal.objective - proposal.gaps["coefficients"] * proposal.scale <= iterate.objective
