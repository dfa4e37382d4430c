"""The function `hsic`: it converts and checks its arguments, adapts the kernels, and runs a back end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, as_codes, as_plain, as_tensor, is_categorical, pair_rows
from kernwerk_plugins.hsic._autograd import (
    MIN_ROWS,
    Estimator,
    HSICOptions,
    is_transformed,
    leave_untraced,
    precision_of,
    run_back_end,
)
from kernwerk_plugins.hsic._backends.common import SINGLE_RANK
from kernwerk_plugins.kernels import RBF, Delta

#: Made once, since a module cannot be made inside a compiled graph.
DELTA = Delta()

# Integers are codes if they have few values, or many rows for each.
FEW_CODES, _ROWS_FOR_A_CODE = 20, 10
# The sizes of fewer groups form a bell too often by chance.
_BELL_VALUES = 7


def hsic(
    x: Any,
    y: Any,
    x_kernel: Kernel | None = None,
    y_kernel: Kernel | None = None,
    estimator: Estimator = "biased",
    *,
    rank: int | None = None,
    fused: bool = False,
) -> Tensor:
    """Compute the Hilbert-Schmidt independence criterion of paired samples.

    The biased estimate is tr(KHLH)/(n−1)², for Gram matrices K and L and the centring matrix H. It is
    differentiable in x, y and the kernels' parameters, also twice. With fitted kernels it runs under
    `torch.compile(fullgraph=True)` and the transforms of `torch.func`, unless it has a `rank`. Those
    transforms and second derivatives take memory quadratic in n.

    An unfitted kernel is fitted to these samples. One with a `momentum` is updated from them, if it is in
    training mode and gradients are enabled.

    Args:
        x: (n, ...), a tensor, array or frame. A vector is one column, and further dimensions are flattened.
        y: (n, ...), paired with `x`.
        x_kernel: The kernel on x. By default an RBF with the median bandwidth, or `Delta` for integers.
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
    x, y = pair_samples(x, y, x_kernel, y_kernel)
    kernels = resolve_kernels(kernel_for_codes(x_kernel, x), kernel_for_codes(y_kernel, y))
    return estimate(x, y, *kernels, HSICOptions(estimator, rank, fused, SINGLE_RANK))


def estimate(
    x: Tensor,
    y: Tensor,
    x_kernel: Kernel,
    y_kernel: Kernel,
    options: HSICOptions,
    strata: Sequence[Tensor] | None = None,
) -> Tensor:
    """HSIC of (m, d) rows: adapt the kernels, then let a back end compute the value and its gradient.

    With `strata` of row numbers, it is the sum of each one's HSIC times its share of the rows.
    """
    if x.is_mps or y.is_mps:  # MPS has no float64.
        return estimate(x.cpu(), y.cpu(), x_kernel, y_kernel, options, strata).float().to("mps")
    kernels, dtype = (x_kernel, y_kernel), precision_of(x, y)
    with without_autocast(x):
        prepare_kernels(x, y, kernels, options)
        if strata is None:
            return run_back_end((x, y), kernels, options, dtype)
        order, sizes = torch.cat([*strata]).to(x.device), [*map(len, strata)]
        parts = zip(x[order].split(sizes), y[order].split(sizes), strict=True)
        totals = [run_back_end(rows, kernels, options, dtype) * len(rows[0]) for rows in parts]
        return torch.stack(totals).sum() / len(x)


def prepare_kernels(x: Tensor, y: Tensor, kernels: tuple[Kernel, Kernel], options: HSICOptions) -> None:
    """Check the (m, d) rows, and adapt the kernels to them."""
    estimator, names = options.estimator, options.names
    m = x.shape[0]
    check_paired(m, y.shape[0], names)
    if m < MIN_ROWS[estimator]:
        raise KernwerkError(
            f"The {estimator} HSIC needs at least {MIN_ROWS[estimator]} rows, not {m}. Use a larger "
            "batch, and drop or merge a last one that is too small."
        )
    _adapt(kernels[0], x, names[0])
    _adapt(kernels[1], y, names[1])


