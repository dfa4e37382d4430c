"""The function `granger`: its settings, and the steps of an analysis in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from kernwerk import KernwerkError, Ranks, check_device
from kernwerk.utils import check_settings, warn
from kernwerk_plugins.granger._cleaning import clean, difference_integrated
from kernwerk_plugins.granger._design import Design, allowed_edges, make_series, possible_edges
from kernwerk_plugins.granger._diagnostics import (
    dependent_effects,
    note_twins,
    plan_memory,
    warn_of_columns,
    warn_of_edges,
    warn_of_missing_values,
    warn_of_smoothing,
    warn_of_weak_results,
)
from kernwerk_plugins.granger._inference import Graph, Inference, infer_edges, linear_graph
from kernwerk_plugins.granger._lags import choose_lags
from kernwerk_plugins.granger._measurement import measure_roughness
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._panel import ColumnRoles, Panel, apply_transforms, check_rows, read_panel
from kernwerk_plugins.granger._ranking import DenseModel, edge_scores, fit_dense
from kernwerk_plugins.granger._result import GrangerResult, shown_edges
from kernwerk_plugins.granger._same_step import same_step_scores
from kernwerk_plugins.granger._seasons import periods_of
from kernwerk_plugins.granger._significance import EdgeTests
from kernwerk_plugins.granger._sparse import (
    SparseModel,
    fall_back,
    fit_additive,
    own_past_errors,
    try_joint,
)
from kernwerk_plugins.granger._tables import (
    edge_columns,
    edge_table,
    node_table,
    output_kernel_tables,
    same_step_table,
    shape_table,
)
from kernwerk_plugins.kernels import RBF, Linear, as_kernels

Switch = bool | Literal["auto", 0, 1]


# This signature is the one list of the settings. The task `granger` takes its config keys from it.
@torch.inference_mode()
def granger(
    frame: Any,
    lags: PositiveInt | Literal["auto"] = "auto",
    time: str | Sequence[str] | None = None,
    trial: str | None = None,
    groups: Mapping[str, Any] | None = None,
    fdr: Annotated[float, Field(gt=0, lt=1)] = 0.05,
    *,
    features: Any = None,
    covariates: Any = None,
    transform: Any = None,
    seasons: bool | Literal["auto"] | float | list[float] | None = "auto",
    trends: Switch = "auto",
    causes: str | Sequence[str] | None = None,
    forbidden: Sequence[Sequence[str]] | None = None,
    min_gain: Annotated[float, Field(ge=0, lt=1)] | None = None,
    stability: NonNegativeInt = 0,
    kernels: Any = None,
    form: Literal["auto", "additive", "joint"] = "auto",
    output_kernel: Literal["learn", "identity"] = "learn",
    remove_offsets: Switch = "auto",
    remove_evoked: Switch = "auto",
    remove_outliers: Switch = "auto",
    device: Any = "cpu",
    progress: Callable[[str], None] | None = None,
    ranks: Ranks | None = None,
) -> GrangerResult:
    """Find which nodes' past helps to predict which others, and select the edges that no leak explains.

    Args:
        frame: A frame with a row for each time, an array of (time, channels) or (trials, time, channels), or
            a list of trials. Masked cells are missing.
        lags: The number of past steps to use. "auto" chooses among 1, 2, 3, 5 and 8 by held-out error,
            and adds single delays of up to 168 steps that stand out.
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
        trends: Whether to control for trends and level shifts, and to difference series that drift smoothly.
        causes: The only nodes that may be causes, by name or pattern.
        forbidden: Pairs (cause, effect) that cannot be edges. Either may be a pattern.
        min_gain: Select only edges that remove more than this share of the effect's held-out error.
        stability: The number of windows, each of half the rows, in which to test the edges again.
        kernels: Kernels or their names. By default linear and RBF.
        form: "additive" for a sum of kernels on single causes, "joint" for one kernel on all causes, or
            "auto" to choose for each node by held-out error.
        output_kernel: "learn" to learn how the channels of a node relate, or "identity".
        remove_offsets: Whether to subtract each trial's mean. "auto" decides by an F test.
        remove_evoked: Whether to subtract the response that all trials share. "auto" decides by an F test.
        remove_outliers: Whether to leave out the few rows with outliers.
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
    seasons, transform = _collect(seasons), _collect(transform)
    check_settings(granger, locals())
    kernels = [Linear(), RBF(median_factor=2.0)] if kernels is None else as_kernels(kernels)
    if not kernels:
        raise KernwerkError("kernels is empty. Name at least one.")
    device, ranks = check_device(device, torch.float64), ranks or Ranks()
    messages = Messages(progress) if progress else Messages()
    min_lags = 1 if lags == "auto" else int(lags)

    # 1. Read the series, in time order. Rank 0 reads and cleans for all, so only its messages are complete.
    roles = ColumnRoles(_collect(time), trial, groups, _collect(features), _collect(covariates))
    panel = ranks.on_first(lambda: apply_transforms(read_panel(frame, roles, messages), transform, messages))
    check_rows(panel, min_lags)
    memory = plan_memory(panel, len(kernels), device, ranks)
    memory.check(min_lags)
    allowed = allowed_edges([*panel.nodes], causes, forbidden)

    # 2. Take out what would make false edges, or hide true ones.
    messages.progress("looking for outliers, seasons and trends")
    differences: dict[str, int] = {}
    if trends:
        panel, differences = ranks.on_first(lambda: difference_integrated(panel, messages))
    cleaned = ranks.on_first(
        lambda: clean(
            panel,
            allowed,
            messages,
            remove_outliers=remove_outliers,
            remove_offsets=remove_offsets,
            remove_evoked=remove_evoked,
            seasons=seasons,
            trends=trends,
        )
    )
    check_rows(cleaned.panel, min_lags)
    warn_of_columns(cleaned.panel, messages)
    roughness = ranks.on_first(lambda: measure_roughness(panel, cleaned))

    # 3. Make each node's kernel features, and lay out their lags as one regression.
    messages.progress("making features")
    series = make_series(cleaned, allowed, kernels, output_kernel == "learn", device, ranks)
    if lags == "auto":
        all_lags, lag_errors = choose_lags(series, memory.fits, messages)
    else:
        all_lags, lag_errors = list(range(1, min_lags + 1)), {}
    warn_of_missing_values(panel, all_lags, messages)
    design = series.design(all_lags)

    # 4. Test each edge, select those that no leak explains, and estimate their lags, signs and sizes.
    messages.progress("testing the edges")
    inference = infer_edges(design, roughness, stability, fdr, messages)
    linear, linear_tests = design, inference.graph
    if series.is_nonlinear:
        linear = series.linear().design(all_lags)
        linear_tests = linear_graph(linear, roughness, fdr)

    # 5. Fit the predictive models, whose weights rank the edges.
    models = _fit_models(design, linear, form, inference.graph.tests, messages)

    # 6. Make the tables.
    choices = _list_choices(panel, design, models, lag_errors, fdr) | {"differences": differences}
    result = ranks.on_first(
        lambda: _make_result(design, inference, linear_tests, models, choices, min_gain, messages)
    )
    for text in result.warnings:
        warn(text)
    return result


