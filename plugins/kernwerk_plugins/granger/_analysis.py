"""The function `granger`: the steps of an analysis, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from kernwerk import Kernel, KernwerkError, check_choice
from kernwerk_plugins.granger import _selection as selection
from kernwerk_plugins.granger._additive import edge_scores
from kernwerk_plugins.granger._cleaning import Switch, clean
from kernwerk_plugins.granger._design import Node, check_size, make_design, make_node
from kernwerk_plugins.granger._diagnostics import (
    warn_of_columns,
    warn_of_missing_values,
    warn_of_weak_results,
)
from kernwerk_plugins.granger._joint import fit_joint
from kernwerk_plugins.granger._panel import Panel, read_panel
from kernwerk_plugins.granger._remarks import Remarks
from kernwerk_plugins.granger._residuals import still_dependent
from kernwerk_plugins.granger._result import GrangerResult
from kernwerk_plugins.granger._significance import significance
from kernwerk_plugins.granger._tables import edge_table, node_table, output_kernels
from kernwerk_plugins.kernels import RBF, Linear
from kernwerk_plugins.matrix_kernel._dictionary import as_kernels
from kernwerk_plugins.matrix_kernel._settings import require, require_count

Form = Literal["auto", "additive", "joint"]

_LEAST_ROWS = 12
# Two fits of one model differ by rounding, which can be steady enough to pass for a gain.
_LEAST_GAIN = 0.01


@torch.no_grad()
def granger(
    frame: Any,
    lags: int | Literal["auto"] = "auto",
    time: str | None = None,
    trial: str | None = None,
    groups: Mapping[str, Any] | None = None,
    fdr: float = 0.05,
    *,
    kernels: Any = None,
    form: Form = "auto",
    output_kernel: Literal["learn", "identity"] = "learn",
    remove_offsets: Switch = "auto",
    remove_evoked: Switch = "auto",
    progress: Callable[[str], None] | None = None,
) -> GrangerResult:
    """Which nodes' past helps to predict which others, beyond the past of all the rest.

    `frame` is a DataFrame with a row for each time, an array of (time, channels) or of (trials, time,
    channels), or a list of trials. `time` and `trial` name columns. `groups` maps a node's name to its
    columns; without it each column is a node. Edges are selected at the false discovery rate `fdr`.
    `kernels` are kernels or their names, by default linear and RBF. `progress` is told of each step.

    >>> noise = np.random.default_rng(0).normal(size=(300, 3))
    >>> noise[1:, 2] += noise[:-1, 0] ** 2
    >>> granger(noise).edges.query("selected")[["cause", "effect"]].values.tolist()
    [['x0', 'x2']]
    """
    check_settings(lags, fdr, form, output_kernel, remove_offsets, remove_evoked)
    dictionary = [Linear(), RBF(median_factor=2.0)] if kernels is None else as_kernels(kernels)
    if not dictionary:
        raise KernwerkError("kernels is empty. Name at least one.")
    tick, remarks, learn = progress or (lambda _: None), Remarks(), output_kernel == "learn"
    cleaned = clean(read_panel(frame, time, trial, groups, remarks), remove_offsets, remove_evoked, remarks)
    panel, names = cleaned.panel, list(cleaned.panel.nodes)
    _check_rows(panel, 1 if lags == "auto" else lags)
    check_size(panel, len(dictionary), 1 if lags == "auto" else lags)
    warn_of_columns(panel, remarks)
    nodes = _nodes(panel, dictionary, tick)
    nonlinear = not all(isinstance(kernel, Linear) for kernel in dictionary)

    lag_errors: dict[int, float] = {}
    if lags == "auto":
        candidates = selection.lag_candidates(nodes, panel)
        lags, lag_errors = (
            selection.choose_lags(nodes, panel, candidates, learn, tick) if candidates[1:] else (1, {})
        )
    warn_of_missing_values(panel, lags, remarks)
    design = make_design(nodes, panel, panel.rows(lags), lags)

    tick("fitting the linear model")
    linear_nodes = _nodes(panel, [Linear()], tick) if nonlinear else nodes
    linear_design = make_design(linear_nodes, panel, panel.rows(lags), lags) if nonlinear else design
    linear = selection.tune_with_sharing(linear_design, learn)
    linear_batch = selection.fit_all_rows(linear, learn)
    linear_test = significance(linear_nodes, linear_design, cleaned, False, tick)
    tuned, batch, test = linear, linear_batch, linear_test
    if nonlinear:
        tick("fitting the additive model")
        tuned = selection.tune_with_sharing(design, learn)
        batch, test = selection.fit_all_rows(tuned, learn), significance(nodes, design, cleaned, True, tick)

    scores, errors, residuals = edge_scores(batch, design)[0], tuned.errors.clone(), batch.residuals()[0]
    forms = ["additive" if nonlinear else "linear"] * len(nodes)
    tick("checking the residuals")
    dependent = still_dependent(nodes, panel, design, residuals, scores, range(len(nodes)))
    suspects = sorted({*test.interacting, *dependent}) if form == "auto" and nonlinear else []
    if form == "joint" or 2 * len(suspects) > len(nodes):
        suspects = list(range(len(nodes)))
    joint_settings = None
    if suspects:
        fits, joint_settings = fit_joint(nodes, design, suspects, tick)
        winners = [i for i in suspects if form == "joint" or fits[i].errors.mean() < errors[:, i].mean()]
        for i in winners:
            forms[i], errors[:, i], scores[:, i] = "joint", fits[i].errors, fits[i].scores
            residuals[:, design.effect == i] = fits[i].residuals
        dependent = sorted({*dependent} - {*winners}) + still_dependent(
            nodes, panel, design, residuals, scores, winners
        )
    warn_of_weak_results(names, design, test, dependent, remarks)

    held_out = {
        "error": errors,
        "own_past_error": selection.own_past_errors(tuned, learn),
        "linear_error": linear.errors,
    }
    to_beat = (1 - _LEAST_GAIN) * held_out["own_past_error"]
    if test.p_values is None and not selection.clearly_better(errors, to_beat):
        remarks.warn(
            "The other nodes do not clearly improve on each node's own past, so the ranking is weak."
        )
    choices = {
        "lags": lags,
        "log_error_by_lags": lag_errors,
        "penalty": tuned.strength,
        "sharing": tuned.sharing,
        "joint_kernel": vars(joint_settings) if joint_settings and "joint" in forms else None,
        "offsets_removed": cleaned.offsets_removed,
        "evoked_removed": cleaned.evoked_removed,
        "rows": len(design.rows),
        "rows_lost_to_missing": len(panel.rows(lags, ignore_missing=True)) - len(design.rows),
        "fdr": fdr,
    }
    remarks.issue_warnings()
    return GrangerResult(
        edge_table(names, scores, test.p_values, fdr),
        node_table(panel, nodes, design, forms, held_out),
        edge_table(names, edge_scores(linear_batch, linear_design)[0], linear_test.p_values, fdr),
        output_kernels(panel, nodes, design, batch.output_kernels()[0]),
        choices,
        remarks.notes,
        remarks.warnings,
    )


def check_settings(lags: Any, fdr: Any, form: Any, output_kernel: Any, *switches: Any) -> None:
    if isinstance(lags, str):
        check_choice("lags", lags, ["auto"])
    else:
        require_count("lags", lags)
    require("fdr", fdr, lambda rate: 0 < rate < 1, "between 0 and 1")
    check_choice("form", form, ["auto", "additive", "joint"])
    check_choice("output_kernel", output_kernel, ["learn", "identity"])
    for switch in switches:
        check_choice("value for remove_offsets or remove_evoked:", switch, ["auto", True, False])


def _nodes(panel: Panel, kernels: Sequence[Kernel], tick: Callable[[str], None]) -> list[Node]:
    tick("making features")
    values = torch.from_numpy(panel.values)
    return [make_node(name, values[:, channels], kernels) for name, channels in panel.nodes.items()]


def _check_rows(panel: Panel, lags: int) -> None:
    rows, needed = len(panel.rows(lags)), _LEAST_ROWS + 4 * (lags - 1)
    if rows < needed:
        worst = panel.channels[np.isnan(panel.values).sum(0).argmax()]
        missing = len(panel.rows(lags, ignore_missing=True)) >= needed
        advice = (
            f"Leave out columns with many empty cells, such as {worst!r}."
            if missing
            else "Give longer series."
        )
        raise KernwerkError(
            f"Only {rows} rows have {lags} complete rows before them, and {needed} are needed. {advice}"
        )
    if not np.nan_to_num(panel.values).any():
        raise KernwerkError("No column varies, so there is nothing to predict.")
