"""Block descent for many small problems at once, on explicit features that they share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from kernwerk_plugins.linalg import conjugate_gradients, symmetric_product

# The weights change after each solve, so an exact one would be wasted.
_CG_STEPS = 4
# Larger products are three times as fast in float32, and the weights need only a few digits.
_MAX_FLOAT64_FEATURES = 128
# Keeps the divisions by a weight finite.
_TINY = 1e-12
# The floors keep the penalty of a perfect fit above 0, and an output kernel invertible.
_MIN_NOISE, _MIN_EIGENVALUE = 1e-3, 1e-3
# The plain update shrinks a weight slowly and never revives it. So a kernel that violates its optimality
# condition restarts from this fraction of its one-block optimum, and any other decays by the second factor in
# each iteration. Both are heuristic.
_REACTIVATION, _DECAY = 0.2, 0.3
# Large problems work for so many iterations on the live kernels alone: those that violate their condition,
# or still have this share of λ as their weight.
_SCREENED_ITERATIONS, _LIVE_WEIGHT = 4, 0.3
# Copying each output's own covariance pays if that is so much smaller than the whole, and fits in 600 MB.
_MIN_SHRINKAGE, _MAX_GATHERED = 25, 1.5e8

#: The coefficients, and the eigenvalues and eigenvectors of the output kernels.
_State = tuple[Tensor, Tensor, Tensor | None]


class BatchedProblem:
    """Several regression tasks on the same features, each on several subsets of the rows.

    Args:
        x: (rows, features), in float64.
        y: (rows, outputs) or (folds, rows, outputs), the outputs of all tasks.
        block: (features,), the kernel that each feature belongs to, from 0 up.
        task: (outputs,), the task that each output belongs to, from 0 up.
        folds: (folds, rows), true where a fold trains on a row.
        blocks: The number of kernels. A kernel may have no feature.
        learn_output_kernels: False keeps each task's output kernel at the identity.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        block: Tensor,
        task: Tensor,
        folds: Tensor,
        blocks: int,
        learn_output_kernels: bool = True,
    ) -> None:
        self._x, self._y, self._block, self._task = x, y, block, task
        sizes = task.bincount()
        self._is_each_a_task = torch.equal(task, torch.arange(len(task), device=task.device))
        self._shape = len(folds), blocks, len(sizes)
        shares = (folds / folds.sum(1, keepdim=True)).double()[:, :, None]
        self._x_mean, self._y_mean = shares.mT @ x, shares.mT @ y
        self._factors = _covariance_factors(x, folds, self._x_mean)
        self._diagonal = _diagonal(self._factors).double()[:, :, None]
        y = y - self._y_mean
        self._cross, self._total = ((y * shares).mT @ x).mT.contiguous(), shares.mT @ y.square()
        self._root_rows = folds.sum(1).double().sqrt()[:, None, None]
        #: For each size above 1, the (tasks, size) outputs of the tasks of that size.
        self._groups = [
            (sizes[task] == size).nonzero().reshape(-1, size)
            for size in sizes.unique().tolist()
            if size > 1 and learn_output_kernels
        ]

    def residuals(self, coefficients: Tensor) -> Tensor:
        """Compute the (folds, rows, outputs) residuals of a solution's coefficients, held-out rows too."""
        fitted = (coefficients.mT.contiguous() @ self._x.T).mT - self._x_mean @ coefficients
        return self._y - self._y_mean - fitted

    def held_out_residuals(self, coefficients: Tensor, sizes: list[int]) -> Tensor:
        """The same as (rows, outputs), where the folds hold out consecutive stretches of these sizes."""
        rest = (self._y - self._y_mean + self._x_mean @ coefficients).split(sizes, 1)
        folds = enumerate(zip(rest, self._x.split(sizes), coefficients, strict=True))
        return torch.cat([torch.addmm(y[fold], x, weights, alpha=-1) for fold, (y, x, weights) in folds])

    def _times_covariance(self, v: Tensor) -> Tensor:
        product = v.mT.to(self._factors[0].dtype)
        for factor in self._factors:
            product = product @ factor
        return product.mT.to(v.dtype, memory_format=torch.contiguous_format)

    def _by_task(self, values: Tensor) -> Tensor:
        if self._is_each_a_task:
            return values
        return values.new_zeros(*values.shape[:-1], self._shape[2]).index_add_(-1, self._task, values)

    def _block_norms(self, v: Tensor) -> Tensor:
        return v.new_zeros(self._shape).index_add_(1, self._block, self._by_task(v.square())).sqrt_()

    def _for_outputs(self, values: Tensor) -> Tensor:
        return values if self._is_each_a_task else values[:, :, self._task]

    def _for_coefficients(self, values: Tensor) -> Tensor:
        return self._for_outputs(values).index_select(1, self._block)

    @cached_property
    def _covariance(self) -> Tensor:
        return self._factors[0] @ self._factors[1] if self._factors[1:] else self._factors[0]


