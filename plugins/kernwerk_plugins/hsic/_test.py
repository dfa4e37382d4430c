"""A test of independence."""

import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, KernwerkWarning, Scaler, check_choice
from kernwerk_plugins.hsic._statistic import Way, as_rows, check_settings, estimate

_LEAST_ROWS = 6
_MOST_DENSE_ROWS = 10_000
_BLOCK = 256
_RARE = 20


@dataclass(frozen=True)
class HSICTestResult:
    #: The biased HSIC.
    statistic: float
    p_value: float
    #: "gamma", "permutation" or "shift".
    null: str


@torch.no_grad()
def hsic_test(
    x: Any,
    y: Any,
    x_kernel: Kernel | None = None,
    y_kernel: Kernel | None = None,
    *,
    time_series: bool = False,
    null: Literal["gamma", "permutation"] | None = None,
    permutations: int = 999,
    seed: int = 0,
) -> HSICTestResult:
    """Test whether paired rows of x and y, tensors or arrays, are independent.

    Where no kernel is given, the columns are standardised for an RBF, so that their units do not matter.
    The default null is a gamma approximation, which needs the rows of x, or those of y, to be independent
    of each other; so does null="permutation". With `time_series`, rows are consecutive times of two
    stationary series, and y is compared with all its circular shifts, which keep its autocorrelation.

    >>> x = np.random.default_rng(0).normal(size=200)
    >>> hsic_test(x, x**2).p_value < 0.001
    True
    """
    if time_series and null is not None:
        raise KernwerkError(
            f"null={null!r} takes the rows to be independent. With time_series, leave it out."
        )
    check_choice("null", null or "gamma", ["gamma", "permutation"])
    if not isinstance(permutations, Integral) or permutations < 1:
        raise KernwerkError(f"permutations is {permutations!r}, but must be a whole number from 1 up.")
    x, y = _rows(x, standardize=x_kernel is None), _rows(y, standardize=y_kernel is None)
    x_kernel, y_kernel = check_settings(x_kernel, y_kernel)
    m, name = len(x), "shift" if time_series else null or "gamma"
    if m < _LEAST_ROWS:
        raise KernwerkError(f"A test needs at least {_LEAST_ROWS} rows, not {m}.")
    if name != "gamma" and m > _MOST_DENSE_ROWS:
        raise KernwerkError(
            f"The {name} null holds whole Gram matrices. Give at most {_MOST_DENSE_ROWS:,} rows."
        )
    statistic = estimate(x, y, x_kernel, y_kernel, Way()).item()
    if name == "gamma":
        _warn_if_rare(x, y)
        return HSICTestResult(statistic, _gamma_tail(statistic, (x, x_kernel), (y, y_kernel)), name)
    k, other = (_centred_gram(*pair) for pair in ((x, x_kernel), (y, y_kernel)))
    draws = _shifted(k, other) if time_series else _permuted(k, other, permutations, seed)
    # The first draw is the data's own. Ties with it, up to rounding, count against rejection.
    at_least = draws >= draws[0] - 1e-10 * k.norm() * other.norm()
    return HSICTestResult(statistic, at_least.double().mean().item(), name)


def _rows(values: Any, standardize: bool) -> Tensor:
    try:
        rows = as_rows(values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float)))
    except (TypeError, ValueError) as error:
        raise KernwerkError("hsic_test takes rows of numbers. Encode categories as 0/1 columns.") from error
    dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
    return Scaler.of(rows).apply(rows, dtype) if standardize else rows


def _warn_if_rare(*sides: Tensor) -> None:
    for rows in sides:
        unusual = (rows != rows.median(0).values).any(1).sum()
        if 0 < unusual < min(_RARE, len(rows) / 4):
            message = (
                "Nearly all rows are equal, and then the gamma null is too liberal. Use null='permutation'."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=4)


def _gram(kernel: Kernel, x: Tensor, z: Tensor) -> Tensor:
    state = {name: value.double() for name, value in kernel.named_parameters()}
    shift = z[0].double() * kernel.shift_free
    return torch.func.functional_call(kernel, state, (x.double() - shift, z.double() - shift))


def _gamma_tail(statistic: float, *sides: tuple[Tensor, Kernel]) -> float:
    """The gamma law with the mean and variance that the statistic has over permutations, for many rows."""
    from scipy.special import gammaincc

    m = len(sides[0][0])
    mean, variance = 1 / (m - 1) ** 3, 2 * m * (m - 3) / (m - 1) ** 4
    for rows, kernel in sides:
        trace, squares, sums = 0.0, 0.0, []
        level = _gram(kernel, rows[:_BLOCK], rows[:_BLOCK]).mean()
        for start in range(0, m, _BLOCK):
            block = _gram(kernel, rows[start : start + _BLOCK], rows) - level
            trace += block.diagonal(start).sum().item()
            block.diagonal(start).zero_()
            squares += block.square().sum().item()
            sums.append(block.sum(1))
        off = torch.cat(sums)
        mean *= trace - (trace + off.sum().item()) / m
        # The unbiased HSIC of the rows with themselves.
        own = squares - 2 * off.square().sum().item() / (m - 2) + off.sum().item() ** 2 / ((m - 1) * (m - 2))
        variance *= max(own, 0) / (m * (m - 3))
    if not (mean > 0 and variance > 0):
        return 1.0
    return float(gammaincc(mean**2 / variance, max(statistic, 0) * mean / variance))


def _centred_gram(rows: Tensor, kernel: Kernel) -> Tensor:
    gram = torch.cat([_gram(kernel, part, rows) for part in rows.split(_BLOCK)])
    means = gram.mean(0)
    return gram.sub_(means).sub_(means[:, None] - means.mean())


def _permuted(k: Tensor, other: Tensor, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    orders = [torch.arange(len(k)), *(torch.randperm(len(k), generator=generator) for _ in range(count))]
    return torch.stack(
        [k.flatten() @ other[order].index_select(1, order.to(k.device)).flatten() for order in orders]
    )


def _shifted(k: Tensor, other: Tensor) -> Tensor:
    """A shift moves each wrapped diagonal along itself, so all shifts are a sum of cross-correlations."""
    m = len(k)
    index = torch.arange(m, device=k.device)
    spectrum = torch.zeros(m // 2 + 1, dtype=torch.complex128, device=k.device)
    for offsets in index.split(_BLOCK):
        a, b = (torch.fft.rfft(gram[index, (index + offsets[:, None]) % m]) for gram in (k, other))
        spectrum += (a.conj() * b).sum(0)
    return torch.fft.irfft(spectrum, m)
