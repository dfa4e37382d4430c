"""The standard errors, the baseline and the plots of a training run."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import sem
from sklearn.linear_model import BayesianRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import Result, Shape, load
from kernwerk._training.evaluation import Evaluated, measure

FILES = "data=table data.path=train.csv data.test_path=shifted.csv data.holdout=0"
LINEAR = "model=linear solver=least_squares"


@pytest.fixture
def blocks(monkeypatch):
    """The last report's blocks by title."""
    found, make = {}, Result.__init__

    def keep(result, *arguments, **named):
        make(result, *arguments, **named)
        found.update({getattr(block, "title", ""): block for block in (result.summary, *result.blocks)})

    monkeypatch.setattr(Result, "__init__", keep)
    return found


def test_a_regression_has_standard_errors_a_ridge_baseline_and_a_calibration_plot(kernwerk, table, blocks):
    train, test = table
    train[:40].to_csv("train.csv", index=False)
    own = "+metrics.absolute._target_=torch.nn.L1Loss"
    finished = kernwerk(FILES, LINEAR, "solver.alpha=30 data.target=y data.drop=kind", own)
    metrics, model = finished.metrics, load(finished.folder)
    residuals = test["y"] - model.predict(test)
    for name, terms in {"mse": residuals**2, "mae": residuals.abs(), "bias": residuals}.items():
        assert metrics[f"target/{name}_se"] == pytest.approx(sem(terms))
    assert metrics["target/absolute_se"] == pytest.approx(sem(residuals.abs()), rel=0.4)  # From twenty parts.
    assert not [key for key in metrics if key.endswith("_se") and not key.startswith("target/")]
    ridge = make_pipeline(StandardScaler(), BayesianRidge()).fit(train[["a", "b"]][:40], train["y"][:40])
    expected = np.mean((test["y"] - ridge.predict(test[["a", "b"]])) ** 2)
    assert metrics["target/baseline_mse"] == pytest.approx(expected, rel=0.01)
    assert "± standard error" in finished.out
    assert "ridge baseline" in finished.out
    assert "'target' is the separate test set" in finished.out
    levels, shares = blocks["Calibration of the intervals"].curves["target rows"]
    assert shares == [test["y"].between(*model.predict_interval(test, level)).mean() for level in levels]
    assert blocks["Residuals"].residuals


def test_a_wild_models_error_does_not_round_the_others_away(kernwerk, table, blocks):
    table[1].assign(a=table[1]["a"] * 50, y=table[1]["y"] + 147 * table[1]["a"]).to_csv(
        "shifted.csv", index=False
    )
    metrics = kernwerk(FILES, LINEAR, "solver.alpha=30 data.target=y data.drop=kind").metrics
    assert metrics["target/mse_se"] > 10 * metrics["train/mse"]
    assert str(blocks["Results"].rows[0][2]) == f"{metrics['train/mse']:#.2g}"


def test_standard_errors_are_the_spread_over_new_samples_of_dependent_rows():
    shape, subjects, found = Shape((1,), ("y",)), torch.arange(300) // 10, []
    for _ in range(300):
        truth = torch.randn(300, 1).double()
        targets = truth + torch.randn(30, 1)[subjects] + 0.3 * torch.randn(300, 1)
        found.append(measure(Evaluated(targets, truth, subjects), Evaluated(0 * truth, truth), shape, {}))
    spread = pd.DataFrame(each.values for each in found).std()
    stated = pd.DataFrame(each.errors for each in found).pow(2).mean() ** 0.5
    assert len(spread) == 5
    np.testing.assert_allclose(stated[spread.index], spread, rtol=0.15)


def test_several_outputs_get_a_row_each_and_no_mean_of_different_units(kernwerk, table, blocks):
    for name, frame in zip(("train", "shifted"), table, strict=True):
        frame["grams"] = (1000 * frame["y"]).mask(frame.index % 4 == 0)
        frame[:60].to_csv(f"{name}.csv", index=False)
    words = "data.target=[y,grams] data.drop=kind model=matrix_kernel solver=block_descent solver.lam=0.01"
    metrics = kernwerk(FILES, words).metrics
    printed = pd.DataFrame(blocks["Results"].rows, columns=blocks["Results"].columns).set_index("output")
    assert printed.index.tolist() == ["y", "grams", "all"]
    for output, unit in ("y", 1), ("grams", 1e6):
        assert printed["mse"][output] == metrics[f"target/mse/{output}"]
        assert printed["ridge mse"][output] == metrics[f"target/baseline_mse/{output}"]
        assert printed["ridge mse"][output] == pytest.approx(0.09 * unit, rel=0.4)  # The noise.
        assert metrics[f"target/mse_se/{output}"] > 0
    assert printed.loc["all"].dropna().index.tolist() == ["split", "relative rmse", "±"]
    assert blocks["Source against target"].axis_label == "relative rmse"


def test_a_classifier_has_a_majority_baseline_and_a_reliability_plot(kernwerk, table, blocks):
    train, test = table
    finished = kernwerk(FILES, LINEAR, "data.target=kind data.features=[y] solver.validation_fraction=0.2")
    metrics, model = finished.metrics, load(finished.folder)
    is_right, confidence = model.predict(test) == test["kind"], model.probabilities(test).max(1)
    assert metrics["target/accuracy_se"] == pytest.approx(sem(is_right))
    assert metrics["target/baseline_accuracy"] == (test["kind"] == train["kind"].mode()[0]).mean()
    bins = confidence.argsort().reshape(10, 10)
    expected = confidence[bins].mean(1), is_right.to_numpy()[bins].mean(1)
    np.testing.assert_allclose(blocks["Calibration of the probabilities"].curves["target rows"], expected)
