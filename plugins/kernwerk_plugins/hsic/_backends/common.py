"""What the back ends share: their inputs and results, the precision of Gaussian kernels, and centring.

Let A be K centred as for the U-statistic, with zeros on its diagonal and as
its row sums. Then HKH = A + H·diag(a)·H for some a, and likewise B and b for L. The terms are orthogonal:

    tr(KHLH) = ΣA∘B + (1 − 2/m)·Σab + Σa·Σb/m²

The first term is the unbiased estimator's, and grows like m². The rest, the diagonal term, grows like m.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernwerk import ClosedForm, Kernel, KernwerkError, Ranks
from kernwerk_plugins.kernels import Delta
from kernwerk_plugins.linalg import gaussian_factor

SINGLE_RANK = Ranks()

_GAUSSIAN = "squared_distance", (1.0,), 0.5, math.inf
_NOTHING = torch.empty(0)
# With integers this many bandwidths apart, a Gaussian is the delta kernel to 10⁻¹⁴, and has the fast paths.
_CODE_SPACING = 8

#: Rows are scaled by this, because exp2 costs half of what exp does.
BASE_TWO = math.sqrt(math.log2(math.e))
# The largest squared norms of centred and scaled rows for which float32 is accurate. Below this range every
# entry rounds to nearly 1; above it the exponent loses its digits to cancellation.
_FLOAT32_NORMS = (0.3, 1500.0)
# In bandwidths: the kernel is then below the lowest exponent.
_WIDEST_GAP = 30
#: Entries within this factor of 1 leave room for their products in float32.
ENTRY_RANGE = 1e8
#: A larger squared norm means an outlier, and a call of `close_gaps`.
MAX_NORM = 1e6
#: Exponentials that underflow cost twenty times more, and so do products of two tiny entries.
LOWEST_EXPONENT = {torch.float32: -60.0, torch.float64: -500.0}
#: A test's three Gram matrices are these powers of the widest, which cost less than more exponentials.
POWERS = (1, 6, 24)


NOT_FINITE_GRAM = "A kernel gave NaN or infinity. Standardise the data, or check its formula."

#: A NumPy array or a tensor.
Array = Any


class GramSummary(NamedTuple):
    """Statistics of a Gram block that show whether it is nearly constant or nearly the identity."""

    rows: int
    off_diagonal_mean: float
    off_diagonal_magnitude: float
    min_diagonal: float = 1.0
    max_diagonal: float = 1.0


class BackendResult(NamedTuple):
    """The value and its gradient, both before they are divided by the estimator's normaliser."""

    #: Σ K̃∘L, with K̃ the centred K. It is a tensor where a GPU is not to be waited for, and is unchecked.
    total: float | Tensor
    #: The autograd tensors that the total depends on, and its gradient in each.
    sources: list[Tensor]
    gradients: list[Tensor | None]
    #: One for x and one for y.
    summaries: list[GramSummary]
    #: Σ K̃∘K for x (0) or y (1), unbiased or not, where the back end can give that without another pass.
    own_total: Callable[[int, bool], float] | None = None


class FormInput(ClosedForm):
    """A kernel whose `forward` is never called. Its σ is a single number without a gradient."""

    def __post_init__(self) -> None:
        """It was checked as a `ClosedForm`."""
        self.is_gaussian = (self.measure, self.polynomial, self.rate, self.alpha) == _GAUSSIAN
        self.is_shift_free = self.measure != "dot" or len(self.polynomial) <= 2

    @property
    def sources(self) -> list[Tensor]:
        return [self.rows]

    @property
    def needs_gradient(self) -> bool:
        return self.rows.requires_grad and torch.is_grad_enabled() and self.measure != "mismatches"

    def without_tensors(self) -> "FormInput":
        return FormInput(self.measure, _NOTHING, self.sigma, self.polynomial, self.rate, self.alpha)

    def matrix(self, rows: Tensor) -> Tensor:
        """The whole matrix in float64, from a stand-in for the rows."""
        rows = near_origin(rows.double()) if self.is_shift_free else rows.double()
        if not self.is_gaussian:
            return replace(self, rows=rows).gram()
        left, right = _gaussian_factors(rows, self.sigma)
        if torch.compiler.is_compiling() or not -2 * torch.func.debug_unwrap(right).min() < MAX_NORM:
            rows = close_gaps(rows.detach(), self.sigma) + (rows - rows.detach())
            left, right = _gaussian_factors(rows, self.sigma)
        exponents = (left @ right.T).masked_fill(torch.eye(len(rows), device=rows.device).bool(), 0)
        # Only rounding gives a positive exponent. A clamp at 0 would cost equal rows their curvature.
        return exponents.clamp(LOWEST_EXPONENT[torch.float64], 1).exp2()


def _gaussian_factors(rows: Tensor, sigma: float | Tensor) -> tuple[Tensor, Tensor]:
    right = gaussian_factor(rows, sigma)
    return swap_ends(right), right


def swap_ends(factor: Tensor) -> Tensor:
    """The left `gaussian_factor`, from the right one."""
    return torch.cat([factor[:, :-2], factor[:, -2:].flip(1)], 1)


def gaussian_input(rows: Tensor, sigma: float | Tensor = 1.0) -> FormInput:
    """k = exp(−|uᵢ − uⱼ|² / 2σ²) on the rows u."""
    return FormInput("squared_distance", rows, sigma, (1.0,), 0.5)


