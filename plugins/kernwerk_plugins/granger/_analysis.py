"""The function `granger`: the steps of an analysis, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks, check_choice, check_count, check_number
from kernwerk_plugins.granger._data.cleaning import AutoBool, CleanedPanel, clean
from kernwerk_plugins.granger._data.design import Design, NodeFeatures, make_design, make_node
from kernwerk_plugins.granger._data.panel import Panel, read_panel
from kernwerk_plugins.granger._inference.diagnostics import (
    warn_of_columns,
    warn_of_missing_values,
    warn_of_weak_results,
)
from kernwerk_plugins.granger._inference.residuals import still_dependent
from kernwerk_plugins.granger._inference.significance import EdgeTests, significance
from kernwerk_plugins.granger._memory import MemoryPlan
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._result import GrangerResult
from kernwerk_plugins.granger._scores import selection
from kernwerk_plugins.granger._scores.additive import edge_scores
from kernwerk_plugins.granger._scores.joint import JointSettings, fit_joint
from kernwerk_plugins.granger._tables import edge_table, node_table, output_kernels
from kernwerk_plugins.kernels import RBF, Linear, as_kernels

Form = Literal["auto", "additive", "joint"]
ProgressCallback = Callable[[str], None]

# A round minimum, so that each of five folds holds out at least two rows.
_MIN_ROWS = 12
# Two fits of one model differ by rounding, which can be steady enough to pass for a gain.
_MIN_GAIN = 0.01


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
    remove_offsets: AutoBool = "auto",
    remove_evoked: AutoBool = "auto",
    progress: Callable[[str], None] | None = None,
    ranks: Ranks | None = None,
) -> GrangerResult:
    """Find which nodes' past helps to predict which others, given the past of all the rest.

    Args:
        frame: A DataFrame with a row for each time, an array of (time, channels) or (trials, time, channels),
            or a list of trials.
        lags: The number of past steps to use. "auto" chooses among 1, 2, 3, 5 and 8 by held-out error.
        time: The column of numbers or dates that orders the rows. By default an index of dates, or else the
            rows are taken as ordered and evenly spaced.
        trial: The column that names each row's trial or subject. No lag crosses trials.
        groups: Maps each node's name to its columns. By default each column is a node.
        fdr: The false discovery rate at which edges are selected.
        kernels: Kernels or their names. By default linear and RBF.
        form: "additive" for a sum of kernels on single causes, "joint" for one kernel on all causes, or
            "auto" to choose for each node by held-out error.
        output_kernel: "learn" to learn how the channels of a node relate, or "identity".
        remove_offsets: Whether to subtract each trial's mean. "auto" decides by an F test.
        remove_evoked: Whether to subtract the response that all trials share. "auto" decides by an F test.
        progress: Called with a short description at each stage.
        ranks: The processes that divide the work. All must make the same call, and get the same result.

    Returns:
        The scored and tested edges, with diagnostics for each node.

    Raises:
        KernwerkError: If the series are too short, not numeric, or too many for the free memory.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(300, 3))
        >>> noise[1:, 2] += noise[:-1, 0] ** 2
        >>> granger(noise).edges.query("selected")[["cause", "effect"]].values.tolist()
        [['x0', 'x2']]
    """
    check_settings(lags, fdr, form, output_kernel, remove_offsets, remove_evoked)
    dictionary = [Linear(), RBF(median_factor=2.0)] if kernels is None else as_kernels(kernels)
    if not dictionary:
        raise KernwerkError("kernels is empty. Name at least one.")
    on_progress, ranks, learn = progress or (lambda _: None), ranks or Ranks(), output_kernel == "learn"
    cleaned, messages = ranks.on_first(
        lambda: _read(frame, time, trial, groups, remove_offsets, remove_evoked)
    )
    panel = cleaned.panel
    _check_rows(panel, 1 if lags == "auto" else lags)
    memory = MemoryPlan.of(panel, len(dictionary), ranks)
    memory.check(1 if lags == "auto" else lags)
    warn_of_columns(panel, messages)
    nodes = _nodes(panel, dictionary, on_progress, ranks)
    nonlinear = not all(isinstance(kernel, Linear) for kernel in dictionary)

    candidates = _lag_candidates(nodes, panel, memory, messages) if lags == "auto" else [lags]
    lags, lag_errors = (
        selection.choose_lags(nodes, panel, candidates, learn, on_progress, ranks)
        if candidates[1:]
        else (candidates[0], {})
    )
    warn_of_missing_values(panel, lags, messages)
    on_progress("fitting the linear model")
    linear_nodes = _nodes(panel, [Linear()], on_progress, ranks) if nonlinear else nodes
    model = linear = _fit_additive(linear_nodes, cleaned, lags, learn, False, on_progress, ranks)
    if nonlinear:
        on_progress("fitting the additive model")
        model = _fit_additive(nodes, cleaned, lags, learn, True, on_progress, ranks)
    final = _choose_forms(model, panel, form, nonlinear, on_progress)
    own_past = selection.own_past_errors(model.tuned, learn)

    def describe() -> GrangerResult:
        _warn_of_fit(panel, model, final, own_past, messages)
        names, design = list(panel.nodes), model.design
        held_out = {"error": final.errors, "own_past_error": own_past, "linear_error": linear.tuned.errors}
        return GrangerResult(
            edge_table(names, final.scores, model.test.p_values, fdr),
            node_table(panel, nodes, design, final.forms, held_out),
            edge_table(names, linear.scores, linear.test.p_values, fdr),
            output_kernels(panel, nodes, design, model.output_kernels),
            _choices(cleaned, model, final, lag_errors, fdr),
            messages.notes,
            messages.warnings,
        )

    result = ranks.on_first(describe)
    Messages(result.notes, result.warnings).issue_warnings()
    return result


def check_settings(lags: Any, fdr: Any, form: Any, output_kernel: Any, *switches: Any) -> None:
    if isinstance(lags, str):
        check_choice("lags", lags, ["auto"])
    else:
        check_count("lags", lags)
    check_number("fdr", fdr, lambda rate: 0 < rate < 1, "between 0 and 1")
    check_choice("form", form, ["auto", "additive", "joint"])
    check_choice("output_kernel", output_kernel, ["learn", "identity"])
    for switch in switches:
        check_choice("value for remove_offsets or remove_evoked:", switch, ["auto", True, False])


@dataclass(frozen=True)
class _AdditiveFit:
    """A tuned and tested additive model, of all effects."""

    nodes: Sequence[NodeFeatures]
    design: Design
    tuned: selection.TunedModel
    test: EdgeTests
    scores: Tensor
    residuals: Tensor
    output_kernels: Tensor


@dataclass(frozen=True)
class _ChosenForms:
    """For each effect, the results of the form (additive or joint) that predicts it best."""

    forms: list[str]
    scores: Tensor
    errors: Tensor
    #: The effects whose residuals still depend on the past.
    dependent: list[int]
    joint_settings: JointSettings | None


def _read(
    frame: Any, time: str | None, trial: str | None, groups: Any, offsets: AutoBool, evoked: AutoBool
) -> tuple[CleanedPanel, Messages]:
    messages = Messages()
    return clean(read_panel(frame, time, trial, groups, messages), offsets, evoked, messages), messages


def _nodes(
    panel: Panel, kernels: Sequence[Kernel], on_progress: ProgressCallback, ranks: Ranks
) -> list[NodeFeatures]:
    on_progress("making features")
    values = torch.from_numpy(panel.values)
    return ranks.map(lambda name: make_node(name, values[:, panel.nodes[name]], kernels), [*panel.nodes])


def _lag_candidates(
    nodes: Sequence[NodeFeatures], panel: Panel, memory: MemoryPlan, messages: Messages
) -> list[int]:
    wanted = selection.lag_candidates(nodes, panel)
    fitting = [*filter(memory.fits, wanted)]
    if fitting != wanted:
        messages.warn(f"Lags above {fitting[-1]} were not tried, because they would not fit in memory.")
    return fitting


def _fit_additive(
    nodes: Sequence[NodeFeatures],
    cleaned: CleanedPanel,
    lags: int,
    learn: bool,
    nonlinear: bool,
    on_progress: ProgressCallback,
    ranks: Ranks,
) -> _AdditiveFit:
    design = make_design(nodes, cleaned.panel, cleaned.panel.rows(lags), lags, ranks)
    tuned = selection.tune_with_sharing(design, learn)
    solution, residuals = selection.fit_all_rows(tuned, learn)
    return _AdditiveFit(
        nodes,
        design,
        tuned,
        significance(nodes, design, cleaned, nonlinear, on_progress),
        edge_scores(solution, design)[0],
        design.gather(residuals),
        torch.block_diag(*ranks.collect(solution.output_kernels[0])),
    )


def _choose_forms(
    model: _AdditiveFit, panel: Panel, form: Form, nonlinear: bool, on_progress: ProgressCallback
) -> _ChosenForms:
    """Try the joint kernel where the additive model falls short, and keep it where it predicts better."""
    nodes, design = model.nodes, model.design
    scores, errors, residuals = model.scores.clone(), model.tuned.errors.clone(), model.residuals.clone()
    forms = ["additive" if nonlinear else "linear"] * len(nodes)
    on_progress("checking the residuals")
    dependent = still_dependent(nodes, panel, design, residuals, scores, range(len(nodes)))
    candidates = sorted({*model.test.interacting, *dependent}) if form == "auto" and nonlinear else []
    if form == "joint" or 2 * len(candidates) > len(nodes):
        candidates = list(range(len(nodes)))
    if not candidates:
        return _ChosenForms(forms, scores, errors, dependent, None)
    fits, settings = fit_joint(nodes, design, candidates, on_progress)
    winners = design.ranks.on_first(
        lambda: [i for i in candidates if form == "joint" or fits[i].errors.mean() < errors[:, i].mean()],
    )
    for i in winners:
        forms[i], errors[:, i], scores[:, i] = "joint", fits[i].errors, fits[i].scores
        residuals[:, design.effect == i] = fits[i].residuals
    dependent = sorted({*dependent} - {*winners})
    dependent += still_dependent(nodes, panel, design, residuals, scores, winners)
    return _ChosenForms(forms, scores, errors, dependent, settings if winners else None)


def _warn_of_fit(
    panel: Panel, model: _AdditiveFit, final: _ChosenForms, own_past: Tensor, messages: Messages
) -> None:
    warn_of_weak_results(list(panel.nodes), model.design, model.test, final.dependent, messages)
    if model.test.p_values is None and not selection.clearly_better(final.errors, (1 - _MIN_GAIN) * own_past):
        messages.warn(
            "The other nodes do not clearly improve on each node's own past, so the ranking is weak."
        )


def _choices(
    cleaned: CleanedPanel, model: _AdditiveFit, final: _ChosenForms, lag_errors: dict[int, float], fdr: float
) -> dict[str, Any]:
    lags, rows = model.design.lags, len(model.design.rows)
    return {
        "lags": lags,
        "log_error_by_lags": lag_errors,
        "penalty": model.tuned.strength,
        "sharing": model.tuned.sharing,
        "joint_kernel": vars(final.joint_settings) if final.joint_settings else None,
        "offsets_removed": cleaned.offsets_removed,
        "evoked_removed": cleaned.evoked_removed,
        "rows": rows,
        "rows_lost_to_missing": len(cleaned.panel.rows(lags, ignore_missing=True)) - rows,
        "fdr": fdr,
    }


def _check_rows(panel: Panel, lags: int) -> None:
    rows, needed = len(panel.rows(lags)), _MIN_ROWS + 4 * (lags - 1)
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
