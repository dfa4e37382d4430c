import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.datasets import make_friedman1
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import TimeSeriesSplit

from kernwerk import Data, KernwerkError, Shape, Split, fit, load
from kernwerk_plugins.kernels import Laplacian, Matern
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from kernwerk_plugins.matrix_kernel._averaging import choose_shares
from kernwerk_plugins.matrix_kernel._candidates import Candidate
from kernwerk_plugins.matrix_kernel._metric import _Axes, _Cuts, _MetricBlock
from kernwerk_plugins.matrix_kernel._problem import RowWeights
from reference.matrix_kernel import additive_problem

ROUTES = ["exact", "low_rank"]


@pytest.mark.parametrize(("kind", "levels"), [("laplacian", 0), ("laplacian", 40), ("matern", 0)])
def test_the_gradient_of_the_metric_is_that_of_the_marginal_likelihood(kind, levels):
    x, y = map(torch.tensor, additive_problem(30, 2, columns=3))
    x = torch.cat([x, 3 * torch.tensor(np.random.default_rng(0).random((30, levels)) < 0.1) - 1], 1)
    scaled = (x * torch.tensor([-1.0, -2.0, -0.5, *np.linspace(-4, -2, levels)]).exp()).requires_grad_()
    contrasts = torch.linalg.qr(torch.ones(30, 1).double(), mode="complete").Q[:, 1:]
    gram = contrasts.T @ (Laplacian(1.0) if kind == "laplacian" else Matern(1.0))(scaled, scaled) @ contrasts
    ridges = torch.tensor([0.02, 3.0], dtype=torch.float64)  # Too far apart to share a factor.
    covariances = gram * 30 / gram.trace().item() + ridges[:, None, None] * torch.eye(29)
    centred = (y.T @ contrasts)[..., None]
    squares = (centred * torch.linalg.solve(covariances, centred)).sum((1, 2))
    (-(29 * squares.log() + covariances.logdet()).sum() / 2).backward()
    block = _MetricBlock(y, RowWeights.from_given(None, y), torch.ones(2).double())
    np.testing.assert_allclose(block.gradient(kind, scaled.detach(), ridges)[0], scaled.grad, atol=1e-5)


@pytest.mark.parametrize("kind", ["laplacian", "matern"])
def test_a_metric_passes_the_gradient_in_the_rows_on_to_its_parameters(kind):
    generator = torch.Generator().manual_seed(0)
    x, rows = torch.randn(40, 3, generator=generator), torch.arange(40)
    knots = x.double().quantile(torch.linspace(0, 1, 13).double(), 0)
    metric = _Cuts(x, knots) if kind == "laplacian" else _Axes(x)
    point = torch.randn(13 if kind == "laplacian" else 3, 3, generator=generator, requires_grad=True)
    u = metric.view(point, rows)
    slopes = torch.randn(u.shape, generator=generator)
    found, prior = (metric.gradient(point, rows, u, each).detach() for each in (slopes, 0 * slopes))
    torch.testing.assert_close(found - prior, torch.autograd.grad(u, point, slopes)[0], atol=1e-4, rtol=1e-4)
    assert (prior[1:] * point[1:] < 0).all()


def test_the_ridges_of_the_metric_move_to_each_outputs_likeliest():
    x, noise = torch.tensor(np.random.default_rng(0).normal(size=(2, 80, 2)))
    y, found = x[:, :1].sin() + noise * torch.tensor([0.05, 0.7]), torch.ones(2).double()
    block = _MetricBlock(y, RowWeights.from_given(None, y), torch.ones(2).double())
    for _ in range(14):
        found = block.gradient("matern", x / 5**0.5, found)[1]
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


