"""From a design to what can be said of each edge: its tests, its verdict, its effect and its stability."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Design, Series, possible_edges
from kernwerk_plugins.granger._effects import Effects, estimate_effects
from kernwerk_plugins.granger._leaks import Verdicts, judge
from kernwerk_plugins.granger._messages import Messages, format_names
from kernwerk_plugins.granger._regression import Regression
from kernwerk_plugins.granger._same_step import SameStepTests, same_step_tests
from kernwerk_plugins.granger._significance import EdgeTests, edge_tests, q_values

# Beyond so many rows, non-linear features cost little. Up to them, a linear test has this share of the level.
_SHORT_ROWS, _LINEAR_SHARE = 300, 0.9
# A series is skewed if one half of its middle 90% is so many times as long as the other. Residuals have heavy
# tails if their kurtosis is twice the normal one. Both must also be so many standard errors beyond chance.
_SKEWED, _HEAVY_KURTOSIS, _ERRORS = 1.5, 6, 4
# The share of the level that the values have, where ranks are tested too.
_VALUES_SHARE = 0.1


@dataclass(frozen=True)
class Graph:
    """The tests of the edges and of the links within one step, and the verdicts on both."""

    tests: EdgeTests
    same_step: SameStepTests
    edges: Verdicts
    links: Verdicts


@dataclass(frozen=True)
class Inference:
    graph: Graph
    effects: Effects
    #: (causes, effects), or None unless it was asked for.
    stability: np.ndarray | None


def infer_edges(
    design: Design, roughness: np.ndarray, windows: int, fdr: float, messages: Messages
) -> Inference:
    """Test the edges, again on ranks if some series are far from normal, and then select among them.

    `roughness` is from `measure_roughness`, and `windows` is the setting `stability`.
    """
    regression, tests = _test_edges(design, fdr)
    effects, series = estimate_effects(regression), [design.series]
    # In a skewed or heavy-tailed series a few rows carry the test, which leaves it little power.
    channels = _far_from_normal(regression) if design.series.is_nonlinear and tests.are_valid else []
    if channels:
        names = format_names([design.panel.channels[channel] for channel in channels])
        messages.note(f"These series are far from normal, so their ranks are tested too: {names}.")
        del regression  # The memory plan allows for one at a time.
        series.append(design.series.with_normal_scores(channels))
        regression, of_ranks = _test_edges(series[-1].design(design.lags), fdr)
        tests = _prefer_ranks(tests, of_ranks, design, fdr)
    graph = _judge_graph(regression, tests, roughness, fdr)
    del regression
    return Inference(graph, effects, _stability(design, series, windows, fdr, messages) if windows else None)


def linear_graph(design: Design, roughness: np.ndarray, fdr: float) -> Graph:
    """Of a design that has the linear kernel alone."""
    return _judge_graph(*_test_edges(design, fdr), roughness, fdr)


def _judge_graph(regression: Regression, tests: EdgeTests, roughness: np.ndarray, fdr: float) -> Graph:
    design, same_step = regression.design, same_step_tests(regression)
    return Graph(
        tests, same_step, *design.ranks.on_first(lambda: judge(design, tests, same_step, roughness, fdr))
    )


def _test_edges(design: Design, fdr: float) -> tuple[Regression, EdgeTests]:
    """The tests, and the regression that they come from.

    Non-linear features cost a short record much of its power. So there the linear tests count, unless such a
    feature is significant somewhere at half the level, with Bonferroni's factor.
    """
    regression = Regression(design)
    tests = edge_tests(regression)
    has_both = design.series.starts_linear and design.series.is_nonlinear
    if not (has_both and tests.are_valid and len(design.rows) <= _SHORT_ROWS):
        return regression, tests
    if tests.evidence.is_nonlinear[tests.p_values * int(design.allowed.sum()) <= fdr / 2].any():
        return regression, tests
    regression = Regression(design.series.linear().design(design.lags, design.rows.cpu().numpy()))
    linear = edge_tests(regression)
    evidence = linear.evidence.with_share(_LINEAR_SHARE)
    return regression, replace(linear, evidence=evidence, nonlinear_p_values=tests.p_values)


def _are_significant(tests: EdgeTests, design: Design, fdr: float) -> Tensor:
    """Among the edges and the nodes' own pasts."""
    return torch.from_numpy(q_values(tests.p_values.numpy(), design.allowed.cpu().numpy()) <= fdr)


