"""Centred kernel alignment: HSIC, normalised to compare two representations of the same samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernwerk import Kernel
from kernwerk_plugins.hsic._autograd import Estimator, HSICOptions, check_total, precision_of, run_back_end
from kernwerk_plugins.hsic._backends.dense import are_linear, linear_hsic
from kernwerk_plugins.hsic._statistic import (
    SINGLE_RANK,
    kernel_for_codes,
    pair_samples,
    prepare_kernels,
    resolve_kernels,
    without_autocast,
)
from kernwerk_plugins.kernels import Linear

_PAIRS = (0, 1), (0, 0), (1, 1)
# The unbiased estimate's rounding, as a share of the biased one, with room for some thousand rows.
_ROUNDING = {torch.float32: 1e-4, torch.float64: 1e-11}
# Made once, since a module cannot be made inside a compiled graph.
_LINEAR = Linear()


def cka(
    x: Any,
    y: Any,
    x_kernel: Kernel | None = None,
    y_kernel: Kernel | None = None,
    estimator: Estimator = "unbiased",
) -> Tensor:
    """Compute the centred kernel alignment HSIC(x, y) / √(HSIC(x, x)·HSIC(y, y)).

    It is differentiable, and composes with `torch.compile` and `torch.func` as `hsic` does. To accumulate it
    over batches, use `CKA`.

    Args:
        x: (n, ...), a tensor, array or frame. A vector is one column, and further dimensions are flattened.
        y: (n, ...), paired with `x`. Its width may differ.
        x_kernel: The kernel on x. By default linear, or `Delta` for integers.
        y_kernel: The kernel on y, with the same default.
        estimator: "unbiased" gives −1 to 1, and about 0 for unrelated samples. "biased" gives 0 to 1, but
            nears 1 for any data once the columns outnumber the rows.

    Returns:
        A scalar, in float64 if x or y is, and otherwise in float32. It is 0, with a gradient of 0, if
            HSIC(x, x) or HSIC(y, y) is not positive beyond rounding, as for a constant.

    Raises:
        KernwerkError: If the samples are unpaired or not finite, or there are fewer than 4 (biased: 2).

    Examples:
        >>> x = torch.randn(100, 3)
        >>> round(cka(x, 5 * x.flip(1) + 1).item(), 4)
        1.0
    """
    x, y = pair_samples(x, y, x_kernel, y_kernel)
    if x.is_mps or y.is_mps:  # MPS has no float64.
        return cka(x.cpu(), y.cpu(), x_kernel, y_kernel, estimator).float().to("mps")
    kernels = (
        _LINEAR if k is None else k for k in (kernel_for_codes(x_kernel, x), kernel_for_codes(y_kernel, y))
    )
    return _alignment(_alignment_terms(x, y, resolve_kernels(*kernels), estimator)).to(precision_of(x, y))


def _alignment_terms(x: Tensor, y: Tensor, kernels: tuple[Kernel, Kernel], estimator: Estimator) -> Tensor:
    """HSIC(x, y), HSIC(x, x) and HSIC(y, y), in float64, as they grow with the fourth power of the data."""
    rows, options = (x, y), HSICOptions(estimator, ranks=SINGLE_RANK)
    with without_autocast(x):
        prepare_kernels(x, y, kernels, options)
        if are_linear(kernels):
            totals = check_total(
                torch.stack(linear_hsic(rows, estimator == "unbiased", _PAIRS)), rows, options.names
            )
            # No sum in a linear HSIC exceeds the squared total variance.
            variances = torch.stack([each.detach().double().var(0).sum() for each in rows])
            terms, rounding = totals / options.normaliser(rows[0].shape[0]), 1e-13 * variances.square()
        else:
            terms = _kernel_terms(rows, kernels, estimator, _PAIRS)
            if estimator == "biased":
                return terms
            with torch.no_grad():
                rounding = _ROUNDING[precision_of(*rows)] * _kernel_terms(rows, kernels, "biased", _PAIRS[1:])
    # The unbiased estimate is exactly 0 for one-hot rows, or if a single row differs. The rest is noise.
    is_real = terms[1:] > rounding
    return terms * torch.cat([is_real.all()[None], is_real])


def _kernel_terms(
    rows: tuple[Tensor, Tensor],
    kernels: tuple[Kernel, Kernel],
    estimator: Estimator,
    pairs: Sequence[tuple[int, int]],
) -> Tensor:
    terms = []
    for a, b in pairs:
        options = HSICOptions(estimator, ranks=SINGLE_RANK, names=("xy"[a], "xy"[b]))
        terms.append(run_back_end((rows[a], rows[b]), (kernels[a], kernels[b]), options, torch.float64))
    return torch.stack(terms)


def _alignment(terms: Tensor) -> Tensor:
    is_defined = (terms[1:] > 0).all()
    # The inner `where` keeps NaN out of the gradient. Only rounding can take the ratio beyond ±1.
    ratio = terms[0] / torch.where(is_defined, terms[1:], 1).sqrt().prod()
    return torch.where(is_defined, ratio.clamp(-1, 1), 0)
