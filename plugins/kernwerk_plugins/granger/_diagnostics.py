"""Checks along the way: the memory that is needed, the residuals, and what may make a graph wrong."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError, KernwerkWarning, Ranks
from kernwerk_plugins.granger._design import MAX_OUTPUTS, fold_count, max_features
from kernwerk_plugins.granger._leaks import SMOOTHING
from kernwerk_plugins.granger._messages import Messages, format_count, format_names
from kernwerk_plugins.granger._panel import Panel, means_by
from kernwerk_plugins.granger._significance import EdgeTests
from kernwerk_plugins.granger._sparse import SparseModel, clearly_better
from kernwerk_plugins.hsic import cka, hsic_test
from kernwerk_plugins.kernels import RBF

if TYPE_CHECKING:
    import pandas as pd


# Of the free memory. The rest is for temporaries that the estimate leaves out.
_MEMORY_FRACTION = 0.8
# Arrays the size of the coefficients, as measured: those of conjugate gradients, and the solutions kept.
_COEFFICIENT_ARRAYS = 30

# Divided among the nodes. It is strict, because a rejection costs a joint fit and may give a warning.
_RESIDUAL_LEVEL = 0.001
# So strict a level needs over three standard errors.
_SCREENING_ERRORS = 2
# Fewer rows give the test little power, and its cost grows with their square.
_MIN_TESTED_ROWS, _MAX_TESTED_ROWS = 30, 500
# Testing so many nodes by plain torch takes less time than loading the compiled kernel.
_FEW_NODES = 20
# Only a few more lags are tested, because HSIC loses power in high dimensions.
_EXTRA_LAGS = 2
# The bandwidths come from every so many rows, as their median would cost more than the test.
_MEDIAN_STRIDE = 5

# Warn if a line, or one frequency, explains more than this fraction of a column's variance.
_TREND_SHARE, _CYCLE_SHARE = 0.4, 0.3
# Slower frequencies are ignored, because any autocorrelated series has most of its power there.
_MIN_CYCLES = 6
# The lag-one autocorrelation above which a series behaves like a random walk.
_MAX_AUTOCORRELATION = 0.97
# A graph with more edges than nodes is dense at the first share of the possible edges. The
# second will do if the residuals share a component, as strong as this correlation between all would be.
_DENSE_SHARE, _FAIRLY_DENSE_SHARE, _COMMON_CORRELATION = 0.3, 0.08, 0.1
# Two fits of one model differ by rounding, which can be steady enough to pass for a gain.
_MIN_GAIN = 0.01


@dataclass(frozen=True)
class MemoryPlan:
    """How much memory an analysis takes at its peak, and how much it may take on each rank."""

    panel: Panel
    kernels: int
    ranks: int
    allowed: float

    def needed(self, lags: int) -> float:
        """The bytes on each rank. Only what belongs to an effect is divided among them."""
        sizes, rows = [len(channels) for channels in self.panel.nodes.values()], len(self.panel.values)
        outputs = int(np.minimum(sizes, MAX_OUTPUTS).sum())
        features = lags * (outputs + (self.kernels - 1) * sum(map(max_features, sizes)))
        own = outputs / self.ranks
        # Each fold has its rows, their covariance, and its coefficients.
        entries = (
            fold_count(rows) * features * (3 * rows + min(features, 2 * rows) + _COEFFICIENT_ARRAYS * own)
        )
        return 8.0 * entries

    def fits(self, lags: int) -> bool:
        return self.needed(lags) <= self.allowed

    def check(self, lags: int) -> None:
        if not self.fits(lags):
            each = f" on each of {self.ranks} ranks" if self.ranks > 1 else ""
            raise KernwerkError(
                f"{len(self.panel.nodes):,} nodes and {len(self.panel.values):,} rows need about "
                f"{self.needed(lags) / 1e9:.3g} GB{each}, but only {self.allowed / 1e9:.3g} are free. "
                "Put the series in groups, or use fewer series, lags or rows."
            )


def plan_memory(panel: Panel, kernels: int, device: torch.device, ranks: Ranks) -> MemoryPlan:
    return MemoryPlan(panel, kernels, ranks.count, _MEMORY_FRACTION * ranks.free_memory(device)[1])


def dependent_effects(model: SparseModel, effects: Sequence[int]) -> list[int]:
    """The effects whose residuals depend on the longer past of themselves or their strongest causes.

    Under the null the residuals are independent over time, so the gamma null applies. Permutations could
    not resolve so strict a level. The tensors are on the CPU, where so small a test is quickest.
    """
    design, is_leading = model.tuned.design, model.leading_causes
    lags = [*design.lags, *range(design.lags[-1] + 1, design.lags[-1] + 1 + _EXTRA_LAGS)]
    rows, sizes = design.rows.cpu().numpy(), design.effect.bincount().tolist()
    usable = np.flatnonzero(np.isin(rows, design.panel.rows(lags)))
    if len(usable) < _MIN_TESTED_ROWS:
        return []
    usable = usable[:: math.ceil(len(usable) / _MAX_TESTED_ROWS)]
    past = _standardised(design.series.values.cpu()[torch.from_numpy(rows[usable, None] - lags)])
    pasts = [each.flatten(1) for each in past.split(sizes, 2)]
    residuals = _standardised(model.residuals[usable]).split(sizes, 1)

    compiles = design.nodes > _FEW_NODES  # In evaluation mode, HSIC on so few rows does without Numba.

    def depends(effect: int) -> bool:
        sides = torch.cat([*compress(pasts, is_leading[:, effect].tolist())], 1), residuals[effect]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernwerkWarning)  # Constant columns have had their own warning.
            # One bandwidth: a few rows dominate a narrow one, which so strict a level cannot afford.
            x_kernel, y_kernel = (RBF().fit(side[::_MEDIAN_STRIDE]).train(compiles) for side in sides)
            # The unbiased CKA is a correlation over the pairs of rows, and takes a fifth of the test's time.
            pairs = len(usable) * (len(usable) - 3) / 2
            if cka(sides[0], sides[1], x_kernel, y_kernel, "unbiased") * pairs**0.5 < _SCREENING_ERRORS:
                return False
            test = hsic_test(sides[0], sides[1], x_kernel, y_kernel, null="gamma")
        return test.p_value < _RESIDUAL_LEVEL / design.nodes

    return list(compress(effects, design.ranks.map(depends, effects)))


def _standardised(values: Tensor) -> Tensor:
    return (values / values.std(0).clamp_min(1e-6)).float()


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
            f"These columns are shared by several groups: {format_names(shared)}. The test cannot credit "
            "one group with what they predict, so such edges have a score but a large p-value."
        )


def _warn_of_trends(panel: Panel, messages: Messages) -> None:
    clock = panel.time_index[:, None] - means_by(panel.time_index[:, None].astype(float), panel.trial)
    within = np.nan_to_num(panel.values - means_by(panel.values, panel.trial))
    shares = np.square((clock * within).sum(0)) / np.maximum(
        np.square(clock).sum() * np.square(within).sum(0), 1e-12
    )
    if trending := [name for name, share in zip(panel.channels, shares, strict=True) if share > _TREND_SHARE]:
        messages.warn(
            f"These columns have a trend, which can make false edges: {format_names(trending)}. Try "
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
            "it can make false edges: set seasons=PERIOD, or name the driver as a covariate."
        )


def warn_of_missing_values(panel: Panel, lags: Sequence[int], messages: Messages) -> None:
    counts = np.isnan(panel.values).sum(0)
    counts[[channel for own in panel.covariates.values() for channel in own[1:]]] = 0  # Further categories.
    if counts.any():
        possible, used = len(panel.rows(lags, ignore_missing=True)), len(panel.rows(lags))
        columns = format_names([panel.channels[i] for i in np.argsort(-counts, kind="stable") if counts[i]])
        missing = format_count(counts.sum(), "missing value")
        messages.warn(f"{missing} in {columns} cost {possible - used} of {possible} rows.")


def warn_of_weak_results(
    model: SparseModel, own_past_errors: Tensor, test: EdgeTests, dependent: list[int], messages: Messages
) -> None:
    design = model.tuned.design
    names = [*design.panel.nodes]
    if not test.are_valid:
        messages.warn(
            f"With {len(design.rows)} rows, the series are too short for a valid test of {len(names)} nodes "
            f"up to lag {design.lags[-1]}. The edges are ranked by score, but have no p-values and none is "
            "selected. Try fewer series or lags."
        )
    if test.truncated:
        truncated = format_names([names[i] for i in test.truncated])
        messages.warn(f"There are too few rows, so the tests use only the leading components of {truncated}.")
    if test.collinear and not any("are shared" in text for text in messages.warnings):
        messages.warn(
            f"The past of {format_names([names[i] for i in test.collinear])} follows in part from that of "
            "the others, as that of a lagged copy or a difference does. That part cannot be tested, so edges "
            "may be missing. Drop any series that is computed from the others."
        )
    if dependent:
        messages.warn(
            f"The residuals of {format_names([names[i] for i in sorted(dependent)])} still depend on the "
            "past, so edges into them may be false or missing. Try more lags or other kernels. Noise whose "
            "variance changes over time also causes this warning."
        )
    if not test.are_valid and not clearly_better(model.errors, (1 - _MIN_GAIN) * own_past_errors):
        messages.warn(
            "The other nodes do not clearly improve on each node's own past, so the ranking is weak."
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
            "measured can do that. Name it as a covariate, or keep only larger edges, as with min_gain=0.02."
        )
    without_gain = selected[selected["gain"] <= 0]
    if len(without_gain):
        pairs = [f"{cause!r} → {effect!r}" for cause, effect in without_gain[["cause", "effect"]].values]
        messages.warn(
            "These selected edges add nothing on held-out rows, and may hold for only part of the time: "
            f"{format_names(pairs, quoted=False)}. min_gain=0 leaves them out."
        )


def warn_of_smoothing(edges: pd.DataFrame, messages: Messages) -> None:
    reasons = edges.loc[edges["explained_by"].str.startswith(SMOOTHING), "explained_by"]
    if len(reasons):
        names = format_names(sorted({*reasons.str.removeprefix(SMOOTHING)}))
        messages.warn(
            f"These series look interpolated or smoothed, which can reverse an edge: {names}. So the "
            f"direction of {format_count(len(reasons), 'edge')} is unknown. Give the raw values, or "
            "rule one direction out with causes or forbidden."
        )


def note_twins(edges: pd.DataFrame, twins: list[list[int]], names: list[str], messages: Messages) -> None:
    """Of those sets of nearly equal series from which an edge to another node was selected."""
    selected, named = edges[edges["selected"]], ([names[node] for node in own] for own in twins)
    active = [own for own in named if (selected["cause"].isin(own) & ~selected["effect"].isin(own)).any()]
    if active:
        sets = format_names([" and ".join(map(repr, own)) for own in active], quoted=False)
        messages.note(
            f"These series are nearly the same, so an edge from one may belong to the other: {sets}. To test "
            "them as one node, put them in a group."
        )


def _leading_variance(residuals: Tensor) -> float:
    unit = residuals / residuals.norm(dim=0).clamp_min(1e-9)
    return torch.linalg.eigvalsh(unit.T @ unit)[-1].item()
