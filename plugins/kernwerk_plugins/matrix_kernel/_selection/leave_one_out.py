"""Block descent's leave-one-out residuals, from one fit to all rows."""

import torch
from torch import Tensor

from kernwerk_plugins.linalg import centred_eigenpairs
from kernwerk_plugins.matrix_kernel._grams.sharded import AnyGramStack
from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate

# The precision of a kernel's log weight, so that a kernel that is dying away costs less than a regressor.
_PRIOR_PRECISION = 1e-3
# Bounds the work. The kernels of least weight are the ones left out.
_MAX_KERNELS = 256
# The least factor on 1 − leverage at fixed η. Below it, the first order is no guide.
_MIN_CORRECTION = 0.1


def leave_one_out_residuals(
    stack: AnyGramStack,
    y: Tensor,
    iterate: Iterate,
    ridge: float,
    roots: Tensor,
    copies: Tensor,
    learns_weights: bool,
) -> Tensor:
    """Block descent's (rows, outputs) leave-one-out residuals, from one fit with an intercept to all rows.

    With η and L fixed they are exact. But a learned η has seen the row too. To first order, its response to
    the targets is that of further regressors, one for each kernel in use, so these are added to the leverage.
    """
    weights = iterate.weights
    values, vectors = centred_eigenpairs(stack.combine(weights).matrix(), roots.to(y))
    gains, axes = torch.linalg.eigh(iterate.output_kernel)
    inverses = 1 / (values[:, None] * gains.clamp_min(0) + ridge)
    loadings = vectors.T @ y @ axes
    coefficients, precisions = vectors @ (loadings * inverses), vectors.square() @ inverses
    copies = copies[:, None].to(y)
    one_minus_leverage = (ridge * precisions - (copies - 1) * (1 - ridge * precisions)).clamp_min(1e-12)
    residuals = ridge * coefficients / one_minus_leverage
    count = min(int(weights.count_nonzero()), _MAX_KERNELS)
    if learns_weights and count > 1:
        shares, kept = weights.topk(count)
        parts = stack.images(coefficients * gains, kept) * shares[:, None, None]
        # Weights that all grow alike are a change of λ, which is held.
        parts = parts - (shares / shares.sum())[:, None, None] * parts.sum(0)
        parts = (parts.mT.contiguous() @ vectors).flatten(1)
        solved = parts * inverses.T.flatten()
        prior = _PRIOR_PRECISION * (loadings.square() * inverses).mean() + torch.finfo(y.dtype).tiny
        sizes, directions = torch.linalg.eigh(parts @ solved.T)
        whitened = (directions / (sizes.clamp_min(0) + prior).sqrt()).T @ solved
        leverages = (whitened.view(count, len(gains), -1) @ vectors.T).square().sum(0).T
        residuals /= (1 - copies * ridge * leverages / one_minus_leverage).clamp_min(_MIN_CORRECTION)
    return residuals @ axes.T
