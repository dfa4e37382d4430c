import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

from kernwerk_plugins.granger import granger
from kernwerk_plugins.granger._data.cleaning import clean
from kernwerk_plugins.granger._data.design import make_design, make_node
from kernwerk_plugins.granger._data.panel import read_panel
from kernwerk_plugins.granger._inference.significance import significance
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._scores.additive import additive_problem, plain_gains
from kernwerk_plugins.kernels import RBF, Linear
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor, batched_block_descent
from reference.series import chain

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")


def prepared(data, groups=None, lags=1):
    cleaned = clean(read_panel(data, None, None, groups, Messages()), "auto", "auto", Messages())
    panel, kernels = cleaned.panel, [Linear(), RBF(median_factor=2.0)]
    nodes = [
        make_node(name, torch.tensor(panel.values[:, own]), kernels) for name, own in panel.nodes.items()
    ]
    return nodes, make_design(nodes, panel, panel.rows(lags), lags), cleaned


def p_values(data):
    return significance(*prepared(data), True, lambda _: None).p_values.numpy()


@pytest.mark.parametrize("learn", [False, True])
def test_the_batch_solves_the_matrix_kernel_learners_problem(learn):
    _, design, _ = prepared(chain(0, trials=3), {"A": [0], "B": [1, 2], "C": [3]})
    gains = plain_gains(design)
    problem = additive_problem(design, torch.ones_like(design.trains[:1]), learn)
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


def test_the_linear_test_is_the_robust_score_test_of_a_nested_regression():
    x = chain(1, trials=1, steps=200)[0]
    edges = granger(x, lags=2, kernels="linear").edges.set_index(["cause", "effect"])
    past, now = np.c_[x[1:-1], x[:-2]], x[2:]
    for cause, effect in [(0, 1), (3, 0), (2, 1)]:
        tested = np.arange(8) % 4 == cause
        others = np.c_[past[:, ~tested], np.ones(198)]
        rest = np.eye(198) - others @ np.linalg.pinv(others)
        terms = rest @ past[:, tested] * (rest @ now[:, [effect]])
        statistic = terms.sum(0) @ np.linalg.solve(terms.T @ (terms / rest.diagonal()[:, None]), terms.sum(0))
        assert edges.loc[(f"x{cause}", f"x{effect}"), "p_value"] == pytest.approx(
            stats.chi2.sf(statistic, 2), rel=1e-4
        )
    np.testing.assert_allclose(edges["q_value"], stats.false_discovery_control(edges["p_value"]))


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


@given(trials=st.integers(1, 8), steps=st.integers(30, 60), lags=st.integers(1, 3))
def test_no_fold_trains_on_a_row_that_overlaps_a_held_out_one(trials, steps, lags):
    _, design, cleaned = prepared(chain(0, trials, steps)[:, :, :2], lags=lags)
    assert (design.tests.sum(0) == 1).all()
    for train, test in zip(design.trains, design.tests, strict=True):
        assert (design.rows[train][:, None] - design.rows[test]).abs().min() > lags
        if trials >= 5:
            assert not {*cleaned.panel.trial[design.rows[train]]} & {*cleaned.panel.trial[design.rows[test]]}
