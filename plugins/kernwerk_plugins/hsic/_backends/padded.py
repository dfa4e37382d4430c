"""Gaussian HSIC of many small batches at once, for fits that train as one stacked model.

The batches differ in length, so they are padded, and the padding counts for nothing.
"""

import math

import torch
from torch import Tensor

# Exponentials that underflow are slow, and so are products of two tiny ones.
_LOWEST_EXPONENT = -300
# exp2 costs a third of what exp does.
_LOG2_E = math.log2(math.e)


def padded_hsic(x: Tensor, y: Tensor, mask: Tensor) -> Tensor:
    """The biased HSIC of each of f batches, as (f,), under Gaussian kernels of bandwidth 1.

    `x` and `y` are (f, n, ...) in float64, and `mask` is (f, n), with 0 for padding. The result has a first
    derivative in `y`, which is written out, as autograd would pass over the Gram matrices twice as often.
    """
    rows, mask = y.detach(), mask.to(y).unsqueeze(2)
    count, gram = mask.sum(1, keepdim=True), _gaussian_grams(x)
    means = gram @ (shares := mask / count)
    shifts = means - means.mT @ shares / 2
    products = gram.sub_(shifts).sub_(shifts.mT).mul_(_gaussian_grams(rows))
    sums = products @ torch.cat([mask, mask * rows], 2) * (mask / (count - 1).square())
    totals, pulls = sums[..., :1], sums[..., 1:]
    return totals.sum((1, 2)) + (2 * (pulls - totals * rows) * (y - rows)).sum((1, 2))


def _gaussian_grams(rows: Tensor) -> Tensor:
    if rows.shape[2] == 1:
        exponents = (rows - rows.mT).square_().mul_(-_LOG2_E / 2)
    else:
        squares = rows.square().sum(2, keepdim=True)
        exponents = (squares + squares.mT).baddbmm_(rows, rows.mT, beta=-_LOG2_E / 2, alpha=_LOG2_E)
    return exponents.clamp_(_LOWEST_EXPONENT, 0).exp2_()
