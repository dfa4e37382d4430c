"""Transformable kernels: K(x, z)ᵢⱼ = Lᵢⱼ·k(Tᵢx, Tⱼz)."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

from kernwerk import KernwerkError, load
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor

pytestmark = pytest.mark.usefixtures("undrawn")

DELAYS = np.array([0, 0.37, 0.81, 1.3])
GRID = np.linspace(0, 6, 200)[:, None]
RUN = "data=table data.path=t.csv data.target=[A,B,C,D] data.holdout=0 model=matrix_kernel"
DESCENT = f"{RUN} solver=block_descent trainer.precision=64"


def delay(x, by):
    return x - by


KNOWN = [partial(delay, by=by) for by in DELAYS]


def curve(t):
    return np.sin(3 * t) + 0.6 * np.sin(7 * t + 1)


def delayed(seed, rows=35, noise=0.3):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 6, (rows, 1))
    return x, curve(x - DELAYS) + noise * random.normal(size=(rows, 4))


def error(model, truth):
    return np.mean((model.predict(GRID) - truth) ** 2)


def table(x, y):
    frame = pd.DataFrame(np.c_[x, y], columns=[*"tABCD"])
    frame.to_csv("t.csv", index=False)
    return frame


@pytest.mark.parametrize("route", ["exact", "low_rank"])
@pytest.mark.parametrize(("is_learned", "gains"), [(False, [1, -2, 0.5]), (True, [1, -2, 0.5]), (True, 1)])
def test_a_fit_is_the_dense_solve_of_the_block_system(route, is_learned, gains):
    random = np.random.default_rng(0)
    x, z, weights = random.normal(size=(25, 2)), random.normal(size=(9, 2)), random.uniform(0.5, 2, 25)
    transforms = [lambda x: x, lambda x: 0.5 * x[:, ::-1] + 1, lambda x: -np.abs(x)]
    y = np.stack([np.sin(each(x).sum(1)) for each in transforms], 1) * gains
    y += 0.1 * random.normal(size=y.shape)
    y[random.random(y.shape) < 0.2] = np.nan
    given = "learn" if is_learned else np.array([[1, -0.6, 0.3], [-0.6, 2, 0.2], [0.3, 0.2, 0.5]])
    model = MatrixKernelRegressor(
        transforms=transforms, kernels=RBF(1.3), lam=0.01, output_kernel=given, route=route, standardize=False
    ).fit(x, y, sample_weight=weights)

    def blocks(a, b):
        gram = lambda u, v: np.exp(-((u[:, None] - v) ** 2).sum(2) / (2 * 1.3**2))  # noqa: E731
        rows = zip(model.output_kernel_ if is_learned else given, transforms, strict=True)
        return np.block(
            [[e * gram(f(a), g(b)) for e, g in zip(row, transforms, strict=True)] for row, f in rows]
        )

    seen = ~np.isnan(y.T.ravel())
    precisions, targets = np.tile(weights, 3)[seen], y.T.ravel()[seen]
    ridges = 0.01 * len(x) * weights.mean() / precisions
    c = np.linalg.solve(blocks(x, x)[np.ix_(seen, seen)] + np.diag(ridges), targets)
    expected = (blocks(z, x)[:, seen] @ c).reshape(3, -1).T
    np.testing.assert_allclose(model.predict(z), expected, atol=1e-7 if route == "exact" else 1e-3)
    assert model.objective_ == pytest.approx(0.01 * c @ targets, rel=1e-3)
    assert model.lam_ == 0.01
    assert np.allclose(model.output_kernel_, 1) == (gains == 1)


def test_the_identity_changes_nothing():
    x, y = delayed(0)
    settings = {"kernels": RBF(0.3), "lam": [0.1, 0.01], "output_kernel": np.eye(4) + 0.5}
    plain = MatrixKernelRegressor(**settings).fit(x, y)
    same = MatrixKernelRegressor(transforms=[np.copy] * 4, **settings).fit(x, y)
    np.testing.assert_allclose(same.predict(GRID), plain.predict(GRID), atol=1e-7)
    np.testing.assert_allclose(same.path_["lam"], plain.path_["lam"])
    np.testing.assert_allclose(same.path_["mse"], plain.path_["mse"], rtol=0.02)


def test_shifts_are_in_the_inputs_units_whatever_the_outputs_gains_and_gaps():
    x, y = delayed(1, 50, 0.15)
    gains, levels = np.array([1, -20, 0.1, 3]), np.array([0, 100, -5, 2])
    y = y * gains + levels
    y[np.random.default_rng(0).random(y.shape) < 0.15] = np.nan
    frame = pd.DataFrame({"minutes": 1000 + 60 * x[:, 0], "kind": ["a", "b"] * 25})
    model = MatrixKernelRegressor(transforms="shift").fit(frame, y)
    np.testing.assert_allclose(model.shifts_, np.c_[60 * DELAYS, np.zeros(4)], atol=60 * 0.03)
    assert (model.output_correlation_.to_numpy()[0] * np.sign(gains) > 0.95).all()
    predictions = model.predict(pd.DataFrame({"minutes": 1000 + 60 * GRID[:, 0], "kind": "a"}))
    assert np.mean(((predictions - levels) / gains - curve(GRID - DELAYS)) ** 2) < 0.02


def test_a_date_is_shifted_in_days_among_columns_that_do_not_matter():
    x, y = delayed(6, noise=0.15)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(35, 9))).add_prefix("noise ")
    frame["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.round(100 * x[:, 0]), "D")
    shifts = MatrixKernelRegressor(transforms="shift", average=False).fit(frame, y).shifts_
    np.testing.assert_allclose(shifts, np.c_[np.zeros((4, 9)), 100 * DELAYS], atol=5)


@pytest.mark.slow
def test_many_rows_give_finer_shifts_on_two_columns():
    random, shifts = np.random.default_rng(0), np.array([[0, 0], [0.5, -0.7], [-0.9, 0.3]])
    x = random.uniform(-2, 2, (600, 2))
    u, v = (x[:, None] - shifts).T
    y = (np.sin(2 * u) * np.cos(1.5 * v + u**2 / 4)).T + 0.1 * random.normal(size=(600, 3))
    np.testing.assert_allclose(MatrixKernelRegressor(transforms="shift").fit(x, y).shifts_, shifts, atol=0.03)


def test_one_function_is_learned_with_its_uncertainty_and_survives_a_pickle():
    x, y = delayed(2)
    model = pickle.loads(pickle.dumps(clone(MatrixKernelRegressor(transforms=KNOWN)).fit(x, y + 7)))
    truth = curve(GRID - DELAYS) + 7
    assert error(model, truth) < 0.5 * error(MatrixKernelRegressor().fit(x, y + 7), truth)
    assert np.linalg.matrix_rank(model.output_kernel_) == 1
    assert list(model.shares_.index) == ["with transforms", "without transforms"]
    assert not hasattr(model, "shifts_")
    new = truth + 0.3 * np.random.default_rng(9).normal(size=truth.shape)
    lower, upper = model.predict_interval(GRID, 0.8)
    assert 0.7 < np.mean((lower < new) & (new < upper)) < 0.95
    np.testing.assert_allclose(model.predict_quantiles(GRID, [0.1, 0.9]), np.stack([lower, upper], 1))
    assert model.sample(GRID, 3, random_state=0).shape == (200, 3, 4)


def test_functions_get_the_very_numbers_and_may_choose_columns():
    x, seen = np.c_[np.arange(30.0), np.random.default_rng(0).permutation(30) / 10, np.arange(30) % 4], []

    def first(x):
        seen.append(x)
        return np.sqrt(x[:, 0] / 10)

    y = np.sin(4 * np.sqrt(x[:, :2] / [10, 1]))
    model = MatrixKernelRegressor(transforms=[first, lambda x: np.sqrt(x[:, [1]])], lam=1e-4, cv=3).fit(x, y)
    assert all(np.array_equal(np.sort(each, 0), np.sort(x, 0)) for each in seen)
    np.testing.assert_allclose(model.column_importances() > 0, np.eye(3, 2))
    lower, upper = model.predict_interval(x)
    assert np.mean((lower <= y) & (y <= upper)) > 0.8
    with pytest.raises(KernwerkError, match=r"transforms\[0\] gave NaN or infinity for the row"):
        model.predict(-x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transforms": "delay"}, "must be 'shift' or a list of functions"),
        ({"transforms": np.sin}, "must be 'shift' or a list of functions"),
        ({"transforms": [np.sin] * 3}, "3 functions, but there are 4 outputs"),
        ({"transforms": [np.sin] * 3 + [np.sum]}, r"transforms\[3\] gave shape \(\)"),
        ({"transforms": [np.sin] * 3 + [lambda x: x["t"]]}, "failed with IndexError"),
        ({"transforms": [np.sin] * 3 + [lambda x: np.c_[x, x]]}, r"give \[1, 2\] columns"),
        ({"transforms": "shift", "kernels": "precomputed"}, "need the columns"),
        ({"transforms": "shift", "output_coordinates": [0, 1, 2, 3]}, "without output_coordinates"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(KernwerkError, match=message):
        MatrixKernelRegressor(**settings).fit(*delayed(0))


def test_classes_and_functions_of_text_are_refused():
    x, y = delayed(0)
    with pytest.raises(KernwerkError, match="for numeric targets"):
        MatrixKernelClassifier(transforms="shift").fit(x, y[:, 0] > 0)
    with pytest.raises(KernwerkError, match="array of numbers"):
        MatrixKernelRegressor(transforms=KNOWN).fit(pd.DataFrame({"t": x[:, 0], "kind": [*"abcde"] * 7}), y)


@pytest.mark.parametrize("gain", [pytest.param(1, marks=pytest.mark.slow), 5])
def test_a_run_is_stored_resumed_and_exported(gain, kernwerk):
    x, y = delayed(3)
    frame, command = table(x, y * [1, 1, gain, 1]), f"{DESCENT} model.transforms=shift solver.tol=1e-4"
    peer = MatrixKernelRegressor(transforms="shift", tol=1e-4).fit(frame[["t"]], frame[[*"ABCD"]])
    assert kernwerk(command, "trainer.max_epochs=1", out="run").metrics["solver/converged"] == 0
    finished = kernwerk(command, "resume=true", out="run")
    assert finished.metrics["solver/objective"] == pytest.approx(peer.objective_, rel=1e-6)
    assert f"{peer.shifts_[3, 0]:.4g}" in (finished.folder / "report.html").read_text()
    stored = load(finished.folder)
    np.testing.assert_allclose(stored.model.shifts, peer.shifts_, atol=1e-6)
    np.testing.assert_allclose(stored.predict(frame), peer.predict(frame[["t"]]), atol=1e-6)
    np.testing.assert_allclose(stored.predict_interval(frame), peer.predict_interval(frame[["t"]]), atol=1e-3)
    np.testing.assert_allclose(stored.to_module()(torch.tensor(x)), stored.predict(frame), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_the_commands_predict_and_export_take_shifts(form, kernwerk):
    frame = table(*delayed(3))
    run = kernwerk(RUN, "solver=block_descent model.transforms=shift solver.route=low_rank").folder
    assert kernwerk(f"predict run={run} data.path=t.csv quantiles=[0.1,0.9]").code == 0
    assert np.mean((load(run).predict(frame) - curve(frame[["t"]].to_numpy() - DELAYS)) ** 2) < 0.05
    assert kernwerk(f"export run={run} format={form}").metrics["export/difference"] < 1e-5


@pytest.mark.slow
def test_a_run_names_its_functions(kernwerk):
    frame = table(*delayed(4))
    named = ",".join(f"{{_target_:{__name__}.delay,by:{by}}}" for by in DELAYS)
    command = f"{DESCENT} model.transforms=[{named}]"
    kernwerk(command, "trainer.max_epochs=1", out="run")
    run = kernwerk(command, "resume=true", out="run").folder
    peer = MatrixKernelRegressor(transforms=KNOWN).fit(frame[["t"]], frame[[*"ABCD"]])
    np.testing.assert_allclose(load(run, trust=True).predict(frame), peer.predict(frame[["t"]]), atol=1e-6)
    assert "cannot be exported" in kernwerk(f"export run={run} trust=true").err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss=mse", "Use solver=block_descent"),
        ("solver=block_descent model.centroids=true", "Leave centroids"),
    ],
)
def test_a_run_that_cannot_work_is_refused(override, message, kernwerk):
    table(*delayed(0))
    assert message in kernwerk(RUN, "model.transforms=shift", override).err


@pytest.mark.slow
def test_two_ranks_fit_the_same_model(kernwerk, forked):
    frame = table(*delayed(5))
    command = f"{DESCENT} model.transforms=shift trainer.accelerator=cpu"
    one, two = (kernwerk(command, f"trainer.devices={count}") for count in (1, 2))
    np.testing.assert_allclose(load(two.folder).predict(frame), load(one.folder).predict(frame), atol=1e-4)
    assert two.metrics["train/mse"] == pytest.approx(one.metrics["train/mse"], rel=1e-3)


@pytest.mark.slow
def test_delayed_curves_gain_and_unrelated_ones_lose_nothing():
    errors, misses, told = np.zeros((2, 3)), [], 0
    for seed in range(100, 108):
        x, y = delayed(seed)
        rates, phases = np.random.default_rng(seed).uniform(1, 7, (2, 3, 4))
        at_x, at_grid = (0.7 * np.sin(t[:, :, None] * rates + phases).sum(1) for t in (x, GRID))
        cases = (y - curve(x - DELAYS) + at_x, at_grid), (y, curve(GRID - DELAYS))
        for found, (targets, truth) in zip(errors, cases, strict=True):
            models = [
                MatrixKernelRegressor(transforms=each).fit(x, targets) for each in (None, KNOWN, "shift")
            ]
            found += [error(model, truth) for model in models]
        misses.append(np.abs(models[2].shifts_[:, 0] - DELAYS).max())
        one = MatrixKernelRegressor(average=False).fit((x - DELAYS).reshape(-1, 1), y.ravel())
        told += np.mean((one.predict((GRID - DELAYS).reshape(-1, 1)) - curve(GRID - DELAYS).ravel()) ** 2)
    unrelated, (default, known, learned) = errors
    assert unrelated[1:].max() < 1.05 * unrelated[0]
    assert known < 1.05 * told, "as good as a fit that is told that the outputs are one function"
    assert learned < 0.4 * default
    assert np.median(misses) < 0.05
