"""The function `hsic`: it checks its arguments, adapts the kernels, and joins a back end to autograd.

| Caller | Two Gaussian kernels | Other kernels |
| --- | --- | --- |
| plain autograd | the gradient comes with the value | the same |
| `torch.compile` | the same, as one opaque operator | whole matrices |
| `torch.func`, or a second derivative | whole matrices | whole matrices |

Two linear kernels are ordinary PyTorch operations for every caller.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks, as_codes, as_plain, as_tensor, check_choice, pair_rows
from kernwerk.utils import warn
from kernwerk_plugins.hsic._backends.common import (
    NOT_FINITE_GRAM,
    SINGLE_RANK,
    BackendResult,
    GaussianInput,
    GramSummary,
    Input,
    as_input,
    not_finite_error,
)
from kernwerk_plugins.hsic._backends.dense import are_linear, dense_hsic, linear_hsic
from kernwerk_plugins.hsic._backends.tiled import tiled_hsic
from kernwerk_plugins.kernels import RBF, Delta

Estimator = Literal["biased", "unbiased"]

#: The smallest batches for which the normalisers (m−1)² and m(m−3) are positive.
MIN_ROWS = {"biased": 2, "unbiased": 4}

#: Made once, since a module cannot be made inside a compiled graph.
DELTA = Delta()

Function = TypeVar("Function", bound=Callable[..., Any])

# A float64 matrix of this side takes 134 MB. Beyond it, a graph would rather break than hold several.
_MAX_COMPILED_ROWS = 4096
_NO_RANK = "HSIC with a rank has only first derivatives, by backward(). Leave out rank."


# The compiler's cache on disk holds the operator's shapes and backward formula, but knows it only by name. So
# those stay in this file, and the name changes with it.
_OPERATOR = f"kernwerk::gaussian_hsic_{zlib.crc32(Path(__file__).read_bytes()):x}"

# With fewer samples than this, a degenerate Gram matrix may be chance.
_MIN_ROWS_TO_WARN = 16
# Limits for a degenerate Gram matrix, relative to its diagonal: a row's off-diagonal sum below the
# first is nearly the identity, and a mean entry above the second nearly constant.
_IDENTITY_LIMIT, _CONSTANT_LIMIT = 0.01, 0.999

# Integers are codes if they have few values, or many rows for each.
FEW_CODES, _ROWS_FOR_A_CODE = 20, 10
# The sizes of fewer groups form a bell too often by chance.
_BELL_VALUES = 7


@dataclass(frozen=True)
class HSICOptions:
    """How an estimate is computed."""

    estimator: Estimator = "biased"
    #: The most features for each kernel, or None for the exact value.
    rank: int | None = None
    fused: bool = False
    #: They all have the same rows, and divide the work. Give it by name in traced code: torch.compile
    #: cannot read this default.
    ranks: Ranks = SINGLE_RANK
    #: What to call the two arguments in messages.
    names: tuple[str, str] = ("x", "y")

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, MIN_ROWS)
        if self.rank is not None and not (isinstance(self.rank, Integral) and self.rank >= 1):
            raise KernwerkError(f"rank is {self.rank!r}, but must be a whole number from 1 up, or None.")
        if self.fused and self.rank is not None:
            raise KernwerkError("The fused kernel computes the exact HSIC. Leave out rank, or fused.")

    def normaliser(self, m: int) -> int:
        return m * (m - 3) if self.estimator == "unbiased" else (m - 1) ** 2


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


def estimate(x: Tensor, y: Tensor, x_kernel: Kernel, y_kernel: Kernel, options: HSICOptions) -> Tensor:
    """HSIC of (m, d) rows: adapt the kernels, then let a back end compute the value and its gradient."""
    if x.is_mps or y.is_mps:  # MPS has no float64.
        return estimate(x.cpu(), y.cpu(), x_kernel, y_kernel, options).float().to("mps")
    kernels = x_kernel, y_kernel
    with without_autocast(x):
        prepare_kernels(x, y, kernels, options)
        return run_back_end((x, y), kernels, options, precision_of(x, y))


def prepare_kernels(x: Tensor, y: Tensor, kernels: tuple[Kernel, Kernel], options: HSICOptions) -> None:
    """Check the (m, d) rows, and adapt the kernels to them."""
    estimator, names = options.estimator, options.names
    check_paired(m := x.shape[0], y.shape[0], names)
    if m < MIN_ROWS[estimator]:
        raise KernwerkError(
            f"The {estimator} HSIC needs at least {MIN_ROWS[estimator]} rows, not {m}. Use a larger "
            "batch, and drop or merge a last one that is too small."
        )
    _adapt(kernels[0], x, names[0])
    _adapt(kernels[1], y, names[1])


def run_back_end(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions, dtype: torch.dtype
) -> Tensor:
    """HSIC under kernels that are fitted, as a scalar of this dtype."""
    unbiased, m = options.estimator == "unbiased", rows[0].shape[0]
    if options.rank is None and not options.fused and are_linear(kernels):
        (total,) = linear_hsic(rows, unbiased, [(0, 1)])
    elif is_transformed():
        if options.rank is not None:
            raise KernwerkError(_NO_RANK)
        total = dense_hsic(
            [as_input(kernel, x, True) for kernel, x in zip(kernels, rows, strict=True)], unbiased
        )
    elif not torch.compiler.is_compiling():  # The usual case.
        return _run_eagerly(rows, kernels, options, dtype)
    elif options.rank is not None or options.ranks.count > 1:
        return leave_untraced(_run_eagerly, "it has a rank, or is divided among processes")(
            rows, kernels, options, dtype
        )
    else:
        x, y = (as_input(kernel, x, True) for kernel, x in zip(kernels, rows, strict=True))
        if isinstance(x, GaussianInput) and isinstance(y, GaussianInput):
            wanted = [each.source.requires_grad and torch.is_grad_enabled() for each in (x, y)]
            settings = *wanted, unbiased, options.fused, precision_of(*rows)
            total = _gaussian_operator(x.source, y.source, *settings, *options.names)[0]
            return (total / options.normaliser(m)).to(dtype)
        if m > _MAX_COMPILED_ROWS or options.fused:
            reason = f"its kernels are not Gaussian, and it has over {_MAX_COMPILED_ROWS} rows"
            return leave_untraced(_run_eagerly, reason)(rows, kernels, options, dtype)
        total = dense_hsic((x, y), unbiased)
    return (check_total(total, rows, options.names) / options.normaliser(m)).to(dtype)


def _run_eagerly(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions, dtype: torch.dtype
) -> Tensor:
    inputs, precision = None, precision_of(*rows)
    if options.rank is None:
        inputs = as_input(kernels[0], rows[0], options.fused), as_input(kernels[1], rows[1], options.fused)
        result = exact_hsic(*inputs, precision, options)
    else:
        from kernwerk_plugins.hsic._backends.low_rank import low_rank_hsic

        unbiased = options.estimator == "unbiased"
        result = low_rank_hsic(rows, kernels, unbiased, precision, options.rank, options.ranks, options.names)
    check_result(result, options.names)
    return _PrecomputedGradient.apply((result, inputs, options, dtype), *result.sources)


def exact_hsic(x: Input, y: Input, dtype: torch.dtype, options: HSICOptions) -> BackendResult:
    unbiased, names, ranks = options.estimator == "unbiased", options.names, options.ranks
    if options.fused:
        from kernwerk_plugins.hsic._backends.triton_checks import fused_gaussian

        u, v = (each.source if isinstance(each, GaussianInput) else None for each in (x, y))
        if found := fused_gaussian(u, v, unbiased, dtype, ranks, names):
            return found
    if isinstance(x, GaussianInput) and isinstance(y, GaussianInput) and x.source.is_cpu and y.source.is_cpu:
        from kernwerk_plugins.hsic._backends.cpu.statistic import fused_cpu_hsic

        return fused_cpu_hsic((x, y), unbiased, dtype, ranks, names)
    return tiled_hsic((x, y), unbiased, dtype, ranks, names)


def check_result(result: BackendResult, names: tuple[str, str]) -> None:
    if not math.isfinite(result.total):
        raise KernwerkError(NOT_FINITE_GRAM)
    for summary, name in zip(result.summaries, names, strict=True):
        warn_if_degenerate(summary, name)


def warn_if_degenerate(summary: GramSummary, name: str) -> None:
    if summary.rows < _MIN_ROWS_TO_WARN:
        return
    if summary.off_diagonal_magnitude * summary.rows < _IDENTITY_LIMIT * summary.min_diagonal:
        problem = (
            "nearly the identity, so HSIC hardly measures dependence. Widen its bandwidth, or convert "
            "integers that are not codes to floats"
        )
    elif summary.off_diagonal_mean >= _CONSTANT_LIMIT * summary.max_diagonal:
        problem = "nearly constant, so HSIC says little. If the values vary, standardise them or narrow it"
    else:
        return
    warn(f"The kernel on {name} is {problem}.")


class _PrecomputedGradient(torch.autograd.Function):
    """The gradient was found beside the value, while each tile was in cache; backward only scales it."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[BackendResult, Sequence[Input] | None, HSICOptions, torch.dtype],
        *sources: Tensor,
    ) -> Tensor:
        result, inputs, options, dtype = call
        ctx.gradients, ctx.unbiased = result.gradients, options.estimator == "unbiased"
        # Only a second derivative reads the sources. Autograd frees them, but refuses inference tensors.
        ctx.inputs = inputs and [each.without_tensors() for each in inputs]
        ctx.constants = [source if source.is_inference() else None for source in sources]
        ctx.save_for_backward(*[None if source.is_inference() else source for source in sources])
        ctx.normaliser = options.normaliser(sources[0].shape[0])
        return sources[0].new_full((), result.total / ctx.normaliser, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _differentiable_gradients(ctx) if torch.is_grad_enabled() else ctx.gradients
        # A number is quicker than a tensor, where reading it neither waits nor cuts a graph or a batch.
        is_plain = outer[0].is_cpu and not torch.is_grad_enabled() and torch._C._has_storage(outer[0])
        factor = (outer[0].item() if is_plain else outer[0]) / ctx.normaliser
        return None, *[None if gradient is None else gradient * factor for gradient in gradients]


def _differentiable_gradients(ctx: Any) -> list[Tensor | None]:
    if ctx.inputs is None:
        raise KernwerkError(_NO_RANK)
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    sources = [constant.clone() if saved is None else saved for saved, constant in pairs]
    # Aliases keep the derivatives partial, also where y is x, or is computed from it.
    aliases = [source.view_as(source) for source in sources]
    wanted = [alias for alias in aliases if alias.requires_grad]
    total = dense_hsic(ctx.inputs, ctx.unbiased, aliases)
    found = iter(torch.autograd.grad(total, wanted, create_graph=True, allow_unused=True))
    return [next(found) if alias.requires_grad else None for alias in aliases]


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
    if getattr(values, "ndim", None) == 1 and values.dtype.name == "category" and not values.hasnans:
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


def is_transformed() -> bool:
    """Whether this runs inside `grad`, `vmap` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def leave_untraced(function: Function, reason: str) -> Function:
    """Keep the compiler out of a function. Under `fullgraph=True`, its error gives the reason."""
    if not torch.compiler.is_compiling():
        return function
    torch._dynamo.graph_break(msg=f"HSIC cannot be compiled here: {reason}.")
    return torch.compiler.disable(function)


def precision_of(x: Tensor, y: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32


def check_total(total: Tensor, rows: tuple[Tensor, Tensor], names: tuple[str, str]) -> Tensor:
    """Return `total` if it is finite. Under `vmap`, the check reads the whole batch behind a tensor."""
    if torch.compiler.is_compiling():
        if not is_transformed():
            torch._assert_async(
                total.isfinite().all(), f"HSIC found NaN or infinity in {' or '.join(names)}."
            )
    elif not torch.func.debug_unwrap(total.isfinite()).all():
        for x, name in zip(rows, names, strict=True):
            if not torch.func.debug_unwrap(x.isfinite()).all():
                raise not_finite_error(name)
        raise KernwerkError(NOT_FINITE_GRAM)
    return total


@torch.library.custom_op(_OPERATOR, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _gaussian_operator(
    u: Tensor,
    v: Tensor,
    wants_u: bool,
    wants_v: bool,
    unbiased: bool,
    fused: bool,
    precision: torch.dtype,
    u_name: str,
    v_name: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Σ K̃∘L for Gaussian features, and its gradient in each, which is empty unless it is wanted."""
    options = HSICOptions("unbiased" if unbiased else "biased", fused=fused, names=(u_name, v_name))
    with torch.enable_grad():
        x, y = (GaussianInput(z.detach().requires_grad_(w), 1.0) for z, w in ((u, wants_u), (v, wants_v)))
        result = exact_hsic(x, y, precision, options)
    check_result(result, options.names)
    first, second = (
        z.new_empty(0) if gradient is None else gradient.to(z.dtype).contiguous()
        for z, gradient in zip((u, v), result.gradients, strict=True)
    )
    return u.new_full((), result.total, dtype=torch.float64), first, second


@_gaussian_operator.register_fake
def _shapes(u: Tensor, v: Tensor, wants_u: bool, wants_v: bool, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    gradients = u.new_empty(u.shape if wants_u else 0), v.new_empty(v.shape if wants_v else 0)
    return u.new_empty((), dtype=torch.float64), *gradients


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _scale_gradients(ctx: Any, outer: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise KernwerkError("A compiled HSIC has no second derivative. Call it outside torch.compile.")
    gradients = (gradient * outer if gradient.ndim == 2 else None for gradient in ctx.saved_tensors)
    return *gradients, *[None] * 7


_gaussian_operator.register_autograd(_scale_gradients, setup_context=_keep_gradients)


def holds_codes(rows: Tensor) -> bool:
    """Integers stand for groups or tokens. Several columns of bytes are pixels."""
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return False
    return rows.dtype != torch.uint8 or rows.shape[1] == 1


def are_codes(cells: np.ndarray, name: str) -> bool:
    """The columns of one array share their codes, as the tokens of a text do."""
    if (count := len(np.unique(cells))) > cells.size / 2 or (count >= _BELL_VALUES and _form_a_bell(cells)):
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