def _far_from_normal(regression: Regression) -> list[int]:
    """The channels whose node has residuals with heavy tails. In a skewed channel, mildly heavy ones do."""
    design, panel = regression.design, regression.design.panel
    residuals, kurtosis = design.gather(regression.residuals), np.zeros(panel.series.stop)
    of_outputs = residuals.pow(4).mean(0) / residuals.square().mean(0).square().clamp_min(1e-300)
    channels_of = [*panel.nodes.values()]
    for node, value in zip(design.effect.tolist(), of_outputs.tolist(), strict=True):
        kurtosis[channels_of[node]] = kurtosis[channels_of[node]].clip(value)
    is_far = kurtosis > 3 + _ERRORS * (24 / len(residuals)) ** 0.5
    is_far &= _are_skewed(design) | (kurtosis > _HEAVY_KURTOSIS)
    # The ranks of a series with two values are that series.
    channels = [int(i) for i in np.flatnonzero(is_far) if len(np.unique(panel.values[:, i])) > 3]
    return design.ranks.first(channels)


def _are_skewed(design: Design) -> np.ndarray:
    """For each channel. A few rare events do not count."""
    values, rows = design.panel.values[:, design.panel.series], design.rows.cpu().numpy()
    low, median, high = np.nanquantile(values, [0.05, 0.5, 0.95], axis=0)
    shorter, longer = np.sort([median - low, high - median], 0)
    # A slow series has few independent values, and is often lopsided by chance. These have variance 1.
    loss = np.square(values[rows] - values[rows - 1]).mean(0).clip(1e-9, 2) / 2
    errors = 2 / np.sqrt(len(rows) * loss / (2 - loss))
    return (longer > np.maximum(_SKEWED, 1 + _ERRORS * errors) * shorter) & (shorter > 0)


def _prefer_ranks(of_values: EdgeTests, of_ranks: EdgeTests, design: Design, fdr: float) -> EdgeTests:
    """Ranks flatten rare large events, so the values of a cause that is not skewed count where ranks fail."""
    if not of_ranks.are_valid:
        return of_values
    values, ranks = (
        of_values.evidence.with_share(_VALUES_SHARE),
        of_ranks.evidence.with_share(1 - _VALUES_SHARE),
    )
    counts = _are_significant(of_ranks, design, fdr) | (ranks.p_values <= values.p_values)
    is_skewed = _are_skewed(design)
    counts |= torch.tensor([is_skewed[own].all() for own in design.panel.nodes.values()])[:, None]
    return replace(of_values, evidence=ranks.where(counts, values), twins=of_ranks.twins)


def _stability(
    design: Design, series: Sequence[Series], windows: int, fdr: float, messages: Messages
) -> np.ndarray:
    """(causes, effects): the share of the windows, each of half the rows, in which an edge is significant.

    The windows start at even distances and wrap round, so each row is in half of them. They keep the features
    and lags of the whole series. `series` has the values, and then perhaps the ranks.
    """
    rows, shares = design.rows.cpu().numpy(), np.zeros(design.allowed.shape)
    for index in range(windows):
        messages.progress(f"window {index + 1} of {windows}")
        window = np.sort(np.roll(rows, -index * len(rows) // windows)[: len(rows) // 2])
        tests, *of_ranks = (_test_edges(each.design(design.lags, window), fdr)[1] for each in series)
        if not tests.are_valid:
            messages.warn(
                "Stability was not measured, because a window of half the rows is too short to test."
            )
            return np.full(shares.shape, np.nan)
        if of_ranks:
            tests = _prefer_ranks(tests, of_ranks[0], design, fdr)
        shares += q_values(tests.p_values.numpy(), possible_edges(design)) <= fdr
    return shares / windows
