import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

from kernwerk_plugins.granger import granger
from kernwerk_plugins.granger._inference.stability import q_values
from kernwerk_plugins.granger._scores.additive import plain_gains
from kernwerk_plugins.granger._scores.dense import _linear, _Ridge
from kernwerk_plugins.matrix_kernel import BatchedProblem, MatrixKernelRegressor, batched_block_descent
from kernwerk_plugins.matrix_kernel import _batched as batched
from reference.series import chain, design_of, p_values, slow

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")


def problem_of(design, learn):
    folds = torch.ones_like(design.trains[:1])
    return BatchedProblem(design.x, design.y, design.block, design.effect, folds, len(design.cause), learn)


@pytest.mark.parametrize("learn", [False, True])
def test_the_batch_solves_the_matrix_kernel_learners_problem(learn):
    design = design_of(chain(0, trials=3), 1, {"A": [0], "B": [1, 2], "C": [3]})
    gains = plain_gains(design)
    problem = problem_of(design, learn)
    batch = batched_block_descent(problem, 1.0, gains, 300)
    x, y = design.x - design.x.mean(0), design.y - design.y.mean(0)
    for effect in range(3):
        blocks = [gain * x[:, design.block == b] for b, gain in enumerate(gains[:, effect])]
        grams, own = torch.stack([block @ block.T for block in blocks]), design.effect == effect
        learner = MatrixKernelRegressor(
            kernels="precomputed",
            standardize=False,
            elastic_net=0,
            lam=batch.lam[0, 0, effect].item(),
            output_kernel="learn" if learn else "identity",
            tol=1e-5,
        ).fit(grams, y[:, own])
        np.testing.assert_allclose(
            y[:, own] - problem.residuals(batch.coefficients)[0][:, own], learner.predict(grams), atol=5e-3
        )
        np.testing.assert_allclose(
            batch.weights[0, :, effect] / gains[:, effect], learner.kernel_weights_, atol=5e-3
        )
        np.testing.assert_allclose(batch.output_kernels[0][own][:, own], learner.output_kernel_, atol=0.02)


@pytest.mark.parametrize("grouped", [False, True])
def test_screening_does_not_change_the_solution(grouped, monkeypatch):
    x = np.concatenate([chain(seed, 1, 400)[0] for seed in range(12)], 1)
    design = design_of(x, 1, {f"g{i}": [i, i + 24] for i in range(24)} if grouped else None)
    problem, gains, made = problem_of(design, True), plain_gains(design), []
    live = batched._LiveProblem
    monkeypatch.setattr(batched, "_LiveProblem", lambda *given: made.append(1) or live(*given))
    screened = batched_block_descent(problem, 3.0, gains, 60)
    monkeypatch.setattr(batched, "_MAX_FLOAT64_FEATURES", np.inf)
    whole = batched_block_descent(problem_of(design, True), 3.0, gains, 60)
    assert made
    np.testing.assert_allclose(screened.coefficients, whole.coefficients, atol=2e-3)


def linear_design(*arguments):
    design = design_of(*arguments)
    return _linear(design.series, design.series.values).design(design.lags)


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


def test_under_normal_noise_the_linear_test_is_mostly_the_f_test_and_never_bolder():
    x = np.random.default_rng(0).normal(size=(300, 8))
    edges = granger(x, lags=1, kernels="linear").edges
    ratios = []
    for edge in edges.itertuples():
        j, y = int(edge.cause[1:]), x[1:, int(edge.effect[1:])]
        less, full = (np.square(least_squares(y, v)[1]).sum() for v in (np.delete(x[:-1], j, 1), x[:-1]))
        ratios.append(edge.p_value / stats.f.sf((less / full - 1) * 290, 1, 290))
    assert min(ratios) > 1 - 1e-3
    assert np.median(ratios) == pytest.approx(1, rel=1e-3)


def least_squares(y, *columns):
    x = np.column_stack([np.ones(len(y)), *columns])
    weights = np.linalg.lstsq(x, y, rcond=None)[0]
    return weights[1:], y - x @ weights


@pytest.mark.parametrize("causes", [None, ["x0", "x3"]])
def test_with_constant_noise_the_linear_test_is_the_f_test_and_the_slope_that_of_least_squares(causes):
    # Light tails, so that the variance stays the constant one.
    x, (covariate,) = np.split(np.random.default_rng(0).uniform(-1, 1, size=(5, 200)), [4])
    x = lfilter([1], [1, -0.3], x).T
    x[1:, 1] += 0.5 * x[:-1, 0]
    x *= [1, 10, 1, 0.1]
    frame = pd.DataFrame(x).add_prefix("x").assign(z=covariate)
    result = granger(frame, lags=2, kernels="linear", causes=causes, covariates="z", remove_outliers=False)
    edges, past = result.edges.set_index(["cause", "effect"]), np.c_[x[1:-1], x[:-2]]
    node, controls = np.arange(8) % 4, (covariate[2:], covariate[1:-1], covariate[:-2])
    for cause, effect in [(0, 1), (3, 0), (3, 1)]:
        used = np.isin(node, [0, 3, effect] if causes else node)
        others, y = past[:, used & (node != cause)], x[2:, effect]
        weights, full = least_squares(y, past[:, node == cause], others, *controls)
        spare, edge = 198 - used.sum() - 4, edges.loc[(f"x{cause}", f"x{effect}")]
        ratio = (
            (np.square(least_squares(y, others, *controls)[1]).sum() / np.square(full).sum() - 1) * spare / 2
        )
        assert edge["p_value"] == pytest.approx(stats.f.sf(ratio, 2, spare), rel=1e-3)
        assert edge["slope"] == pytest.approx(weights[int(edge["lag"]) - 1], rel=0.03)
    tested = edges[edges.index.get_level_values(0).isin(causes or list(frame))]
    np.testing.assert_allclose(tested["q_value"], stats.false_discovery_control(tested["p_value"]))


def test_the_same_step_test_is_the_t_test_of_the_partial_correlation():
    x = slow(0, columns=4)
    x[:, 1] += 0.2 * x[:, 0]
    links = granger(x, lags=1, kernels="linear").same_step.set_index(["a", "b"])
    for a, b in [(0, 1), (1, 3)]:
        others = np.delete(x[1:], [a, b], 1)
        r = np.corrcoef(*(least_squares(x[1:, i], x[:-1], others)[1] for i in (a, b)))[0, 1]
        expected = stats.f.sf(291 * r**2 / (1 - r**2), 1, 291)
        assert links.loc[(f"x{a}", f"x{b}"), "p_value"] == pytest.approx(expected, rel=1e-3)
        assert links.loc[(f"x{a}", f"x{b}"), "score"] == pytest.approx(abs(r), abs=0.03)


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
    return q_values(found, ~np.eye(len(found), dtype=bool)) <= 0.05


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize(("runs", "most"), [(20, 3), pytest.param(200, 16, marks=pytest.mark.slow)])
def test_few_runs_on_unrelated_series_have_any_edge(null, runs, most):
    assert sum(selections(NULLS[null](seed)).any() for seed in range(runs)) <= most


@pytest.mark.slow
def test_fifty_steps_are_enough_to_find_most_of_a_chain():
    found = []
    for seed in range(60):
        x = np.random.default_rng(seed).normal(size=(100, 5))
        for t in range(1, 100):
            x[t] += 0.5 * x[t - 1] + 0.5 * np.r_[0, x[t - 1, :2], 0, 0]
        found += [*selections(x[50:])[[0, 1], [1, 2]]]
    assert np.mean(found) >= 0.6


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
