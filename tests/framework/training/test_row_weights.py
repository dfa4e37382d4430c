import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

from kernwerk import Problem, Scaler, Shape, Split, build, fit, load
from kernwerk_plugins.matrix_kernel import VectorFieldRegressor
from kernwerk_plugins.solvers import LeastSquares

pytestmark = pytest.mark.usefixtures("undrawn")

TABLE = "data=table data.path=t.csv data.target=y data.weight=w data.holdout=0"
CONFIG = {"_name_": "table", "path": "t.csv", "target": "y", "weight": "w", "holdout": 0}


@pytest.fixture
def frame():
    x = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"x": x, "y": np.where(np.arange(200) % 2, x, -x), "w": np.arange(200) % 2 * 99 + 1})
    frame.to_csv("t.csv", index=False)
    return frame


def test_least_squares_is_scikit_learns_weighted_fit(kernwerk, frame):
    model = load(kernwerk(TABLE, "model=linear solver=least_squares").folder)
    peer = Ridge(0).fit(frame[["x"]], frame["y"], frame["w"])
    assert model.columns == ("x",)
    np.testing.assert_allclose(model.predict(frame), peer.predict(frame[["x"]]), atol=1e-5)


def test_boosting_follows_the_heavy_rows(frame):
    model = fit(CONFIG, "trees", "mse", "boosting", intervals=False)
    assert np.corrcoef(model.predict(frame), frame["x"])[0, 1] > 0.9


def test_weighted_leave_one_out_is_a_refit():
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(12, 3)), random.normal(size=(12, 2)), random.uniform(0.1, 3, 12)
    refits = [
        y[out][0] - Ridge(0.7).fit(x[~out], y[~out], weights[~out]).predict(x[out])[0]
        for out in np.eye(12, dtype=bool)
    ]
    rows = torch.tensor(x), torch.tensor(y), torch.tensor(weights)
    solver, model = LeastSquares(0.7), build("model", "linear")(Shape((3,), ("u", "v"))).double()
    solver.start(Problem(model, build("loss", "mse"), Split(x, y, weights=weights), seed=0))
    rows, residuals = solver.held_out_residuals()
    found = residuals[rows.argsort()]
    np.testing.assert_allclose(found, refits)


@pytest.mark.parametrize("solver", ["gradient", "anchor data.group=w data.features=x"])
def test_a_solver_does_not_ignore_them(solver, kernwerk, frame):
    assert "solver=least_squares" in kernwerk(TABLE, f"model=linear solver={solver}").error


@pytest.mark.parametrize(
    ("weight", "message"),
    [(0, "1 of 200 rows in which the weight is 0"), (-1, "negative in data row 4"), (None, "data row 4")],
)
def test_odd_weights_are_named(weight, message, kernwerk, frame):
    frame.assign(w=frame["w"].mask(frame.index == 3, weight)).to_csv("t.csv", index=False)
    assert message in kernwerk(TABLE, "model=linear solver=least_squares").err


def test_a_vector_field_is_the_estimators_weighted_fit_also_along_one_line(kernwerk, frame):
    (rows := frame.assign(z=2.0, v=0.0)[:60]).to_csv("t.csv", index=False)
    field = "data.target=[y,v] model=vector_field model.kind=curl_free model.bandwidths=3 solver=vector_field"
    found = load(kernwerk(TABLE, field, "trainer.precision=64").folder).predict("t.csv")
    peer, X = VectorFieldRegressor("curl_free", bandwidths=3), rows[["x", "z"]]
    weighted, plain = (peer.fit(X, rows[["y", "v"]], sample_weight=w).predict(X) for w in (rows["w"], None))
    np.testing.assert_allclose(found, weighted, atol=1e-5)
    assert np.std(found - plain) > 0.1


@pytest.mark.parametrize("shape", [(9, 3), (9, 2, 4, 4)])
def test_a_whole_weight_standardises_as_that_many_copies_do(shape):
    values, weights = torch.randn(shape), torch.arange(1, 10)
    values[2, 0], values[:, 1] = torch.nan, 7
    weighted, repeated = Scaler.of(values, weights), Scaler.of(values.repeat_interleave(weights, 0))
    torch.testing.assert_close(vars(weighted), vars(repeated))
