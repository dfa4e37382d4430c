"""The least value of a quadratic form on the simplex, as stacking needs it."""

import numpy as np
import torch
from torch import Tensor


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
