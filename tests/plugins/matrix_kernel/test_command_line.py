import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import load
from kernwerk_plugins.datasets import Leaves, Stocks
from kernwerk_plugins.linalg import fit_ridge
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from reference.matrix_kernel import additive_problem

TABLE = "data=table data.path=t.csv data.target=[A,B,C] model=matrix_kernel"
DESCENT = f"{TABLE} solver=block_descent"


@pytest.fixture
def frame():
    x, y = additive_problem(200, 3, columns=4)
    frame = pd.DataFrame(np.c_[x, y + 10], columns=[*"pqrs", *"ABC"])
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.mark.parametrize("route", ["exact", "low_rank"])
def test_the_command_line_and_the_estimator_are_one_implementation(route, kernwerk, frame):
    frame = frame[:70].copy()
    frame.loc[:10, "B"] = np.nan
    frame.to_csv("t.csv", index=False)
    finished = kernwerk(
        DESCENT, f"data.holdout=0 trainer.precision=64 solver.route={route} solver.lam=[0.1,0.01]"
    )
    peer = MatrixKernelRegressor(route=route, lam=[0.1, 0.01]).fit(frame[[*"pqrs"]], frame[[*"ABC"]])
    assert finished.metrics["solver/objective"] == pytest.approx(peer.objective_, rel=1e-5)
    assert (finished.metrics["solver/steps"], finished.metrics["solver/converged"]) == (peer.n_iter_, 1)
    np.testing.assert_allclose(
        load(finished.folder).predict(frame), peer.predict(frame[[*"pqrs"]]), atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "settings"),
    [
        ("solver.robust=true solver.route=low_rank", {"robust": True, "route": "low_rank"}),
        ("solver.output_coordinates=[0,1,3]", {"output_coordinates": [0, 1, 3]}),
    ],
)
def test_an_average_is_stored_resumed_and_exported_with_its_intervals(override, settings, kernwerk, frame):
    frame = frame[:50].copy()
    frame[[*"ABC"]] = (frame[[*"ABC"]] - frame[[*"ABC"]].mean()) / frame[[*"ABC"]].std(ddof=0)
    frame.to_csv("t.csv", index=False)
    command, x = (DESCENT, "data.holdout=0 trainer.precision=64", override), frame[[*"pqrs"]]
    kernwerk(*command, "trainer.max_epochs=2", out="run")
    stored = load(kernwerk(*command, "resume=true", out="run").folder)
    peer = MatrixKernelRegressor(**settings).fit(x, frame[[*"ABC"]])
    np.testing.assert_allclose(stored.predict_interval(x), peer.predict_interval(x), atol=1e-3)
    rows = torch.tensor(x.to_numpy())
    exported = torch.export.export(stored.to_module(), (rows,)).module()
    for module in (exported, stored.to_module()):
        np.testing.assert_allclose(module(rows), stored.predict(x), atol=1e-8)


def test_the_report_names_kernels_and_outputs_and_at_needs_curves(kernwerk, frame):
    folder = kernwerk(DESCENT).folder
    page = (folder / "report.html").read_text()
    for text in (
        "Objective over time",
        "Choice of the penalty",
        "Output kernel",
        "Column importance",
        "Shares",
        ">q: rbf ×",
        ">B</text>",
    ):
        assert text in page
    assert "solver.output_coordinates" in kernwerk(f"predict run={folder} data.path=t.csv at=[1]").error


@pytest.mark.slow
def test_a_fit_that_was_cut_short_warns_and_resumes_to_the_same_result(kernwerk, frame):
    settings = (
        DESCENT,
        "solver.lam=[0.01,0.001] solver.cv=2 solver.tol=1e-3 solver.ridge_step=preconditioned_cg",
    )
    whole = kernwerk(*settings).metrics
    short = kernwerk(*settings, "trainer.max_epochs=4", out="short")
    assert "did not converge in 4" in short.err
    assert kernwerk(*settings, "resume=true", out="short").metrics == whole
    assert kernwerk(*settings, "resume=true", out="short").metrics == whole


