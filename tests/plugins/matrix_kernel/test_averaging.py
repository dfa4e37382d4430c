import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.datasets import make_friedman1
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import TimeSeriesSplit

from kernwerk import KernwerkError
from kernwerk_plugins.kernels import Laplacian, Matern
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from kernwerk_plugins.matrix_kernel._averaging import choose_shares
from kernwerk_plugins.matrix_kernel._metric import _MetricBlock
from kernwerk_plugins.matrix_kernel._problem import RowWeights
from reference.matrix_kernel import additive_problem

ROUTES = ["exact", "low_rank"]


@pytest.mark.parametrize(("kind", "levels"), [("laplacian", 0), ("laplacian", 40), ("matern", 0)])
def test_the_gradient_of_the_metric_is_that_of_the_marginal_likelihood(kind, levels):
    x, y = map(torch.tensor, additive_problem(30, 2, columns=3))
    x = torch.cat([x, 3 * torch.tensor(np.random.default_rng(0).random((30, levels)) < 0.1) - 1], 1)
    logs = torch.tensor(
        [-1.0, -2.0, -0.5, *np.linspace(-4, -2, levels)], dtype=torch.float64, requires_grad=True
    )
    scaled = x * (logs if kind == "laplacian" else logs / 2).exp()
    contrasts = torch.linalg.qr(torch.ones(30, 1).double(), mode="complete").Q[:, 1:]
    gram = contrasts.T @ (Laplacian(1.0) if kind == "laplacian" else Matern(1.0))(scaled, scaled) @ contrasts
    ridges = torch.tensor([0.02, 3.0], dtype=torch.float64)  # Too far apart to share a factor.
    covariances = gram * 30 / gram.trace().item() + ridges[:, None, None] * torch.eye(29)
    centred = (y.T @ contrasts)[..., None]
    squares = (centred * torch.linalg.solve(covariances, centred)).sum((1, 2))
    (-(29 * squares.log() + covariances.logdet()).sum() / 2).backward()
    block = _MetricBlock(kind, x, y, RowWeights.from_given(None, y))
    found, _ = block.gradient(logs.detach().exp(), ridges, torch.ones(2).double())
    np.testing.assert_allclose(found, logs.grad, atol=1e-5)


def test_the_ridges_of_the_metric_move_to_each_outputs_likeliest():
    x, noise = torch.tensor(np.random.default_rng(0).normal(size=(2, 80, 2)))
    y, w = x[:, :1].sin() + noise * torch.tensor([0.05, 0.7]), torch.full((2,), 0.2).double()
    block, found = _MetricBlock("matern", x, y, RowWeights.from_given(None, y)), torch.ones(2).double()
    for _ in range(14):
        found = block.gradient(w, found, torch.ones(2).double())[1]
    contrasts = torch.linalg.qr(torch.ones(80, 1).double(), mode="complete").Q[:, 1:]
    values, vectors = torch.linalg.eigh(contrasts.T @ Matern(5**0.5)(x, x) @ contrasts)
    ridges = torch.logspace(-4, 2, 400).double()
    variances = values * 80 / values.sum() + ridges[:, None]
    squares = (1 / variances) @ (vectors.T @ contrasts.T @ y).square()
    likeliest = ridges[(79 * squares.log() + variances.log().sum(1, keepdim=True)).argmin(0)]
    np.testing.assert_allclose(found, likeliest, rtol=0.05)


@given(seed=st.integers(0, 999))
def test_the_shares_minimise_the_penalised_error_on_the_simplex(seed):
    random = np.random.default_rng(seed)
    residuals = random.normal(size=(4, 4)) @ random.normal(size=(4, 100))
    moments = residuals @ residuals.T
    moments = moments / moments.diagonal().min() + 0.2 * np.eye(4)
    whole = {"type": "eq", "fun": lambda w: w.sum() - 1}
    peer = minimize(
        lambda w: w @ moments @ w, np.full(4, 0.25), bounds=[(0, 1)] * 4, constraints=whole, tol=1e-12
    )
    np.testing.assert_allclose(
        choose_shares(torch.tensor(residuals)[..., None], False)[:, 0], peer.x, atol=1e-4
    )


