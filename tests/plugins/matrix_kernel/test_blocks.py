"""Each block against an outside convex solver."""

import warnings
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from reference.matrix_kernel import additive_problem, column_grams, kronecker_solve

ROWS, OUTPUTS, LAM, TAU = 14, 3, 0.05, 2.0
X, Y = additive_problem(ROWS, OUTPUTS, columns=3)
GRAMS = column_grams(X, X, gammas=(0.3, 2.0))
GAPPY = np.where(np.random.default_rng(1).random(Y.shape) < 0.2, np.nan, Y)


def root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0))


def misfit(prediction, y):
    return cp.sum_squares(cp.multiply(~np.isnan(y), prediction - np.nan_to_num(y))) / ROWS


def fit(y=Y, grams=GRAMS, **settings):
    common = {"kernels": "precomputed", "standardize": False, "lam": LAM, "tol": 1e-6, "max_iter": 3000}
    return MatrixKernelRegressor(**common | settings).fit(grams, y)


@cache
def mixed_norm_optimum(has_gaps, p=None, elastic_net=None):
    """The problem in the component functions, which knows nothing of η."""
    y = GAPPY if has_gaps else Y
    parts = [cp.Variable((ROWS, OUTPUTS)) for _ in GRAMS]
    norms = cp.hstack([cp.norm(part, "fro") for part in parts])
    bounds = cp.Variable(len(GRAMS), nonneg=True)
    if elastic_net is None:
        penalty = cp.square(cp.norm(bounds, p))
    else:
        penalty = 2 * (1 - elastic_net) * cp.sum(bounds) + elastic_net * cp.sum_squares(bounds)
    prediction = sum(root(gram) @ part for gram, part in zip(GRAMS, parts, strict=True))
    return cp.Problem(cp.Minimize(misfit(prediction, y) + LAM * penalty), [norms <= bounds]).solve(
        cp.CLARABEL
    )


PENALTIES = [{"p": p} for p in (1, 1.25, 1.7, 2)] + [{"elastic_net": mu} for mu in (0, 0.4, 1)]


