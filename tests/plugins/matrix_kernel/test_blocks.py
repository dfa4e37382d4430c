"""Each block against an outside convex solver."""

import cvxpy as cp
import numpy as np
import pytest
import torch

from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from kernwerk_plugins.matrix_kernel._grams.stack import ProjectedTargets
from kernwerk_plugins.matrix_kernel._solvers.output_step import Quadratic, closed_form, frobenius, hazan
from kernwerk_plugins.matrix_kernel._solvers.spectral import top_eigenpair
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


def mixed_norm_optimum(y, p=None, elastic_net=None):
    """The problem in the component functions, which knows nothing of η."""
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
    assert model.objective_ == pytest.approx(mixed_norm_optimum(y, **penalty), rel=1e-5)


@pytest.mark.filterwarnings("ignore:Block descent did not")
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
def test_the_gap_bounds_the_distance_to_the_optimum(penalty):
    best = mixed_norm_optimum(Y, **penalty)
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


def held_coefficients(y):
    """The objective in L with C held: ours, and as a cvxpy expression."""
    gram = GRAMS.mean(0)
    c = kronecker_solve([(gram, np.eye(OUTPUTS))], y, LAM * ROWS)
    a, b = gram @ c, c.T @ gram @ c
    variable = cp.Variable((OUTPUTS, OUTPUTS), PSD=True)
    ours = Quadratic.of(torch.tensor(a), torch.tensor(b), ProjectedTargets.of(torch.tensor(y), False), LAM)
    return ours, variable, misfit(a @ variable, y) + LAM * cp.trace(b @ variable)


def value_at(expression, variable, matrix):
    assert torch.linalg.eigvalsh(matrix)[0] > -1e-12
    variable.project_and_assign(matrix.numpy())
    return expression.value


@pytest.mark.parametrize("y", [Y, GAPPY], ids=["whole", "gappy"])
@pytest.mark.parametrize("tau", [0.5, 100.0])
def test_hazans_method(tau, y):
    ours, variable, value = held_coefficients(y)
    best = cp.Problem(cp.Minimize(value), [cp.trace(variable) <= tau]).solve(cp.CLARABEL)
    found = hazan(ours, torch.zeros(3, 3, dtype=torch.float64), tau, steps=4000, tolerance=1e-6)
    assert found.trace() <= tau * (1 + 1e-9)
    assert value_at(value, variable, found) == pytest.approx(best, rel=1e-3)


def test_the_slides_bound_on_hazans_method():
    """k ≥ 16(τγ)²/ε steps bring it within ε/2. Small τγ is where that says something."""
    ours, variable, value = held_coefficients(Y)
    gamma = max(np.linalg.norm(gram, 2) for gram in GRAMS)
    tau, start = 0.2 / gamma, torch.zeros(3, 3, dtype=torch.float64)
    best = cp.Problem(cp.Minimize(value), [cp.trace(variable) <= tau]).solve(cp.CLARABEL)
    for steps in (100, 300, 1000):
        half_epsilon = 8 * (tau * gamma) ** 2 / steps
        assert value_at(value, variable, start) - best > half_epsilon
        assert value_at(value, variable, hazan(ours, start, tau, steps)) - best <= half_epsilon


@pytest.mark.skipif(cp.__version__.startswith("1.6."), reason="this cvxpy reports an optimum that is none")
@pytest.mark.parametrize("y", [Y, GAPPY], ids=["whole", "gappy"])
def test_dinuzzos_step_and_its_descent(y):
    ours, variable, value = held_coefficients(y)
    value += 0.01 * cp.sum_squares(variable)
    best = cp.Problem(cp.Minimize(value)).solve(cp.CLARABEL)
    found = frobenius(ours, torch.eye(3, dtype=torch.float64), 0.01)
    assert value_at(value, variable, found) == pytest.approx(best, rel=1e-6)
    # Over C and L together, L = ρ⁻¹CᵀKC/2 at the optimum.
    model = fit(y, learn_weights=False, output_kernel="frobenius", rho=0.5, tol=1e-8)
    c = kronecker_solve([(GRAMS.mean(0), model.output_kernel_)], y, LAM * ROWS)
    np.testing.assert_allclose(model.output_kernel_, c.T @ GRAMS.mean(0) @ c, atol=1e-3)


def test_the_closed_form():
    w = np.random.default_rng(0).normal(size=(3, 5))
    variable = cp.Variable((3, 3), PSD=True)
    cp.Problem(cp.Minimize(cp.matrix_frac(w, variable)), [cp.trace(variable) <= TAU]).solve(cp.CLARABEL)
    np.testing.assert_allclose(closed_form(torch.tensor(w @ w.T), TAU), variable.value, atol=1e-3)


@pytest.mark.parametrize("rank", [0, 3, 300])
def test_the_inexact_eigenvector(rank):
    factor = torch.randn(300, rank, dtype=torch.float64)
    matrix = factor @ factor.T
    value, vector = top_eigenpair(matrix)
    assert value == pytest.approx(torch.linalg.eigvalsh(matrix)[-1].item(), rel=0.01)
    assert (vector.norm(), vector @ matrix @ vector) == pytest.approx((1, value.item()))
