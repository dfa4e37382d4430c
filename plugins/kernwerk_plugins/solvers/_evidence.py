"""Ridge regression that chooses its penalty by maximising the evidence (marginal likelihood)."""

import torch
from torch import Tensor

# Bounds the float64 copies of a long table.
_CHUNK_ROWS = 8192
# Per sample: eight values a decade, from nearly no penalty to nearly full shrinkage.
_PENALTIES = torch.logspace(-10, 3, 105, dtype=torch.float64)


def likeliest_ridge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return W, b and α of |xW + b − y|² + α|W|², where α maximises the Gaussian evidence.

    The columns are assumed to be standardised.
    """
    x_mean = sum(part.double().sum(0) for part in x.split(_CHUNK_ROWS)) / x.new_tensor(len(x)).double()
    y_mean = y.double().mean(0)
    y = y - y_mean
    if len(x) < x.shape[1]:
        _, roots, transposed = torch.linalg.svd(x - x_mean, full_matrices=False)
        values, vectors, cross = roots.square(), transposed.T, (x - x_mean).T @ y
    else:
        gram, cross = y.new_zeros(x.shape[1], x.shape[1]), y.new_zeros(x.shape[1], y.shape[1])
        for inputs, targets in zip(x.split(_CHUNK_ROWS), y.split(_CHUNK_ROWS), strict=True):
            centred = inputs - x_mean
            gram += centred.T @ centred
            cross += centred.T @ targets
        values, vectors = torch.linalg.eigh(gram)
    values, cross, alphas = values.clamp_min(0), vectors.T @ cross, len(x) * _PENALTIES.to(y)[:, None]
    residual_squares = (y.square().sum(0) - (1 / (values + alphas)) @ cross.square()).clamp_min(1e-300)
    negative_log_evidence = (len(x) - 1) * residual_squares.log().mean(1) + (values / alphas).log1p().sum(1)
    alpha = alphas[negative_log_evidence.argmin()].item()
    weight = vectors @ (cross / (values + alpha)[:, None])
    return weight, y_mean - x_mean @ weight, alpha