class KernelInput(NamedTuple):
    """Any kernel, by its `forward`."""

    kernel: Kernel
    #: The rows, and then the kernel's parameters and buffers, which have these names.
    sources: list[Tensor]
    names: list[str]

    def without_tensors(self) -> "KernelInput":
        return self._replace(sources=[_NOTHING] * len(self.sources))

    def points(self, rows: Tensor) -> Tensor:
        return near_origin(rows) if self.kernel.shift_free else rows

    def matrix(self, rows: Tensor, *state: Tensor) -> Tensor:
        """The whole matrix in float64, from stand-ins for `sources`."""
        points, wide = self.points(rows.double()), [each.double() for each in state]
        return block_with(self.kernel, dict(zip(self.names, wide, strict=True)), points, points).double()


Input = FormInput | KernelInput


def form_of(kernel: Kernel, x: Tensor, as_features: bool = False) -> FormInput | None:
    """The kernel's closed form, if it has one. With `as_features`, its rows are in float64 and σ is 1.

    Reading σ as a number saves a copy of x, but would wait for a GPU, or break a trace.
    """
    x = x if x.dtype in (torch.float32, torch.float64) else x.double()
    if x.is_cpu and not as_features and (bandwidth := kernel.gaussian_bandwidth()) is not None:
        return gaussian_input(x, bandwidth)
    form = kernel.closed_form(x)
    if form is None:
        is_own = type(kernel).gaussian_features is not Kernel.gaussian_features
        features = kernel.gaussian_features(x.double()) if is_own else None
        return None if features is None else gaussian_input(features.double())
    rows, sigma = form.rows, form.sigma
    if as_features or (isinstance(sigma, Tensor) and (sigma.ndim or sigma.requires_grad)):
        rows, sigma = rows.double() / sigma, 1.0
    sigma = float(sigma) if x.is_cpu else sigma
    return FormInput(form.measure, rows, sigma, tuple(form.polynomial), form.rate, form.alpha)


def torch_input(kernel: Kernel, x: Tensor, form: FormInput | None) -> Input:
    """What the back ends in torch and Triton take: of the closed forms, they know only the Gaussian."""
    if form is not None and form.is_gaussian:
        return form
    if type(kernel) is Delta and x.shape[1] == 1 and not x.is_floating_point():
        return gaussian_input(x.double() * _CODE_SPACING)
    state = real_state(kernel)
    return KernelInput(kernel, [x if x.is_floating_point() else x.double(), *state.values()], [*state])


def real_state(kernel: Kernel) -> dict[str, Tensor]:
    """Its floating-point parameters and buffers."""
    state: Any = kernel._parameters | kernel._buffers  # Listing those of inner modules takes long.
    if kernel._modules or len({*map(id, state.values())}) < len(state):
        state = {**dict(kernel.named_parameters()), **dict(kernel.named_buffers())}
    return {name: value for name, value in state.items() if value is not None and value.is_floating_point()}


def block_with(kernel: Kernel, state: dict[str, Tensor], x: Tensor, z: Tensor) -> Tensor:
    """k(x, z), with `state` in place of the kernel's own."""
    block = torch.func.functional_call(kernel, state, (x, z)) if state else kernel(x, z)
    if block.shape != (expected := (len(x), len(z))):
        raise KernwerkError(f"{type(kernel).__name__}.forward gave {tuple(block.shape)}, not {expected}.")
    return block


def near_origin(x: Tensor) -> Tensor:
    """Subtract from each column its value nearest to 0, among a few rows.

    Unlike a mean, that ignores an outlier, and leaves a constant exactly zero.
    """
    lowest, highest = x.detach()[:: 1 + len(x) // 8].aminmax(dim=0)
    return x - lowest.clamp_min(0).minimum(highest)


def close_gaps(rows: Tensor, sigma: float | Tensor) -> Tensor:
    """Centred float64 rows with the same Gram matrix, in which no outlier is far enough to cost digits.

    In each column, a gap between neighbouring values shrinks to where the kernel is already zero.
    """
    values, order = rows.double().sort(0)
    gaps = values.diff(dim=0, prepend=values[:1])
    # The product keeps infinity from passing as a wide gap.
    places = ((gaps / sigma).clamp_max(_WIDEST_GAP) * sigma + 0 * values).cumsum(0)
    return torch.empty_like(places).scatter(0, order, places - places[len(places) // 2])


def suits_float32(largest_norm: float) -> bool:
    return _FLOAT32_NORMS[0] < largest_norm < _FLOAT32_NORMS[1]


def float32_products_are_exact() -> bool:
    """False where the user lets torch multiply float32 matrices in TF32 or bfloat16."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # Raised when a backend was given a precision of its own.
        return False


def not_finite_error(name: str) -> KernwerkError:
    return KernwerkError(f"HSIC found NaN or infinity in {name}. Remove or fill the missing or masked cells.")


def check_finite(rows: Tensor, name: str) -> None:
    if not math.isfinite(rows.detach().sum()) and not rows.isfinite().all():  # A sum is quicker.
        raise not_finite_error(name)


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
    gram = _clear_diagonal(gram.clone()) if unbiased else gram
    sums = gram.sum(1)
    shifts = centring_shifts(sums, sums.sum(), gram.shape[0], unbiased)
    gram = (gram.sub_(shifts) if unbiased else gram - shifts).sub_(shifts.unsqueeze(1))
    return _clear_diagonal(gram) if unbiased else gram


def _clear_diagonal(matrix: Tensor) -> Tensor:
    matrix.diagonal().mul_(0)  # A product keeps NaN.
    return matrix


def centred_product(k: Tensor, other: Tensor, unbiased: bool) -> Tensor:
    """Σ K̃∘L̃. Subtracting an entry first makes it exactly zero for a constant matrix."""
    first = centred(k - k[0, 1].detach(), unbiased)
    return (first * (first if other is k else centred(other - other[0, 1].detach(), unbiased))).sum()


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
