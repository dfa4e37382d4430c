"""Single steps of `granger`, which are private.

A result shows neither the folds nor the dense model. The error rates come from over a thousand simulated
series, and the steps that they need take a sixth of the time of a whole analysis.
"""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

from kernwerk import Ranks
from kernwerk_plugins.granger._cleaning import clean
from kernwerk_plugins.granger._design import make_series
from kernwerk_plugins.granger._inference import infer_edges
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._panel import ColumnRoles, read_panel
from kernwerk_plugins.granger._ranking import _Ridge, _with_linear_features
from kernwerk_plugins.granger._seasons import TimeTerm, periods_of
from kernwerk_plugins.kernels import RBF, Linear
from reference.series import chain, least_squares, path, slow, var

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")

STEPS = np.arange(500)[:, None]


def cleaned_of(data, groups=None):
    panel = read_panel(data, ColumnRoles(groups=groups), Messages())
    switches = dict.fromkeys(
        ["remove_outliers", "remove_offsets", "remove_evoked", "seasons", "trends"], "auto"
    )
    return clean(panel, np.ones((len(panel.nodes),) * 2, bool), Messages(), **switches)


def design_of(data, lags=1, groups=None):
    cleaned = cleaned_of(data, groups)
    allowed, kernels = np.ones((len(cleaned.panel.nodes),) * 2, bool), [Linear(), RBF(median_factor=2.0)]
    return make_series(cleaned, allowed, kernels, True, torch.device("cpu"), Ranks()).design(
        range(1, lags + 1)
    )


def p_values(data):
    """(causes, effects)"""
    design = design_of(data)
    return infer_edges(design, np.ones(design.nodes), 0, 0.05, Messages()).graph.tests.p_values.numpy()


@given(period=st.floats(2.5, 150), amplitude=st.sampled_from([2, 30]), seed=st.integers(0, 9))
def test_the_period_of_a_wave_is_found_to_a_tenth_of_a_cycle_over_the_series(period, amplitude, seed):
    x = slow(seed, 500, 3) + amplitude * np.sin(2 * np.pi * STEPS / period + np.arange(3))
    assert min(abs(500 / found - 500 / period) for found in periods_of(cleaned_of(x).terms)) < 0.1


@pytest.mark.parametrize("poles", [[1, -0.5], [1, -0.95], [1, -1], [1, -1.5, 0.85]])
def test_drifts_and_irregular_cycles_are_seldom_taken_for_terms_of_time(poles):
    series = lfilter([1], poles, np.random.default_rng(0).normal(size=(20, 400, 4)), axis=1)[:, 100:]
    assert sum(bool(cleaned_of(x).terms) for x in series) <= 2


def test_random_walks_beside_stationary_series_are_seldom_taken_for_trends():
    panels = (np.c_[slow(seed, 500, 2), slow(seed + 50, 500, 2, 1)] for seed in range(20))
    assert sum(bool(cleaned_of(x).terms) for x in panels) <= 2


def test_a_shift_in_one_series_puts_no_jump_into_a_random_walk():
    x = np.c_[slow(0, 500, 1) + 6 * (STEPS >= 200), slow(1, 500, 2, 1)]
    cleaned = cleaned_of(x)
    assert cleaned.terms == [TimeTerm("shift", 200)]
    steps = np.diff(cleaned.panel.values * cleaned.scales, axis=0)
    np.testing.assert_allclose(steps[:, 1:], np.diff(x[:, 1:], axis=0), atol=1e-6)
    assert abs(steps[199, 0]) < 3


def linear_design(*arguments):
    design = design_of(*arguments)
    return _with_linear_features(design.series, design.series.values).design(design.lags)


def test_the_dense_model_is_ridge_regression_with_a_free_own_past():
    design = linear_design(chain(0, 3), 2, {"A": [0], "B": [1, 2], "C": [3]})
    cause, relevance = design.cause[design.block], torch.tensor([[0.3, 1.0, 1.7]]).double()
    lag = torch.tensor([1, 2]).repeat_interleave(4)
    found = _Ridge(design, torch.ones_like(design.trains[:1])).solve(0.7, relevance).coefficients[0]
    for output, effect in enumerate(design.effect):
        penalty = len(design.x) * (0.7 / relevance[0, cause] * (cause != effect) * lag**2).diag()
        expected = torch.linalg.solve(design.x.T @ design.x + penalty, design.x.T @ design.y[:, output])
        np.testing.assert_allclose(found[:, output], expected, atol=1e-6)


def test_without_a_penalty_the_dense_score_is_cohens_f():
    design = linear_design(chain(0, 3) @ np.triu(np.ones((4, 4))), 2)
    ridge, cause = _Ridge(design, torch.ones_like(design.trains[:1])), design.cause[design.block].numpy()
    scores, x = ridge.scores(ridge.solve(1e-7, None))[0], design.x.numpy()
    for j, i in [(0, 1), (1, 2), (3, 0)]:
        less, full = (
            np.square(least_squares(design.y[:, i].numpy(), v)[1]).sum() for v in (x[:, cause != j], x)
        )
        assert scores[j, i].item() == pytest.approx((less / full - 1) ** 0.5, rel=1e-3)


