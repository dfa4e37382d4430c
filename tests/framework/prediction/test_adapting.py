import json
from copy import copy, deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from kernwerk import Correction, KernwerkError, KernwerkWarning, fit, load
from kernwerk_plugins.datasets import Table


def site(rows, seed, change=lambda frame: 0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    return frame.assign(y=100 + 10 * frame["a"] + change(frame) + random.normal(size=rows))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    file = tmp_path_factory.mktemp("site") / "t.csv"
    site(300, 0).to_csv(file, index=False)
    return fit(Table(str(file), "y", holdout=0, missing=-200), "linear", "mse", "least_squares")


@pytest.fixture
def model(trained):
    return deepcopy(trained)


def error(model, frame):
    return np.mean((model.predict(frame) - frame["y"]) ** 2)


def dense_posterior(f, y, x, at):
    """The same average of Gaussian processes, from whole covariance matrices, at one of the rows."""
    x = np.arcsinh(x) - np.arcsinh(x).mean(0)
    x = x / np.sqrt((x**2).sum(1).mean())
    kernel = (x @ x.T + np.exp(-cdist(x, x, "sqeuclidean") / 2)) / 2
    centring = np.eye(len(x)) - 1 / len(x)
    parts = np.ones((len(x), len(x))), np.outer(f - f.mean(), f - f.mean())
    parts += (centring @ kernel @ centring,)
    grids = (0, 0.1, 0.3, 1, 3, 10, 100, 1e4), (0, 0.1, 1, 10), (0, 0.3, 3, 30)  # Each part's variances.
    known, logs, means = ~np.isnan(y), [], []
    for places in np.ndindex(*map(len, grids)):
        signal = sum(grid[k] * part for grid, k, part in zip(grids, places, parts, strict=True))
        covariance = signal[np.ix_(known, known)] + np.eye(known.sum())
        dual = np.linalg.solve(covariance, y[known])
        prior = sum(
            np.log(2.0**-k / (1 - 2.0 ** (1 - len(g)))) for g, k in zip(grids, places, strict=True) if k
        )
        logs.append(prior - np.linalg.slogdet(covariance)[1] / 2 - known.sum() / 2 * np.log(dual @ y[known]))
        means.append(signal[at, known] @ dual)
    return np.exp(logs - logsumexp(logs)) @ means


@pytest.mark.parametrize("seed", range(3))
def test_the_correction_and_its_held_out_residuals_are_those_of_dense_gaussian_processes(seed):
    random = np.random.default_rng(seed)
    x, f = random.normal(size=(15, 3)), random.normal(size=15)
    y = 0.5 + 0.4 * f + np.sin(x[:, 0]) + 0.3 * random.normal(size=15)
    y[7] = np.nan
    median = np.nanmedian(y)
    limit = 3 * np.nanquantile(abs(y - median), 0.75) / 1.15
    clipped = y.clip(median - limit, median + limit)
    arguments = torch.tensor(f[:, None]), torch.tensor(y[:, None]), torch.tensor(x)
    correction, held_out = Correction.of(*arguments)
    added = correction(arguments[0], arguments[2])
    for row in (0, 7):
        assert added[row].item() == pytest.approx(dense_posterior(f, clipped, x, row), abs=1e-6)
    without = np.where(np.arange(15) == 3, np.nan, clipped)
    assert held_out[3].item() == pytest.approx(y[3] - dense_posterior(f, without, x, 3), abs=1e-6)


def test_five_rows_correct_an_offset_and_more_correct_a_new_relation(model):
    def change(frame):
        return 8 + 3 * frame["b"]

    new = site(1000, 1, change)
    few, many = (error(copy(model).adapt(site(count, 2, change)), new) for count in (5, 100))
    assert error(model, new) > 70
    assert few < 20
    assert many < 1.4


def test_one_outlier_does_little_harm_and_far_rows_get_no_more_than_near_ones(model):
    labelled, new = site(20, 2, lambda frame: 8), site(500, 1, lambda frame: 8)
    labelled.loc[3, "y"] += 1000
    far = new[:2].assign(a=[50, 500], b=0)
    before = model.predict(far)
    assert error(model.adapt(labelled), new) < 1.5
    assert np.ptp(model.predict(far) - before) < 0.01


def test_a_site_without_a_shift_loses_little(model):
    new = site(2000, 1)
    errors = [error(deepcopy(model).adapt(site(20, seed)), new) for seed in range(2, 42)]
    assert np.mean(errors) < 1.06 * error(model, new)  # The plain mean of 20 residuals alone costs 5%.


@pytest.mark.slow
def test_the_intervals_follow_the_new_noise(model):
    def noisy(frame):
        return 5 + 3 * np.random.default_rng(len(frame) + int(1e3 * abs(frame["a"][0]))).normal(
            size=len(frame)
        )

    new, shares = site(2000, 1, noisy), []
    for predictor in (model, *(deepcopy(model).adapt(site(19, seed, noisy)) for seed in range(2, 42))):
        lower, upper = predictor.predict_interval(new)
        shares.append(np.mean((lower <= new["y"]) & (new["y"] <= upper)))
    assert shares[0] < 0.3
    assert np.mean(shares[1:]) == pytest.approx(0.9, abs=0.025)


def test_too_few_rows_for_a_level_keep_the_earlier_widths(model):
    new = site(9, 1)
    before = np.diff(model.predict_interval(new), axis=0)
    np.testing.assert_allclose(np.diff(model.adapt(site(5, 2)).predict_interval(new), axis=0), before)


def test_it_is_stored_and_exported_and_a_second_call_builds_on_the_first(model):
    new = site(50, 1, lambda frame: 8 + frame["b"])
    once = model.adapt(site(30, 2, lambda frame: 4)).predict(new)
    twice = model.adapt(new[["a", "b"]].to_numpy(), new["y"]).predict(new)
    assert np.mean(once - new["y"]) == pytest.approx(-4, abs=0.7)
    assert np.mean(twice - new["y"]) == pytest.approx(0, abs=0.1)
    model.save("m.ckpt")
    np.testing.assert_allclose(load("m.ckpt").predict(new), twice)
    np.testing.assert_allclose(load("m.ckpt").predict_interval(new), model.predict_interval(new))
    rows = torch.tensor(new[["a", "b"]].to_numpy())
    np.testing.assert_allclose(torch.export.export(model.to_module(), (rows,)).module()(rows)[:, 0], twice)
    np.testing.assert_allclose(model.predict(new[:1]), twice[:1], rtol=1e-6)


def test_a_file_is_read_as_in_training_and_an_empty_target_is_named(model):
    model.save("m.ckpt")
    labelled = site(20, 2, lambda frame: 8).round(3)
    coded = pd.concat([labelled, labelled[:1].assign(y=-200)])
    coded.iloc[:, ::-1].to_csv("new.csv", sep=";", decimal=",", index=False)
    with pytest.warns(KernwerkWarning, match="Left out 1 of 21 rows"):
        model.adapt("new.csv")
    np.testing.assert_allclose(model.predict(labelled), load("m.ckpt").adapt(labelled).predict(labelled))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((site(2, 0),), "needs 3"),
        ((site(9, 0).drop(columns="y"),), "no column 'y'"),
        ((site(9, 0).assign(y=np.nan),), "None of these rows has a target"),
        ((np.zeros((9, 2)),), r"adapt\(rows, targets\)"),
        ((np.zeros((9, 2)), np.zeros(8)), "targets have shape"),
    ],
)
def test_mistakes(arguments, message, model):
    with pytest.raises(KernwerkError, match=message):
        model.adapt(*arguments)


