import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.signal import lfilter

from kernwerk_plugins.granger import granger
from kernwerk_plugins.matrix_kernel import BatchedProblem, MatrixKernelRegressor, batched_block_descent
from reference.series import least_squares, slow

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")


def regression(rows, blocks, width, task):
    """Blocks of correlated features, and outputs that depend on two blocks for each task."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, blocks * width)) + 0.3 * random.normal(size=(rows, 1))
    x = (x - x.mean(0)) / width**0.5
    y = random.normal(size=(rows, len(task)))
    for output, own in enumerate(task):
        y[:, output] += x[:, own * width : (own + 2) * width] @ random.normal(0, 0.6, 2 * width)
    return (
        torch.tensor(x),
        torch.tensor(y - y.mean(0)),
        torch.arange(blocks * width) // width,
        torch.tensor(task),
    )


def solve(x, y, block, task, gains, learn, strength, iterations):
    problem = BatchedProblem(x, y, block, task, torch.ones(1, len(x), dtype=torch.bool), len(gains), learn)
    return problem, batched_block_descent(problem, strength, gains, iterations)


@pytest.mark.parametrize("learn", [False, True])
def test_the_batch_solves_the_matrix_kernel_learners_problem(learn):
    x, y, block, task = regression(150, 6, 3, [0, 1, 1, 2])
    gains = 1 + 3 * torch.eye(6, 3, dtype=torch.float64)
    problem, batch = solve(x, y, block, task, gains, learn, 1.0, 300)
    for effect in range(3):
        blocks = [gain * x[:, block == b] for b, gain in enumerate(gains[:, effect])]
        grams, own = torch.stack([each @ each.T for each in blocks]), task == effect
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
def test_screening_does_not_change_the_solution(grouped):
    """A problem of 240 features is screened. One of its first 120, which hold all that matter, is not."""
    x, y, block, task = regression(400, 48, 5, [i // 2 if grouped else i for i in range(8)])
    gains = torch.ones(48, int(task.max()) + 1, dtype=torch.float64)
    screened = solve(x, y, block, task, gains, True, 3.0, 60)[1]
    plain = solve(x[:, :120], y, block[:120], task, gains[:24], True, 3.0, 60)[1]
    np.testing.assert_allclose(screened.coefficients[:, :120], plain.coefficients, atol=2e-3)
    np.testing.assert_allclose(screened.coefficients[:, 120:], 0, atol=2e-3)
    assert plain.coefficients.abs().max() > 0.5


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
        assert edge[["statistic", "df", "df_residual"]].tolist() == pytest.approx([ratio, 2, spare], rel=1e-3)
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


@pytest.mark.parametrize("changing", [False, True])
def test_the_slopes_interval_is_the_wider_of_the_classical_and_the_robust_one(changing):
    x = slow(0, 400, 3) * [1, 5, 0.1]
    x[1:, 1] = 2 * x[:-1, 0] + x[1:, 1] * (np.abs(x[:-1, 0]) if changing else 1)
    edges = granger(x, lags=1, kernels="linear", remove_outliers=False).edges.set_index(["cause", "effect"])
    past = np.c_[x[:-1], np.ones(399)]
    hat = np.linalg.pinv(past)
    residuals = x[1:, 1] - past @ hat @ x[1:, 1]
    classical = np.square(hat[0]).sum() * np.square(residuals).sum() / 395
    robust = np.square(hat[0]) @ (np.square(residuals) / (1 - np.diag(past @ hat)))  # HC2
    assert (robust > 2 * classical) == changing
    margin = stats.t.ppf(0.975, 395) * max(classical, robust) ** 0.5
    expected = hat[0] @ x[1:, 1] + [-margin, margin]
    assert edges.loc[("x0", "x1"), ["slope_low", "slope_high"]].tolist() == pytest.approx(
        expected, abs=margin / 200
    )