def _collect(value: Any) -> Any:
    """Make a list of any collection of values. An iterator, for one, could be read only once."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    is_collection = np.iterable(value) and not isinstance(value, str | Mapping)
    return list(value) if is_collection else value


@dataclass(frozen=True)
class _Models:
    sparse: SparseModel
    dense: DenseModel
    #: (rows, effects): the held-out errors of each node's model on its own past.
    own_past_errors: Tensor
    #: The effects whose residuals still depend on the past.
    dependent: list[int]
    #: The sparse model with the linear kernel alone.
    linear: SparseModel


def _fit_models(
    design: Design, linear_design: Design, form: str, tests: EdgeTests, messages: Messages
) -> _Models:
    messages.progress("fitting the additive model")
    sparse = fit_additive(design)
    own_past = own_past_errors(sparse.tuned).cpu()

    messages.progress("fitting the linear models")
    dense = fit_dense(design)
    if design.series.is_nonlinear:
        linear = fit_additive(linear_design)
    else:  # The steps below change these in place.
        linear = replace(sparse, sizes=sparse.sizes.clone(), errors=sparse.errors.clone())

    dependent = _choose_forms(sparse, form, tests, messages)
    fall_back(sparse, own_past)
    return _Models(sparse, dense, own_past, dependent, linear)


def _choose_forms(model: SparseModel, form: str, tests: EdgeTests, messages: Messages) -> list[int]:
    """Try the joint form where the additive one falls short. Return the effects that still do."""
    design = model.tuned.design
    messages.progress("checking the residuals")
    dependent = dependent_effects(model, range(design.nodes))
    may_choose = form == "auto" and design.series.is_nonlinear
    candidates = sorted({*tests.interacting, *dependent}) if may_choose else []
    if form == "joint" or 2 * len(candidates) > design.nodes:
        candidates = list(range(design.nodes))
    if not candidates:
        return dependent
    joint = try_joint(model, candidates, tests, form == "joint", messages)
    return sorted({*dependent} - {*joint}) + dependent_effects(model, joint)


def _list_choices(
    panel: Panel, design: Design, models: _Models, lag_errors: dict[int, float], fdr: float
) -> dict[str, Any]:
    """`panel` has the series as they were before cleaning."""
    sparse, dense, cleaned, lags = models.sparse, models.dense, design.series.cleaned, design.lags
    return {
        "lags": lags[-1],
        "lags_used": lags,
        "log_error_by_lags": lag_errors,
        "penalty": sparse.tuned.strength,
        "sharing": sparse.tuned.sharing,
        "dense_penalty": [dense.on_values.penalty, dense.on_normal_scores.penalty],
        "dense_sharing": [dense.on_values.sharing, dense.on_normal_scores.sharing],
        "joint_kernel": vars(sparse.joint_settings) if sparse.joint_settings else None,
        "offsets_removed": cleaned.offsets_removed,
        "evoked_removed": cleaned.evoked_removed,
        "seasons": periods_of(cleaned.terms),
        "rows": len(design.rows),
        "rows_lost_to_missing": len(panel.rows(lags, ignore_missing=True)) - len(panel.rows(lags)),
        "rows_lost_to_outliers": len(panel.rows(lags)) - len(design.rows),
        "fdr": fdr,
    }


def _make_result(
    design: Design,
    inference: Inference,
    linear: Graph,
    models: _Models,
    choices: dict[str, Any],
    min_gain: float | None,
    messages: Messages,
) -> GrangerResult:
    """Make the tables, leave out the edges that are too small, and warn of weak ones."""
    sparse, graph, residuals = models.sparse, inference.graph, models.dense.on_normal_scores.residuals
    scores, same_step = edge_scores(sparse, models.dense, graph), same_step_scores(design, residuals)
    edges = edge_table(design, scores, graph, edge_columns(inference, scores.hypot(same_step)))
    if min_gain is not None:
        is_small = edges["selected"] & (edges["gain"] <= min_gain)
        edges.loc[is_small, "selected"], edges.loc[is_small, "explained_by"] = False, "a gain below min_gain"
        messages.note(f"min_gain={min_gain:g} leaves out {is_small.sum()} edges.")

    warn_of_weak_results(sparse, models.own_past_errors, graph.tests, models.dependent, messages)
    warn_of_edges(edges, possible_edges(design).sum(), residuals, messages)
    warn_of_smoothing(edges, messages)
    note_twins(edges, graph.tests.twins, [*design.panel.nodes], messages)

    errors = {
        "error": sparse.errors,
        "own_past_error": models.own_past_errors,
        "linear_error": models.linear.errors,
    }
    return GrangerResult(
        edges=edges,
        nodes=node_table(design, sparse.forms, errors),
        linear_edges=edge_table(design, edge_scores(models.linear, models.dense, linear), linear, {}),
        output_kernels=output_kernel_tables(design, sparse.output_kernels),
        choices=choices,
        notes=messages.notes,
        warnings=messages.warnings,
        same_step=same_step_table(design, same_step, graph),
        shapes=shape_table(inference.effects, shown_edges(edges)),
    )
