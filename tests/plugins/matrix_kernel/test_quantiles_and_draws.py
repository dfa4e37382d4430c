import numpy as np
import pytest

from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor, VectorFieldRegressor
from reference.matrix_kernel import column_grams


@pytest.mark.parametrize("settings", [{"cv": 3}, {"lam": 0.01}, {"kernels": "precomputed", "cv": 3}], ids=str)
def test_counts_get_skewed_quantiles_from_zero_up_that_widen_with_the_mean(settings):
    random = np.random.default_rng(3)
    x = random.uniform(-1, 1, (1200, 1))
    y = random.poisson(random.gamma(2, np.exp(0.7 + 2 * x[:, 0])))
    rows = column_grams(x, x[:400]) if "kernels" in settings else x
    model = MatrixKernelRegressor(**settings).fit(rows[..., :400, :], y[:400])
    lower, middle, upper = model.predict_quantiles(rows, [0.05, 0.5, 0.95]).T
    np.testing.assert_allclose(model.predict_interval(rows), [lower, upper])
    assert lower.min() == 0 == model.sample(rows, 5, random_state=np.random.RandomState(0)).min()
    assert np.mean(upper - middle) > 1.3 * np.mean(middle - lower)
    assert np.mean(((lower <= y) & (y <= upper))[x[:, 0] > 0.2]) > 0.8


@pytest.mark.parametrize(
    ("model", "gaps"),
    [
        (MatrixKernelRegressor(cv=3), 0.1),
        (VectorFieldRegressor("curl_free", bandwidths=2.0), 0),
    ],
    ids=["missing", "field"],
)
def test_draws_have_the_size_and_the_correlation_of_the_noise(model, gaps):
    random = np.random.default_rng(4)
    x = random.normal(size=(200, 2))
    y = x + random.multivariate_normal([0, 0], [[0.25, -0.2], [-0.2, 0.25]], 200)
    model.fit(x, np.where(random.random(y.shape) < gaps, np.nan, y))
    assert model.predict_quantiles(x[:4], [0.1, 0.5, 0.9]).shape == (4, 3, 2)
    noise = model.sample(x, 50, random_state=0) - model.predict(x)[:, None]
    np.testing.assert_allclose(np.cov(noise.reshape(-1, 2).T), [[0.25, -0.2], [-0.2, 0.25]], atol=0.08)


def test_a_drawn_curve_is_as_smooth_as_the_noise():
    random, points = np.random.default_rng(5), np.linspace(0, 3, 20)
    x, noise = random.normal(size=(2, 60, 1))
    model = MatrixKernelRegressor(cv=3, output_coordinates=points).fit(x, x * np.sin(points) + noise)
    assert np.corrcoef(model.sample(x[:1], 300, random_state=0)[0].T).min() > 0.8
