"""Eigenvectors for inner loops. On a GPU they come from matrix products, because `eigh` is a host sync."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._solvers.random import seeded_normal

# Below this size a full eigendecomposition is quicker than an iteration that approximates one vector.
_MAX_DIRECT_SIZE = 96
# Fixed counts, since a convergence test would be a host sync. The top eigenvalue converges first in Lanczos.
_LANCZOS_STEPS = 24
# The power 2²⁴ separates eigenvalues down to about float32's precision.
_SQUARINGS = 24
# Each step grows a small eigenvalue by 1.5, and 1.5⁻⁵⁰ is about 1e-9.
_SIGN_STEPS = 50


def symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.T) / 2


def matrix_function(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix.double())
    return symmetric(vectors * function(values) @ vectors.T).to(matrix.dtype)


def positive_part(matrix: Tensor) -> Tensor:
    """Set the negative eigenvalues to 0; on a GPU, to within 1e-9 of the norm."""
    if matrix.is_cpu:
        return matrix_function(matrix, torch.relu)
    sign = _unit(matrix.double())
    for _ in range(_SIGN_STEPS):  # Newton and Schulz's iteration takes each eigenvalue to ±1.
        sign = torch.addmm(sign, sign @ sign.T, sign, beta=1.5, alpha=-0.5)
    return symmetric(matrix + matrix @ sign.to(matrix.dtype)) / 2


def top_eigenpair(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The largest eigenvalue of a symmetric matrix and its vector; by Lanczos if the matrix is large."""
    if len(matrix) <= _MAX_DIRECT_SIZE:
        return _top_of_small(matrix)
    basis = _random_rows(len(matrix), matrix.device).to(matrix.dtype, copy=True)
    basis[0] /= basis[0].norm()
    for count in range(1, _LANCZOS_STEPS):
        known, vector = basis[:count], matrix @ basis[count - 1]
        # A trace of the random row keeps the basis growing when the Krylov space is exhausted.
        vector = vector + (1e-6 * vector.abs().mean() + 1e-15) * basis[count]
        for _ in range(2):
            vector = vector - known.T @ (known @ vector)
        basis[count] = vector / vector.norm()
    value, vector = _top_of_small(basis @ matrix @ basis.T)
    return value, vector @ basis


@lru_cache(maxsize=4)
def _random_rows(width: int, device: torch.device) -> Tensor:
    """Cached, because a copy to a GPU is a host sync."""
    return seeded_normal(_LANCZOS_STEPS, width).to(device)


def _top_of_small(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if matrix.is_cpu:
        values, vectors = torch.linalg.eigh(matrix)
        return values[-1], vectors[:, -1]
    power = _unit(matrix.double())
    power.diagonal().add_(2)  # Now the highest eigenvalue is also the largest in size.
    for _ in range(_SQUARINGS):
        power = _unit(power @ power.T)
    vector = _unit(power.index_select(0, power.diagonal().argmax()[None])[0]).to(matrix.dtype)
    return vector @ matrix @ vector, vector


def _unit(values: Tensor) -> Tensor:
    return values / values.norm().clamp_min(torch.finfo(values.dtype).tiny)
