"""Two Gaussian kernels on a small batch, as whole matrices and in as few operations as possible.

On the smallest batches the cost is that of calling an operation, which is less in NumPy. So the formulas use
only what arrays and tensors share, and the Gram matrix takes its norms from its own diagonal, which saves the
calls of `linalg.gaussian_factor`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.gaussian import (
    BASE_TWO,
    LOWEST_EXPONENT,
    MAX_NORM,
    GaussianInput,
    suits_float32,
)
from kernwerk_plugins.hsic._backends.result import BackendResult, GramSummary
from kernwerk_plugins.hsic._centring import Array, centre, centring_shifts

# Beyond these, NumPy's exponential is too slow, and its BLAS would start threads beside torch's.
_MAX_NUMPY_ROWS, _MAX_NUMPY_PRODUCTS = 96, 2**18
# The second Gram matrix's mean only feeds a warning and a rounding correction, so a few rows suffice.
_SUMMARY_ROWS = 32
_DTYPES = {4: torch.float32, 8: torch.float64}


def dense_gaussian(
    x: GaussianInput, y: GaussianInput, unbiased: bool, dtype: torch.dtype
) -> BackendResult | None:
    """Return None if the samples need the tiled back end's handling of outliers and NaN."""
    m, wanted = len(x.source), (x.needs_gradient, y.needs_gradient)
    xp = np if m <= _MAX_NUMPY_ROWS and x.source.is_cpu else torch
    # NaN is found and reported below. In inference mode, torch's operations are cheaper.
    with np.errstate(all="ignore") if xp is np else torch.inference_mode():
        # If either needs float64, both do. The second is usually the narrower, and cheaper to make twice.
        second = _gram(y, unbiased, dtype, xp)
        first = second and _gram(x, unbiased, _DTYPES[second[1].itemsize], xp)
        if first and second and first[1].itemsize != second[1].itemsize:
            second = _gram(y, unbiased, torch.float64, xp)
        if first is None or second is None:
            return None
        (u, k), (v, other) = first, second
        sums, skipped = k.sum(1), 0 if unbiased else 1
        k_total, some = float(sums.sum()), other[:_SUMMARY_ROWS]
        means = (k_total / m - skipped) / (m - 1), (float(some.sum()) / len(some) - skipped) / (m - 1)
        gradients: list[Tensor | None] = [None, None]
        if wanted[0]:
            other_sums = other.sum(1)
            weights = _centred(other * 1, other_sums, float(other_sums.sum()), unbiased) * k
            gradients[0] = _gradient(weights, u, x.sigma)
        weights = _centred(k, sums, k_total, unbiased)
        # The centred matrix sums to 0 but for rounding, which the mean of the other would magnify.
        rounding = means[1] * float(weights.sum())
        weights *= other
        total = float(weights.sum()) - rounding
        if wanted[1]:
            gradients[1] = _gradient(weights, v, y.sigma)
    return BackendResult(
        total, [x.source, y.source], gradients, [GramSummary(m, mean, mean) for mean in means]
    )


def _gram(side: GaussianInput, unbiased: bool, dtype: torch.dtype, xp: Any) -> tuple[Array, Array] | None:
    """Return the centred and scaled samples and their Gram matrix, in float64 if float32 is too coarse."""
    source = side.source.detach()
    m, width = source.shape
    rows: Array = source if source.dtype == dtype or dtype == torch.float32 else source.double()
    rows = rows.numpy() if xp is np and m * m * width <= _MAX_NUMPY_PRODUCTS else rows
    rows = rows - (np.add.reduce(rows) / m if isinstance(rows, np.ndarray) else rows.mean(0))
    rows *= BASE_TWO / side.sigma
    gram = rows * rows.T if width == 1 else rows @ rows.T
    if xp is np and isinstance(gram, Tensor):
        rows, gram = rows.numpy(), gram.numpy()
    halves = gram.diagonal() / 2
    largest, is_double = 2 * float(halves.max()), gram.itemsize == 8
    if not (largest < MAX_NORM if is_double else suits_float32(largest)):
        return None if is_double else _gram(side, unbiased, torch.float64, xp)
    gram -= halves
    gram -= halves[:, None]
    lowest = LOWEST_EXPONENT[_DTYPES[gram.itemsize]]
    if -2 * largest < lowest:
        xp.clip(gram, lowest, 0, out=gram)
    xp.exp2(gram, out=gram)
    return rows, _without_diagonal(gram) if unbiased else gram


def _centred(gram: Array, sums: Array, total: float, unbiased: bool) -> Array:
    """Centre a Gram matrix in place."""
    centre(gram, centring_shifts(sums, total, len(gram), unbiased))
    return _without_diagonal(gram) if unbiased else gram


def _gradient(weights: Array, rows: Array, sigma: float) -> Tensor:
    """2 Σⱼ Wᵢⱼ(uⱼ − uᵢ)/σ². The diagonal adds only rounding, which would drown a narrow kernel's entries."""
    weights = _without_diagonal(weights)
    weighted = (rows.T @ weights).T  # BLAS is faster with the thin matrix on the left.
    weighted -= weights.sum(1)[:, None] * rows
    weighted *= 2 / (sigma * BASE_TWO)
    return weighted if isinstance(weighted, Tensor) else torch.from_numpy(weighted)


def _without_diagonal(matrix: Array) -> Array:
    matrix.reshape(-1)[:: len(matrix) + 1] = 0
    return matrix
