"""HSIC by ordinary PyTorch operations, which can be traced, batched and differentiated again.

Whole Gram matrices are slow and take quadratic memory, so they serve only what the other back ends cannot.
Linear kernels need no more memory than the rows themselves take.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernwerk import Kernel, check_memory
from kernwerk_plugins.hsic._backends.common import Input, centred_product
from kernwerk_plugins.kernels import Linear

# The sides of the three terms of an alignment.
_PAIRS = (0, 1), (0, 0), (1, 1)
# What autograd keeps for a second derivative comes to about so many float64 matrices.
_MATRICES = 30


def dense_hsic(inputs: Sequence[Input], unbiased: bool, sources: Sequence[Tensor] | None = None) -> Tensor:
    """Σ K̃∘L̃, as a function of the inputs' sources, or of these stand-ins for them."""
    (x, y), is_compiling = inputs, torch.compiler.is_compiling()
    sources, count = sources or [*x.sources, *y.sources], len(x.sources)
    if not is_compiling:
        what = f"Under torch.func, and for a second derivative, HSIC of {(m := len(sources[0])):,} rows"
        check_memory(8 * _MATRICES * m * m, sources[0].device, what, "Use fewer rows, or plain backward().")
    with nullcontext() if is_compiling else _SmoothDistances():
        grams = x.matrix(*sources[:count]), y.matrix(*sources[count:])
    return centred_product(*grams, unbiased)


class _SmoothDistances(TorchFunctionMode):
    """Replaces `torch.cdist`, which has no second or forward derivative, in any kernel's formula."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (_distances if function is torch.cdist else function)(*args, **(kwargs or {}))


def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    if p == 2:  # Equal rows are held a hair apart, so that a smooth kernel keeps its curvature there.
        squares = differences.square().sum(-1)
        return (squares + (squares == 0) * (1e-16 * squares.detach().median() + 1e-30)).sqrt()
    # Other norms have no derivative at zero, so equal rows get none.
    equal = (differences == 0).all(-1, keepdim=True)
    return torch.linalg.vector_norm(differences.masked_fill(equal, 1), p, -1).masked_fill(equal[..., 0], 0)


def are_linear(kernels: Iterable[Kernel]) -> bool:
    return all(type(kernel) is Linear for kernel in kernels)


def centred_rows(x: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    has_exact_mean, x = x.is_cpu and x.dtype.itemsize < dtype.itemsize, x.to(dtype)
    if not has_exact_mean:  # A constant must become exactly zero.
        x = x - x[0].detach()
    return x - x.mean(0)


def linear_hsic(x: Tensor, y: Tensor, unbiased: bool, own_too: bool = False) -> Tensor:
    """Σ K̃∘L̃ for centred rows: from Gram matrices, or from covariances if those are smaller.

    With `own_too`, it is followed by Σ K̃∘K̃ and Σ L̃∘L̃.
    """
    m, sides, pairs = x.shape[0], (x, y), _PAIRS if own_too else _PAIRS[:1]
    if m <= max(x.shape[1], y.shape[1]):
        grams = x @ x.T, y @ y.T
        totals = [(grams[a] * grams[b]).sum() for a, b in pairs]
    else:
        totals = [(sides[a].T @ sides[b]).square().sum() for a, b in pairs]
    if unbiased:  # Each row of K sums to 0, so the U-statistic needs only its diagonal.
        diagonals = torch.stack([torch.linalg.vecdot(each, each) for each in sides])
        parts = diagonals @ (diagonals - diagonals.mean(1, keepdim=True) / (m - 1)).T * (m / (m - 2))
        totals = [total - parts[pair] for total, pair in zip(totals, pairs, strict=True)]
    return torch.stack(totals) if own_too else totals[0]
