from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor, solve_sylvester_eigen
from reference.matrix_kernel import (
    additive_problem,
    column_grams,
    kronecker_solve,
    objective,
    start_descent,
    take_steps,
)

X, Y = additive_problem(60, 6, columns=5)
GRAMS = column_grams(X, X)


def fit(grams=GRAMS, y=Y, **settings):
    return MatrixKernelRegressor(
        **{"kernels": "precomputed", "standardize": False, "lam": 0.02} | settings
    ).fit(grams, y)


@cache
def lowest_objective():
    return fit(tol=1e-5).objective_


def test_one_kernel_and_the_identity_is_kernel_ridge():
    model = MatrixKernelRegressor(kernels=RBF(2.0), output_kernel="identity", lam=0.01, standardize=False)
    peer = KernelRidge(kernel="rbf", gamma=1 / 8, alpha=0.01 * 50).fit(X[:50], Y[:50])
    np.testing.assert_allclose(model.fit(X[:50], Y[:50]).predict(X[50:]), peer.predict(X[50:]), atol=1e-9)


@pytest.mark.parametrize("route", ["exact", "low_rank"])
def test_a_linear_kernel_is_ridge_with_a_free_intercept_on_each_outputs_own_rows(route):
    y = np.where(X[:, :1] * [1, -1, 0, 0, 0, 0] > 0.3, np.nan, Y + 5)
    model = MatrixKernelRegressor(kernels="linear", output_kernel="identity", lam=0.1, route=route).fit(X, y)
    z = (X - X.mean(0)) / X.std(0)
    for column, found in zip(y.T, model.predict(X).T, strict=True):
        seen = ~np.isnan(column)
        np.testing.assert_allclose(
            found, Ridge(0.1 * 60 * 5).fit(z[seen], column[seen]).predict(z), atol=1e-6
        )


@pytest.mark.filterwarnings("ignore:Block descent did not")
@given(
    seed=st.integers(0, 1000),
    penalty=st.sampled_from([{"p": 1}, {"p": 1.5}, {"elastic_net": 0.3}]),
    output=st.sampled_from([{}, {"output_step": "hazan"}, {"output_kernel": "frobenius"}]),
    lam=st.sampled_from([1e-3, 0.03, 1.0]),
    accelerate=st.booleans(),
)
def test_the_objective_never_rises_under_exact_steps(seed, penalty, output, lam, accelerate):
    x, y = additive_problem(25, 4, columns=3, seed=seed)
    settings = {
        "hazan_steps": 10,
        "ridge_step": "eigen",
        "max_iter": 12,
        "tol": 1e-9,
        "accelerate": accelerate,
    }
    values = fit(column_grams(x, x), y, lam=lam, **settings, **penalty, **output).history_["objective"]
    assert np.diff(values).max() <= 1e-9 * values[0]
    assert values[-1] < values[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ridge_step": "cg"},
        {"ridge_step": "preconditioned_cg", "dtype": "float32"},
        {"accelerate": False},
        {"accelerate": False, "prune": False},
        {"ridge_step": "cg", "output_step": "hazan", "accelerate": False, "prune": False, "max_iter": 2000},
    ],
    ids=str,
)
def test_every_combination_of_blocks_reaches_the_same_objective(settings):
    model = fit(**settings)
    assert model.converged_
    assert model.objective_ == pytest.approx(lowest_objective(), rel=model.tol)
    recomputed = objective(GRAMS, Y, model.kernel_weights_, model.output_kernel_, 0.02)
    assert model.objective_ == pytest.approx(recomputed, rel=1e-3)
    assert (model.kernel_weights_.sum(), np.trace(model.output_kernel_)) == pytest.approx((1, 6), rel=1e-3)
    assert (model.kernel_weights_ == 0).any() == settings.get("prune", True)


