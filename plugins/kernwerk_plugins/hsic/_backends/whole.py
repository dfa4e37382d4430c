"""HSIC and its gradient for a small batch, from whole Gram matrices in as few operations as possible.

It needs no compilation, and on a GPU it need not wait for anything. The total is Σ K̃∘L = Σ K∘L̃, so its
derivative in either matrix is the other one, centred.
"""

import math

import torch
from torch import Tensor

from kernwerk_plugins.hsic._backends.common import (
    LOWEST_EXPONENT,
    MAX_NORM,
    BackendResult,
    FormInput,
    GramSummary,
    Input,
    KernelInput,
    centred,
    centred_product,
    check_finite,
)
from kernwerk_plugins.hsic._backends.forward import ForwardKernel, backward, is_accurate, may_try_float32

# Beyond so many rows, tiles are quicker: they leave out half of the matrix, and stay in a CPU's cache.
_MAX_CPU_ROWS, _MAX_ACCELERATOR_ROWS = 512, 1024
# The differences behind a Gaussian kernel's gradient may take 134 MB in float32.
_MAX_DIFFERENCES = 2**25
# Above this mean, the entries of a Gaussian kernel keep their digits better as their distances from 1.
_NEARLY_ONE = 0.9
# For padded batches: exponentials that underflow are slow, and so are products of two tiny ones.
_LOWEST_PADDED_EXPONENT = -300
# exp2 costs a third of what exp does.
_LOG2_E = math.log2(math.e)


def is_small(inputs: tuple[Input, Input]) -> bool:
    m = (rows := inputs[0].sources[0]).shape[0]
    return m <= (_MAX_CPU_ROWS if rows.is_cpu else _MAX_ACCELERATOR_ROWS) and not any(
        isinstance(each, FormInput) and each.needs_gradient and m * each.rows.numel() > _MAX_DIFFERENCES
        for each in inputs
    )


def whole_hsic(
    inputs: tuple[Input, Input], unbiased: bool, dtype: torch.dtype, names: tuple[str, str], checks: bool
) -> BackendResult:
    """Without `checks`, nothing is read from the device, and NaN in the rows gives NaN."""
    x, y = sides = [
        _Gaussian(each, dtype) if isinstance(each, FormInput) else _Forward(each, dtype) for each in inputs
    ]
    other = centred(y.gram, unbiased) if x.needs_gradient else None
    k = centred(x.gram, unbiased) if y.needs_gradient else None
    if other is not None:
        total = _sum_of_products(other, x)
    else:
        total = _sum_of_products(centred(x.gram, unbiased) if k is None else k, y)
    sources, gradients = [*inputs[0].sources, *inputs[1].sources], [*x.gradients(other), *y.gradients(k)]
    if not checks:
        return BackendResult(total, sources, gradients, [])
    value = total.item()
    for each, side, name in zip(inputs, sides, names, strict=True):
        if isinstance(side, _Forward) or not math.isfinite(value):  # A formula may hide NaN.
            check_finite(each.sources[0], name)

    def own_total(index: int, unbiased: bool) -> float:
        return centred_product(sides[index].gram, sides[index].gram, unbiased).item()

    return BackendResult(value, sources, gradients, [x.checked(names[0]), y.checked(names[1])], own_total)


def _sum_of_products(other: Tensor, side: "_Gaussian | _Forward") -> Tensor:
    """The other, centred matrix sums to 0 but for rounding, which this side's mean would multiply."""
    if other.dtype != side.gram.dtype:
        return (other * (side.gram - side.mean)).sum()
    return other.view(-1).dot(side.gram.reshape(-1)).addcmul_(other.sum(), side.mean, value=-1)