@pytest.mark.filterwarnings("ignore:Some targets lie far")
@pytest.mark.parametrize("kind", ["rules", "directions", "products"])
def test_the_average_beats_trees_on_thresholds_oblique_functions_and_long_tails(kind):
    """Metrics with only a weight for each column leave 0.97, 0.35 and 0.44 of the trees' error."""
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(1300, 8)), random.normal(size=1300)
    oblique, product = x @ random.normal(size=8) / 2, np.exp(x[:, :4].sum(1) / 2)
    truth, deviation, most = {
        "rules": (1.0 * (x[:, 0] > 0.5) * (x[:, 1] < 0) - (x[:, 2] > -0.3), 0.2, 0.65),
        "directions": (np.sin(2 * oblique), 0.2, 0.22),
        "products": (product, 0.2 * product, 0.27),
    }[kind]
    ours, trees = (
        np.mean((model.fit(x[:300], (truth + deviation * noise)[:300]).predict(x[300:]) - truth[300:]) ** 2)
        for model in (MatrixKernelRegressor(), ExtraTreesRegressor(30, random_state=0))
    )
    assert ours < most * trees


@pytest.mark.filterwarnings("ignore:Some targets lie far")
@pytest.mark.parametrize("rank", [None, 200])
def test_a_logarithm_serves_only_the_outputs_that_it_suits_and_keeps_their_mean(rank):
    """The second output is skewed too, but a sum. The third has no skew, and the fourth has gaps."""
    x, noise = np.random.default_rng(0).normal(size=(2, 2200, 4))
    product = np.exp(np.abs(x[:, 0]) + np.sign(x[:, 1]) / 2)
    truth = np.c_[product, x[:, 2] ** 2 + x[:, 3] ** 2, np.sin(2 * x[:, 0]), product]
    y = np.c_[product * np.exp(0.5 * noise[:, 0] - 0.125), truth[:, 1:] + 0.1 * noise[:, 1:]]
    y[::3, 3] = np.nan
    model = MatrixKernelRegressor(rank=rank).fit(x[:300], y[:300])
    found = model.predict(x[300:])
    assert (r2_score(truth[300:], found, multioutput="raw_values") > [0.8, 0.95, 0.97, 0.8]).all()
    # The exponential of the mean logarithm would be 12% too low.
    assert model.predict(x[:300])[:, 0].mean() == pytest.approx(y[:300, 0].mean(), rel=0.04)
    assert np.abs(model.predict(1e6 * x[:50])).max() < 1e6 * np.nanmax(y[:300])  # No more than linear.


def test_folds_that_extrapolate_do_not_bias_a_logarithms_mean():
    random, site = np.random.default_rng(0), np.repeat([0, 2], 120)
    x = random.normal(site)
    y = x + x**2 / 2 + random.normal(0, 0.3, 240)
    model = MatrixKernelRegressor().fit(x[:, None], y, cv_groups=site)
    assert abs(np.mean(model.predict(x[:, None]) - y)) < 0.02


def test_a_run_stores_and_exports_its_logarithms():
    x = torch.randn(160, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y = torch.stack([(x[:, 0].abs() + x[:, 1].sign() / 2).exp(), x[:, 2].sin()], 1)
    data = Data(Shape((3,), ("price", "other")), Split(x[:100], y[:100]))
    predictor = fit(data, "matrix_kernel", "mse", "block_descent", intervals=False)
    assert (predictor.model.expansion.candidates[1].gains > 0).tolist() == [True, False]
    predictor.save("model.pt")
    expected = predictor.predict(x[100:])
    np.testing.assert_array_equal(load("model.pt").predict(x[100:]), expected)
    if torch.__version__ >= "2.10":
        program = torch.export.export(predictor.to_module(), (x[100:],))
        np.testing.assert_allclose(program.module()(x[100:]).detach(), expected, atol=1e-5)


def test_a_candidate_that_was_stored_with_only_its_weights_predicts_as_it_did():
    x, landmarks, coefficients = torch.randn(3, 5, 2, dtype=torch.float64)
    scales, ones = torch.tensor([0.5, 2.0]).double(), torch.ones(2).double()
    stored = {"scales": scales, "landmarks": landmarks, "coefficients": coefficients, "intercept": ones}
    candidate = Candidate("laplacian")
    for name, value in stored.items():
        setattr(candidate, name, torch.empty_like(value))
    candidate.load_state_dict(stored)
    gram = np.exp(-cdist(x * scales, landmarks, "cityblock"))
    np.testing.assert_allclose(candidate(x), gram @ coefficients.numpy() + 1)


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
