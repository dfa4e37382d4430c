"""The matrix-kernel learner for all effect nodes and all folds at once.

For each effect it minimises |Y − Σ Φ_b W_b|²/l + 2λ Σ |W_b L^(−½)| / g_b over W and L, with tr L equal to
the number of outputs. That is the learner's objective with `elastic_net=0`, and the norms are its kernel
weights. The effects share ΦᵀΦ, so a step for all of them is one matrix product. λ is `strength`/√l times
the effect's own residual size, so that one strength suits quiet and noisy nodes alike.
"""

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.matrix_kernel._solvers.sylvester import conjugate_gradients

# Granger's question is what a cause adds to the effect's own past, so that past is hardly penalised.
OWN_PAST_GAIN = 4.0
_CG_STEPS = 4
_MOST_FLOAT64_FEATURES = 128
_TINY = 1e-12
_LEAST_NOISE = 1e-3
_LEAST_EIGENVALUE = 1e-3


class Batch:
    """The fits of this rank's effects. Tensors are (folds, features or blocks, outputs or effects)."""

    def __init__(self, design: Design, trains: Tensor, gains: Tensor, learn_outputs: bool) -> None:
        design = design.portion()
        self._design, self.gains = design, gains
        shares = (trains / trains.sum(1, keepdim=True)).double()[:, :, None]
        self._x_mean, self._y_mean = shares.mT @ design.x, shares.mT @ design.y
        x, y = ((design.x - self._x_mean).mul_(shares.sqrt()), (design.y - self._y_mean) * shares.sqrt())
        # Large products are three times as fast in float32, and the scores need only a few digits.
        rough = x.float() if x.shape[2] > _MOST_FLOAT64_FEATURES else x
        self._factors = [rough.mT @ rough] if x.shape[2] < 2 * x.shape[1] else [rough.mT, rough]
        self._diagonal, self._pull = x.norm(dim=1).square()[:, :, None], (y.mT @ x).mT.contiguous()
        self._total = y.square().sum(1, keepdim=True)
        self._root_rows = trains.sum(1).double().sqrt()[:, None, None]
        self.coefficients = torch.zeros_like(self._pull)
        self.weights = x.new_zeros(len(x), len(design.cause), design.nodes)
        # L = axes·diag(spread)·axesᵀ, for all nodes as one block-diagonal matrix.
        sizes = design.effect.bincount()
        self._groups = [
            (sizes[design.effect] == size).nonzero().reshape(-1, size)
            for size in sizes.unique().tolist()
            if size > 1 and learn_outputs
        ]
        self._spread = torch.ones_like(self._total)
        self._axes = torch.eye(y.shape[2], dtype=y.dtype).repeat(len(x), 1, 1) if self._groups else None

    def fit(self, strength: float, iterations: int) -> None:
        for _ in range(iterations):
            self._reweight(strength)
            self._solve()
            self._update_output_kernels()
        self._reweight(strength)

    def residuals(self) -> Tensor:
        """On all of the design's rows."""
        fitted = (self.coefficients.mT.contiguous() @ self._design.x.T).mT - self._x_mean @ self.coefficients
        return self._design.y - self._y_mean - fitted

    def held_out_errors(self) -> Tensor:
        """(rows, effects): each row's squared error in the fold that holds it out."""
        return (self._design.by_effect(self.residuals().square()) * self._design.tests[:, :, None]).sum(0)

    def output_kernels(self) -> Tensor:
        return (
            self._spread[:, 0].diag_embed()
            if self._axes is None
            else self._axes * self._spread @ self._axes.mT
        )

    def _times_covariance(self, v: Tensor) -> Tensor:
        product = v.mT.to(self._factors[0].dtype)
        for factor in self._factors:
            product = product @ factor
        return product.mT.to(v.dtype, memory_format=torch.contiguous_format)

    def _turned(self, v: Tensor) -> Tensor:
        return v if self._axes is None else v @ self._axes

    def _norms(self, v: Tensor) -> Tensor:
        squares = self._design.by_effect(v.square())
        return torch.zeros_like(self.weights).index_add_(1, self._design.block, squares).sqrt_()

    def _reweight(self, strength: float) -> None:
        gradient = self._pull - self._times_covariance(self.coefficients)
        unexplained = self._total - ((self._pull + gradient) * self.coefficients).sum(1, keepdim=True)
        self.noise = self._design.by_effect(unexplained).clamp_min(_LEAST_NOISE**2).sqrt()
        self.penalty = strength * self.noise / self._root_rows
        root = self._spread.sqrt()
        self.weights = self._norms(self._turned(self.coefficients) / root)
        # A block belongs in the model if its pull, with itself left out, is above its penalty.
        alone = self._norms(self._turned(torch.addcmul(gradient, self._diagonal, self.coefficients)) * root)
        self.pressure = alone * self.gains / self.penalty
        excess = alone * (1 - 1 / self.pressure.clamp_min(1))
        # The plain update would let weights die slowly and never return.
        self._next = torch.where(self.pressure > 1, self.weights.maximum(0.2 * excess), 0.3 * self.weights)

    def _solve(self) -> None:
        design = self._design
        ridge = (self.penalty / (self._next * self.gains + _TINY))[:, design.block][
            :, :, design.effect
        ] / self._spread
        scale = 1 / (self._diagonal + ridge)
        solved, _ = conjugate_gradients(
            lambda w: torch.addcmul(self._times_covariance(w), ridge, w),
            self._turned(self._pull),
            self._turned(self.coefficients),
            lambda *_: False,
            _CG_STEPS,
            lambda residual: residual * scale,
            lambda a, b: (a * b).sum(1, keepdim=True),
        )
        self.coefficients = solved if self._axes is None else solved @ self._axes.mT

    def _update_output_kernels(self) -> None:
        if self._axes is None:
            return
        roots = (self._next * self.gains + _TINY).sqrt()[:, self._design.block][:, :, self._design.effect]
        for columns in self._groups:
            scaled = (self.coefficients / roots)[:, :, columns].transpose(1, 2)
            values, vectors = torch.linalg.eigh(scaled.mT @ scaled)
            values = values.clamp_min(0).sqrt() + _TINY
            self._spread[:, 0, columns] = (values / values.mean(2, keepdim=True)).clamp_min(_LEAST_EIGENVALUE)
            self._axes[:, columns[:, :, None], columns[:, None, :]] = vectors


