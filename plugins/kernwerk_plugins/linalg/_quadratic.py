"""Minimises quadratic forms: by conjugate gradients, and on the simplex."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# A warm start is always improved: were it kept as good enough, an outer loop could stall on it.
_MIN_STEPS = 2
# A sync costs about as much as a few small steps, and a late stop wastes seven at most.
_STEPS_BETWEEN_SYNCS = 8


def may_sync(step: int, tensor: Tensor) -> bool:
    """Whether a loop on this tensor's device should test for convergence after so many steps.

    On the CPU it always should. On a GPU each test is a host sync, so only every eighth step has one.
    """
    return tensor.is_cpu or (step > 0 and step % _STEPS_BETWEEN_SYNCS == 0)


def conjugate_gradients(
    operator: Callable[[Tensor], Tensor],
    right: Tensor,
    start: Tensor,
    good_enough: Callable[[Tensor, Tensor], bool],
    steps: int,
    precondition: Callable[[Tensor], Tensor] = lambda residual: residual,
    inner: Callable[[Tensor, Tensor], Tensor] = lambda a, b: a.flatten() @ b.flatten(),
) -> tuple[Tensor, bool]:
    """Solve operator(x) = right, for a symmetric positive definite operator.

    Args:
        operator: Maps a tensor shaped like `right` to another.
        right: The right-hand side, of any shape.
        start: The first iterate, shaped like `right`.
        good_enough: The stopping test, called with the iterate and its residual.
        steps: The maximum number of steps.
        precondition: Approximates the operator's inverse.
        inner: The inner product. If it gives one value per column, each column is a separate system.

    Returns:
        The last iterate, and whether it passed the stopping test.

    Examples:
        >>> scales = torch.tensor([1.0, 4.0])
        >>> conjugate_gradients(lambda x: scales * x, torch.ones(2), torch.zeros(2), lambda *_: False, 2)[0]
        tensor([1.0000, 0.2500])
    """
    solution, residual = start, right - operator(start)
    direction, previous_rho = torch.zeros_like(right), torch.ones((), device=right.device)
    for count in range(steps):
        if count >= _MIN_STEPS and may_sync(count, right) and good_enough(solution, residual):
            return solution, True
        preconditioned = precondition(residual)
        rho = inner(residual, preconditioned)
        direction = torch.addcmul(preconditioned, direction, (rho / previous_rho).nan_to_num(0, 0, 0))
        previous_rho, image = rho, operator(direction)
        step = (rho / inner(direction, image)).nan_to_num(0, 0, 0)
        solution, residual = torch.addcmul(solution, direction, step), torch.addcmul(residual, image, -step)
    return solution, good_enough(solution, residual)


def minimise_on_simplex(moments: Tensor) -> Tensor:
    """Find the weights w ≥ 0 with Σw = 1 that minimise wᵀMw. They are computed on the CPU.

    Args:
        moments: M, positive definite, (..., k, k).

    Returns:
        (..., k), on the device and in the dtype of `moments`.

    Examples:
        >>> minimise_on_simplex(torch.tensor([1.0, 3.0]).diag())
        tensor([0.7500, 0.2500])
    """
    from scipy.optimize import nnls

    count = moments.shape[-1]
    roots = torch.linalg.cholesky(moments.to("cpu", torch.float64), upper=True).reshape(-1, count, count)
    # The least |Rw|² + (Σw − 1)² is at a multiple of the best w that sums to 1.
    ones, target = np.ones((1, count)), np.eye(count + 1)[-1]
    found = np.array([nnls(np.r_[root / abs(root).max(0).min(), ones], target)[0] for root in roots.numpy()])
    return torch.from_numpy(found / found.sum(1, keepdims=True)).reshape(moments.shape[:-1]).to(moments)