SCENARIOS = {
    "plain": chain,
    "heavy tails": lambda seed: chain(seed, tails=True),
    "offsets in many short trials": lambda seed: (
        chain(seed, 100, 15) + np.random.default_rng(seed + 999).normal(size=(100, 1, 4))
    ),
    "shared bump": lambda seed: (
        chain(seed) + 2 * np.exp(-((np.arange(50)[:, None] - 20 - 2 * np.arange(4)) ** 2) / 18)
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_p_values_keep_their_level_and_find_both_edges(scenario):
    found = np.array([p_values(SCENARIOS[scenario](seed)) for seed in range(40)])
    null = ~np.eye(4, dtype=bool)
    null[0, 1] = null[1, 2] = False
    assert 0.005 < np.mean(found[:, null] <= 0.05) < 0.08
    assert np.mean(found[:, 1, 0] <= 0.05) <= 0.15  # The reverse edge is the one that offsets bias.
    assert found[:, [0, 1], [1, 2]].max() < 1e-3


def test_p_values_keep_their_level_on_many_slow_series():
    series = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(8, 300, 20)), axis=1)[:, 50:]
    assert np.mean([p_values(x)[~np.eye(20, dtype=bool)] <= 0.05 for x in series]) < 0.06


def sine(seed, steps, period, amplitude):
    phases = np.random.default_rng(seed + 999).uniform(size=5)
    return amplitude * np.sin(2 * np.pi * (np.arange(steps)[:, None] / period + phases))


NULLS = {
    "sparse counts": lambda seed: np.random.default_rng(seed).poisson(0.02, (1000, 4)),
    "rare events": lambda seed: np.random.default_rng(seed).uniform(size=(500, 4)) < 0.03,
    "a mild season": lambda seed: slow(seed) + sine(seed, 300, 12, 0.9),
    "two years": lambda seed: slow(seed, 730) + sine(seed, 730, 365, 1.5),
    "a level shift": lambda seed: slow(seed) + 2 * (np.arange(300)[:, None] >= 150),
    "shared volatility": lambda seed: slow(seed, memory=0) * np.exp(0.2 * slow(seed + 999, 300, 1, 0.95)),
    "50 steps": lambda seed: slow(seed, 50),
}


def selections(data):
    found = p_values(data)
    is_edge = ~np.eye(len(found), dtype=bool)
    is_edge[is_edge.copy()] = stats.false_discovery_control(found[is_edge]) <= 0.05
    return is_edge


@cache
def has_an_edge(null, seed):
    return selections(NULLS[null](seed)).any()


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize(("runs", "most"), [(20, 3), pytest.param(200, 16, marks=pytest.mark.slow)])
def test_few_runs_on_unrelated_series_have_any_edge(null, runs, most):
    assert sum(has_an_edge(null, seed) for seed in range(runs)) <= most


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "weight"), [(50, 0.5), (150, 0.25)])
def test_a_short_chain_is_found_nearly_as_often_as_by_the_f_test(steps, weight):
    found = []
    for seed in range(300):  # The difference then has a standard error of about one point.
        x = var(seed, path(5, 3, weight), steps)
        found.append([each[[0, 1], [1, 2]] for each in (selections(x), f_test_selections(x))])
    ours, classical = np.mean(found, (0, 2))
    assert ours >= classical - 0.1 > 0.6


def f_test_selections(x):
    is_edge, p_values = ~np.eye(x.shape[1], dtype=bool), []
    for cause, effect in np.argwhere(is_edge):
        pasts = np.delete(x[:-1], cause, 1), x[:-1]
        less, full = (np.square(least_squares(x[1:, effect], past)[1]).sum() for past in pasts)
        spare = len(x) - x.shape[1] - 2
        p_values.append(stats.f.sf((less / full - 1) * spare, 1, spare))
    is_edge[is_edge.copy()] = stats.false_discovery_control(p_values) <= 0.05
    return is_edge


def test_rare_events_that_do_follow_each_other_are_found():
    random = np.random.default_rng(0)
    x = random.uniform(size=(1500, 4)) < 0.03
    x[1:, 1] |= x[:-1, 0] & (random.uniform(size=1499) < 0.6)
    assert np.argwhere(selections(x)).tolist() == [[0, 1]]


@given(trials=st.integers(1, 8), steps=st.integers(30, 60), lags=st.integers(1, 3))
def test_no_fold_trains_on_a_row_that_overlaps_a_held_out_one(trials, steps, lags):
    design = design_of(chain(0, trials, steps)[:, :, :2], lags)
    cleaned = design.series.cleaned
    assert (design.tests.sum(0) == 1).all()
    for train, test in zip(design.trains, design.tests, strict=True):
        assert (design.rows[train][:, None] - design.rows[test]).abs().min() > lags
        if trials >= 5:
            assert not {*cleaned.panel.trial[design.rows[train]]} & {*cleaned.panel.trial[design.rows[test]]}
