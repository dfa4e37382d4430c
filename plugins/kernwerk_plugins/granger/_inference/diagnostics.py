"""Warnings about what may make a graph wrong."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.granger._data.panel import Panel, means_by
from kernwerk_plugins.granger._inference.significance import EdgeTests
from kernwerk_plugins.granger._messages import Messages, format_count, format_names

if TYPE_CHECKING:
    import pandas as pd

# Warn if a line, or one frequency, explains more than this fraction of a column's variance.
_TREND_SHARE, _CYCLE_SHARE = 0.4, 0.3
# Slower frequencies are ignored, because any autocorrelated series has most of its power there.
_MIN_CYCLES = 6
# The lag-one autocorrelation above which a series behaves like a random walk.
_MAX_AUTOCORRELATION = 0.97
# A graph with more edges than nodes is dense at the first share of the possible edges. The
# second will do if the residuals share a component, as strong as this correlation between all would be.
_DENSE_SHARE, _FAIRLY_DENSE_SHARE, _COMMON_CORRELATION = 0.3, 0.08, 0.1


def warn_of_columns(panel: Panel, messages: Messages) -> None:
    """Warn of constant, trending, persistent, cyclic or shared columns of a cleaned panel."""
    panel = replace(panel, values=panel.values[:, panel.series], channels=panel.channels[panel.series])
    if constant := [*compress(panel.channels, ~np.nan_to_num(panel.values).any(0))]:
        messages.warn(f"These columns are constant, and can have no edges: {format_names(constant)}.")
    _warn_of_trends(panel, messages)
    _warn_of_persistence_and_cycles(panel, messages)
    counts = Counter(channel for own in panel.nodes.values() for channel in own)
    if shared := [panel.channels[channel] for channel, count in counts.items() if count > 1]:
        messages.warn(
            "The test cannot credit one group with what a column of several groups predicts, so such edges "
            f"have a score but a large p-value. These columns are shared: {format_names(shared)}."
        )


def _warn_of_trends(panel: Panel, messages: Messages) -> None:
    clock = panel.time_index[:, None] - means_by(panel.time_index[:, None].astype(float), panel.trial)
    within = np.nan_to_num(panel.values - means_by(panel.values, panel.trial))
    shares = np.square((clock * within).sum(0)) / np.maximum(
        np.square(clock).sum() * np.square(within).sum(0), 1e-12
    )
    if trending := [name for name, share in zip(panel.channels, shares, strict=True) if share > _TREND_SHARE]:
        messages.warn(
            f"These columns have a trend, which makes false edges: {format_names(trending)}. Try "
            "transform=diff."
        )


def _warn_of_persistence_and_cycles(panel: Panel, messages: Messages) -> None:
    values, names = np.nan_to_num(panel.values), np.array(panel.channels, dtype=object)
    rows = panel.rows(1)
    steps = np.square(values[rows] - values[rows - 1]).mean(0)
    if persistent := names[(steps > 0) & (1 - steps / 2 > _MAX_AUTOCORRELATION)].tolist():
        messages.warn(
            "These columns barely change from step to step, as random walks do, which can make false edges: "
            f"{format_names(persistent)}. Try their differences, with transform=diff."
        )
    power = np.square(np.abs(np.fft.rfft(values, axis=0)))
    peaks = (power[1:] + power[:-1])[_MIN_CYCLES:].max(0, initial=0) / np.maximum(power.sum(0), 1e-12)
    cyclic = names[peaks > _CYCLE_SHARE].tolist()
    if len(values) >= 100 and len(cyclic) > 1:
        messages.warn(
            f"These columns have a strong cycle: {format_names(cyclic)}. If an outside season drives it, "
            "give its period as seasons, or name the driver as a covariate. Else it makes false edges."
        )


def warn_of_missing_values(panel: Panel, lags: int, messages: Messages) -> None:
    counts = np.isnan(panel.values).sum(0)
    counts[[channel for own in panel.covariates.values() for channel in own[1:]]] = 0  # Further categories.
    if counts.any():
        possible, used = len(panel.rows(lags, ignore_missing=True)), len(panel.rows(lags))
        columns = format_names([panel.channels[i] for i in np.argsort(-counts, kind="stable") if counts[i]])
        missing = format_count(counts.sum(), "missing value")
        messages.warn(f"{missing} in {columns} cost {possible - used} of {possible} rows.")


def warn_of_weak_results(
    names: list[str], design: Design, test: EdgeTests, dependent: list[int], messages: Messages
) -> None:
    if test.p_values is None:
        messages.warn(
            f"{len(design.rows)} rows are too short for a valid test of {len(names)} nodes up to lag "
            f"{design.lags}. The edges are ranked by score, but have no p-values and none is selected."
        )
    if test.truncated:
        truncated = format_names([names[i] for i in test.truncated])
        messages.warn(f"For lack of rows, the tests see only the leading components of {truncated}.")
    if test.collinear and not any("are shared" in text for text in messages.warnings):
        messages.warn(
            f"The past of {format_names([names[i] for i in test.collinear])} follows in part from that of "
            "the others, as a lagged copy or a difference does. That part cannot be tested, so edges may be "
            "missing."
        )
    if dependent:
        messages.warn(
            f"The residuals of {format_names([names[i] for i in sorted(dependent)])} still depend on the "
            "past. Unless that is just noise of changing size, edges into them may be false or missing: try "
            "more lags or other kernels."
        )


def warn_of_edges(edges: pd.DataFrame, possible: int, residuals: Tensor, messages: Messages) -> None:
    """Of a dense graph, and of edges that do not hold up on held-out rows."""
    selected, (rows, outputs) = edges[edges["selected"]], residuals.shape
    share = len(selected) / possible if len(selected) > edges["effect"].nunique() else 0
    if share >= _DENSE_SHARE or (
        share >= _FAIRLY_DENSE_SHARE
        # Marchenko and Pastur's bound is what chance alone would give.
        and _leading_variance(residuals) - (1 + (outputs / rows) ** 0.5) ** 2
        > _COMMON_CORRELATION * (outputs - 1)
    ):
        messages.warn(
            f"The graph is dense, with {share:.0%} of the possible edges. A common driver that was not "
            "measured does that. Name it as a covariate, or keep only larger edges, as with min_gain=0.02."
        )
    without_gain = selected[selected["gain"] <= 0]
    if len(without_gain):
        pairs = [f"{cause!r} → {effect!r}" for cause, effect in without_gain[["cause", "effect"]].values]
        messages.warn(
            "Edges that add nothing on held-out rows may hold for only part of the time. These were "
            f"selected: {format_names(pairs, quoted=False)}. min_gain=0 leaves them out."
        )


def _leading_variance(residuals: Tensor) -> float:
    unit = residuals / residuals.norm(dim=0).clamp_min(1e-9)
    return torch.linalg.eigvalsh(unit.T @ unit)[-1].item()
