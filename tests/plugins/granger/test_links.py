"""Edges that help to predict without being links, and links that a plain test misses."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from kernwerk_plugins.granger import granger
from reference.series import CHAIN, noisy_mediator, path, selected, significant, slow, var

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")

ONE = {("x0", "x1")}


def reasons(result):
    others = result.edges.query("significant and not selected")
    return {(cause, effect): why for cause, effect, why in others[["cause", "effect", "explained_by"]].values}


def said(result, text):
    return any(text in line for line in (*result.notes, *result.warnings))


@pytest.mark.parametrize("x", [noisy_mediator(0), var(0, path(3, 3, 0.5), 9000)[::3]], ids=["noise", "slow"])
def test_an_edge_that_skips_a_mediator_is_explained_by_its_path(x):
    result = granger(x)
    assert selected(result.edges) == selected(result.linear_edges) == set(result.to_networkx().edges) == CHAIN
    assert reasons(result)["x0", "x2"] == "the path x0 → x1 → x2"
    assert (result.edges["significant"] == (result.edges["q_value"] <= 0.05)).all()
    assert result.edges["selected"][:2].all()


def test_a_strong_shortcut_beside_a_path_is_selected():
    weights = path(4, 3, 0.5)
    weights[0, 2] = 0.5
    assert selected(granger(var(0, weights, 1000)).edges) == {*CHAIN, ("x0", "x2")}


def test_a_weak_shortcut_against_the_sign_of_its_path_is_selected():
    weights = path(3, 3, 0.6)
    weights[0, 2] = -0.25
    assert selected(granger(var(0, weights, 1000), lags=2).edges) == {*CHAIN, ("x0", "x2")}


@pytest.mark.parametrize(("effects", "correlation", "least"), [(2, 0.7, 1), (5, 0.25, 5)])
def test_the_edges_to_correlated_effects_do_not_explain_each_other_away(effects, correlation, least):
    x = slow(0, 1500, effects + 1, 0)
    x[:, 1:] = x[:, 1:] * (1 - correlation) ** 0.5 + slow(1, 1500, 1, 0) * correlation**0.5
    x[1:, 1:] += 0.35 * x[:-1, :1]
    found = selected(granger(x, lags=1, kernels="linear", fdr=0.01).edges)
    assert ({cause for cause, _ in found}, len(found) >= least) == ({"x0"}, True)


@pytest.mark.parametrize("nodes", [8, 20])
def test_a_hidden_driver_of_many_nodes_makes_neither_edges_nor_links(nodes):
    weights = path(nodes + 1, 2, 0.5, 0.4)
    weights[-1, :8], weights[-1, -1] = 0.6, 0.8
    result = granger(var(0, weights, 2500)[:, :-1], lags=1, kernels="linear")
    assert (selected(result.edges), len(significant(result.edges)) > 20) == (ONE, True)
    assert [*reasons(result).values()].count("a hidden driver") > 20
    assert (result.same_step["significant"].sum() > 20, result.same_step["selected"].sum()) == (True, 0)


def test_a_hub_and_a_dense_graph_are_not_taken_for_a_hidden_driver():
    hub, dense = 0.4 * np.eye(12), np.random.default_rng(0).choice([-0.2, 0.2], (6, 6))
    hub[0, 1:] = 0.4
    for weights in (hub, dense):
        true = {(f"x{cause}", f"x{effect}") for cause, effect in np.argwhere(weights) if cause != effect}
        assert selected(granger(var(0, weights, 2000), lags=1, kernels="linear").edges) >= true


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_link_within_a_step_is_selected_in_the_smallest_graphs(nodes):
    x = slow(0, 300, nodes)
    x[:, 1] += x[:, 0]
    assert granger(x, lags=1).same_step.query("selected")[["a", "b"]].values.tolist() == [["x0", "x1"]]


def test_two_causes_of_one_effect_within_a_step_are_not_linked():
    x = slow(0, 500, 3)
    x[:, 2] += x[:, 0] + x[:, 1]
    link = granger(x, lags=1).same_step.set_index(["a", "b"]).loc["x0", "x1"]
    assert link[["significant", "selected", "explained_by"]].tolist() == [True, False, "a shared effect"]


@pytest.mark.parametrize(("noise", "poles"), [(1, [-0.9]), (2.5, [-0.9]), (5, [-0.9]), (1.5, [-1.3, 0.65])])
def test_noise_on_a_cause_makes_no_edge_back(noise, poles):
    x = slow(0, 2000, 3, 0) * [1, 0.4, 1]
    x[:, 0] = lfilter([1], [1, *poles], x[:, 0])
    x[:, 1] += lfilter([0, 0.7], [1, -0.4], x[:, 0])
    x[:, 0] += noise * slow(1, 2000, 1, 0)[:, 0]
    result = granger(x)
    assert (selected(result.edges), reasons(result)["x1", "x0"]) == (ONE, "noise in x0")


@pytest.mark.parametrize("back", [0.3, -0.3])
def test_true_feedback_is_kept(back):
    weights = path(3, 2, 0.3)
    weights[1, 0] = back
    assert selected(granger(var(0, weights, 600)).edges) == {("x0", "x1"), ("x1", "x0")}


FILTERS = {
    "every fourth step, interpolated": lambda b: b.where(b.index % 4 == 0).interpolate().round(2),
    "a centred mean": lambda b: b.rolling(9, center=True).mean(),
    "a Gaussian filter": lambda b: b.rolling(15, center=True, win_type="gaussian").mean(std=2),
}


@pytest.mark.parametrize(
    ("name", "columns"), [*((name, ["x1"]) for name in FILTERS), ("a centred mean", ["x0", "x1"])]
)
def test_smoothing_does_not_reverse_an_edge(name, columns):
    frame = pd.DataFrame(var(0, path(3, 2, 0.8), 900)).add_prefix("x")
    result = granger(frame.assign(**{column: FILTERS[name](frame[column]) for column in columns}).dropna())
    assert selected(result.edges) <= ONE
    assert reasons(result)["x1", "x0"].startswith("the smoothing of x")
    assert said(result, "look interpolated or smoothed")


def test_a_smoothed_cause_keeps_its_edge_if_the_other_direction_is_ruled_out():
    x = slow(0, 500, 2, 0)
    x[:, 0] = lfilter(np.ones(7) / 7, [1], x[:, 0])
    x[1:, 1] += 2 * x[:-1, 0]
    assert (selected(granger(x).edges), selected(granger(x, causes="x0").edges)) == (set(), ONE)


@pytest.mark.parametrize(
    "poles", [[1, -1.7, 0.9], [1, -1], [1, *[0] * 11, -0.8]], ids=["cycle", "walk", "yearly"]
)
def test_a_cause_that_is_smooth_or_seasonal_by_nature_keeps_its_edge(poles):
    x = slow(0, 600, 3, 0)
    x[:, 0] = lfilter([1], poles, x[:, 0])
    x[1:, 1] += 0.5 * x[:-1, 0]
    assert selected(granger(x).edges) == ONE


@pytest.mark.parametrize("sensors", [2, 3])
def test_one_of_several_sensors_of_a_cause_gets_its_edge(sensors):
    x = var(0, path(2, 2, 0.4), 400)
    x = np.c_[x[:, 1], x[:, :1] + 0.1 * slow(1, 400, sensors, 0)]
    result = granger(x)
    assert [effect for _, effect in selected(result.edges)] == ["x0"]
    assert said(result, "nearly the same, so an edge from one may belong to the other: 'x1' and 'x2'")


@pytest.mark.parametrize(("delay", "function"), [(12, np.negative), (24, np.square), (100, np.positive)])
def test_a_long_delay_is_found(delay, function):
    x = slow(0, 800, 4)
    x[delay:, 1] += 0.6 * function(x[:-delay, 0])
    x[::50, 3] = np.nan  # Only the rows at the lags that are used have to be complete.
    result = granger(x)
    assert result.edges.query("selected")[["cause", "effect", "lag"]].values.tolist() == [["x0", "x1", delay]]
    assert (result.choices["lags"], said(result, f"{delay} steps")) == (delay, True)


@pytest.mark.parametrize("times", [2, 3])
def test_integrated_series_are_differenced_and_keep_their_edge(times):
    x = var(0, path(4, 2, 0.6, 0), 300)
    for _ in range(times):
        x = x.cumsum(0)
    result = granger(x)
    assert (selected(result.edges), said(result, "differences were taken")) == (ONE, True)
    assert result.choices["differences"]["x0"] == times - 1
    assert not said(granger(x, trends=False), "differences were taken")


def test_a_series_that_follows_a_smooth_level_is_differenced_with_it():
    x = slow(0, 400, 4, 0)
    x[:, :2] = lfilter([1], [1, -0.85], x[:, :2], axis=0).cumsum(0)
    x[1:, 2] += 0.3 * x[:-1, 0]
    result = granger(x)
    assert (selected(result.edges), [*result.choices["differences"]]) == ({("x0", "x2")}, ["x0", "x1", "x2"])


def test_walks_with_persistent_steps_get_the_lag_that_they_need():
    results = [granger(slow(seed, 200, 4, 0.55).cumsum(0), kernels="linear") for seed in range(8)]
    assert sum(bool(significant(each.edges)) for each in results) <= 2  # Six of ten had edges with one lag.


@pytest.mark.parametrize("is_followed", [True, False])
def test_rare_large_events_are_kept_if_another_series_follows_them(is_followed):
    x, rows = slow(0, 500, 3, 0), np.array([31, 90, 144, 230, 301, 377, 450])
    x[rows, 0] += 14
    x[rows + 2 if is_followed else rows[::-1] // 2, 1] -= 12
    result = granger(x, lags=2)
    assert selected(result.edges) == (ONE if is_followed else set())
    assert (said(result, "were kept"), said(result, "were left out")) == (is_followed, not is_followed)


def test_skewed_series_are_tested_by_their_ranks_and_keep_their_units():
    frame = np.exp(1.5 * var(0, path(4, 3, 0.2), 600))
    result = granger(frame, lags=1, remove_outliers=False)
    assert (selected(result.edges), said(result, "their ranks are tested")) == (CHAIN, True)
    assert significant(result.linear_edges) != CHAIN
    scaled = granger(frame * [1, 10, 1, 1], lags=1, remove_outliers=False)
    slopes = (each.edges.set_index(["cause", "effect"])["slope"]["x0", "x1"] for each in (scaled, result))
    assert np.divide(*slopes) == pytest.approx(10)
