"""Centring a Gram matrix, and the two terms of tr(KHLH).

Let A be K centred as for the U-statistic, with zeros on its diagonal and as
its row sums. Then HKH = A + H·diag(a)·H for some a, and likewise B and b for L. The terms are orthogonal:

    tr(KHLH) = ΣA∘B + (1 − 2/m)·Σab + Σa·Σb/m²

The first term is the unbiased estimator's, and grows like m². The rest, the diagonal term, grows like m.
"""

from typing import Any

import torch
from torch import Tensor

#: A NumPy array or a tensor.
Array = Any


def centring_shifts(sums: Array, total: Array | float, m: int, unbiased: bool) -> Array:
    """The s for which Kᵢⱼ − sᵢ − sⱼ is the centred matrix, from K's row sums and their total.

    For the unbiased estimator, the sums leave out the diagonal. Arrays and tensors serve alike.
    """
    if not unbiased:
        return (sums - total / (2 * m)) / m
    return sums / 2 if m == 2 else (sums - total / (2 * (m - 1))) / (m - 2)


def centre(gram: Array, shifts: Array) -> Array:
    """Subtract the shifts from the rows and the columns, in place."""
    gram -= shifts
    gram -= shifts[:, None]
    return gram


def centred(gram: Tensor, unbiased: bool) -> Tensor:
    """The centred matrix, by differentiable operations. For the unbiased estimator its diagonal is zero."""
    counted = 1 - torch.eye(len(gram), dtype=gram.dtype, device=gram.device) if unbiased else 1
    gram = gram - gram[0, 1].detach()  # Makes a constant matrix exactly zero.
    sums = (gram * counted).sum(1)
    shifts = centring_shifts(sums, sums.sum(), len(gram), unbiased)
    return (gram - shifts - shifts[:, None]) * counted


def split_terms(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and a, as defined above. The Gram matrix is overwritten."""
    diagonal, sums = gram.diagonal().clone(), gram.fill_diagonal_(0).sum(1)
    shifts = centring_shifts(sums, sums.sum(), len(sums), unbiased=True)
    return centre(gram, shifts).fill_diagonal_(0), diagonal.sub_(shifts, alpha=2)


def centred_diagonal(b: Tensor) -> Tensor:
    """The diagonal of H·diag(b)·H, whose product with a is the diagonal term."""
    m = b.shape[-1]
    return (1 - 2 / m) * b + b.mean(-1, keepdim=True) / m


def augment_features(features: Tensor) -> Tensor:
    """Append each sample's squared norm, and a 1, to its features."""
    norms = torch.linalg.vecdot(features, features).unsqueeze(1)
    return torch.cat([features, norms, torch.ones_like(norms)], 1)


def feature_terms(moments: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """ΣA∘B and the diagonal term, from the sums of products of two sides' `augment_features` features."""
    x_sums, y_sums = moments[:, -1], moments[-1]
    whole = torch.addr(moments[:-2, :-2], x_sums[:-2], y_sums[:-2], alpha=-1 / m).square().sum()
    if m == 2:  # A is 0.
        return whole * 0, whole
    a, b = _diagonal_weights(x_sums, m), _diagonal_weights(y_sums, m)
    diagonal = (1 - 2 / m) * (a @ moments @ b) + (a @ x_sums) * (b @ y_sums) / m**2
    return whole - diagonal, diagonal


def _diagonal_weights(sums: Tensor, m: int) -> Tensor:
    """The combination of a row's columns that is its entry of a: nearly |features − their mean|²."""
    mean = sums[:-2] / m
    squared = mean @ mean
    constant = squared - (sums[-2] / m - squared) / (m - 1)
    return torch.cat([-2 * mean, torch.stack([torch.ones_like(constant), constant])]) * (m / (m - 2))
