"""Chooses a back end, and joins it to autograd, `torch.compile` and `torch.func`.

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
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks, check_choice
from kernwerk.utils import warn
from kernwerk_plugins.hsic._backends.common import (
    NOT_FINITE_GRAM,
    SINGLE_RANK,
    BackendResult,
    FormInput,
    GramSummary,
    Input,
    form_of,
    gaussian_input,
    not_finite_error,
    torch_input,
)
from kernwerk_plugins.hsic._backends.dense import are_linear, centred_rows, dense_hsic, linear_hsic
from kernwerk_plugins.hsic._backends.low_rank import block_size, low_rank_hsic
from kernwerk_plugins.hsic._backends.tiled import tiled_hsic
from kernwerk_plugins.hsic._backends.whole import is_small, whole_hsic

Estimator = Literal["biased", "unbiased"]

#: The smallest batches for which the normalisers (m−1)² and m(m−3) are positive.
MIN_ROWS = {"biased": 2, "unbiased": 4}

Function = TypeVar("Function", bound=Callable[..., Any])

# A float64 matrix of this side takes 134 MB. Beyond it, a graph would rather break than hold several.
_MAX_COMPILED_ROWS = 4096
_NO_RANK = "HSIC with a rank has only first derivatives, by backward(). Leave out rank."


# The compiler's cache on disk holds the operator's shapes and backward formula, but knows it only by name. So
# those stay in this file, and the name changes with it.
_OPERATOR = f"kernwerk::gaussian_hsic_{zlib.crc32(Path(__file__).read_bytes()):x}"

# Work is counted for each pair of rows, as this plus the columns. Below the limits, Numba would save a step a
# fraction of a millisecond, after compiling for seconds. Batches of 128 stay below the first, and of 64 below
# the second, also where a last batch is merged into them.
_ENTRY_WORK, _MIN_GAUSSIAN_WORK, _MIN_WORK = 128, 8_400_000, 1_800_000
# A run validates on batches of up to 1,535 rows, but only a few times in an epoch.
_MIN_VALIDATION_WORK = 600_000_000
# The training steps that each kernel has made on a GPU, and how many go by from one check to the next.
_STEPS, _STEPS_BETWEEN_CHECKS = WeakKeyDictionary[Kernel, int](), 100

# With fewer samples than this, a degenerate Gram matrix may be chance.
_MIN_ROWS_TO_WARN = 16
# Limits for a degenerate Gram matrix, relative to its diagonal: a row's off-diagonal sum below the
# first is nearly the identity, and a mean entry above the second nearly constant.
_IDENTITY_LIMIT, _CONSTANT_LIMIT = 0.01, 0.999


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


def run_back_end(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions, dtype: torch.dtype
) -> Tensor:
    """HSIC under kernels that are fitted, as a scalar of this dtype."""
    unbiased, m = options.estimator == "unbiased", rows[0].shape[0]
    if options.rank is None and not options.fused and are_linear(kernels):
        total = linear_hsic(centred_rows(rows[0]), centred_rows(rows[1]), unbiased)
        return (check_total(total, rows, options.names) / options.normaliser(m)).to(dtype)
    if is_traced():
        return _run_traced(rows, kernels, options, dtype)
    return _run_eagerly(rows, kernels, options, dtype)


def _run_eagerly(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions, dtype: torch.dtype
) -> Tensor:
    return value_and_result(rows, kernels, options, dtype)[0]


def value_and_result(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions, dtype: torch.dtype
) -> tuple[Tensor, BackendResult]:
    """The usual case: a back end finds the value and its gradient together."""
    precision, inputs = precision_of(*rows), None
    if options.rank is not None and rows[0].shape[0] > block_size(options.rank):
        unbiased = options.estimator == "unbiased"
        result = low_rank_hsic(rows, kernels, unbiased, precision, options.rank, options.ranks, options.names)
    else:
        inputs, compiles = _choose_inputs(rows, kernels, options.fused)
        result = exact_hsic(inputs, precision, options, compiles, _is_check_due(rows, kernels))
    check_result(result, options.names)
    return _PrecomputedGradient.apply((result, inputs, options, dtype), *result.sources), result


def _choose_inputs(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], fused: bool
) -> tuple[tuple[Input, Input], bool]:
    """Both kernels as a back end takes them, and whether that is the compiled one of the CPU."""
    x, y = form_of(kernels[0], rows[0], fused), form_of(kernels[1], rows[1], fused)
    validates = not (torch.is_grad_enabled() or (kernels[0].training and kernels[1].training))
    if x and y and not fused and _repays_compiling(x, y, validates):
        return (x, y), True
    return (torch_input(kernels[0], rows[0], x), torch_input(kernels[1], rows[1], y)), False


def _repays_compiling(x: FormInput, y: FormInput, validates: bool = False) -> bool:
    """Neither time nor the cache has a say, so that a resumed run rounds as it would have without a stop."""
    m, columns = x.rows.shape[0], x.rows.shape[1] + y.rows.shape[1]
    if not (x.rows.is_cpu and y.rows.is_cpu):
        return False
    least = _MIN_GAUSSIAN_WORK if x.is_gaussian and y.is_gaussian else _MIN_WORK
    return m * m * (_ENTRY_WORK + columns) >= (_MIN_VALIDATION_WORK if validates else least)


def _is_check_due(rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel]) -> bool:
    """Checks wait for a GPU, so most training steps go without. They do not affect the result."""
    if rows[0].is_cpu or not (torch.is_grad_enabled() and (rows[0].requires_grad or rows[1].requires_grad)):
        return True
    steps = _STEPS.get(kernels[0], 0), _STEPS.get(kernels[1], 0)
    _STEPS[kernels[0]], _STEPS[kernels[1]] = steps[0] + 1, steps[1] + 1
    return min(steps) % _STEPS_BETWEEN_CHECKS == 0


def exact_hsic(
    inputs: tuple[Input, Input], dtype: torch.dtype, options: HSICOptions, compiles: bool, checks: bool = True
) -> BackendResult:
    """By Triton if asked, by Numba if it `compiles` these closed forms, and else by torch."""
    (x, y), unbiased, names, ranks = inputs, options.estimator == "unbiased", options.names, options.ranks
    if options.fused:
        from kernwerk_plugins.hsic._backends.triton_checks import fused_gaussian

        u, v = (each.rows if isinstance(each, FormInput) else None for each in inputs)
        found = fused_gaussian(u, v, unbiased, dtype, ranks, names)
        if found:
            return found
    if compiles and isinstance(x, FormInput) and isinstance(y, FormInput):
        from kernwerk_plugins.hsic._backends.cpu.statistic import numba_hsic

        return numba_hsic((x, y), unbiased, dtype, ranks, names)
    if is_small(inputs):
        return whole_hsic(inputs, unbiased, dtype, names, checks)
    return tiled_hsic(inputs, unbiased, dtype, ranks, names)


def check_result(result: BackendResult, names: tuple[str, str]) -> None:
    if isinstance(result.total, Tensor):
        return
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
        problem = (
            "nearly constant, so HSIC says little. If the values vary, standardise them or narrow its "
            "bandwidth"
        )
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
        ctx.inputs = [each.without_tensors() for each in inputs] if inputs and not options.rank else None
        ctx.constants = [source if source.is_inference() else None for source in sources]
        ctx.save_for_backward(*[None if source.is_inference() else source for source in sources])
        ctx.normaliser = options.normaliser(sources[0].shape[0])
        value = result.total / ctx.normaliser
        return value.to(dtype) if isinstance(value, Tensor) else sources[0].new_full((), value, dtype=dtype)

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


def _run_traced(
    rows: tuple[Tensor, Tensor], kernels: tuple[Kernel, Kernel], options: HSICOptions, dtype: torch.dtype
) -> Tensor:
    """Under `torch.func` or `torch.compile`."""
    unbiased, m, is_compiled = options.estimator == "unbiased", rows[0].shape[0], not is_transformed()
    if is_compiled and (options.rank is not None or options.ranks.count > 1):
        reason = "it has a rank, or is divided among processes"
        return leave_untraced(_run_eagerly, reason)(rows, kernels, options, dtype)
    if options.rank is not None:
        raise KernwerkError(_NO_RANK)
    x, y = (torch_input(k, z, form_of(k, z, True)) for k, z in zip(kernels, rows, strict=True))
    if is_compiled and isinstance(x, FormInput) and isinstance(y, FormInput):
        wanted = x.needs_gradient, y.needs_gradient
        settings = *wanted, unbiased, options.fused, precision_of(*rows)
        total = _gaussian_operator(x.rows, y.rows, *settings, *options.names)[0]
        return (total / options.normaliser(m)).to(dtype)
    if is_compiled and (m > _MAX_COMPILED_ROWS or options.fused):
        reason = f"its kernels are not Gaussian, and it has over {_MAX_COMPILED_ROWS} rows"
        return leave_untraced(_run_eagerly, reason)(rows, kernels, options, dtype)
    total = dense_hsic((x, y), unbiased)
    return (check_total(total, rows, options.names) / options.normaliser(m)).to(dtype)


def is_transformed() -> bool:
    """Whether this runs inside `grad`, `vmap` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    return is_transformed() or torch.compiler.is_compiling()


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
    elif not math.isfinite(torch.func.debug_unwrap(total).detach().sum()):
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
        x, y = (gaussian_input(z.detach().requires_grad_(w)) for z, w in ((u, wants_u), (v, wants_v)))
        result = exact_hsic((x, y), precision, options, _repays_compiling(x, y))
    check_result(result, options.names)
    first, second = (
        z.new_empty(0) if gradient is None else gradient.to(z.dtype).contiguous()
        for z, gradient in zip((u, v), result.gradients, strict=True)
    )
    return u.new_full((), float(result.total), dtype=torch.float64), first, second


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
