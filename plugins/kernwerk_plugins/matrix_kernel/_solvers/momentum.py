"""A bolder proposal for η and L than the closed forms give. The descent keeps it only if J falls.

The closed forms are gradient steps in log η and log L, so Nesterov's momentum applies there. Being
multiplicative, they cannot bring back a dead kernel or direction: the proposal does that too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._solvers.objective import Blocks, Point
from kernwerk_plugins.matrix_kernel._solvers.output_step import refitted_moments, with_sum
from kernwerk_plugins.matrix_kernel._solvers.spectral import spectral, top_eigenpair
from kernwerk_plugins.matrix_kernel._solvers.sylvester import inner

_BOLDEST = 0.05
_LARGEST_JUMP = 2.0
_SMALLEST_EIGENVALUE = 1e-14


@dataclass
class Momentum:
    #: Proposals kept in a row.
    streak: int = 0
    #: The share that a returning kernel or direction is given, for each unit by which it is wanted.
    boldness: float = _BOLDEST
    log_weights: Tensor | None = None
    log_output_kernel: Tensor | None = None

    def kept(self, gained: bool) -> None:
        self.streak = self.streak + 1 if gained else self.streak // 2
        self.boldness = min(1.2 * self.boldness, _BOLDEST)

    def refused(self) -> None:
        self.boldness *= 0.8 if self.streak > 2 else 0.3
        self.streak, self.log_weights, self.log_output_kernel = 0, None, None

    def weights(self, point: Point, blocks: Blocks) -> Tensor:
        weights = blocks.penalty.best(point.weights * point.traces.sqrt())
        logs = weights.log()
        if blocks.accelerate and self.log_weights is not None:
            velocity = (logs - self.log_weights).nan_to_num(0, 0, 0).clamp(-_LARGEST_JUMP, _LARGEST_JUMP)
            weights = weights * (self._beta * velocity).exp()
        threshold = blocks.penalty.threshold(point.weights, point.traces)
        if threshold > 0:
            wanted = (point.traces / threshold - 1).clamp(0, 1)
            least = (
                self.boldness * weights.sum().clamp_min(0.1) * wanted / wanted.count_nonzero().clamp_min(1)
            )
            logs = torch.where(weights < least, least.log(), logs)
            weights = torch.maximum(weights, least)
        self.log_weights = logs
        return blocks.penalty.feasible(weights)

    def output_kernel(self, point: Point, blocks: Blocks) -> Tensor:
        tau, current, moments = blocks.tau, point.output_kernel.double(), point.moments.double()
        squared = refitted_moments(current, moments, point.pull, point.stiffness, tau)
        logs = spectral(
            squared, lambda v: with_sum(v.clamp_min(0), 1).clamp_min(_SMALLEST_EIGENVALUE).log() / 2
        )
        ahead = logs
        if blocks.accelerate and self.log_output_kernel is not None:
            ahead = logs + self._beta * (logs - self.log_output_kernel)
        proposal = spectral(ahead, lambda values: tau * values.softmax(0))
        self.log_output_kernel = logs
        value, vector = top_eigenpair(moments)
        most, used, held = torch.stack([value, inner(moments, current), vector @ proposal @ vector]).tolist()
        share = self.boldness * min(tau * most / (used or 1) - 1, 1)
        if held < 0.1 * share * tau:
            proposal = torch.lerp(proposal, tau * torch.outer(vector, vector), share)
        return proposal.to(point.output_kernel.dtype)

    @property
    def _beta(self) -> float:
        return (self.streak + 1) / (self.streak + 3)
