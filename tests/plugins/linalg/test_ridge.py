import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from sklearn.linear_model import LinearRegression, Ridge

from kernwerk_plugins.linalg import RidgeMoments, RidgeSpectrum, fit_ridge

RIDGES = torch.tensor([0.01, 3.0], dtype=torch.float64)


def problem(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    x = 3 + random.normal(size=(rows, columns))
    return x, x[:, :2] + random.normal(size=(rows, 2)), random.uniform(0.2, 2, rows)


def ridge_prediction(gram, y, weights, ridge, train, row):
    """With a free intercept, by the bordered system."""
    system = np.ones((len(train) + 1,) * 2)
    system[:-1, :-1], system[-1, -1] = gram[np.ix_(train, train)] + np.diag(ridge / weights[train]), 0
    return np.r_[gram[row, train], 1] @ np.linalg.solve(system, np.r_[y[train], 0 * y[:1]])


@pytest.mark.parametrize("alpha", [0.0, 7.0, "auto"])
@pytest.mark.parametrize("rows", [6, 20, 9000])
def test_a_weighted_fit_is_scikit_learns(rows, alpha):
    x, y, weights = problem(rows, 8)
    x[:, 3] = x[:, 2]
    found, intercept, alpha = fit_ridge(torch.tensor(x), torch.tensor(y), alpha, torch.tensor(weights))
    peer = (Ridge(alpha, solver="svd") if alpha else LinearRegression()).fit(x, y, weights)
    np.testing.assert_allclose(found.T, peer.coef_, atol=1e-8)
    np.testing.assert_allclose(intercept, peer.intercept_, atol=1e-8)


@pytest.mark.parametrize("columns", [5, 50])
def test_the_automatic_ridge_has_the_greatest_marginal_likelihood(columns):
    x, y, weights = problem(30, columns)
    contrasts = null_space(np.ones((1, 30)))

    def log_likelihood(alpha):
        covariance = contrasts.T @ (x @ x.T / alpha + np.diag(1 / weights)) @ contrasts
        squares = (contrasts.T @ y * np.linalg.solve(covariance, contrasts.T @ y)).sum(0)
        return -29 * np.log(squares).mean() - np.linalg.slogdet(covariance)[1]

    found = fit_ridge(torch.tensor(x), torch.tensor(y), "auto", torch.tensor(weights))[2]
    assert found == pytest.approx(max(30 * np.logspace(-4, 3, 57), key=log_likelihood))


@given(seed=st.integers(0, 999), source=st.sampled_from(["gram", "chunks", "features"]))
def test_leave_one_out_residuals_are_those_of_a_fit_without_the_row_and_its_copy(seed, source):
    x, y, w = problem(12, 4, seed)
    x[1], y[1] = x[0], y[0]
    features, targets, weights = map(torch.tensor, (x, y, w))
    copies, variance = torch.tensor(np.r_[w[:2].sum() / w[:2], np.ones(10)]), 1
    if source == "features":
        fit = RidgeSpectrum.from_features(features, targets, weights)
    else:
        variance = np.cov(x.T, aweights=w, ddof=0).trace()
        chunks = zip(features.split(5), targets.split(5), weights.split(5), strict=True)
        fit = RidgeSpectrum.from_chunks(chunks, torch.eye(4).double(), normalize=True)
    found = fit.leave_one_out(features, targets, weights, RIDGES, copies)
    if source == "gram":
        fit = RidgeSpectrum.from_gram(features @ features.T, targets, weights, normalize=True)
        found = fit.leave_one_out_of_gram(torch.arange(12), weights, RIDGES, copies)
    for row, dropped in ((0, [0, 1]), (5, [5])):
        train = np.delete(np.arange(12), dropped)
        wanted = [y[row] - ridge_prediction(x @ x.T / variance, y, w, r, train, row) for r in RIDGES.tolist()]
        np.testing.assert_allclose(found[row], wanted, atol=1e-7)


def test_a_vector_is_left_out_with_all_its_components():
    features, y = torch.randn(9, 3, 4, dtype=torch.float64), torch.randn(9, 3, 2, dtype=torch.float64)
    weights = torch.rand(9, dtype=torch.float64) + 0.2
    total, first = (RidgeMoments.from_rows(features[:n], y[:n], weights[:n]) for n in (9, 1))
    found = RidgeSpectrum.from_moments(total).leave_one_out(features, y, weights, RIDGES)[:1]
    torch.testing.assert_close(
        found, RidgeSpectrum.from_moments(total - first).residuals(features, y, RIDGES)[:1]
    )
    # Large indicators of the components escape the penalty, as intercepts do.
    design = np.c_[features.flatten(0, 1), 1e5 * np.tile(np.eye(3), (9, 1))]
    peer = Ridge(3.0, fit_intercept=False).fit(design[3:], y.flatten(0, 1)[3:], weights.numpy().repeat(3)[3:])
    np.testing.assert_allclose(found[0, :, 1], y[0].numpy() - peer.predict(design[:3]), atol=1e-7)
