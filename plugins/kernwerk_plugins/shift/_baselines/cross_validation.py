"""Held-out residuals for the baselines, which fit in one step and keep no validation rows."""

import math
from copy import copy, deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from kernwerk import Solver
from kernwerk.utils import permutation

_FOLDS = 5
# With this many residuals, the coverage of a 90% interval has a standard error below 0.01.
_ENOUGH_ROWS = 1000
# Bounds the memory of a forward pass through many trees.
_CHUNK_ROWS = 256


@torch.no_grad()
def cross_validated_residuals(solver: Solver) -> tuple[Tensor, Tensor]:
    """Refit copies of the solver and its model without each random fold in turn, until there are enough."""
    problem, count = solver.problem, len(solver.problem.train)
    held_out, size = permutation(count, problem.seed)[:_ENOUGH_ROWS], math.ceil(count / _FOLDS)
    residuals = []
    for fold in held_out.split(size):
        rest = problem.train[torch.ones(count, dtype=torch.bool).index_fill_(0, fold, False)]
        clone, model, rows = copy(solver), deepcopy(problem.model), problem.train[fold]
        clone.start(replace(problem, model=model, train=rest))
        clone.step(rest)
        residuals.append(rows.targets - torch.cat([model(part) for part in rows.inputs.split(_CHUNK_ROWS)]))
    return held_out, torch.cat(residuals)
