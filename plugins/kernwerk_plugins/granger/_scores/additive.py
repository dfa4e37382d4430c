"""The additive model: a sparse sum of kernels on each node's past, for all effects and folds at once."""

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.matrix_kernel import BatchedProblem, BatchedSolution

# Granger's question is what a cause adds to the effect's own past, so that past is penalised less. The factor
# is a heuristic.
_OWN_PAST_GAIN = 4.0
# The largest score of a cause without weight: small, so that it mostly ranks below those with one.
_INACTIVE_SCORE = 0.01
_TINY, _MIN_SCALE, _MAX_SLOPE = 1e-12, 1e-6, 1.1


class AdditiveProblem(BatchedProblem):
    """A task for each of this rank's effects: what its own last value leaves to be explained.

    That value is not penalised, or a slow series would be modelled worse than by "same as last time".
    """

    def __init__(self, design: Design, folds: Tensor, learn_outputs: bool) -> None:
        own, self._design = design.local, design
        targets, rest = innovations(design, folds), innovations(design, torch.ones_like(folds[:1]))[0]
        variances = own.by_effect(rest.square().mean(0)) / own.by_effect(torch.ones_like(rest[0]))
        self._scales = variances.sqrt().clamp_min(_MIN_SCALE)[own.effect]
        super().__init__(
            own.x, targets / self._scales, own.block, own.effect, folds, len(own.cause), learn_outputs
        )

    def unscaled_residuals(self, solution: BatchedSolution) -> Tensor:
        """(folds, rows, outputs), in the units of y."""
        return self.residuals(solution.coefficients) * self._scales

    def held_out_errors(self, solution: BatchedSolution) -> Tensor:
        """(rows, all effects): each row's squared error in the fold that holds it out."""
        return squared_errors(
            self._design, (self.unscaled_residuals(solution) * self._design.tests[:, :, None]).sum(0)
        )


def innovations(design: Design, folds: Tensor) -> Tensor:
    """(folds, rows, this rank's outputs): y less its regression on its own last value in each fold."""
    y, last = design.local.y, design.past(1)[:, design.own_outputs]
    shares = folds.double() / folds.sum(1, keepdim=True)
    means = shares @ last
    variances = shares @ last.square() - means.square()
    slopes = (shares @ (last * y) - means * (shares @ y)) / (variances + _TINY)
    # A series that barely moves in one fold's rows could get any slope there.
    return y - slopes.clamp(-_MAX_SLOPE, _MAX_SLOPE)[:, None] * last


def squared_errors(design: Design, residuals: Tensor) -> Tensor:
    """(rows, all effects), from this rank's held-out residuals."""
    return design.gather(design.local.by_effect(residuals.square())) * design.controls.optimism


def plain_gains(design: Design) -> Tensor:
    """(blocks, this rank's effects): what each block's penalty is divided by."""
    return torch.where(design.is_own, _OWN_PAST_GAIN, design.local.allowed.double())[design.cause]


def edge_sizes(solution: BatchedSolution, design: Design) -> Tensor:
    """(folds, causes, all effects): the summed weights, in units of the effect's noise."""
    weights = solution.weights * (solution.violations > 1) / solution.noise
    sizes = weights.new_zeros(len(weights), design.nodes, weights.shape[2]).index_add_(
        1, design.cause, weights
    )
    return design.gather(sizes * ~design.is_own)


def edge_nearness(solution: BatchedSolution, design: Design) -> Tensor:
    """(folds, causes, all effects): how near each cause comes to having a weight, from 0 to 1."""
    violations = solution.violations.clamp_max(1)
    nearness = violations.new_zeros(len(violations), design.nodes, violations.shape[2])
    nearness.scatter_reduce_(1, design.cause[None, :, None].expand_as(violations), violations, "amax")
    return design.gather(nearness * ~design.is_own)


def shared_gains(solution: BatchedSolution, design: Design, sharing: float) -> Tensor:
    """Gains that favour the causes which matter to many effects, as hubs do."""
    scores = edge_sizes(solution, design) + _INACTIVE_SCORE * edge_nearness(solution, design)
    relevance = scores.norm(dim=2, keepdim=True)
    relevance = (1 + relevance / relevance.mean(1, keepdim=True).clamp_min(_TINY)) / 2
    plain = plain_gains(design)
    return torch.where(plain == 1, relevance[:, design.cause] ** sharing, plain)