def test_joint_learning_ends_below_either_half():
    input_only, output_only = fit(output_kernel="identity"), fit(learn_weights=False)
    assert fit().objective_ < min(input_only.objective_, output_only.objective_)
    np.testing.assert_array_equal(input_only.output_kernel_, np.eye(6))
    np.testing.assert_allclose(output_only.kernel_weights_, 1 / 15)


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_warm_started_path_ends_as_low_as_a_cold_start(accelerate):
    warm = fit(lam=[10, 3, 1, 0.3, 0.1, 0.03], cv=3, accelerate=accelerate, tol=1e-3)
    assert warm.lam_ <= 0.1
    assert warm.objective_ <= fit(lam=warm.lam_, accelerate=accelerate, tol=1e-3).objective_ * 1.001


@pytest.mark.parametrize("accelerate", [True, False])
def test_dead_kernels_and_lost_directions_return(accelerate):
    x, y, settings = torch.tensor(X), torch.tensor(Y), {"accelerate": accelerate, "tol": 1e-3}
    cold, shrunk = start_descent(x, y, lam=0.02, tol=1e-4), start_descent(x, y, lam=100, tol=1e-7)
    for solver in (cold, shrunk):
        take_steps(solver, 500)
    (best, _), (weights, output_kernel) = (each.problem.model.structure() for each in (cold, shrunk))
    assert sum(weights[name] == 0 for name in best if best[name] > 0.02) > 2
    assert torch.linalg.matrix_rank(output_kernel, rtol=1e-6) < 3
    warm = start_descent(x, y, shrunk.problem.model, lam=0.02, **settings)
    warm.load_state_dict(shrunk.state_dict() | {"lam": 0.02})
    take_steps(warm, 500)
    assert warm.finish()["objective"] == pytest.approx(cold.finish()["objective"], rel=1e-3)


def test_factored_kernels_give_what_dense_ones_do_and_keep_the_true_inputs():
    x, y = additive_problem(400, 10)
    grams = column_grams(x, x)  # So many entries that they are factored.
    factored = fit(grams, y, lam=0.01, ridge_step="eigen")
    gram, output_kernel = np.tensordot(factored.kernel_weights_, grams, 1), factored.output_kernel_
    c = solve_sylvester_eigen(*map(torch.tensor, (gram, output_kernel, y)), 0.01 * 400).numpy()
    np.testing.assert_allclose(factored.predict(grams), gram @ c @ output_kernel, atol=1e-5)
    # The weights are optimal for the dense kernels: none has a trace far above that of their sum.
    traces = np.tensordot(grams, c @ output_kernel @ c.T, 2)
    assert 0.01 * (traces.max() - factored.kernel_weights_ @ traces) < factored.tol * factored.objective_
    by_input = factored.kernel_weights_.reshape(10, 3).sum(1)
    assert by_input[:3].min() > 3 * by_input[3:].max()


def test_more_outputs_than_samples():
    x, y = additive_problem(8, 30, columns=3)
    grams = column_grams(x, x)
    model = fit(grams, y, tol=1e-6)
    gram = np.tensordot(model.kernel_weights_, grams, 1)
    c = kronecker_solve([(gram, model.output_kernel_)], y, 0.02 * 8)
    np.testing.assert_allclose(model.predict(grams), gram @ c @ model.output_kernel_, atol=1e-8)
    moments = c.T @ gram @ c  # Optimal in all 30 dimensions: no direction is worth more than those in use.
    assert 30 * np.linalg.eigvalsh(moments)[-1] == pytest.approx(
        np.sum(moments * model.output_kernel_), rel=1e-4
    )


def test_a_graph_fixes_the_output_kernel_without_forcing_a_zero_sum():
    path = np.eye(6, k=1) + np.eye(6, k=-1)
    model = fit(y=Y[:, :1] + np.zeros(6), output_graph=path)
    np.testing.assert_allclose(
        np.linalg.inv(model.output_kernel_), np.diag(path.sum(1) + 1) - path, atol=1e-12
    )
    assert model.score(GRAMS, Y[:, :1] + np.zeros(6)) > 0.3
    given_matrix = fit(y=Y[:, :1] + np.zeros(6), output_kernel=model.output_kernel_)
    assert given_matrix.objective_ == pytest.approx(model.objective_)


def test_it_warns_when_it_did_not_converge():
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        model = fit(max_iter=2)
    assert not model.converged_
    assert max(model.gaps_.values()) > model.tol