@pytest.mark.slow
def test_gradient_steps_under_hsic_train_the_low_rank_model(kernwerk, frame):
    finished = kernwerk(
        TABLE, "loss=hsic model.kernels=[rbf] model.by=column solver.lr=0.01 trainer.max_epochs=40"
    )
    control = kernwerk(DESCENT, "model.kernels=[rbf] model.by=column solver.cv=2")
    assert finished.metrics["source/mse"] < 1.25 * control.metrics["source/mse"]
    weights, output_kernel = load(finished.folder).model.structure()
    assert min(weights, key=weights.get) == "s: rbf"
    assert output_kernel.trace() == pytest.approx(3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solver=block_descent model=cnn", "it fits matrix kernels only"),
        (f"{DESCENT} loss=hsic", "it minimises the squared error only"),
        (f"{DESCENT} solver.p=0.5", "solver.p is 0.5, but must be greater than or equal to 1"),
        (f"{DESCENT} solver.route=exact solver.memory_gb=0.0001", "solver.route=low_rank"),
        (f"{DESCENT} model.groups={{g:[p,qq]}}", "Did you mean 'q'"),
    ],
)
def test_refusals(command, message, kernwerk, frame):
    assert message in kernwerk(command).error


def test_stocks_give_the_slides_least_squares_column_and_a_better_fit(kernwerk, real_data):
    real_data("stock04/stock04.csv")
    data = Stocks().load(0)
    weight, intercept, _ = fit_ridge(data.train.inputs, data.train.targets, 0.0)
    errors = 1000 * (data.target.inputs @ weight + intercept - data.target.targets).square().mean(0)
    np.testing.assert_allclose(errors, [0.98, 0.39, 1.68, 2.15, 0.58, 0.98, 0.65, 0.62, 1.93], atol=0.011)
    finished = kernwerk("experiment=stocks")
    assert 1000 * finished.metrics["target/mse"] < 0.8
    assert len(load(finished.folder).model.structure()[0]) == 117


@pytest.mark.slow
def test_leaves_are_split_evenly_and_told_apart(kernwerk, real_data):
    real_data("leaves100/leaves100.csv")
    data = Leaves().load(0)
    assert set(data.train.targets.bincount().tolist()) == set(data.source.targets.bincount().tolist()) == {8}
    assert kernwerk("experiment=leaves solver.lam=1e-4").metrics["source/accuracy"] > 0.96


def test_a_missing_file_says_where_to_get_it(kernwerk, tmp_path):
    assert "R package MRCE" in kernwerk("experiment=stocks", [f"data.root={tmp_path}"]).error


SAME_ROWS = "data.holdout=0 trainer.precision=64"


def test_weights_and_groups_are_those_of_the_estimator(kernwerk, frame):
    frame = frame[:120].assign(site=np.arange(120) % 3, w=lambda rows: np.exp(rows.p / rows.p.std()))
    frame.to_csv("t.csv", index=False)
    given = "data.weight=w data.group=site solver.cv=groups solver.lam=[1,0.01]"
    found = load(kernwerk(DESCENT, SAME_ROWS, given).folder).predict(frame)
    X, Y = frame[[*"pqrs"]], frame[[*"ABC"]]
    estimator = MatrixKernelRegressor(lam=[1, 0.01]).fit(X, Y, frame["site"], sample_weight=frame["w"])
    np.testing.assert_allclose(found, estimator.predict(X), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_curves_are_predicted_between_their_points(kernwerk):
    random, t = np.random.default_rng(0), np.linspace(0, 1, 8)
    x = random.normal(size=(40, 2))
    curves = pd.DataFrame(5 + x[:, :1] * np.sin(4 * t) + 0.05 * random.normal(size=(40, 8))).add_prefix("y")
    pd.DataFrame(x, columns=["a", "b"]).join(curves).to_csv("t.csv", index=False)
    given = f"data.target=[{','.join(curves)}] solver.output_coordinates={str(t.tolist()).replace(' ', '')}"
    folder = kernwerk(DESCENT, SAME_ROWS, given).folder
    predicted = kernwerk(f"predict run={folder} data.path=t.csv at=[0.2,0.5]").folder / "predictions.csv"
    found = pd.read_csv(predicted)[["predicted_at_0.2", "predicted_at_0.5"]]
    peer = MatrixKernelRegressor(output_coordinates=t).fit(x, curves)
    np.testing.assert_allclose(found, peer.predict(x, at=[0.2, 0.5]), atol=1e-3)
    assert np.std(found.to_numpy() - x[:, :1] * np.sin([0.8, 2])) < 0.05
    assert "no intervals between" in kernwerk(f"predict run={folder} data.path=t.csv at=1 interval=0.9").error
