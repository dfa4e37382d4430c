"""Warnings about what may make a graph wrong."""

from collections import Counter

import numpy as np
import torch

from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.granger._data.panel import Panel, means_by
from kernwerk_plugins.granger._inference.significance import Significance
from kernwerk_plugins.granger._messages import Remarks, listing

# The shares of a column's variance in a straight line, and in one frequency, that get a warning.
_TREND_SHARE, _CYCLE_SHARE = 0.4, 0.3
_LEAST_CYCLES = 6
_WANDERING = 0.97


def warn_of_columns(panel: Panel, remarks: Remarks) -> None:
    """The panel is standardised."""
    _warn_of_redundant_columns(panel.values, panel.channels, remarks)
    _warn_of_trends(panel.values, panel, remarks)
    _warn_of_memory_and_cycles(panel, remarks)
    counts = Counter(channel for own in panel.nodes.values() for channel in own)
    if shared := [panel.channels[channel] for channel, count in counts.items() if count > 1]:
        remarks.warn(
            "The test cannot credit one group with what a column of several groups predicts, so such edges "
            f"have a score but a large p-value. These columns are shared: {listing(shared)}."
        )


def _warn_of_redundant_columns(values: np.ndarray, names: list[str], remarks: Remarks) -> None:
    filled = np.nan_to_num(values)
    norms = np.linalg.norm(filled, axis=0)
    if constant := [name for name, norm in zip(names, norms, strict=True) if norm == 0]:
        remarks.warn(f"These columns are constant, and can have no edges: {listing(constant)}.")
    unit = torch.tensor(filled / np.where(norms > 0, norms, 1))
    pairs = ((unit.T @ unit).abs() > 1 - 1e-9).triu(1).nonzero().tolist()
    if pairs:
        twins = listing([f"{names[a]} = {names[b]}" for a, b in pairs])
        remarks.warn(
            f"These columns are duplicates up to scale, so their edges cannot be told apart: {twins}."
        )


def _warn_of_trends(values: np.ndarray, panel: Panel, remarks: Remarks) -> None:
    clock = panel.tick[:, None] - means_by(panel.tick[:, None].astype(float), panel.trial)
    within = np.nan_to_num(values - means_by(values, panel.trial))
    shares = np.square((clock * within).sum(0)) / np.maximum(
        np.square(clock).sum() * np.square(within).sum(0), 1e-12
    )
    if trending := [name for name, share in zip(panel.channels, shares, strict=True) if share > _TREND_SHARE]:
        remarks.warn(
            f"These columns have a trend, which makes false edges: {listing(trending)}. Detrend them."
        )


def _warn_of_memory_and_cycles(panel: Panel, remarks: Remarks) -> None:
    values, names = np.nan_to_num(panel.values), np.array(panel.channels, dtype=object)
    rows = panel.rows(1)
    steps = np.square(values[rows] - values[rows - 1]).mean(0)
    if wandering := names[(steps > 0) & (1 - steps / 2 > _WANDERING)].tolist():
        remarks.warn(
            "These columns barely change from step to step, as random walks do, which can make false edges: "
            f"{listing(wandering)}. Try their differences."
        )
    power = np.square(np.abs(np.fft.rfft(values, axis=0)))
    peaks = (power[1:] + power[:-1])[_LEAST_CYCLES:].max(0, initial=0) / np.maximum(power.sum(0), 1e-12)
    if len(values) >= 100 and len(cyclic := names[peaks > _CYCLE_SHARE].tolist()) > 1:
        remarks.warn(
            f"These columns have a strong cycle: {listing(cyclic)}. If an outside season drives it, remove "
            "it first, or it makes false edges."
        )


def warn_of_missing_values(panel: Panel, lags: int, remarks: Remarks) -> None:
    counts = np.isnan(panel.values).sum(0)
    if counts.any():
        possible, used = len(panel.rows(lags, ignore_missing=True)), len(panel.rows(lags))
        columns = listing([panel.channels[i] for i in np.argsort(-counts, kind="stable") if counts[i]])
        remarks.warn(
            f"{counts.sum()} missing values cost {possible - used} of {possible} rows. They are in {columns}."
        )


def warn_of_weak_results(
    names: list[str], design: Design, test: Significance, dependent: list[int], remarks: Remarks
) -> None:
    if test.p_values is None:
        remarks.warn(
            f"{len(design.rows)} rows are too short for a valid test of {len(names)} nodes up to lag "
            f"{design.lags}. The edges are ranked by score, but have no p-values and none is selected."
        )
    if test.abridged:
        abridged = listing([names[i] for i in test.abridged])
        remarks.warn(f"For lack of rows, the tests see only the leading components of {abridged}.")
    if dependent:
        remarks.warn(
            f"The residuals of {listing([names[i] for i in sorted(dependent)])} still depend on the past. "
            "Unless that is just noise of changing size, edges into them may be false or missing: try more "
            "lags or other kernels."
        )
