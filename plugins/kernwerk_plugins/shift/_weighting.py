"""Compare the inputs of two samples: importance weights by kernel mean matching, and a domain classifier."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import Encoding, KernwerkError, KernwerkWarning, Scaler, as_plain, as_tensor, id_columns
from kernwerk.utils import warn
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.linalg import NystromFeatures

_MATCHING_RANK = 200
# Solvers take only positive weights.
_LEAST_WEIGHT = 1e-3

_THIRDS = ["the third least like the new rows", "the middle third", "the third most like the new rows"]

# Enough for a median bandwidth to within a tenth.
_FITTED_ROWS = 256
# The number of features for the classifier of the two samples.
_CLASSIFIER_RANK = 100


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


def importance_weights(rows: TableRows) -> np.ndarray:
    return kernel_mean_matching(*_encode_samples(rows))


def effective_rows(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


@dataclass(frozen=True)
class NewRows:
    count: int
    #: How many have a value outside the training range.
    outside: int
    #: For each training row.
    weights: np.ndarray

    @property
    def effective_rows(self) -> float:
        return effective_rows(self.weights)


def group_by_similarity(rows: TableRows) -> TableRows:
    """Without groups of its own, a table's nearest thing to the shift is to hold out similar rows."""
    ranks = domain_probabilities(*_encode_samples(rows))[0].argsort(kind="stable").argsort()
    return replace(rows, groups=torch.from_numpy(ranks * len(_THIRDS) // len(ranks)), group_labels=_THIRDS)


def domain_probabilities(
    old: Tensor, new: Tensor, old_weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A domain classifier's probability that each sample's rows are new, were the samples of one size."""
    from sklearn.linear_model import LogisticRegression

    both, is_new = torch.cat([old, new]), np.arange(len(old) + len(new)) >= len(old)
    x = torch.cat([_standardise(both), kernel_features(both, _CLASSIFIER_RANK)], 1).numpy()
    weights = None if old_weights is None else np.r_[old_weights, np.ones(len(new))]
    with warnings.catch_warnings(action="ignore"):  # A rough fit serves.
        model = LogisticRegression(class_weight="balanced", max_iter=200).fit(x, is_new, weights)
    probabilities = model.predict_proba(x)[:, 1]
    return probabilities[~is_new], probabilities[is_new]


def _encode_samples(rows: TableRows) -> tuple[Tensor, Tensor]:
    assert rows.unlabelled is not None
    encoding = Encoding.of(rows.frame, rows.categorical, rows.missing)
    old, new = (encoding.apply(each, warn=False) for each in (rows.frame, rows.unlabelled))
    return drop_elapsed_time(old, encoding), drop_elapsed_time(new, encoding)


def drop_elapsed_time(inputs: Tensor, encoding: Encoding) -> Tensor:
    """Without the dates' elapsed times, which tell later rows from earlier ones whatever else has moved."""
    times = encoding.times
    return inputs[:, [place for place in range(inputs.shape[1]) if place not in times] or slice(None)]


def kernel_features(x: Tensor, rank: int) -> Tensor:
    """(n, up to rank), for a Gaussian kernel of median bandwidth on the standardised (n, d) rows."""
    x = _standardise(x)
    candidates = NystromFeatures.candidates(x)
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # A constant column is no fault.
        kernel = RBF().to(x).fit(candidates[:_FITTED_ROWS])
    return NystromFeatures.by_pivoting(kernel, candidates, rank, "rbf", 1e-3)(x)


def _standardise(x: Tensor) -> Tensor:
    """Standardise, and compress long tails, so that no rare category or outlier sets the distances."""
    return Scaler.of(x).apply(x, torch.float64).asinh()
