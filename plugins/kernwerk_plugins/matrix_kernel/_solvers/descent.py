"""Block descent on C, η and L at one λ."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._grams.sharded import AnyStack
from kernwerk_plugins.matrix_kernel._grams.stack import Targets
from kernwerk_plugins.matrix_kernel._solvers.momentum import Momentum
from kernwerk_plugins.matrix_kernel._solvers.objective import Blocks, Point, assess
from kernwerk_plugins.matrix_kernel._solvers.output_step import (
    Quadratic,
    closed_form,
    frobenius,
    hazan,
    refitted_moments,
)
from kernwerk_plugins.matrix_kernel._solvers.ridge_step import RidgeStep

_DEAD = 0.1


class Descent:
    def __init__(
        self,
        stack: AnyStack,
        targets: Targets,
        blocks: Blocks,
        lam: float,
        tol: float,
        start: tuple[Tensor, Tensor],
    ) -> None:
        self._stack, self._targets, self._blocks = stack, targets, blocks
        self._lam, self._tol, self._start = lam, tol, start
        self._ridge = RidgeStep(stack, targets, blocks.ridge_step)
        self._momentum = Momentum()
        self._guess = torch.zeros_like(targets.values)
        self.point: Point | None = None

    def inherit(self, ridge: RidgeStep, coefficients: Tensor | None) -> None:
        """Start with the preconditioner and the C of a fit to the same rows at another λ."""
        self._ridge = ridge
        if coefficients is not None:
            self._guess = coefficients.to(self._guess)

    @property
    def converged(self) -> bool:
        return self.point is not None and self.point.gap <= self._tol

    def step(self) -> Point:
        """One outer iteration: new η and L, then the C that goes with them."""
        self.point = self._solved(*self._start) if self.point is None else self._after(self.point)
        if not math.isfinite(self.point.objective):
            raise KernwerkError("The fit gave NaN or infinity. Standardise the data, or use a larger lam.")
        return self.point

    def polish(self) -> Point:
        """C was only as accurate as the next step needed. For predictions, solve for it closely."""
        point, stack, targets = self.point, self._stack, self._targets
        assert point is not None
        gram, ridge = stack.combine(point.weights), self._lam * targets.rows
        several = len(stack.scales) > 1 and self._blocks.learn_weights
        learned = several or self._blocks.output_step != "fixed"
        accuracy = min(self._tol, 1e-3) if learned else 1e-10
        c = self._ridge.solve(gram, point.weights, point.output_kernel, ridge, point.coefficients, accuracy)
        self.point = assess(
            stack, targets, self._blocks, self._lam, point.weights, point.output_kernel, c, gram @ c
        )
        return self.point

    def _after(self, point: Point) -> Point:
        blocks = self._blocks
        closed = blocks.output_step == "closed_form"
        if (blocks.learn_weights or closed) and (blocks.accelerate or self._pruned_too_much(point)):
            weights = self._momentum.weights(point, blocks) if blocks.learn_weights else point.weights
            output_kernel = self._momentum.output_kernel(point, blocks) if closed else point.output_kernel
            proposal = self._solved(self._pruned(weights, point), output_kernel)
            if _is_no_worse(proposal, point):
                self._momentum.kept(proposal.objective < point.objective)
                return proposal
            self._momentum.refused()
        weights, output_kernel = self._closed_forms(point)
        if not blocks.accelerate and not torch.equal(pruned := self._pruned(weights, point), weights):
            proposal = self._solved(pruned, output_kernel)
            if _is_no_worse(proposal, point):
                return proposal
        return self._solved(weights, output_kernel)

    def _closed_forms(self, point: Point) -> tuple[Tensor, Tensor]:
        """The best η, and then L, for the present component functions. With the next C, J cannot rise."""
        blocks, weights, output_kernel = self._blocks, point.weights, point.output_kernel
        moments = point.moments
        if blocks.learn_weights and point.traces.any():
            weights = blocks.penalty.best(point.weights * point.traces.sqrt())
        if blocks.output_step != "closed_form":
            return weights, output_kernel
        if blocks.learn_weights:
            reweighted = self._stack.combine(torch.where(weights > 0, point.weights.square() / weights, 0))
            moments = point.coefficients.T @ (reweighted @ point.coefficients)
        refitted = refitted_moments(output_kernel, moments, point.pull, point.stiffness, blocks.tau)
        return weights, closed_form(refitted, blocks.tau).to(output_kernel.dtype)

    def _pruned(self, weights: Tensor, point: Point) -> Tensor:
        if not (self._blocks.prune and self._blocks.learn_weights):
            return weights
        threshold = self._blocks.penalty.threshold(point.weights, point.traces)
        # The more clearly a kernel is unwanted, the larger the weight at which it may go.
        unwanted = (1 - point.traces / threshold).clamp_min(0) if threshold else 0
        dead = weights < _DEAD * self._momentum.boldness * unwanted * weights.max().clamp_min(0.1)
        return torch.where(dead.any(), self._blocks.penalty.feasible(weights * ~dead), weights)

    def _pruned_too_much(self, point: Point) -> bool:
        threshold = self._blocks.penalty.threshold(point.weights, point.traces)
        return self._blocks.learn_weights and bool(((point.weights == 0) & (point.traces > threshold)).any())

    def _solved(self, weights: Tensor, output_kernel: Tensor) -> Point:
        blocks, targets, last = self._blocks, self._targets, self.point
        gram = self._stack.combine(weights)
        accuracy = min(0.03, max(last.gap if last else 1, self._tol))  # As close as the gaps call for.
        start = last.coefficients if last else self._guess
        c = self._ridge.solve(gram, weights, output_kernel, self._lam * targets.rows, start, accuracy)
        gram_c = gram @ c
        if blocks.output_step in ("hazan", "frobenius"):
            quadratic = Quadratic.of(gram_c, c.T @ gram_c, targets, self._lam)
            if blocks.output_step == "hazan":
                enough = 0.1 * self._tol * last.scale if last else 0.0
                output_kernel = hazan(quadratic, output_kernel, blocks.tau, blocks.hazan_steps, enough)
            else:
                output_kernel = frobenius(quadratic, output_kernel, self._lam * blocks.rho)
        return assess(self._stack, targets, blocks, self._lam, weights, output_kernel, c, gram_c)

    def state(self) -> dict[str, Any]:
        assert self.point is not None
        return {"point": asdict(self.point), "momentum": asdict(self._momentum), "ridge": self._ridge.state()}

    def restore(self, state: dict[str, Any]) -> None:
        def placed(part: dict[str, Any]) -> dict[str, Any]:
            device = self._targets.values.device
            return {key: v.to(device) if isinstance(v, Tensor) else v for key, v in part.items()}

        self.point, self._momentum = Point(**placed(state["point"])), Momentum(**placed(state["momentum"]))
        self._ridge.restore(placed(state["ridge"]))


def _is_no_worse(proposal: Point, point: Point) -> bool:
    """As far as an inexact C lets one tell."""
    return proposal.objective - proposal.gaps["coefficients"] * proposal.scale <= point.objective
