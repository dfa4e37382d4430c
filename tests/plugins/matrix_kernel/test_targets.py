import warnings
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor
from reference.matrix_kernel import additive_problem

ROUTES = ["exact", "low_rank"]
X, Y = additive_problem(600, 2, columns=3)


def error(model, rows=slice(100, None)):
    return np.mean((model.predict(X[rows]) - Y[rows]) ** 2, 0)


@cache
def clean_fit(route):
    with warnings.catch_warnings(action="error"):
        return MatrixKernelRegressor(route=route).fit(X[:100], Y[:100])


@pytest.mark.parametrize("route", ROUTES)
def test_an_outlier_is_named_and_a_robust_fit_ignores_it(route):
    spoilt, clean = Y[:100].copy(), error(clean_fit(route))
    spoilt[7, 1] = 300
    with warnings.catch_warnings(action="error"):
        robust = error(MatrixKernelRegressor(route=route, robust=True).fit(X[:100], spoilt))
    with pytest.warns(KernwerkWarning, match="300 in the output '1' at position 7.*robust=True"):
        plain = error(MatrixKernelRegressor(route=route, fix_typos=False).fit(X[:100], spoilt))
    assert (robust < 1.1 * clean).all()
    assert plain[1] > 4 * clean[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seed", "rows"), [(0, 150), (1, 150), (2, 150), (3, 500)])
def test_targets_with_little_noise_are_not_taken_for_outliers(seed, rows):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3))
    y = np.c_[x @ [1, 2, 3], x[:, 1] ** 2, x[:, 0] * x[:, 1], np.sin(2 * x[:, 1])]
    y += 0.05 * random.normal(size=y.shape)
    fixed = {"output_kernel": "identity", "fix_typos": False, "cv": 2}
    MatrixKernelRegressor(kernels="linear", **fixed).fit(x, y)
    # So narrow a kernel gives back the targets that it was fitted to.
    fitted = MatrixKernelRegressor(kernels=RBF(1e-4), lam=1e-13, robust=True, **fixed).fit(x, y).predict(x)
    assert (abs(fitted - y) > 1e-6).mean() < 0.005


def test_a_robust_fit_works_on_few_rows():
    y = np.where(np.arange(15) == 3, 1e3, X[:15, 0])
    assert MatrixKernelRegressor(robust=True).fit(X[:15], y).score(X, X[:, 0]) > 0.9


def test_a_robust_fit_has_the_results_of_a_clean_one():
    rows = 100
    y = X[:rows, :1] + [0, 1] + 0.1 * X[100 : 100 + rows, :2]
    spoilt = np.where(np.arange(2 * rows).reshape(-1, 2) == 6, 1e6, y)
    clean, robust = (MatrixKernelRegressor(robust=True).fit(X[:rows], each) for each in (y, spoilt))
    np.testing.assert_allclose(robust.column_importances(), clean.column_importances(), atol=0.1)
    np.testing.assert_allclose(robust.output_kernel_, clean.output_kernel_, atol=0.1)


def test_rows_without_weight_leave_given_folds_and_intervals_alone():
    y, weights, folds = Y[:60].copy(), 1.0 * (np.arange(60) >= 20), np.arange(60) // 20
    y[:20] = 50
    with_rows = MatrixKernelRegressor(cv=PredefinedSplit(folds)).fit(X[:60], y, sample_weight=weights)
    without = MatrixKernelRegressor(cv=PredefinedSplit(folds[20:])).fit(X[20:60], y[20:])
    np.testing.assert_allclose(with_rows.predict_interval(X), without.predict_interval(X), atol=0.05)
    grams = (X[:60] @ X[:60].T)[None]
    model = MatrixKernelRegressor(kernels="precomputed").fit(grams, y, sample_weight=weights)
    assert np.diff(model.predict_interval(grams), axis=0).max() < 10


def test_a_robust_fit_keeps_rare_events():
    y = (X[:, 0] > 1.3) * 5.0
    assert MatrixKernelRegressor(robust=True).fit(X[:150], y[:150]).score(X[150:], y[150:]) > 0.6


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [15, 80])
def test_weighted_fits_are_scikit_learns(route, rows):
    x, y, weights = X[:rows], Y[:rows] + 3, np.random.default_rng(0).exponential(size=rows)
    fixed, alpha = {"lam": 0.05, "output_kernel": "identity", "route": route}, 0.05 * weights.sum()
    ours = MatrixKernelRegressor(kernels=RBF(2.0), standardize=False, **fixed).fit(
        x, y, sample_weight=weights
    )
    peer = KernelRidge(kernel="rbf", gamma=1 / 8, alpha=alpha).fit(x, y, sample_weight=weights)
    np.testing.assert_allclose(ours.predict(x), peer.predict(x), atol=1e-3 if route == "low_rank" else 1e-8)
    ours = MatrixKernelRegressor(kernels="linear", **fixed).fit(x, y, sample_weight=weights)
    scales = np.cov(x.T, aweights=weights, ddof=0).diagonal() ** 0.5
    peer = Ridge(3 * alpha).fit(x / scales, y, sample_weight=weights)
    np.testing.assert_allclose(ours.predict(X), peer.predict(X / scales), atol=1e-8)