def pair_samples(x: Any, y: Any, x_kernel: Kernel | None, y_kernel: Kernel | None) -> tuple[Tensor, Tensor]:
    """A user's two arguments as rows. Where there is no kernel, what remains of integers are codes."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        x, y = pair_rows(x=x, y=y)
        # An array has no device of its own, and joins a tensor on that one's.
        device = next((each.device for each in (x, y) if isinstance(each, Tensor)), torch.device("cpu"))
        x, y = _convert(x, "x", x_kernel), _convert(y, "y", y_kernel)
        x, y = (x, y) if device.type == "mps" else (x.to(device), y.to(device))
    return as_rows(x), as_rows(y)


def _convert(values: Any, name: str, kernel: Kernel | None) -> Tensor:
    """In torch, amounts are floats by custom. In a table they are as often integers."""
    if isinstance(values, Tensor):
        return values
    values = as_plain(values)
    if is_categorical(values) and not values.hasnans:
        return as_codes(values)
    rows = as_rows(values, name)
    is_amount = kernel is None and holds_codes(rows) and not are_codes(rows.numpy(), name)
    return rows.double() if is_amount else rows


def kernel_for_codes(kernel: Kernel | None, rows: Tensor) -> Kernel | None:
    return DELTA if kernel is None and holds_codes(rows) else kernel


def resolve_kernels(first: Kernel | None, second: Kernel | None) -> tuple[Kernel, Kernel]:
    """The two kernels, with the default for any that is missing."""
    first, second = (RBF() if kernel is None else kernel for kernel in (first, second))
    for kernel in (first, second):
        if not isinstance(kernel, Kernel):
            raise KernwerkError(f"Expected a kernel such as RBF(1.0), not {kernel!r}.")
    if first is second and (first.needs_fit() or _has_momentum(first)):
        raise KernwerkError("One kernel cannot fit its bandwidth to both arguments. Make one for each.")
    return first, second


def _has_momentum(kernel: Kernel) -> bool:
    if not kernel._modules:  # The common case, which each training step asks twice.
        return bool(getattr(kernel, "momentum", 0))
    return any(getattr(part, "momentum", 0) for part in kernel.modules() if isinstance(part, Kernel))


def _adapt(kernel: Kernel, rows: Tensor, name: str) -> None:
    """Fit the kernel if needed. A running bandwidth is updated only in training steps."""
    follows = kernel.training and torch.is_grad_enabled() and _has_momentum(kernel)
    if is_transformed():
        if not (follows or kernel.needs_fit()):
            return
        raise KernwerkError(
            f"Under torch.func, the kernel on {name} cannot adapt to the data. Give it a bandwidth or call "
            "its fit first, and call eval() if it has a momentum."
        )
    kernel.ensure_fitted(rows)
    if follows:
        with torch.no_grad():
            leave_untraced(kernel.update, "a kernel with a momentum adapts to each training batch")(
                rows.detach()
            )


def check_paired(x_rows: int, y_rows: int, names: tuple[str, str] = ("x", "y")) -> None:
    if x_rows != y_rows:
        raise KernwerkError(
            f"HSIC needs paired rows, but found {x_rows} in {names[0]} and {y_rows} in {names[1]}."
        )


def as_rows(x: Any, name: str = "The samples") -> Tensor:
    x = x if isinstance(x, Tensor) else as_tensor(x, name)
    if x.ndim == 0 or 0 in x.shape[1:] or x.is_complex():
        raise KernwerkError(f"HSIC takes rows of real numbers, not {x.dtype} of shape {tuple(x.shape)}.")
    return x if x.ndim == 2 else x.unsqueeze(1) if x.ndim == 1 else x.flatten(1)


def without_autocast(x: Tensor) -> AbstractContextManager:
    device = x.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def holds_codes(rows: Tensor) -> bool:
    """Integers stand for groups or tokens. Several columns of bytes are pixels."""
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return False
    return rows.dtype != torch.uint8 or rows.shape[1] == 1


def are_codes(cells: np.ndarray, name: str) -> bool:
    """The columns of one array share their codes, as the tokens of a text do."""
    count = len(np.unique(cells))
    if count > cells.size / 2 or (count >= _BELL_VALUES and _form_a_bell(cells)):
        return False
    if count > max(FEW_CODES, cells.size / _ROWS_FOR_A_CODE):
        raise KernwerkError(
            f"The {count:,} different integers in {name} may be amounts or codes. Convert amounts to floats. "
            "For codes, give a pandas Categorical or the kernel Delta()."
        )
    return True


def _form_a_bell(cells: np.ndarray) -> bool:
    """Whether the frequencies rise and then tail off, as those of counts do. Tokens' only fall."""
    if int(cells.max()) - int(cells.min()) > cells.size:
        return False
    counts = np.bincount(cells.ravel().astype(np.int64) - cells.min())
    # The lowest single-peaked curve above the counts. Chance leaves no deep dip below it.
    hull = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    fifths = [part.mean() for part in np.array_split(counts[::-1], 5)][::-1]
    peak, noise = max(fifths), np.sqrt(max(fifths) / (len(counts) // 5))
    is_smooth = (hull - counts <= 4 * np.sqrt(hull)).all()
    return bool(is_smooth and fifths[0] + 3 * noise < peak and 4 * fifths[-1] < peak)
