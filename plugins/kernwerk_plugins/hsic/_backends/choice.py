"""Chooses among the back ends that compute the exact value together with its gradient."""

import math

import torch

from kernwerk import KernwerkError
from kernwerk.utils import warn
from kernwerk_plugins.hsic._backends.gaussian import NOT_FINITE_GRAM
from kernwerk_plugins.hsic._backends.inputs import GaussianInput, Input
from kernwerk_plugins.hsic._backends.result import BackendResult, GramSummary
from kernwerk_plugins.hsic._backends.tiled import tiled_hsic
from kernwerk_plugins.hsic._options import HSICOptions

# With fewer samples than this, a degenerate Gram matrix may be chance.
_MIN_ROWS_TO_WARN = 16
# Limits for a degenerate Gram matrix, relative to its diagonal: a row's off-diagonal sum below the
# first is nearly the identity, and a mean entry above the second nearly constant.
_IDENTITY_LIMIT, _CONSTANT_LIMIT = 0.01, 0.999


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