def test_the_command_line_adapts_as_python_does(kernwerk, model):
    model.save("m.ckpt")
    site(30, 2, lambda frame: 8).to_csv("labelled.csv", index=False)
    site(300, 1, lambda frame: 8).to_csv("new.csv", index=False)
    finished = kernwerk("predict run=m.ckpt data.path=new.csv data.labelled=labelled.csv interval=0.9")
    found = pd.read_csv(finished.folder / "predictions.csv")["predicted_y"]
    np.testing.assert_allclose(found, model.adapt("labelled.csv").predict("new.csv"))
    assert finished.metrics["adapt/mse_after"] < 2 < 50 < finished.metrics["adapt/mse_before"]
    assert finished.metrics["predict/coverage"] > 0.75
    assert "There is no file" in kernwerk("predict run=m.ckpt data.path=new.csv data.labelled=no.csv").error


def classes(rows, seed, shift=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    logits = np.c_[2 * x, -2 * x, np.full(rows, shift)] + random.gumbel(size=(rows, 3))
    return pd.DataFrame({"x": x, "kind": np.array(["up", "down", "01"])[logits.argmax(1)]})


def test_a_classifiers_sets_cover_and_adapt_to_new_shares(kernwerk):
    classes(3000, 0).to_csv("t.csv", index=False)
    model = fit(Table("t.csv", "kind"), "linear", "mse", "least_squares")
    model.save("run")

    def covered(frame):
        return model.predict_set(frame)[frame[["kind"]].to_numpy() == model.shape.outputs].mean()

    same, shifted = classes(2000, 1), classes(2000, 3, shift=3)
    assert covered(same) == pytest.approx(0.9, abs=0.025)
    assert covered(shifted) < 0.8
    assert (model.predict(shifted) == shifted["kind"]).mean() < 0.5

    shifted.to_csv("new.csv", index=False)
    classes(100, 2, shift=3).to_csv("labelled.csv", index=False)
    finished = kernwerk("predict run=run data.path=new.csv interval=0.9 data.labelled=labelled.csv")
    table = pd.read_csv(finished.folder / "predictions.csv", dtype=str)
    model.adapt("labelled.csv")
    assert finished.metrics["predict/coverage"] == covered(shifted) > 0.85
    assert (table["kind"] == table["predicted_class"]).mean() > 0.7
    sets = [[*np.array(model.shape.outputs)[own]] for own in model.predict_set(shifted)]
    assert [*map(json.loads, table["prediction_set"])] == sets
    assert all(best in own for best, own in zip(table["predicted_class"], sets, strict=True))
    with pytest.raises(KernwerkError, match="The class 'left' is not in the training file"):
        model.adapt(same.assign(kind="left"))
