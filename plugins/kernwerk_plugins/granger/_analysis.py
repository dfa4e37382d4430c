"""The function `granger`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from kernwerk import KernwerkError, Ranks, check_device
from kernwerk_plugins.granger._data.panel import ColumnRoles
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._result import GrangerResult
from kernwerk_plugins.granger._settings import AutoBool, Form, Settings
from kernwerk_plugins.granger._steps import Analysis
from kernwerk_plugins.kernels import RBF, Linear, as_kernels


@torch.no_grad()
def granger(
    frame: Any,
    lags: int | Literal["auto"] = "auto",
    time: str | Sequence[str] | None = None,
    trial: str | None = None,
    groups: Mapping[str, Any] | None = None,
    fdr: float = 0.05,
    *,
    features: Any = None,
    covariates: Any = None,
    transform: Any = None,
    seasons: Any = "auto",
    trends: AutoBool = "auto",
    causes: Any = None,
    forbidden: Any = None,
    min_gain: float | None = None,
    stability: int = 0,
    kernels: Any = None,
    form: Form = "auto",
    output_kernel: Literal["learn", "identity"] = "learn",
    remove_offsets: AutoBool = "auto",
    remove_evoked: AutoBool = "auto",
    remove_outliers: AutoBool = "auto",
    device: Any = "cpu",
    progress: Callable[[str], None] | None = None,
    ranks: Ranks | None = None,
) -> GrangerResult:
    """Find which nodes' past helps to predict which others, given the past of all the rest.

    Args:
        frame: A frame with a row for each time, an array of (time, channels) or (trials, time, channels), or
            a list of trials. Masked cells are missing.
        lags: The number of past steps to use. "auto" chooses among 1, 2, 3, 5 and 8 by held-out error.
        time: The column of numbers or dates that orders the rows, or several, such as ["year", "month"]. By
            default the index or a column that shows itself to be the time, or else the order of the rows.
        trial: The column that names each row's trial or subject. No lag crosses trials. By default, if
            the times repeat, the levels of a MultiIndex that are not the time.
        groups: Maps each node's name to its columns. By default each column is a node.
        fdr: The false discovery rate at which edges are selected.
        features: The columns that are series, by name or pattern. By default all that have no other role.
        covariates: Columns that are controlled for, at the same step and at each lag, and get no edges.
        transform: "log", "diff" or "rank", a list of these in order, or a mapping from columns to either.
        seasons: "auto" to find seasons, False for none, or one or several periods in steps.
        trends: Whether to find trends and level shifts, and to control for them.
        causes: The only nodes that may be causes, by name or pattern.
        forbidden: Pairs (cause, effect) that cannot be edges. Either may be a pattern.
        min_gain: Select only edges that remove more than this share of the effect's held-out error.
        stability: The number of windows, each of half the rows, in which to select the edges again.
        kernels: Kernels or their names. By default linear and RBF.
        form: "additive" for a sum of kernels on single causes, "joint" for one kernel on all causes, or
            "auto" to choose for each node by held-out error.
        output_kernel: "learn" to learn how the channels of a node relate, or "identity".
        remove_offsets: Whether to subtract each trial's mean. "auto" decides by an F test.
        remove_evoked: Whether to subtract the response that all trials share. "auto" decides by an F test.
        remove_outliers: Whether to leave out the few rows with wild values.
        device: The torch device of the fits and the tests, such as "cuda".
        progress: Called with a short description at each stage.
        ranks: The processes that divide the work. All must make the same call, and get the same result.

    Returns:
        The scored and tested edges, with diagnostics for each node.

    Raises:
        KernwerkError: If the series are too short, not numeric, or too many for the free memory.

    Examples:
        >>> import numpy as np
        >>> noise = np.random.default_rng(0).normal(size=(300, 3))
        >>> noise[1:, 2] += noise[:-1, 0] ** 2
        >>> granger(noise).edges.query("selected")[["cause", "effect"]].values.tolist()
        [['x0', 'x2']]
    """
    settings = Settings(
        lags=lags,
        fdr=fdr,
        form=form,
        output_kernel=output_kernel,
        remove_offsets=remove_offsets,
        remove_evoked=remove_evoked,
        remove_outliers=remove_outliers,
        seasons=seasons,
        trends=trends,
        transform=transform,
        causes=causes,
        forbidden=forbidden,
        min_gain=min_gain,
        stability=stability,
    )
    dictionary = [Linear(), RBF(median_factor=2.0)] if kernels is None else as_kernels(kernels)
    if not dictionary:
        raise KernwerkError("kernels is empty. Name at least one.")
    analysis = Analysis(
        settings,
        dictionary,
        check_device(device, torch.float64),
        progress or (lambda _: None),
        ranks or Ranks(),
    )
    result = analysis.run(frame, ColumnRoles(time, trial, groups, features, covariates))
    Messages(result.notes, result.warnings).issue_warnings()
    return result
