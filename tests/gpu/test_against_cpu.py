"""The torch paths give on a GPU what they give on the CPU in float64."""

import numpy as np
import pytest
import torch

from kernwerk_plugins.hsic import HSICPenalty, hsic, hsic_test
from kernwerk_plugins.kernels import RBF, Laplacian, Linear
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor
from reference.devices import DEVICE, REHEARSAL, assert_near, sample, value_and_gradients
from reference.matrix_kernel import additive_problem, column_grams

MANY, SOME = (200, 40) if REHEARSAL else (5000, 400)


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize(
    ("m", "kernels", "options"),
    [
        pytest.param(32, (RBF, RBF), {}, id="small"),
        pytest.param(MANY, (RBF, RBF), {}, id="tiles"),
        pytest.param(SOME, (Linear, Laplacian), {}, id="other kernels"),
        pytest.param(MANY, (RBF, RBF), {"rank": 64}, id="rank"),
    ],
)
def test_hsic(m, kernels, options, estimator):
    def statistic(x, y):
        return hsic(x, y, *(kernel().to(x.device) for kernel in kernels), estimator, **options)

    x, y = sample(m)
    expected = value_and_gradients(statistic, x.double(), y.double(), "cpu")
    assert_near(value_and_gradients(statistic, x.double(), y.double()), expected, 1e-5)
    assert_near(value_and_gradients(statistic, x, y), expected, 1e-2 if options else 1e-3)


@pytest.mark.parametrize("options", [{}, {"null": "permutation", "permutations": 99}, {"time_series": True}])
def test_the_test_of_independence(options):
    x, y = sample(SOME)[0], sample(SOME + 1)[1][1:]
    found, expected = (hsic_test(x.to(device), y.to(device), **options) for device in (DEVICE, "cpu"))
    assert found.statistic == pytest.approx(expected.statistic, rel=1e-3)
    assert found.p_value == pytest.approx(expected.p_value, abs=0.011)


def test_the_conditional_test():
    x, y, z = sample(SOME)[0], sample(SOME + 1)[1][1:], sample(SOME + 2)[0][2:]
    found, expected = (hsic_test(x.to(on), y.to(on), RBF().to(on), given=z.to(on)) for on in (DEVICE, "cpu"))
    assert found.p_value == pytest.approx(expected.p_value, rel=1e-2)


@pytest.mark.parametrize("settings", [{}, {"given": "target"}, {"beta": 2}], ids=str)
def test_the_penalty(settings):
    def value(x, y):
        penalty = HSICPenalty(layer := torch.nn.Identity(), "", **settings).to(x.device)
        layer(x)
        others = {"inputs": x.sin()} if "beta" in settings else {"groups": x[:, :2]}
        return penalty(**others, target=y if settings else None) + 0 * y.sum()

    x, y = (each.double() for each in sample(SOME))
    assert_near(value_and_gradients(value, x, y), value_and_gradients(value, x, y, "cpu"), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"lam": "auto", "cv": 2, "by": "input"},
        {"ridge_step": "eigen"},
        {"ridge_step": "cg", "output_step": "hazan"},
        {"ridge_step": "preconditioned_cg"},
        {"rank": 16},
        {"dtype": "float32"},
        {"missing": True},
        {"kernels": "precomputed"},
    ],
    ids=str,
)
def test_the_regressor(settings):
    settings = {"lam": 0.05, **settings}
    x, y = additive_problem(SOME, 3, columns=3)
    if settings.pop("missing", False):
        y[:7, 0] = np.nan
    x = column_grams(x, x) if "kernels" in settings else x
    found, expected = (MatrixKernelRegressor(device=each, **settings).fit(x, y) for each in (DEVICE, "cpu"))
    # Rounding may move the last iteration, so the two agree only as far as the stopping rule goes.
    assert found.objective_ == pytest.approx(expected.objective_, rel=0.01)
    assert_near([found.predict(x)], [expected.predict(x)], 0.05)


def test_a_small_fit_that_may_choose_stays_on_the_cpu():
    x, y = additive_problem(60, 3, columns=3)
    found, expected = (MatrixKernelRegressor(device=each).fit(x, y) for each in ("auto", "cpu"))
    np.testing.assert_array_equal(found.predict(x), expected.predict(x))  # A GPU takes other steps.


def test_the_classifier():
    x, y = additive_problem(SOME, 3, columns=3)
    found, expected = (
        MatrixKernelClassifier(lam=0.05, device=d).fit(x, y.argmax(1)) for d in (DEVICE, "cpu")
    )
    assert_near([found.decision_function(x)], [expected.decision_function(x)], 0.05)
    assert found.predict(torch.tensor(x, device=DEVICE)).tolist() == found.predict(x).tolist()


@pytest.mark.parametrize(
    "settings",
    [{}, {"route": "low_rank", "robust": True}, {"output_coordinates": [0, 1, 2], "cv": 2}],
    ids=str,
)
def test_a_weighted_average_and_its_intervals(settings):
    x, y = additive_problem(60, 3, columns=4)
    weights = 1.0 + (x[:, 3] > 0)
    found, expected = (
        MatrixKernelRegressor(device=each, **settings).fit(x, y, sample_weight=weights).predict_interval(x)
        for each in (DEVICE, "cpu")
    )
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