@pytest.mark.parametrize("route", ROUTES)
def test_the_average_finds_an_interaction_among_idle_columns(route):
    x, y = make_friedman1(700, 12, noise=0.5, random_state=0)
    models = (
        MatrixKernelRegressor(route=route),
        MatrixKernelRegressor(route=route, average=False, cv=2),
        ExtraTreesRegressor(30, random_state=0),
    )
    ours, *controls = (1 - model.fit(x[:150], y[:150]).score(x[150:], y[150:]) for model in models)
    assert ours < min(controls) / 2
    importances = models[0].column_importances()[0].to_numpy()
    # Friedman's function has these variances for its terms in x2, x3 and x4.
    np.testing.assert_allclose(importances[2:5] * y[:150].var(), [2.22, 8.33, 2.08], rtol=0.3)
    assert importances[5:].max() < 0.005
    np.testing.assert_allclose(models[0].shares_.sum(), 1)


@pytest.mark.parametrize("route", ROUTES)
def test_outputs_of_pure_noise_cost_a_clean_one_almost_nothing(route):
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 4))
    y = np.c_[np.sin(2 * x[:, 0]) + x[:, 1] + 0.1 * random.normal(size=600), random.normal(size=(600, 5))]
    alone, beside = (
        MatrixKernelRegressor(route=route).fit(x[:120], y[:120, :count]).predict(x[120:]) for count in (1, 6)
    )
    assert r2_score(y[120:, 0], beside[:, 0]) > r2_score(y[120:, 0], alone) - 0.005 > 0.95
    assert r2_score(y[120:, 1:], beside[:, 1:]) > -0.05


def test_the_error_of_leaving_one_out_allows_for_the_learned_weights():
    """Without that allowance, 80 kernels on noise seem to predict it."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(60, 80)), random.normal(size=60)
    model = MatrixKernelRegressor(kernels="rbf", by="column", lam=[0.3, 0.03], average=True).fit(x, y)
    assert model.path_["mse"].min() > 0.8


def test_given_folds_judge_the_candidates_too():
    """Rows of one site are near copies, so leaving out single rows would promise far too much."""
    site = np.arange(1500) // 5

    def coverage(seed, cv, groups=None):
        random = np.random.default_rng(seed)
        x = random.normal(size=(300, 3))[site] + 0.01 * random.normal(size=(1500, 3))
        y = x[:, 0] + random.normal(size=300)[site] + 0.05 * random.normal(size=1500)
        lower, upper = MatrixKernelRegressor(cv=cv).fit(x[:150], y[:150], groups).predict_interval(x[150:])
        return np.mean((lower < y[150:]) & (y[150:] < upper))

    # With 30 sites, one fit's coverage has a standard deviation of 0.06.
    assert 0.8 < np.mean([coverage(seed, 3, site[:150]) for seed in range(4)]) < 0.98
    assert coverage(0, 5) < 0.5


@pytest.mark.parametrize("route", ROUTES)
def test_outputs_with_different_gaps_are_averaged(route):
    x, y = make_friedman1(500, 6, noise=0.5, random_state=0)
    seen = pd.DataFrame({"a": y, "b": -y})[:140].mask(np.random.default_rng(0).uniform(size=(140, 2)) < 0.2)
    model = MatrixKernelRegressor(route=route).fit(x[:140], seen)
    assert r2_score(np.c_[y, -y][140:], model.predict(x[140:])) > 0.96
    assert model.output_correlation_.loc["a", "b"] < -0.9


@pytest.mark.parametrize(
    "settings",
    [{"lam": 0.1}, {"kernels": "rbf"}, {"by": "column"}, {"output_kernel": "identity"}, {"average": False}],
    ids=str,
)
def test_a_model_whose_form_is_given_is_not_averaged(settings):
    model = MatrixKernelRegressor(cv=2, **settings).fit(*additive_problem(30, 2, columns=3))
    assert model.shares_.index.tolist() == ["block descent"]


def test_an_output_that_no_fold_holds_out_is_left_to_block_descent():
    x, y = additive_problem(60, 2, columns=3)
    y[:45, 0] = np.nan
    model = MatrixKernelRegressor(cv=TimeSeriesSplit(3), average=np.True_).fit(x, y)
    assert model.shares_[0].tolist() == [1, 0, 0, 0]


def test_a_row_that_is_wild_in_every_column_does_not_ruin_the_average():
    x, y = make_friedman1(400, 5, noise=0.5, random_state=0)
    x[3] = 1e9
    assert MatrixKernelRegressor().fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.9


def test_an_average_needs_the_columns():
    with pytest.raises(KernwerkError, match="need the columns"):
        MatrixKernelRegressor(kernels="precomputed", average=True).fit(np.eye(20)[None], np.arange(20.0))