class _Gaussian:
    """Accurate in float32 at any bandwidth and offset, so that no result need decide on the dtype."""

    def __init__(self, side: FormInput, dtype: torch.dtype) -> None:
        self._sigma, self._dtype, self.needs_gradient = side.sigma, dtype, side.needs_gradient
        self._lowest = LOWEST_EXPONENT[dtype] * math.log(2)
        self._points: Tensor | None = None
        rows = side.rows.detach().double() if dtype == torch.float64 else side.rows.detach()
        exponents = self._by_products(rows) if rows.is_cpu and rows.shape[1] > 1 else None
        exponents = self._by_differences(rows) if exponents is None else exponents
        self.gram = self._entries = exponents.exp()
        self.mean = self._level = self._entries.mean()
        if not rows.is_cpu:
            self.gram = torch.where(self._level > _NEARLY_ONE, exponents.expm1(), self._entries)
            self.mean = self.gram.mean()
        elif self._level.item() > _NEARLY_ONE:
            self.gram = exponents.expm1()
            self.mean = self.gram.mean()

    def _by_products(self, rows: Tensor) -> Tensor | None:
        """Far quicker on a CPU. None if some rows are so far out that even float64 would cancel."""
        points, factor = rows.double() - rows[0], 1 / float(self._sigma) ** 2
        products = points.mm(points.T)
        norms = products.diagonal().clone()
        if not norms.max().item() * factor < MAX_NORM:
            return None
        self._points = points
        products.sub_(norms, alpha=0.5).sub_(norms.unsqueeze(1), alpha=0.5).mul_(factor)
        return products.to(self._dtype).clamp_min_(self._lowest)

    def _by_differences(self, rows: Tensor) -> Tensor:
        if rows.shape[1] > 1 and not self.needs_gradient:
            distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
            return distances.div_(self._sigma).to(self._dtype).square_().mul_(-0.5)
        differences = rows.T - rows if rows.shape[1] == 1 else rows - rows.unsqueeze(1)
        widest = math.sqrt(-2 * self._lowest)
        self._differences = differences.div_(self._sigma).clamp_(-widest, widest).to(self._dtype)
        squares = self._differences * self._differences
        return (squares if squares.ndim == 2 else squares.sum(2)).mul_(-0.5)

    def gradients(self, other: Tensor | None) -> list[Tensor | None]:
        """2 Σⱼ Wᵢⱼ(uⱼ − uᵢ)/σ², for W = other∘K and the other side's centred matrix."""
        if other is None or not self.needs_gradient:
            return [None]
        weights = other * self._entries
        if self._points is not None:
            weights, factor = weights.double(), 2 / float(self._sigma) ** 2
            own = weights.sum(1, keepdim=True) * self._points
            return [own.addmm_(weights, self._points, beta=-factor, alpha=factor)]
        if self._differences.ndim == 2:
            sums = weights.mul_(self._differences).sum(1, keepdim=True)
        else:
            sums = (weights.unsqueeze(2) * self._differences).sum(1)
        return [sums.div_(self._sigma / 2)]

    def checked(self, name: str) -> GramSummary:
        m = self.gram.shape[0]
        mean = (self._level.item() * m - 1) / (m - 1)
        return GramSummary(m, mean, mean)


class _Forward:
    """Any kernel, through autograd."""

    def __init__(self, side: KernelInput, dtype: torch.dtype) -> None:
        # Trying float32 would wait for a GPU.
        tries = dtype == torch.float32 and side.sources[0].is_cpu and may_try_float32(side)
        self._evaluate(side, dtype if tries else torch.float64)
        if tries and not is_accurate(side, self.gram):
            self._evaluate(side, torch.float64)
        self.mean, self.needs_gradient = self.gram.mean(), bool(self._leaves)
        self._found: list[Tensor] = []

    def _evaluate(self, side: KernelInput, dtype: torch.dtype) -> None:
        self._kernel = ForwardKernel(side, dtype)
        self._block, self._leaves = self._kernel.graph(self._kernel.points)
        self.gram = self._block.detach()

    def gradients(self, other: Tensor | None) -> list[Tensor | None]:
        if other is not None and self.needs_gradient:
            self._found = backward(self._block, self._leaves, other)
        if self._kernel.wanted[0]:
            self._found[0] = 2 * self._found[0]
        return self._kernel.for_sources(self._found)

    def checked(self, name: str) -> GramSummary:
        """Check the gradients, and summarise the matrix."""
        self._kernel.check(self._found, name)
        m, diagonal = self.gram.shape[0], sorted(self.gram.diagonal().tolist())
        mean = (self.mean.item() * m * m - sum(diagonal)) / (m * (m - 1))
        magnitude = abs(mean)
        if magnitude * m < diagonal[0]:  # Entries may have cancelled.
            magnitude = (self.gram.abs().sum().item() - sum(diagonal)) / (m * (m - 1))
        return GramSummary(m, mean, magnitude, diagonal[0], diagonal[-1])


# Many batches at once, for fits that train as one stack. They differ in length, so they are padded.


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
    return exponents.clamp_(_LOWEST_PADDED_EXPONENT, 0).exp2_()
