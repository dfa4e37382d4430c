"""Kernel features for comparing two samples, and how much each row looks like the second."""

import warnings

import numpy as np
import torch
from torch import Tensor

from kernwerk import Encoding, KernwerkWarning, Scaler
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.linalg import NystromFeatures

# Enough for a median bandwidth to within a tenth.
_FITTED_ROWS = 256
# The number of features for the classifier of the two samples.
_CLASSIFIER_RANK = 100


def _standardise(x: Tensor) -> Tensor:
    """Standardise, and compress long tails, so that no rare category or outlier sets the distances."""
    return Scaler.of(x).apply(x, torch.float64).asinh()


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
