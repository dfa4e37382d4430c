"""The block η: penalties on the kernel weights, in their variational form Σ aⱼ²/ηⱼ + ω(η).

Throughout, `traces` are tⱼ = tr(CᵀKⱼCL), and aⱼ = ηⱼ√tⱼ is the norm of component j.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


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
        return excess / self.mu if self.mu else math.inf if excess else 0.0

    def threshold(self, weights: Tensor, traces: Tensor) -> float:
        return (1 - self.mu) ** 2


Penalty = Lp | ElasticNet


def make_penalty(p: float, mu: float | None) -> Penalty:
    if mu is None:
        return Lp(p)
    return Lp(2) if mu == 1 else ElasticNet(mu)


def uniform_weights(penalty: Penalty, usable: Tensor) -> Tensor:
    return penalty.feasible(usable / usable.sum().clamp_min(1))
