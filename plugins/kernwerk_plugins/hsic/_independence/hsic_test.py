"""A test of independence."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, KernwerkWarning, Scaler, check_choice
from kernwerk_plugins.hsic._backends.nystrom import BoundKernel, nystrom_features, seeded_permutation
from kernwerk_plugins.hsic._independence.gamma import gamma_of_features, gamma_of_tiles
from kernwerk_plugins.hsic._independence.resampling import FeaturePair, GramPair
from kernwerk_plugins.hsic._statistic import (
    HSICOptions,
    as_rows,
    estimate,
    resolve_kernels,
    warn_if_degenerate,
)

# The usual lower limit for the gamma approximation of HSIC's null.
_MIN_ROWS = 6
# Two float64 Gram matrices of this size take 1.6 GB.
_MAX_DENSE_ROWS = 10_000
# Bounds the memory of the features that are computed at a time.
_CHUNK = 2048
# This rank is enough for a Gaussian kernel on one column. The gamma null tries it from so many samples on.
_TRIED_RANK, _ROWS_FOR_FEATURES = 64, 2048
# A share of a kernel's variance that float32 cannot tell from none.
_ROUNDING = 1e-7
# A round guess: with fewer samples that differ from the rest, the gamma approximation is poor.
_MIN_UNUSUAL_ROWS = 20


@dataclass(frozen=True)
class HSICTestResult:
    """The result of `hsic_test`.

    Attributes:
        statistic: The biased HSIC.
        p_value: The probability of a statistic at least as large, if x and y are independent.
        null: The null distribution that was used: "gamma", "permutation" or "shift".
    """

    statistic: float
    p_value: float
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
    rank: int | None = None,
) -> HSICTestResult:
    """Test whether paired samples of x and y are independent.

    The gamma and permutation nulls need the samples of x, or those of y, to be independent of each other.

    Args:
        x: (n, ...), a tensor or array with n ≥ 6. Further dimensions are flattened.
        y: (n, ...), paired with `x`.
        x_kernel: The kernel on x. By default an RBF on standardised columns, so that units do not matter.
        y_kernel: The kernel on y, with the same default.
        time_series: Whether the samples are consecutive steps of two stationary series. The null is then all
            circular shifts of y, which keep its autocorrelation, and `null` must be left out.
        null: "gamma", a fast approximation and the default, or "permutation".
        permutations: The number of random permutations under null="permutation".
        seed: Seeds the permutations.
        rank: The maximum number of Nyström features for each kernel, for time and memory linear in n. The
            statistic is then that of `hsic(..., rank=rank)`, and the p-value that of the features.

    Returns:
        The statistic, its p-value, and the name of the null.

    Raises:
        KernwerkError: If the samples are unpaired, too few or not finite; or if a permutation or shift test
            has more than 10,000 samples and no `rank`.

    Examples:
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
    x_kernel, y_kernel = resolve_kernels(x_kernel, y_kernel)
    m, name = len(x), "shift" if time_series else null or "gamma"
    if m < _MIN_ROWS:
        raise KernwerkError(f"A test needs at least {_MIN_ROWS} rows, not {m}.")
    if len(y) != m:
        raise KernwerkError(f"HSIC needs paired rows, but found {m} in x and {len(y)} in y.")
    if name != "gamma" and rank is None and m > _MAX_DENSE_ROWS:
        raise KernwerkError(
            f"The {name} null holds whole Gram matrices. Give at most {_MAX_DENSE_ROWS:,} rows, or a rank."
        )
    options = HSICOptions(rank=rank)
    bound_kernels = (
        BoundKernel(x_kernel.ensure_fitted(x), x, "x"),
        BoundKernel(y_kernel.ensure_fitted(y), y, "y"),
    )
    approximate = rank is not None and rank < m
    features: Sequence[Iterable[Tensor]] | None = (
        [_features(bound, int(rank)) for bound in bound_kernels]
        if rank and approximate
        else _exact_features(bound_kernels, name)
    )
    if name == "gamma":
        _warn_if_rare(x, y)
        total, p_value = gamma_of_features(features, m) if features else gamma_of_tiles(bound_kernels)
    else:
        pair = FeaturePair(features) if features else GramPair(bound_kernels)
        draws = pair.shifted() if time_series else pair.permuted(permutations, seed)
        # The first draw is the data's own. Ties with it, up to rounding, count against rejection.
        total, p_value = (
            draws[0].item(),
            (draws >= draws[0] - 1e-10 * pair.upper_bound).double().mean().item(),
        )
    if not math.isfinite(total):
        raise KernwerkError("A kernel gave NaN or infinity. Standardise the data, or check its formula.")
    if approximate:  # The features alone would understate it.
        return HSICTestResult(estimate(x, y, x_kernel, y_kernel, options).item(), p_value, name)
    for bound in bound_kernels:
        warn_if_degenerate(bound.summary, bound.name)
    return HSICTestResult(max(total, 0.0) / (m - 1) ** 2, p_value, name)


def _features(bound: BoundKernel, rank: int) -> Iterator[Tensor]:
    """Nyström features in chunks. Landmarks are chosen by value: shared positions would look dependent."""
    chunks, generator = bound.rows.split(_CHUNK), torch.Generator().manual_seed(0)
    direction = torch.randn(bound.rows.shape[1], dtype=torch.float32, generator=generator)
    direction = direction.to(bound.rows.device, torch.float64)
    by_value = torch.cat([chunk.double() @ direction for chunk in chunks]).argsort()
    return map(
        nystrom_features(bound, rank, by_value[seeded_permutation(by_value)]), map(bound.points, chunks)
    )


def _exact_features(bound_kernels: Sequence[BoundKernel], null: str) -> list[Iterable[Tensor]] | None:
    """Features that reproduce both kernels up to rounding, or None if a low rank is not enough."""
    m = len(bound_kernels[0].rows)
    # The gamma null is so quick without them that only a likely case is worth the attempt.
    likely = all(bound.gaussian and bound.rows.shape[1] == 1 for bound in bound_kernels)
    if m < (_ROWS_FOR_FEATURES if null == "gamma" else 4 * _TRIED_RANK) or (null == "gamma" and not likely):
        return None
    found: list[Iterable[Tensor]] = []
    for bound in bound_kernels:
        found.append([*_features(bound, _TRIED_RANK)])
        missed = sum(
            (bound.diagonal(bound.points(rows)) - torch.linalg.vecdot(chunk, chunk)).abs().sum().item()
            for rows, chunk in zip(bound.rows.split(_CHUNK), found[-1], strict=True)
        )
        if not missed <= _ROUNDING * m * bound.variance:
            return None
    return found


def _rows(values: Any, standardize: bool) -> Tensor:
    try:
        rows = as_rows(values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float)))
    except (TypeError, ValueError) as error:
        raise KernwerkError("hsic_test takes rows of numbers. Encode categories as 0/1 columns.") from error
    dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
    return Scaler.of(rows).apply(rows, dtype) if standardize else rows


def _warn_if_rare(*sides: Tensor) -> None:
    for rows in sides:
        # If so few rows are unusual, most of the first ones are usual too.
        unusual = (rows != rows[: 2 * _MIN_UNUSUAL_ROWS].double().median(0).values).any(1).sum()
        if 0 < unusual < min(_MIN_UNUSUAL_ROWS, len(rows) / 4):
            message = (
                "Nearly all rows are equal, and then the gamma null is too liberal. Use null='permutation'."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=4)
