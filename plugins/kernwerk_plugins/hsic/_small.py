"""Two Gaussian kernels on a small batch, where the number of operations counts and their size does not.

The formulas are those of the tiled path, on both whole matrices at once and in float64. They run in
NumPy, whose calls cost a third of torch's.
"""

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.hsic._outcome import Contrast, Outcome

_MOST_ROWS = 128
# Features are not centred here, and beyond this squared norm their distances would lose digits.
_LARGEST_NORM = 1e4


def small_gaussian(x: Tensor, y: Tensor, unbiased: bool) -> Outcome | None:
    """From float64 Gaussian features; None where they need the tiled path."""
    m = len(x)
    if m > _MOST_ROWS or not x.is_cpu:
        return None
    features = x.detach(), y.detach()
    # The products stay in torch: NumPy's BLAS would start threads of its own, which fight with torch's.
    grams = np.array([rows.mm(rows.t()).numpy() for rows in features])
    diagonals = grams.reshape(2, -1)[:, :: m + 1]
    halves = diagonals / 2
    if not halves.max() < _LARGEST_NORM / 2:
        return None
    grams -= halves[:, :, None]
    grams -= halves[:, None, :]
    np.exp(np.maximum(grams, -300, out=grams), out=grams)
    diagonals[:] = 0 if unbiased else 1
    sums = grams.sum(2)
    totals = sums.sum(1, keepdims=True)
    shifts = (sums - totals / (2 * (m - 1 if unbiased else m))) / (m - 2 if unbiased else m)
    weights = (grams - shifts[:, :, None] - shifts[:, None, :])[::-1] * grams
    weight_sums = weights.sum(2)
    # Σⱼ Wᵢⱼ(uⱼ − uᵢ) is one product, once the row sums are taken off the diagonal of W.
    weights.reshape(2, -1)[:, :: m + 1] -= weight_sums
    gradients = [
        torch.from_numpy(2 * weight).mm(rows) if source.requires_grad and torch.is_grad_enabled() else None
        for source, rows, weight in zip((x, y), features, weights, strict=True)
    ]
    means = [(total - (0 if unbiased else m)) / (m * (m - 1)) for total in totals[:, 0].tolist()]
    return Outcome(
        float(weight_sums[1].sum()), [x, y], gradients, [Contrast(m, mean, mean) for mean in means]
    )
