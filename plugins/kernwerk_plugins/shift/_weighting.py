"""Importance weights by kernel mean matching."""

from typing import Any

import numpy as np
import torch

from kernwerk import Encoding, KernwerkError, as_plain, as_tensor, id_columns
from kernwerk.utils import warn
from kernwerk_plugins.shift._features import kernel_features

_MATCHING_RANK = 200
# Solvers take only positive weights.
_LEAST_WEIGHT = 1e-3


def kernel_mean_matching(rows: Any, new_rows: Any) -> np.ndarray:
    """Weigh training rows so that they resemble new ones (Huang et al. 2007).

    With the features φ of a Gaussian kernel, the weights w ≥ 0 minimise
    |Σ wᵢφ(xᵢ)/n − mean φ(z)|² + Σ wᵢ²/n². The second term is the variance of the weighted mean.

    Args:
        rows: The training inputs, (n, d) numbers in any units.
        new_rows: The new inputs, (m, d). If both are frames, their columns are matched by name and encoded as
            for a model, and those of `id_columns` are left out.

    Returns:
        (n,) positive weights with mean 1. Their effective sample size is (Σw)² / Σw².

    Raises:
        KernwerkError: If the shapes do not match, or a value is not finite.

    Examples:
        >>> x = np.linspace(-2, 2, 200)[:, None]
        >>> weights = kernel_mean_matching(x, x[100:])
        >>> bool(weights[150] > 1.5 > 0.1 > weights[50])
        True
    """
    from scipy.optimize import minimize

    x, z = _inputs(as_plain(rows), as_plain(new_rows))
    if not (x.ndim == z.ndim == 2 and x.shape[1] == z.shape[1] and x.numel() and z.numel()):
        raise KernwerkError(
            f"The rows have shapes {tuple(x.shape)} and {tuple(z.shape)}. Give (n, d) and (m, d)."
        )
    if not (x.isfinite().all() and z.isfinite().all()):
        raise KernwerkError("The rows hold NaN or infinity, or masked cells. Fill or remove those rows.")
    features = kernel_features(torch.cat([x, z]), _MATCHING_RANK).numpy()
    features = np.c_[features, np.ones(len(features))]  # The constant holds the mean weight near 1.
    own, total = features[: len(x)], len(x) * features[len(x) :].mean(0)

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        """The weights are max(Φ·point, 0), so the search has as many dimensions as there are features."""
        weights = np.maximum(own @ point, 0)
        return (weights @ weights + point @ point) / 2 - total @ point, own.T @ weights + point - total

    def hessian(point: np.ndarray) -> np.ndarray:
        active = own[own @ point > 0]
        return active.T @ active + np.eye(len(point))

    point = minimize(dual, np.eye(len(total))[-1], jac=True, hess=hessian, method="trust-exact").x
    weights = np.maximum(own @ point, _LEAST_WEIGHT)
    return weights / weights.mean()


def _inputs(rows: Any, new_rows: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if not (hasattr(rows, "columns") and hasattr(new_rows, "columns")):
        return as_tensor(rows, "rows").double(), as_tensor(new_rows, "new_rows").double()
    unused = id_columns(rows)
    for name, why in unused.items():
        warn(f"The column {name!r} {why}, and is left out. To use it, give arrays.")
    # The elapsed time would tell all later rows from all earlier ones.
    encoding = Encoding.of(rows.drop(columns=[*unused]), trend=False)
    return encoding.apply(rows), encoding.apply(new_rows)


def effective_rows(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))