def plain_gains(design: Design) -> Tensor:
    """(blocks, this rank's effects): what each block's penalty is divided by."""
    own = design.cause[:, None] == torch.arange(design.nodes)[design.share]
    return torch.where(own, OWN_PAST_GAIN, 1.0).double()


def edge_scores(batch: Batch, design: Design) -> Tensor:
    """(folds, causes, all effects): the summed weights, in units of the effect's noise."""
    empty = batch.weights.new_zeros(len(batch.weights), design.nodes, batch.weights.shape[2])
    weights = empty.index_add(1, design.cause, batch.weights * (batch.pressure > 1)) / batch.noise
    # Causes without weight are ranked by how near they come to having one.
    index = design.cause[None, :, None].expand_as(batch.pressure)
    nearness = empty.scatter_reduce(1, index, batch.pressure.clamp_max(1), "amax")
    return design.joined(weights + 0.01 * nearness) * (1 - torch.eye(design.nodes))


def shared_gains(batch: Batch, design: Design, sharing: float) -> Tensor:
    """Gains that favour the causes which matter to many effects, as hubs do."""
    relevance = edge_scores(batch, design).norm(dim=2, keepdim=True)
    relevance = (1 + relevance / relevance.mean(1, keepdim=True).clamp_min(_TINY)) / 2
    plain = plain_gains(design)
    return torch.where(plain == 1, relevance[:, design.cause] ** sharing, plain)