def _covariance_factors(x: Tensor, folds: Tensor, means: Tensor) -> list[Tensor]:
    """Each fold's covariance of the features, or its two factors where those are smaller."""
    dtype = torch.float32 if x.shape[1] > _MAX_FLOAT64_FEATURES else x.dtype
    shares, centre = (folds / folds.sum(1, keepdim=True, dtype=torch.float64)).to(dtype), means.mean(0)
    x, means = (x - centre).to(dtype), (means - centre).to(dtype)
    if x.shape[1] >= 2 * len(x):
        weighted = (x - means) * shares.sqrt()[:, :, None]
        return [weighted.mT, weighted]
    # Rows that belong to the same folds are multiplied once for all of them.
    patterns, pattern = shares.unique(dim=1, return_inverse=True)
    covariances = -means.mT * means
    for index, weights in enumerate(patterns.T):
        own = x[pattern == index]
        covariances.addcmul_(weights[:, None, None], symmetric_product(own.T, own))
    return [covariances]


def _diagonal(factors: list[Tensor]) -> Tensor:
    return factors[1].square().sum(1) if factors[1:] else factors[0].diagonal(dim1=1, dim2=2).clamp_min(0)


@dataclass(frozen=True)
class BatchedSolution:
    """What `batched_block_descent` returns.

    Attributes:
        coefficients: (folds, features, outputs).
        weights: (folds, blocks, tasks), the norm of each kernel's coefficients.
        violations: (folds, blocks, tasks), each kernel's gradient with itself left out, over its penalty.
            A kernel belongs in the model where that is above 1.
        noise: (folds, 1, tasks), the root of the training rows' mean squared residual.
        lam: (folds, 1, tasks), the penalty λ.
        eigenvalues: (folds, 1, outputs), the eigenvalues of the output kernels.
        eigenvectors: (folds, outputs, outputs), their eigenvectors; or None if none is learned.
    """

    coefficients: Tensor
    weights: Tensor
    violations: Tensor
    noise: Tensor
    lam: Tensor
    eigenvalues: Tensor
    eigenvectors: Tensor | None
    # The numerators of the violations. With them, a warm start needs no product to screen its kernels.
    _gradients: Tensor | None = field(default=None, repr=False)

    @property
    def output_kernels(self) -> Tensor:
        """All tasks' output kernels as one block-diagonal matrix, of shape (folds, outputs, outputs)."""
        if self.eigenvectors is None:
            return self.eigenvalues[:, 0].diag_embed()
        return self.eigenvectors * self.eigenvalues @ self.eigenvectors.mT