@pytest.mark.parametrize("y", [Y, GAPPY], ids=["whole", "gappy"])
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
def test_kernel_weights(penalty, y):
    model = fit(y, output_kernel="identity", **penalty)
    assert model.converged_
    assert model.objective_ == pytest.approx(mixed_norm_optimum(y is GAPPY, **penalty), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Block descent did not")
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
def test_the_gap_bounds_the_distance_to_the_optimum(penalty):
    best = mixed_norm_optimum(False, **penalty)
    for steps in (1, 2, 5):
        model = fit(output_kernel="identity", max_iter=steps, **penalty)
        assert -1e-7 <= model.objective_ - best <= model.gaps_["weights"] * model.objective_ + 1e-7


@pytest.mark.parametrize("y", [Y, GAPPY], ids=["whole", "gappy"])
@pytest.mark.parametrize(("step", "tol"), [("closed_form", 1e-6), ("hazan", 2e-3)])
def test_output_kernel_learning_is_trace_norm_regression(step, tol, y):
    w = cp.Variable((ROWS, OUTPUTS))
    value = misfit(root(GRAMS.mean(0)) @ w, y) + LAM * cp.square(cp.normNuc(w)) / TAU
    model = fit(y, learn_weights=False, tau=TAU, output_step=step, tol=tol)
    assert model.objective_ == pytest.approx(cp.Problem(cp.Minimize(value)).solve(cp.CLARABEL), rel=10 * tol)
    assert np.trace(model.output_kernel_) <= TAU * (1 + 1e-9)


def held_coefficients(y, output_kernel):
    """The objective in L as a cvxpy expression, with C held at its best for `output_kernel`."""
    gram = GRAMS.mean(0)
    c = kronecker_solve([(gram, output_kernel)], y, LAM * ROWS)
    a, b = gram @ c, c.T @ gram @ c
    variable = cp.Variable((OUTPUTS, OUTPUTS), PSD=True)
    return variable, misfit(a @ variable, y) + LAM * cp.trace(b @ variable)


def first_output_kernel(y, **settings):
    """L after one step on that objective, from the multiple of the identity whose trace is τ."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit(y, learn_weights=False, ridge_step="eigen", max_iter=1, **settings).output_kernel_


def value_at(expression, variable, matrix):
    assert np.linalg.eigvalsh(matrix)[0] > -1e-12
    variable.project_and_assign(matrix)
    return expression.value


@pytest.mark.parametrize(("y", "tau"), [(Y, 0.5), (Y, 100.0), (GAPPY, 0.5), (GAPPY, 100.0)])
def test_hazans_method(y, tau):
    start = tau / OUTPUTS * np.eye(OUTPUTS)
    variable, value = held_coefficients(y, start)
    best = cp.Problem(cp.Minimize(value), [cp.trace(variable) <= tau]).solve(cp.CLARABEL)
    assert value_at(value, variable, start) != pytest.approx(best, rel=1e-3)
    found = first_output_kernel(y, output_step="hazan", tau=tau, hazan_steps=1000)
    assert found.trace() <= tau * (1 + 1e-9)
    assert value_at(value, variable, found) == pytest.approx(best, rel=1e-3)


def test_the_slides_bound_on_hazans_method():
    """k ≥ 16(τγ)²/ε steps bring it within ε/2. Small τγ is where that says something."""
    gamma = max(np.linalg.norm(gram, 2) for gram in GRAMS)
    tau = 0.2 / gamma
    start = tau / OUTPUTS * np.eye(OUTPUTS)
    variable, value = held_coefficients(Y, start)
    best = cp.Problem(cp.Minimize(value), [cp.trace(variable) <= tau]).solve(cp.CLARABEL)
    for steps in (100, 300, 1000):
        half_epsilon = 8 * (tau * gamma) ** 2 / steps
        assert value_at(value, variable, start) - best > half_epsilon
        found = first_output_kernel(Y, output_step="hazan", tau=tau, hazan_steps=steps)
        assert value_at(value, variable, found) - best <= half_epsilon


needs_cvxpy = pytest.mark.skipif(
    cp.__version__.startswith("1.6."), reason="this cvxpy reports an optimum that is none"
)


def assert_best_under_a_frobenius_penalty(found, y, held, weight):
    variable, value = held_coefficients(y, held)
    value += weight * cp.sum_squares(variable)
    best = cp.Problem(cp.Minimize(value)).solve(cp.CLARABEL)
    assert value_at(value, variable, found) == pytest.approx(best, rel=1e-6)


@needs_cvxpy
def test_dinuzzos_step():
    found = first_output_kernel(Y, output_kernel="frobenius", rho=0.01 / LAM)
    assert_best_under_a_frobenius_penalty(found, Y, np.eye(OUTPUTS), 0.01)


@needs_cvxpy
@pytest.mark.parametrize("y", [Y, GAPPY], ids=["whole", "gappy"])
def test_dinuzzos_descent(y):
    found = fit(y, learn_weights=False, output_kernel="frobenius", rho=0.5, tol=1e-8).output_kernel_
    assert_best_under_a_frobenius_penalty(found, y, found, 0.5 * LAM)
    # Over C and L together, L = ρ⁻¹CᵀKC/2 at the optimum.
    c = kronecker_solve([(GRAMS.mean(0), found)], y, LAM * ROWS)
    np.testing.assert_allclose(found, c.T @ GRAMS.mean(0) @ c, atol=1e-3)


@pytest.mark.parametrize("rank", [3, 120])
def test_among_many_outputs_hazans_method_steps_along_nearly_the_top_eigenvector(rank):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(130, 40)), random.normal(size=(130, rank)) @ random.normal(size=(rank, 120))
    gram = x @ x.T / 40
    found = first_output_kernel(y, grams=gram[None], output_step="hazan", hazan_steps=1)
    # At the best C, the gradient in L is −λ·CᵀKC.
    c = np.linalg.solve(gram + LAM * 130 * np.eye(130), y)
    moments, vector = c.T @ gram @ c, np.linalg.eigh(found)[1][:, -1]
    assert vector @ moments @ vector == pytest.approx(np.linalg.eigvalsh(moments)[-1], rel=0.01)
    assert found.trace() == pytest.approx(120)


def test_among_many_outputs_a_gradient_of_zero_leaves_the_output_kernel_alone():
    found = first_output_kernel(np.zeros((130, 120)), grams=np.eye(130)[None], output_step="hazan")
    np.testing.assert_array_equal(found, np.eye(120))
