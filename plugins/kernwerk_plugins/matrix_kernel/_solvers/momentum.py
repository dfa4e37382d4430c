"""Accelerated proposals for η and L."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate, SolverOptions
from kernwerk_plugins.matrix_kernel._solvers.output_step import refit_moments, rescale_to_sum
from kernwerk_plugins.matrix_kernel._solvers.spectral import matrix_function, top_eigenpair
from kernwerk_plugins.matrix_kernel._solvers.sylvester import inner

# Heuristic step-size control: the cap, the growth after an accepted proposal, and the cuts after a rejection
# that ends a long or a short streak.
_MAX_STEP_SIZE, _GROWTH, _MILD_CUT, _SHARP_CUT = 0.05, 1.2, 0.8, 0.3
# Keeps momentum from changing a weight by more than a factor of e² in one step.
_MAX_LOG_STEP = 2.0
# Keeps log L finite. It is just above float64's rounding error.
_MIN_EIGENVALUE = 1e-14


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
            floor = (
                self.boldness
                * weights.sum().clamp_min(0.1)
                * violation
                / violation.count_nonzero().clamp_min(1)
            )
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
        top, used, present = torch.stack(
            [value, inner(moments, current), vector @ proposal @ vector]
        ).tolist()
        share = self.boldness * min(tau * top / (used or 1) - 1, 1)
        if present < 0.1 * share * tau:
            proposal = torch.lerp(proposal, tau * torch.outer(vector, vector), share)
        return proposal.to(iterate.output_kernel.dtype)

    @property
    def _beta(self) -> float:
        return (self.streak + 1) / (self.streak + 3)