def batched_block_descent(
    problem: BatchedProblem,
    strength: float,
    gains: Tensor,
    iterations: int,
    start: BatchedSolution | None = None,
) -> BatchedSolution:
    """The matrix-kernel learner with `elastic_net=0`, for all tasks and folds in each matrix product.

    For each task it minimises |Y − Σ Φⱼ Wⱼ|²/l + 2λ Σ |Wⱼ L^(−½)| / gⱼ over W, an intercept, and an output
    kernel L whose trace is the number of outputs. That is a group lasso, whose norms are the weights.

    Args:
        problem: The features Φ, targets Y and folds.
        strength: λ is this over √l, times the task's own residual size. So one value suits quiet and noisy
            tasks alike.
        gains: (blocks, tasks) or (folds, blocks, tasks), the g. A kernel of gain 0 is left out.
        iterations: The number of updates of the weights, coefficients and output kernels.
        start: A warm start: a solution of the same problem, such as one at another strength.

    Returns:
        The coefficients, kernel weights and output kernels of every fold and task.
    """
    if start is None:
        values = torch.ones_like(problem._total)
        vectors = torch.eye(values.shape[2]).to(values).repeat(len(values), 1, 1) if problem._groups else None
        start = _make_solution(problem, strength, gains, (torch.zeros_like(problem._cross), values, vectors))
    elif start._gradients is None:
        start = _make_solution(problem, strength, gains, _state(start))
    else:
        lam = strength * start.noise / problem._root_rows
        start = replace(start, lam=lam, violations=start._gradients * gains / lam)
    if problem._cross.shape[1] <= _MAX_FLOAT64_FEATURES:
        state = _iterate(problem, strength, gains, iterations, _state(start))
        return _make_solution(problem, strength, gains, state)
    for done in range(0, iterations, _SCREENED_ITERATIONS):
        count = min(_SCREENED_ITERATIONS, iterations - done)
        state = _iterate_on_live_kernels(problem, strength, gains, count, start)
        start = _make_solution(problem, strength, gains, state)
    return start


def _state(solution: BatchedSolution) -> _State:
    return solution.coefficients, solution.eigenvalues, solution.eigenvectors


def _iterate_on_live_kernels(
    problem: BatchedProblem, strength: float, gains: Tensor, iterations: int, solution: BatchedSolution
) -> _State:
    coefficients, values, vectors = _state(solution)
    live_blocks = (solution.violations > 1) | (solution.weights > _LIVE_WEIGHT * solution.lam)
    gains, is_live = gains * live_blocks, problem._for_coefficients(live_blocks)
    count, features = max(1, int(is_live.sum(1).max()) if is_live.numel() else 1), is_live.shape[1]
    is_small = is_live.numel() > 0 and _MIN_SHRINKAGE * count**2 < problem._factors[-1][0].numel()
    if not is_small or max(count**2 * is_live.shape[2], features**2) * len(is_live) > _MAX_GATHERED:
        return _iterate(problem, strength, gains, iterations, (coefficients * is_live, values, vectors))
    live = _LiveProblem(problem, live_blocks, is_live, count)
    state = live.pack(coefficients), values, vectors
    packed, values, vectors = _iterate(live, strength, gains.gather(1, live.blocks), iterations, state)
    return torch.zeros_like(coefficients).scatter_(1, live.index, packed), values, vectors


class _LiveProblem(BatchedProblem):
    """A problem in which each output has only its live features and blocks, padded with dead ones."""

    def __init__(self, whole: BatchedProblem, live_blocks: Tensor, is_live: Tensor, count: int) -> None:
        vars(self).update(vars(whole))
        self.index = is_live.float().topk(count, 1, sorted=False).indices
        self._is_live = is_live.gather(1, self.index)
        #: (folds, blocks, tasks): each task's live blocks, and at least one dead one for the padding.
        blocks = min(int(live_blocks.sum(1).max()) + 1, live_blocks.shape[1])
        self.blocks = live_blocks.float().topk(blocks, 1).indices
        places = torch.arange(blocks, device=self.blocks.device)[:, None].expand_as(self.blocks)
        places = torch.full_like(live_blocks, blocks - 1, dtype=torch.long).scatter_(1, self.blocks, places)
        self._block = places[:, :, self._task].gather(1, whole._block[self.index])
        self._shape = len(places), blocks, places.shape[2]
        self._cross = self.pack(whole._cross)
        self._diagonal = whole._diagonal.expand_as(is_live).gather(1, self.index)
        rows, features = self.index.mT.contiguous(), is_live.shape[1]
        self._own = torch.stack(
            [
                covariance.flatten()[own[:, :, None] * features + own[:, None]]
                for covariance, own in zip(whole._covariance, rows, strict=True)
            ]
        )

    def pack(self, v: Tensor) -> Tensor:
        return v.gather(1, self.index) * self._is_live

    def _times_covariance(self, v: Tensor) -> Tensor:
        product = v.mT.to(self._own.dtype).contiguous()[:, :, None] @ self._own
        return product[:, :, 0].mT * self._is_live.to(v.dtype)

    def _block_norms(self, v: Tensor) -> Tensor:
        squares = v.new_zeros(*self._shape[:2], v.shape[2]).scatter_add_(1, self._block, v.square())
        return self._by_task(squares).sqrt_()

    def _for_coefficients(self, values: Tensor) -> Tensor:
        return self._for_outputs(values).gather(1, self._block)


