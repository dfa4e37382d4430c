"""A test of independence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt, StrictBool

from kernwerk import Kernel, KernwerkError, pair_rows
from kernwerk.utils import validate_settings, warn
from kernwerk_plugins.hsic._autograd import HSICOptions, warn_if_degenerate
from kernwerk_plugins.hsic._backends.common import NOT_FINITE_GRAM
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel
from kernwerk_plugins.hsic._independence.conditional import conditional_test
from kernwerk_plugins.hsic._independence.gamma import CombinedTest, NullMoments, gamma_of_features, simes
from kernwerk_plugins.hsic._independence.order import Sample, arrange_rows, may_be_sorted
from kernwerk_plugins.hsic._independence.resampling import (
    FeaturePair,
    Features,
    GramPair,
    counted_p_value,
    exact_features,
    reached_by,
    share_at_least,
)
from kernwerk_plugins.hsic._independence.sides import MIN_TEST_ROWS, Side, read_side, scale_side
from kernwerk_plugins.hsic._statistic import check_paired, estimate, resolve_kernels

# Two float64 Gram matrices of this size take 1.6 GB.
_MAX_DENSE_ROWS = 10_000
# Permutations that nobody asked for must be quick. Beyond so many rows they move features of this rank.
_QUICK_DENSE_ROWS, _QUICK_RANK = 1024, 128
# The features of a series that is too long for whole matrices. Each pair of them costs a Fourier transform.
_SERIES_RANK = 64
# Up to so many rows, a GPU's launches would take longer than the CPU's whole test.
_CPU_ROWS = 2048
# Two readings of the rows' order disagree if their p-values lie on either side of this.
_LEVEL = 0.05
# Mildly autocorrelated series seem to drift now and then, but their levels seldom reach this p-value.
_CLEAR_LEVEL = 0.005
# Coincidences of rare events have a heavier tail than gamma's. This power of its p-value stays above their
# hypergeometric one, at levels down to 1e-8.
_TAIL_POWER = 0.75


@dataclass(frozen=True)
class HSICTestResult:
    """The result of `hsic_test`.

    Attributes:
        statistic: The biased HSIC, at the kernels' own bandwidths. With `given`, it is that of what a
            regression on `given` leaves of the kernels' features.
        p_value: The probability of evidence at least as strong, if x and y are independent.
        null: The null distribution that was used: "gamma", "permutation" or "shift".
        scaling: What was done to x and to y. "standard" is standardised columns, "ranks" columns replaced by
            their ranks, and "codes" categories; a mixture is joined by "+". A given kernel has "none".
        differences: How often the columns that wander, such as random walks, were replaced by their steps.
        clusters: The number of clusters that the rows fell into, or 0. The p-value then combines a test
            between the clusters, which the other attributes describe, and one within them.
    """

    statistic: float
    p_value: float
    null: str
    scaling: tuple[str, str] = ("standard", "standard")
    differences: int = 0
    clusters: int = 0


@torch.no_grad()
@validate_settings
def hsic_test(
    x: Any,
    y: Any,
    x_kernel: Kernel | None = None,
    y_kernel: Kernel | None = None,
    *,
    given: Any = None,
    time_series: StrictBool | None = None,
    null: Literal["gamma", "permutation"] | None = None,
    permutations: PositiveInt = 999,
    seed: int = 0,
    rank: int | None = None,
) -> HSICTestResult:
    """Test whether paired samples of x and y are independent, or independent given a third variable.

    It chooses its null and its scaling from the data, and reports both. Give the rows in their own order:
    that is how it recognises time series, clusters, and random walks, whose steps it tests.

    With the default kernels, independent rows and no `rank`, the p-value combines a wide, the median and a
    narrow bandwidth, unless the default null turns to permutations on over 1,024 rows.

    Args:
        x: (n, ...), a tensor, array or frame with n ≥ 6. Further dimensions are flattened.
        y: (n, ...), paired with `x`.
        x_kernel: The kernel on x. By default an RBF on standardised columns, so that units do not matter.
            A column with wild cells is then replaced by its ranks, and integers that repeat are categories.
        y_kernel: The kernel on y, with the same default.
        given: (n, ...), paired with `x`, with n ≥ 20. The test is then whether x and y are independent among
            rows that agree in it. Its only null is gamma, for rows that are independent beyond what it
            explains: put the earlier values of a series, or each row's cluster, among its columns.
        time_series: Whether the samples are consecutive steps of two series. The null is then all circular
            shifts of y, which keep its autocorrelation. By default they are, if both sides are autocorrelated
            and `null` is left out.
        null: For independent rows: "gamma", a fast approximation, or "permutation". The default is gamma
            where enough rows carry the statistic, and permutations elsewhere, as for rare events.
        permutations: The number of random permutations. The default null stops sooner if p exceeds 5%.
        seed: Seeds the permutations.
        rank: The maximum number of Nyström features for each kernel, for time and memory linear in n. The
            statistic is then that of `hsic(..., rank=rank)`, and the p-value that of the features. A series
            of over 10,000 steps gets 64 by default, and a test with `given` 32.

    Returns:
        The statistic, its p-value, and what was chosen.

    Raises:
        KernwerkError: If the samples are unpaired, too few or not finite; if integers may be codes or
            amounts; if random walks come with a kernel; if the answer depends on whether the rows are only
            sorted; if `null="permutation"` has more than 10,000 samples and no `rank`; if `given` comes with
            shifts or permutations, or leaves series or clusters; or if the test does not fit into the free
            memory.

    Examples:
        >>> x = torch.linspace(-1, 1, 200)
        >>> hsic_test(x, x**2).p_value < 0.001
        True
        >>> z, a, b = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
        >>> hsic_test(z + a, z**2 + b, given=z).p_value > 0.05
        True
    """
    if given is not None:
        _check_conditional(time_series, null, rank)
        x, y, z = _read_sides({"x": x_kernel, "y": y_kernel, "given": None}, x, y, given)
        checks_order = time_series is None and null is None
        statistic, p_value, scaling = conditional_test(x, y, z, (x_kernel, y_kernel), rank, checks_order)
        return HSICTestResult(statistic, p_value, "gamma", scaling)
    if time_series and null is not None:
        raise KernwerkError(
            f"null={null!r} takes the rows to be independent. With time_series, leave it out."
        )
    is_dated = _has_dates(x) or _has_dates(y)
    x, y = _read_sides({"x": x_kernel, "y": y_kernel}, x, y)
    has_kernel = x_kernel is not None or y_kernel is not None
    samples, clusters = arrange_rows(x, y, False if null else time_series, has_kernel)

    def test(sample: Sample) -> HSICTestResult:
        return _test(sample, x_kernel, y_kernel, null, permutations, seed, rank)

    if clusters:
        return _combine_clusters([*map(test, samples)], clusters)
    result = test(samples[0])
    # Only the user knows whether such rows are times. It matters if the two readings disagree.
    is_ambiguous = result.differences and not (time_series or is_dated) and may_be_sorted(x, y)
    if is_ambiguous and result.p_value > _LEVEL and test(Sample(x, y)).p_value <= _CLEAR_LEVEL:
        raise KernwerkError(
            "x and y drift down the rows, and depend on each other only through that drift. If the rows are "
            "independent samples that are sorted by something else, such as a class, set time_series=False. "
            "If they are steps in time, set time_series=True."
        )
    return result


def _check_conditional(time_series: bool | None, null: str | None, rank: int | None) -> None:
    HSICOptions(rank=rank)
    if time_series:
        raise KernwerkError(
            "time_series=True does not work with given. Leave out time_series, and add the series' earlier "
            "values to given."
        )
    if null == "permutation":
        raise KernwerkError(
            "The permutation null does not work with given, as it would break the link between y and given. "
            "Leave out null."
        )


def _has_dates(values: Any) -> bool:
    """Whether this is a pandas object with an index of dates, periods or durations."""
    return hasattr(getattr(values, "index", None), "freqstr")


def _combine_clusters(results: list[HSICTestResult], clusters: int) -> HSICTestResult:
    """One result from that between the clusters, or of all rows if they are few, and that within them."""
    p_values = [result.p_value for result in results]
    if clusters >= MIN_TEST_ROWS:
        p_value = simes(np.array([p_values]), np.ones(len(results))).item()
        return replace(results[0], p_value=p_value, clusters=clusters)
    # So few runs may be classes, for which all rows count, or subjects, for which only those within do.
    within = p_values[1] if len(results) > 1 else 1.0
    if p_values[0] <= _LEVEL < within:
        raise KernwerkError(
            f"The rows fall into {clusters} runs, and x and y depend on each other only through the runs' "
            "levels. If the rows are independent samples that are sorted by a class, set time_series=False. "
            "If the runs are subjects or regimes, they are too few to test: subtract each run's means."
        )
    return replace(results[0], p_value=max(p_values), clusters=clusters)


def _test(
    sample: Sample,
    x_kernel: Kernel | None,
    y_kernel: Kernel | None,
    null: str | None,
    permutations: int,
    seed: int,
    rank: int | None,
) -> HSICTestResult:
    """Scale the sample, fit the kernels, and compare the statistic with its null distribution."""
    x, x_kernel, x_scaling = scale_side(sample.x, x_kernel)
    y, y_kernel, y_scaling = scale_side(sample.y, y_kernel)
    time_series = sample.is_series
    are_default = x_kernel is None and y_kernel is None
    x_kernel, y_kernel = resolve_kernels(x_kernel, y_kernel)
    m, name = len(x), "shift" if time_series else null or "gamma"
    if name == "permutation" and rank is None and m > _MAX_DENSE_ROWS:
        raise KernwerkError(
            f"The permutation null is too costly. Give at most {_MAX_DENSE_ROWS:,} rows, or a rank."
        )
    if time_series and rank is None and m > _MAX_DENSE_ROWS:
        rank = _SERIES_RANK
    options = HSICOptions(rank=rank)
    bound_kernels = (
        BoundKernel(x_kernel.ensure_fitted(x), x, "x"),
        BoundKernel(y_kernel.ensure_fitted(y), y, "y"),
    )
    approximate = rank is not None and rank < m
    features = [Features(bound, int(rank)) for bound in bound_kernels] if rank and approximate else None
    several = are_default and rank is None and not time_series
    if name == "gamma":
        total, p_value, name = _gamma(bound_kernels, features, several, null is None, permutations, seed)
    elif several:
        test = CombinedTest(bound_kernels, several, permutes=True)
        total, p_value = test.total, counted_p_value(test.reached(permutations, seed), permutations, False)
    else:
        features = features or exact_features(bound_kernels)
        pair = FeaturePair(features) if features else GramPair(bound_kernels)
        draws = pair.shifted() if time_series else torch.stack([*pair.permuted(permutations, seed)])
        total, p_value = draws[0].item(), share_at_least(draws, pair)
    if not math.isfinite(total):
        raise KernwerkError(NOT_FINITE_GRAM)
    if approximate:  # The features alone would understate it.
        statistic = estimate(x, y, x_kernel, y_kernel, options).item()
    else:
        statistic = max(total, 0.0) / (m - 1) ** 2
        for bound in bound_kernels:
            warn_if_degenerate(bound.summary, bound.name)
    return HSICTestResult(statistic, p_value, name, (x_scaling, y_scaling), sample.differences)


def _read_sides(kernels: dict[str, Kernel | None], *arguments: Any) -> list[Side]:
    """The arguments, whose names are the keys of `kernels`, on the device that is to test them."""
    paired = pair_rows(**dict(zip(kernels, arguments, strict=True)))
    has_kernels = [kernel is not None for kernel in kernels.values()]
    sides = [*map(read_side, paired, kernels, has_kernels)]
    if (m := len(sides[0].codes)) < MIN_TEST_ROWS:
        raise KernwerkError(f"A test needs at least {MIN_TEST_ROWS} rows, not {m}.")
    for side, name in zip(sides, kernels, strict=True):
        check_paired(m, len(side.codes), ("x", name))
    is_small = m <= _CPU_ROWS and not any(has_kernels)
    device = "cpu" if is_small else next((s.amounts.device for s in sides if not s.amounts.is_cpu), "cpu")
    return [Side(side.amounts.to(device), side.codes) for side in sides]


def _gamma(
    kernels: Sequence[BoundKernel],
    features: Sequence[Features] | None,
    several: bool,
    may_permute: bool,
    permutations: int,
    seed: int,
) -> tuple[float, float, str]:
    """tr(KHLH), the p-value and the null's name, which is "permutation" where gamma cannot be trusted."""
    if features:
        total, moments = gamma_of_features(features)
        p_value = float(moments.p_value(total))
    else:
        test = CombinedTest(kernels, several, permutes=False)
        total, moments, p_value = test.total, test.moments, test.gamma_p_value()
    if moments.suffice or not math.isfinite(total):
        return total, p_value, "gamma"
    if not may_permute:
        message = (
            "A few samples dominate the statistic, so the gamma null's p-value may be too small. Leave out "
            "null."
        )
        warn(message)
        return total, p_value, "gamma"
    if several and len(kernels[0].rows) <= _QUICK_DENSE_ROWS:
        outcomes = test.reached(permutations, seed)
    else:
        outcomes = reached_by(
            FeaturePair(features) if features else _quick_pair(kernels, moments), permutations, seed
        )
    counted = counted_p_value(outcomes, permutations, stops_early=True)
    # Where no permutation reaches the statistic, only the gamma tail can say how far beyond it lies.
    is_beyond = counted <= 1 / (permutations + 1)
    return total, min(counted, p_value**_TAIL_POWER) if is_beyond else counted, "permutation"


def _quick_pair(bound_kernels: Sequence[BoundKernel], moments: NullMoments) -> GramPair | FeaturePair:
    if len(bound_kernels[0].rows) <= _QUICK_DENSE_ROWS:
        features = exact_features(bound_kernels)
        return FeaturePair(features) if features else GramPair(bound_kernels)
    # The rows of highest priority hold the rare events, which landmarks taken at random would miss.
    orders = [side.order[:_QUICK_DENSE_ROWS] for side in moments.sides]
    return FeaturePair([*map(Features, bound_kernels, [_QUICK_RANK] * 2, orders)])