@settings(max_examples=4)
@given(seed=st.integers(0, 999), route=st.sampled_from(ROUTES))
def test_whole_weights_are_repeated_rows(seed, route):
    counts = np.random.default_rng(seed).integers(0, 4, 40)
    model = MatrixKernelRegressor(kernels=RBF(1.0), by="column", lam=0.05, tol=1e-8, route=route)
    weighted = model.fit(X[:40], Y[:40], sample_weight=counts).predict(X[:40][counts > 0])
    repeated = model.fit(X[:40].repeat(counts, 0), Y[:40].repeat(counts, 0)).predict(X[:40][counts > 0])
    np.testing.assert_allclose(weighted, repeated, atol=5e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_the_average_follows_the_weights(route):
    spoilt, weights = np.r_[Y[:100], -Y[100:200]], np.repeat([1, 1e-4], 100)
    alone = error(clean_fit(route), slice(200, None))
    model = MatrixKernelRegressor(route=route).fit(X[:200], spoilt, sample_weight=weights)
    assert (error(model, slice(200, None)) < 1.15 * alone).all()


@pytest.mark.parametrize("weights", [[1.0] * 19, [-1.0] + [1.0] * 19, [0.0] * 20])
def test_bad_weights(weights):
    with pytest.raises(KernwerkError, match="sample_weight"):
        MatrixKernelRegressor().fit(X[:20], Y[:20], sample_weight=weights)


def curves(x, t):
    return 10 + x[:, :1] * np.sin(6 * t) + np.tanh(x[:, 1:2]) * t**2


@pytest.mark.parametrize(("route", "gaps"), [("exact", 0.3), ("low_rank", 0)])
def test_curves_are_predicted_between_their_points(route, gaps):
    random, t, between = np.random.default_rng(0), np.linspace(0, 1, 40), np.linspace(0.01, 0.99, 17)
    y = curves(X[:40], t) + 0.3 * random.normal(size=(40, 40))
    y[random.uniform(size=y.shape) < gaps] = np.nan
    model = MatrixKernelRegressor(output_coordinates=t, route=route).fit(X[:40], y)
    np.testing.assert_allclose(model.predict(X, at=t), model.predict(X), atol=1e-6)
    ours = np.mean((model.predict(X[40:], at=between) - curves(X[40:], between)) ** 2)
    peer = np.array([Ridge().fit(X[:40][~np.isnan(c)], c[~np.isnan(c)]).predict(X[40:]) for c in y.T]).T
    assert ours < np.mean((peer - curves(X[40:], t)) ** 2) / 2
    # At the first point all curves meet, so it has no correlation.
    assert model.output_correlation_.to_numpy().diagonal(1)[1:].mean() > 0.95


@pytest.mark.parametrize("gap", [(slice(0, None, 3), slice(14, None)), (slice(3), slice(1, None))])
def test_long_gaps_are_filled_from_the_other_curves(gap):
    t = np.linspace(0, 1, 24)
    truth = X[:, :1] * np.sin(6 * t) + 5 * np.sin(2 * np.pi * t)
    y = truth[:60] + 0.2 * np.random.default_rng(0).normal(size=(60, 24))
    y[gap] = np.nan
    ours, masked = (MatrixKernelRegressor(output_coordinates=each).fit(X[:60], y) for each in (t, None))
    assert np.mean((ours.predict(X) - truth) ** 2) < np.mean((masked.predict(X) - truth) ** 2)


def test_bad_coordinates():
    y = curves(X[:20], np.arange(4))
    for coordinates, message in [
        ([1, 2, 3], "4 outputs and 3"),
        ([1, 1, 2, 3], "its own"),
        ("abcd", "finite"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            MatrixKernelRegressor(output_coordinates=coordinates).fit(X[:20], y)
    with pytest.raises(KernwerkError, match="Give the estimator output_coordinates"):
        MatrixKernelRegressor(lam=1).fit(X[:20], y).predict(X, at=[1])


def test_too_many_outputs_or_classes_are_refused_before_anything_is_fitted():
    x = np.random.default_rng(0).normal(size=(3000, 2))
    with pytest.raises(KernwerkError, match="A fit of 6,000 outputs needs at least"):
        MatrixKernelRegressor(memory_gb=0.5, output_kernel="identity").fit(x[:30], np.tile(x[:30], 3000))
    with pytest.raises(KernwerkError, match="A fit of 20,000 outputs needs at least 0"):
        MatrixKernelRegressor(memory_gb=0.5).fit(x[:50], np.tile(x[:50], 10_000))
    with pytest.raises(KernwerkError, match="3,000 classes in 3,000 rows"):
        MatrixKernelClassifier().fit(x, np.arange(3000))
    with pytest.raises(KernwerkError, match="A fit of 1,000 outputs needs at least"):
        MatrixKernelClassifier(memory_gb=0.1).fit(x, np.arange(3000) % 1000)
