"""The function `hsic`: argument checks, the choice of a back end, warnings and autograd."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, KernwerkWarning, Ranks, check_choice
from kernwerk_plugins.hsic._backends.dense import dense_gaussian
from kernwerk_plugins.hsic._backends.gaussian import NOT_FINITE_GRAM, as_gaussian
from kernwerk_plugins.hsic._backends.grams import GaussianGram, Gram, RecomputedGram
from kernwerk_plugins.hsic._backends.result import BackendResult, GramSummary
from kernwerk_plugins.hsic._backends.tiled import shared_tile_side, tiled
from kernwerk_plugins.kernels import RBF

Estimator = Literal["biased", "unbiased"]

#: The smallest batches for which the normalisers (m−1)² and m(m−3) are positive.
MIN_ROWS = {"biased": 2, "unbiased": 4}
# With fewer samples than this round number, a degenerate Gram matrix may be chance.
_MIN_ROWS_TO_WARN = 16
# Round limits for a degenerate Gram matrix, relative to its diagonal: a row's off-diagonal sum below the
# first is nearly the identity, and a mean entry above the second nearly constant.
_IDENTITY_LIMIT, _CONSTANT_LIMIT = 0.01, 0.999


@dataclass(frozen=True)
class HSICOptions:
    """How an estimate is computed."""

    estimator: Estimator = "biased"
    #: The most features for each kernel, or None for the exact value.
    rank: int | None = None
    fused: bool = False
    #: They all have the same rows, and divide the work.
    ranks: Ranks = field(default_factory=Ranks)
    #: What to call the two arguments in messages.
    names: tuple[str, str] = ("x", "y")

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, MIN_ROWS)
        if self.rank is not None and not (isinstance(self.rank, Integral) and self.rank >= 1):
            raise KernwerkError(f"rank is {self.rank!r}, but must be a whole number from 1 up, or None.")
        if self.fused and self.rank is not None:
            raise KernwerkError("The fused kernel computes the exact HSIC. Leave out rank, or fused.")


def hsic(
    x: Tensor,
    y: Tensor,
    x_kernel: Kernel | None = None,
    y_kernel: Kernel | None = None,
    estimator: Estimator = "biased",
    *,
    rank: int | None = None,
    fused: bool = False,
) -> Tensor:
    """Compute the Hilbert-Schmidt independence criterion of paired samples.

    The biased estimate is tr(KHLH)/(n−1)², for Gram matrices K and L and the centring matrix H. It is
    differentiable once in x, y and the kernels' parameters.

    An unfitted kernel is fitted to these samples. One with a `momentum` is updated from them, if it is in
    training mode and gradients are enabled.

    Args:
        x: (n, ...). A vector is one column, and further dimensions are flattened.
        y: (n, ...), paired with `x`.
        x_kernel: The kernel on x. By default an RBF with the median bandwidth.
        y_kernel: The kernel on y, with the same default.
        estimator: "biased" for tr(KHLH)/(n−1)², or "unbiased" for the U-statistic, which can be negative.
        rank: The maximum number of Nyström features for each kernel, for time linear in n. None is exact.
        fused: Whether to compute two Gaussian kernels with Triton, on an NVIDIA GPU. It excludes `rank`.

    Returns:
        A scalar, in float64 if x or y is, and otherwise in float32.

    Raises:
        KernwerkError: If the samples are unpaired or not finite, or there are fewer than 2 (unbiased: 4).

    Examples:
        >>> x = torch.linspace(-1, 1, 50)
        >>> round(hsic(x, x**2, RBF(1.0), RBF(1.0)).item(), 4)
        0.0031
    """
    return estimate(x, y, *resolve_kernels(x_kernel, y_kernel), HSICOptions(estimator, rank, fused))


def resolve_kernels(first: Kernel | None, second: Kernel | None) -> tuple[Kernel, Kernel]:
    """The two kernels, with the default for any that is missing."""
    first, second = (RBF() if kernel is None else kernel for kernel in (first, second))
    for kernel in (first, second):
        if not isinstance(kernel, Kernel):
            raise KernwerkError(f"Expected a kernel such as RBF(1.0), not {kernel!r}.")
    adapts = type(first).adapt is not Kernel.adapt and not first.fitted
    if first is second and (adapts or _has_momentum(first)):
        raise KernwerkError("One kernel cannot fit its bandwidth to both arguments. Make one for each.")
    return first, second


def _has_momentum(kernel: Kernel) -> bool:
    return any(getattr(part, "momentum", 0) for part in kernel.modules() if isinstance(part, Kernel))


def _adapted(kernel: Kernel, rows: Tensor) -> Kernel:
    """Fit the kernel if needed. A running bandwidth is updated only in training steps."""
    kernel.ensure_fitted(rows)
    if kernel.training and torch.is_grad_enabled() and _has_momentum(kernel):
        with torch.no_grad():
            kernel.update(rows.detach())
    return kernel


def estimate(x: Tensor, y: Tensor, x_kernel: Kernel, y_kernel: Kernel, options: HSICOptions) -> Tensor:
    x, y, estimator, names = as_rows(x), as_rows(y), options.estimator, options.names
    m = len(x)
    if len(y) != m:
        raise KernwerkError(
            f"HSIC needs paired rows, but found {m} in {names[0]} and {len(y)} in {names[1]}."
        )
    if m < MIN_ROWS[estimator]:
        raise KernwerkError(
            f"The {estimator} HSIC needs at least {MIN_ROWS[estimator]} rows, not {m}. Use a larger "
            "batch, and drop or merge a last one that is too small."
        )
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    unbiased, device = estimator == "unbiased", x.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        result = _compute((x, y), (_adapted(x_kernel, x), _adapted(y_kernel, y)), dtype, options)
    if not math.isfinite(result.total):
        raise KernwerkError(NOT_FINITE_GRAM)
    for summary, name in zip(result.summaries, names, strict=True):
        warn_if_degenerate(summary, name)
    return _PrecomputedGradient.apply(
        result, m * (m - 3) if unbiased else (m - 1) ** 2, dtype, *result.sources
    )


def _compute(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], dtype: torch.dtype, options: HSICOptions
) -> BackendResult:
    """Choose a back end and call it."""
    unbiased, names, ranks = options.estimator == "unbiased", options.names, options.ranks
    if options.rank is not None:
        from kernwerk_plugins.hsic._backends.low_rank import low_rank

        return low_rank(rows, kernels, unbiased, dtype, options.rank, ranks, names)
    if options.fused:
        from kernwerk_plugins.hsic._backends.fused import fused_gaussian

        u, v = (kernel.gaussian_features(x.double()) for kernel, x in zip(kernels, rows, strict=True))
        if fused := fused_gaussian(u, v, unbiased, dtype, ranks, names):
            return fused
    sides = [as_gaussian(kernel, x) for kernel, x in zip(kernels, rows, strict=True)]
    (first, second), m = sides, len(rows[0])
    dtype = dtype if first and second and float32_products_are_exact() else torch.float64
    is_one_tile = m <= shared_tile_side(m, rows[0].device, ranks)
    if first and second and is_one_tile and (small := dense_gaussian(first, second, unbiased, dtype)):
        return small

    def gram(index: int, dtype: torch.dtype) -> Gram:
        side, name = sides[index], names[index]
        return GaussianGram(side, dtype, name) if side else RecomputedGram(kernels[index], rows[index], name)

    y = gram(1, dtype)  # If either needs float64, both do.
    x = gram(0, y.diagonal.dtype)
    return tiled(x, y if x.diagonal.dtype == y.diagonal.dtype else gram(1, torch.float64), unbiased, ranks)


def as_rows(x: Tensor) -> Tensor:
    x = torch.as_tensor(x)
    if x.ndim == 0 or x.shape[1:].numel() == 0 or x.is_complex():
        raise KernwerkError(f"HSIC takes rows of real numbers, not {x.dtype} of shape {tuple(x.shape)}.")
    return x if x.ndim == 2 else x.reshape(len(x), x.shape[1:].numel())


class _PrecomputedGradient(torch.autograd.Function):
    """The gradient was found beside the value, while each tile was in cache; backward only scales it."""

    @staticmethod
    def forward(
        ctx: Any, result: BackendResult, normaliser: int, dtype: torch.dtype, *sources: Tensor
    ) -> Tensor:
        ctx.normaliser, ctx.gradients = normaliser, result.gradients
        return sources[0].new_full((), result.total / normaliser, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise KernwerkError("HSIC has no second derivative here. Differentiate without create_graph.")
        factor = (outer[0].item() if outer[0].is_cpu else outer[0]) / ctx.normaliser
        return (
            None,
            None,
            None,
            *(None if g is None else g * factor for g in ctx.gradients),
        )


def warn_if_degenerate(summary: GramSummary, name: str) -> None:
    if summary.rows < _MIN_ROWS_TO_WARN:
        return
    if summary.off_diagonal_magnitude * summary.rows < _IDENTITY_LIMIT * summary.min_diagonal:
        problem = "nearly the identity, so HSIC hardly measures dependence. Widen its bandwidth"
    elif summary.off_diagonal_mean >= _CONSTANT_LIMIT * summary.max_diagonal:
        problem = "nearly constant, so HSIC says little. If the values vary, standardise them or narrow it"
    else:
        return
    message = f"The kernel on {name} is {problem}."
    warnings.warn(message, KernwerkWarning, stacklevel=4)


def float32_products_are_exact() -> bool:
    """False where the user lets torch multiply float32 matrices in TF32 or bfloat16."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # Raised when a backend was given a precision of its own.
        return False