def _iterate(
    problem: BatchedProblem, strength: float, gains: Tensor, iterations: int, state: _State
) -> _State:
    coefficients, values, vectors = state
    for _ in range(iterations):
        solution = _make_solution(problem, strength, gains, (coefficients, values, vectors))
        weights = _next_weights(solution) * gains + _TINY
        coefficients = _ridge_step(problem, solution, weights)
        if vectors is not None:
            values, vectors = _output_step(problem, coefficients, weights, values.clone(), vectors.clone())
    return coefficients, values, vectors


def _rotate(v: Tensor, vectors: Tensor | None) -> Tensor:
    return v if vectors is None else v @ vectors


def _make_solution(problem: BatchedProblem, strength: float, gains: Tensor, state: _State) -> BatchedSolution:
    coefficients, values, vectors = state
    gradient = problem._cross - problem._times_covariance(coefficients)
    unexplained = problem._total - ((problem._cross + gradient) * coefficients).sum(1, keepdim=True)
    noise = problem._by_task(unexplained).clamp_min(_MIN_NOISE**2).sqrt()
    lam, root = strength * noise / problem._root_rows, values.sqrt()
    weights = problem._block_norms(_rotate(coefficients, vectors) / root)
    partial = torch.addcmul(gradient, problem._diagonal, coefficients)
    alone = problem._block_norms(_rotate(partial, vectors) * root)
    return BatchedSolution(coefficients, weights, alone * gains / lam, noise, lam, values, vectors, alone)


def _next_weights(solution: BatchedSolution) -> Tensor:
    weights, violations = solution.weights, solution.violations
    excess = (1 - 1 / violations.clamp_min(1)) * cast(Tensor, solution._gradients)
    return torch.where(violations > 1, weights.maximum(_REACTIVATION * excess), _DECAY * weights)


def _ridge_step(problem: BatchedProblem, solution: BatchedSolution, weights: Tensor) -> Tensor:
    """In the eigenbasis of the output kernels, where each output is a ridge regression of its own."""
    vectors, dtype = solution.eigenvectors, problem._factors[0].dtype
    ridge = problem._for_coefficients((solution.lam / weights).to(dtype)) / solution.eigenvalues.to(dtype)
    scale = 1 / (problem._diagonal.to(dtype) + ridge)
    solved, _ = conjugate_gradients(
        lambda w: torch.addcmul(problem._times_covariance(w), ridge, w),
        _rotate(problem._cross, vectors).to(dtype),
        _rotate(solution.coefficients, vectors).to(dtype),
        lambda *_: False,
        _CG_STEPS,
        lambda residual: residual * scale,
        lambda a, b: (a * b).sum(1, keepdim=True),
    )
    return solved.double() if vectors is None else solved.double() @ vectors.mT


def _output_step(
    problem: BatchedProblem, coefficients: Tensor, weights: Tensor, values: Tensor, vectors: Tensor
) -> tuple[Tensor, Tensor]:
    """The closed form of each output kernel, written into `values` and `vectors`."""
    scaled = coefficients / problem._for_coefficients(weights.sqrt())
    for columns in problem._groups:
        own = scaled[:, :, columns].transpose(1, 2)
        squares, axes = torch.linalg.eigh(own.mT @ own)
        roots = squares.clamp_min(0).sqrt() + _TINY
        values[:, 0, columns] = (roots / roots.mean(2, keepdim=True)).clamp_min(_MIN_EIGENVALUE)
        vectors[:, columns[:, :, None], columns[:, None, :]] = axes
    return values, vectors
