"""The steps of an analysis, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks
from kernwerk_plugins.granger import _tables as tables
from kernwerk_plugins.granger._data.cleaning import CleanedPanel, clean
from kernwerk_plugins.granger._data.design import Design, Series
from kernwerk_plugins.granger._data.panel import ColumnRoles, Panel, read_panel
from kernwerk_plugins.granger._data.terms import periods_of
from kernwerk_plugins.granger._data.transforms import transformed
from kernwerk_plugins.granger._inference import diagnostics
from kernwerk_plugins.granger._inference.effects import Effects, describe
from kernwerk_plugins.granger._inference.regression import Regression
from kernwerk_plugins.granger._inference.residuals import still_dependent
from kernwerk_plugins.granger._inference.same_step import same_step_p_values, same_step_scores
from kernwerk_plugins.granger._inference.significance import EdgeTests, significance
from kernwerk_plugins.granger._inference.stability import possible_edges, stability
from kernwerk_plugins.granger._memory import MemoryPlan
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._result import GrangerResult, shown_edges
from kernwerk_plugins.granger._scores import selection
from kernwerk_plugins.granger._scores.dense import DenseModel, fit_dense
from kernwerk_plugins.granger._scores.forms import SparseModel, fall_back, fit_additive, try_joint
from kernwerk_plugins.granger._scores.ranking import ranking
from kernwerk_plugins.granger._settings import Settings
from kernwerk_plugins.kernels import Linear

if TYPE_CHECKING:
    import pandas as pd

# A round minimum, so that each of five folds holds out at least two rows.
_MIN_ROWS = 12
# Two fits of one model differ by rounding, which can be steady enough to pass for a gain.
_MIN_GAIN = 0.01


@dataclass(frozen=True)
class _Inference:
    test: EdgeTests
    effects: Effects
    same_step: Tensor | None
    stability: np.ndarray | None


@dataclass(frozen=True)
class Analysis:
    settings: Settings
    kernels: Sequence[Kernel]
    device: torch.device
    on_progress: Callable[[str], None]
    ranks: Ranks
    #: Only the first rank's are complete.
    messages: Messages = field(default_factory=Messages)

    @property
    def _is_nonlinear(self) -> bool:
        return not all(isinstance(kernel, Linear) for kernel in self.kernels)

    @property
    def _learns_outputs(self) -> bool:
        return self.settings.output_kernel == "learn"

    def run(self, data: Any, roles: ColumnRoles) -> GrangerResult:
        settings, ranks, messages = self.settings, self.ranks, self.messages
        panel = ranks.on_first(
            lambda: transformed(read_panel(data, roles, messages), settings.transform, messages)
        )
        fewest = 1 if settings.lags == "auto" else settings.lags
        _check_rows(panel, fewest)
        memory = MemoryPlan.of(panel, len(self.kernels), self.device, ranks)
        memory.check(fewest)
        allowed = settings.allowed([*panel.nodes])
        self.on_progress("looking for outliers, seasons and trends")
        cleaned = ranks.on_first(lambda: self._cleaned(panel, fewest))
        self.on_progress("making features")
        series = Series.of(cleaned, self.kernels, allowed, self.device, ranks)
        lags, lag_errors = self._lags(series, memory)
        diagnostics.warn_of_missing_values(panel, lags, messages)
        design = series.design(lags)

        inference = self._infer(design)
        self.on_progress("fitting the additive model")
        model = fit_additive(design, self._learns_outputs, "additive" if self._is_nonlinear else "linear")
        own_past = selection.own_past_errors(model.tuned).cpu()
        self.on_progress("fitting the linear models")
        dense = fit_dense(design)
        linear_edges, linear_errors = self._linear(design, model, dense, inference.test)
        dependent = self._choose_forms(model, inference.test)
        fall_back(model, own_past)
        same_step = same_step_scores(design, dense.on_normal_scores.residuals)

        def result() -> GrangerResult:
            edges = self._edges(design, ranking(model, dense, inference.test.p_values), same_step, inference)
            diagnostics.warn_of_weak_results([*panel.nodes], design, inference.test, dependent, messages)
            diagnostics.warn_of_edges(
                edges, possible_edges(design).sum(), dense.on_normal_scores.residuals, messages
            )
            is_weak = not selection.clearly_better(model.errors, (1 - _MIN_GAIN) * own_past)
            if inference.test.p_values is None and is_weak:
                messages.warn(
                    "The other nodes do not clearly improve on each node's own past, so the ranking is weak."
                )
            held_out = {"error": model.errors, "own_past_error": own_past, "linear_error": linear_errors}
            return GrangerResult(
                edges,
                tables.node_table(design, model.forms, held_out),
                linear_edges,
                tables.output_kernels(design, model.output_kernels),
                self._choices(panel, model, dense, lag_errors),
                messages.notes,
                messages.warnings,
                tables.same_step_table(design, same_step, inference.same_step, settings.fdr),
                tables.shape_table(design, inference.effects, shown_edges(edges)),
            )

        return ranks.on_first(result)

    def _cleaned(self, panel: Panel, lags: int) -> CleanedPanel:
        cleaned = clean(panel, self.settings, self.messages)
        _check_rows(cleaned.panel, lags)
        diagnostics.warn_of_columns(cleaned.panel, self.messages)
        return cleaned

    def _lags(self, series: Series, memory: MemoryPlan) -> tuple[int, dict[int, float]]:
        if self.settings.lags != "auto":
            return self.settings.lags, {}
        wanted = selection.lag_candidates(series, self.messages)
        if (fitting := [*filter(memory.fits, wanted)]) != wanted:
            self.messages.warn(
                f"Lags above {fitting[-1]} were not tried, because they would not fit in memory."
            )
        if not fitting[1:]:
            return 1, {}
        return selection.choose_lags(series, fitting, self._learns_outputs, self.on_progress)

    def _infer(self, design: Design) -> _Inference:
        self.on_progress("testing the edges")
        regression, shares = Regression(design, self._is_nonlinear), None
        test, effects, same_step = (
            significance(regression),
            describe(regression),
            same_step_p_values(regression),
        )
        del regression
        if windows := self.settings.stability:
            shares = stability(design, windows, self._is_nonlinear, self.settings.fdr, self.on_progress)
            if shares is None:
                self.messages.warn("Half the rows are too few for a test, so the edges have no stability.")
                shares = np.full(design.allowed.shape, np.nan)
        return _Inference(test, effects, same_step, shares)

    def _linear(
        self, design: Design, model: SparseModel, dense: DenseModel, test: EdgeTests
    ) -> tuple[pd.DataFrame, Tensor]:
        """The edges and the held-out errors of the same analysis with the linear kernel alone."""
        if self._is_nonlinear:
            design = design.series.linear(self.kernels[0]).design(design.lags)
            model, test = (
                fit_additive(design, self._learns_outputs, "linear"),
                significance(Regression(design, False)),
            )
        scores = ranking(model, dense, test.p_values)
        return tables.edge_table(design, scores, test.p_values, self.settings.fdr, {}), model.errors.clone()

    def _choose_forms(self, model: SparseModel, test: EdgeTests) -> list[int]:
        """Try the joint form where the additive one falls short. Return the effects that still do."""
        design, form = model.tuned.design, self.settings.form
        self.on_progress("checking the residuals")
        dependent = still_dependent(
            design, model.residuals, model.sizes + model.nearness, range(design.nodes)
        )
        candidates = sorted({*test.interacting, *dependent}) if form == "auto" and self._is_nonlinear else []
        if form == "joint" or 2 * len(candidates) > design.nodes:
            candidates = list(range(design.nodes))
        if not candidates:
            return dependent
        winners = try_joint(model, self.kernels, candidates, form == "joint", self.on_progress, self.messages)
        return sorted({*dependent} - {*winners}) + still_dependent(
            design, model.residuals, model.sizes + model.nearness, winners
        )

    def _edges(
        self, design: Design, scores: Tensor, same_step: Tensor, inference: _Inference
    ) -> pd.DataFrame:
        effects, settings = inference.effects, self.settings
        more = {
            "lag": effects.lag.long().numpy(),
            "sign": effects.sign.long().numpy(),
            "combined_score": scores.hypot(same_step).numpy() * possible_edges(design),
            **{name: getattr(effects, name).numpy() for name in ("size", "slope", "gain")},
            **({} if inference.stability is None else {"stability": inference.stability}),
        }
        edges = tables.edge_table(design, scores, inference.test.p_values, settings.fdr, more)
        if settings.min_gain is not None:
            is_small = edges["selected"] & (edges["gain"] <= settings.min_gain)
            edges["selected"] &= ~is_small
            self.messages.note(
                f"min_gain={settings.min_gain:g} leaves out {is_small.sum()} significant edges."
            )
        return edges

    def _choices(
        self, panel: Panel, model: SparseModel, dense: DenseModel, lag_errors: dict[int, float]
    ) -> dict[str, Any]:
        design = model.tuned.design
        cleaned, lags = design.series.cleaned, design.lags
        return {
            "lags": lags,
            "log_error_by_lags": lag_errors,
            "penalty": model.tuned.strength,
            "sharing": model.tuned.sharing,
            "dense_penalty": [dense.on_values.penalty, dense.on_normal_scores.penalty],
            "dense_sharing": [dense.on_values.sharing, dense.on_normal_scores.sharing],
            "joint_kernel": vars(model.joint_settings) if model.joint_settings else None,
            "offsets_removed": cleaned.offsets_removed,
            "evoked_removed": cleaned.evoked_removed,
            "seasons": periods_of(cleaned.terms),
            "rows": len(design.rows),
            "rows_lost_to_missing": len(panel.rows(lags, ignore_missing=True)) - len(panel.rows(lags)),
            "rows_lost_to_outliers": len(panel.rows(lags)) - len(design.rows),
            "fdr": self.settings.fdr,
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
    series = panel.values[:, panel.series]
    if not (np.nanmax(series, 0) > np.nanmin(series, 0)).any():
        raise KernwerkError("No column varies, so there is nothing to predict.")
