"""Centred kernel alignment: HSIC, normalised to compare two representations of the same samples."""

from typing import Any

import torch
from torch import Tensor

from kernwerk import Kernel
from kernwerk_plugins.hsic._autograd import (
    Estimator,
    HSICOptions,
    check_total,
    is_traced,
    precision_of,
    run_back_end,
    value_and_result,
)
from kernwerk_plugins.hsic._backends.common import ENTRY_RANGE, float32_products_are_exact, real_state
from kernwerk_plugins.hsic._backends.dense import are_linear, centred_rows, linear_hsic
from kernwerk_plugins.hsic._statistic import (
    SINGLE_RANK,
    kernel_for_codes,
    pair_samples,
    prepare_kernels,
    resolve_kernels,
    without_autocast,
)
from kernwerk_plugins.kernels import Linear

# The unbiased estimate's rounding, as a share of the biased one, with room for some thousand rows.
_ROUNDING = {torch.float32: 1e-4, torch.float64: 1e-11}
# From so many cells on, linear kernels are tried in float32, which may lose this factor to cancellation.
_MIN_FLOAT32_CELLS, _MAX_CANCELLATION = 2**15, 30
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
        terms, rounding = (
            _linear_terms(rows, options) if are_linear(kernels) else _terms(rows, kernels, options)
        )
    # The unbiased estimate is exactly 0 for one-hot rows, or if a single row differs. The rest is noise.
    is_real = terms[1:] > rounding
    if not are_linear(kernels):  # Centring makes constant rows exactly 0.
        is_real &= torch.stack([(each != each[:1]).any() for each in rows])
    return terms * torch.cat([is_real.all()[None], is_real])


def _linear_terms(rows: tuple[Tensor, Tensor], options: HSICOptions) -> tuple[Tensor, Tensor]:
    """The three terms, and how large rounding alone can make the last two."""
    m, unbiased = rows[0].shape[0], options.estimator == "unbiased"
    is_large = m * (rows[0].shape[1] + rows[1].shape[1]) >= _MIN_FLOAT32_CELLS
    is_narrow = all(each.is_floating_point() and each.dtype != torch.float64 for each in rows)
    if is_large and is_narrow and not is_traced() and float32_products_are_exact():
        x, y = (centred_rows(each, torch.float32) for each in rows)
        terms = linear_hsic(x, y, unbiased, own_too=True).double() / options.normaliser(m)
        # The unbiased estimate subtracts the diagonal's squares, of which most must not cancel.
        diagonals = torch.stack([torch.linalg.vector_norm(each.detach(), dim=1) for each in (x, y)]).double()
        least = (diagonals**4).sum(1) / (m * m * _MAX_CANCELLATION) + ENTRY_RANGE**-2
        if (terms[1:] > least).all() and terms.isfinite().all():
            return terms, least
    x, y = map(centred_rows, rows)
    totals = check_total(linear_hsic(x, y, unbiased, own_too=True), rows, options.names)
    # No sum in a linear HSIC exceeds the squared total variance.
    variances = torch.stack([torch.linalg.vector_norm(each.detach()) for each in (x, y)]).square() / (m - 1)
    return totals / options.normaliser(m), 1e-13 * variances.square()


def _terms(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions
) -> tuple[Tensor, Tensor | float]:
    """The same for any kernels. The first term's pass may give the others too, without their gradients."""
    if is_traced():
        first, own_total = run_back_end(rows, kernels, options, torch.float64), None
    else:
        first, result = value_and_result(rows, kernels, options, torch.float64)
        own_total = result.own_total

    def own_term(side: int, estimator: Estimator) -> Tensor:
        x, kernel, name = rows[side], kernels[side], options.names[side]
        own = HSICOptions(estimator, ranks=SINGLE_RANK, names=(name, name))
        learns = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *real_state(kernel).values()))
        if own_total is None or learns:
            return run_back_end((x, x), (kernel, kernel), own, torch.float64)
        return first.new_full((), own_total(side, estimator == "unbiased") / own.normaliser(x.shape[0]))

    terms = torch.stack([first, own_term(0, options.estimator), own_term(1, options.estimator)])
    if options.estimator == "biased":
        return terms, 0.0
    with torch.no_grad():
        return terms, _ROUNDING[precision_of(*rows)] * torch.stack(
            [own_term(0, "biased"), own_term(1, "biased")]
        )


def _alignment(terms: Tensor) -> Tensor:
    is_defined = (terms[1:] > 0).all()
    # The inner `where` keeps NaN out of the gradient. Only rounding can take the ratio beyond ±1.
    roots = torch.where(is_defined, terms[1:], 1).sqrt()
    ratio = terms[0] / (roots[0] * roots[1])
    return torch.where(is_defined, ratio.clamp(-1, 1), 0)
