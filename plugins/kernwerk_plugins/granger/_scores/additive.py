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
_TINY = 1e-12


def additive_problem(design: Design, folds: Tensor, learn_outputs: bool) -> BatchedProblem:
    """A task for each of this rank's effects."""
    own = design.local()
    return BatchedProblem(own.x, own.y, own.block, own.effect, folds, len(own.cause), learn_outputs)


def held_out_errors(problem: BatchedProblem, solution: BatchedSolution, design: Design) -> Tensor:
    """(rows, all effects): each row's squared error in the fold that holds it out."""
    squares = design.local().by_effect(problem.residuals(solution.coefficients).square())
    return design.gather((squares * design.tests[:, :, None]).sum(0))


def plain_gains(design: Design) -> Tensor:
    """(blocks, this rank's effects): what each block's penalty is divided by."""
    own = design.cause[:, None] == torch.arange(design.nodes)[design.share]
    return torch.where(own, _OWN_PAST_GAIN, 1.0).double()


def edge_scores(solution: BatchedSolution, design: Design) -> Tensor:
    """(folds, causes, all effects): the summed weights, in units of the effect's noise."""
    weights, violations = solution.weights, solution.violations
    empty = weights.new_zeros(len(weights), design.nodes, weights.shape[2])
    scores = empty.index_add(1, design.cause, weights * (violations > 1)) / solution.noise
    # Causes without weight are ranked by how near they come to having one.
    index = design.cause[None, :, None].expand_as(violations)
    nearness = empty.scatter_reduce(1, index, violations.clamp_max(1), "amax")
    return design.gather(scores + _INACTIVE_SCORE * nearness) * (1 - torch.eye(design.nodes))


def shared_gains(solution: BatchedSolution, design: Design, sharing: float) -> Tensor:
    """Gains that favour the causes which matter to many effects, as hubs do."""
    relevance = edge_scores(solution, design).norm(dim=2, keepdim=True)
    relevance = (1 + relevance / relevance.mean(1, keepdim=True).clamp_min(_TINY)) / 2
    plain = plain_gains(design)
    return torch.where(plain == 1, relevance[:, design.cause] ** sharing, plain)
