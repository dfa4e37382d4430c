"""What makes a fit quick must not change it; and on a GPU, inner loops must not make the host wait."""

import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import scale
from torch.overrides import TorchFunctionMode

from kernwerk import KernwerkError, group_columns
from kernwerk_plugins.linalg import conjugate_gradients
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from reference.matrix_kernel import additive_problem, column_grams

X, Y = additive_problem(250, 4, columns=4)
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "equal"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}
CHECKED_ON_THE_HOST = {"linalg_eigh", "linalg_eigvalsh", "linalg_cholesky", "linalg_inv", "linalg_svd"}


class Waits(TorchFunctionMode):
    """Counts the calls after which a host would wait for its GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            self.count += any(torch.is_tensor(i) and (i.dtype == torch.bool or i.ndim == 0) for i in indices)
        self.count += name in READS | SIZED_BY_VALUES | CHECKED_ON_THE_HOST
        return func(*args, **kwargs or {})


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


def waits(work):
    with Waits() as counted:
        result = work()
    return counted.count, result


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    return switch


def gradient_steps(steps):
    scales = torch.logspace(0, 3, 200).double()[:, None]
    right = torch.tensor(np.random.default_rng(0).normal(size=(200, 2)))
    found, _ = conjugate_gradients(
        lambda v: scales * v, right, 0 * right, lambda _, r: bool(r.norm() == 0), steps
    )
    return found.numpy()


def output_step(outputs, gaps=False, **settings):
    """L after one outer iteration."""
    x, y = additive_problem(120, outputs, columns=3)
    y[:40, 0] = np.nan if gaps else y[:40, 0]
    common = {
        "kernels": "precomputed",
        "standardize": False,
        "lam": 1e-4,
        "ridge_step": "eigen",
        "max_iter": 1,
    }
    model = MatrixKernelRegressor(output_step="hazan", **common | settings)
    return model.fit(column_grams(x, x).mean(0)[None], y * np.logspace(0, -2, outputs)).output_kernel_


# Each loop, the same work with a single step, and the most further waits: one in eight steps, and a few more.
LOOPS = {
    "conjugate gradients": (lambda: gradient_steps(64), lambda: gradient_steps(1), 7),
    "Hazan": (lambda: output_step(6, hazan_steps=16), lambda: output_step(6, hazan_steps=1), 2),
    "Hazan with Lanczos": (
        lambda: output_step(100, hazan_steps=7),
        lambda: output_step(100, hazan_steps=1),
        1,
    ),
    "projected steps": (
        lambda: output_step(6, gaps=True, output_kernel="frobenius", rho=1e-3),
        lambda: output_step(6, gaps=True, hazan_steps=1),
        300 // 8 + 7,
    ),
}


@pytest.mark.filterwarnings("ignore:Block descent did not")
@pytest.mark.parametrize("name", LOOPS)
def test_inner_loops_seldom_wait_for_a_gpu_and_give_the_same(name, as_on_a_gpu):
    work, one_step, most = LOOPS[name]
    on_the_cpu, expected = waits(work)
    on_the_cpu -= waits(one_step)[0]
    as_on_a_gpu()
    count, found = waits(work)
    assert count - waits(one_step)[0] <= most < on_the_cpu / 4
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore:Block descent did not")
@pytest.mark.parametrize("output_step", ["closed_form", "hazan"])
def test_an_outer_iteration_waits_a_few_times(output_step, as_on_a_gpu):
    def fit(steps):
        settings = {"lam": 0.01, "tol": 1e-9, "ridge_step": "cg", "output_step": output_step}
        return MatrixKernelRegressor(max_iter=steps, **settings).fit(X[:80], Y[:80])

    expected = fit(8).objective_
    as_on_a_gpu()
    (few, _), (more, model) = waits(lambda: fit(2)), waits(lambda: fit(8))
    assert (more - few) / 6 <= 30
    assert model.objective_ == pytest.approx(expected, rel=0.02)


# Half of these are enough entries for the path to be followed in float32.
GRAMS = column_grams(X[:190], X[:190])
HALVES = [(np.arange(95), np.arange(95, 190)), (np.arange(95, 190), np.arange(95))]


@pytest.mark.parametrize("gaps", [False, True])
def test_the_quick_path_finds_what_thorough_fits_do(gaps):
    y = np.where(gaps & (X[:, :1] * [1, 0, 0, 0] > 1), np.nan, Y)[:190]
    model = MatrixKernelRegressor(kernels="precomputed", standardize=False)
    path = model.set_params(cv=HALVES).fit(GRAMS, y).path_
    near_best, thorough = path["mse"].argmin() + np.arange(-1, 2), []
    for lam in path["lam"][near_best]:
        model.set_params(lam=lam, tol=1e-3)
        errors = [
            model.fit(GRAMS[:, a][:, :, a], y[a]).predict(GRAMS[:, b][:, :, a]) - y[b] for a, b in HALVES
        ]
        thorough.append(np.nanmean(np.square(errors)))
    assert np.argmin(thorough) == 1
    assert path["mse"].min() == pytest.approx(min(thorough), rel=0.02)


@pytest.mark.parametrize(("offset", "size"), [(1e8, 1), (0, 1e25)])
def test_float32_on_the_path_survives_extreme_kernels(offset, size):
    model = MatrixKernelRegressor(kernels="precomputed", standardize=size == 1, cv=HALVES)
    usual = model.set_params(lam=[1, 0.1]).fit(GRAMS, Y[:190]).path_["mse"]
    extreme = model.set_params(lam=[size, size / 10]).fit(offset + size * GRAMS, Y[:190]).path_["mse"]
    np.testing.assert_allclose(extreme, usual, rtol=1e-2)


def test_the_linear_kernel_can_still_win_on_a_long_table():
    x, noise = X[:110, :2], np.random.default_rng(3).normal(size=110)
    model = MatrixKernelRegressor(lam=[0.002, 0.001], cv=2)  # So small that the other kernels overfit.
    assert model.fit(x, x.sum(1) + noise).dictionary_ == "linear"
    assert model.fit(x, 3 * x[:, 0] ** 2 + noise).dictionary_ == "all"


def test_the_moments_of_many_features_are_summed_in_strips_to_the_whole_ones():
    x, y = additive_problem(700, 2, columns=300)
    fixed = {"standardize": False, "output_kernel": "identity", "lam": 0.1, "route": "low_rank", "cv": 2}
    found = MatrixKernelRegressor(kernels="linear", **fixed).fit(x, y).predict(x)
    np.testing.assert_allclose(found, Ridge(70, fit_intercept=False).fit(x, y).predict(x), atol=1e-6)


def test_rough_kernels_get_more_features_where_those_would_make_the_best_fit():
    random = np.random.default_rng(0)
    x, centres = random.normal(size=(900, 6)), random.normal(size=(30, 6))
    y = 2 * np.exp(-cdist(x, centres, "sqeuclidean") / 6) @ random.normal(size=30) + np.sin(4 * x[:, 0])
    y += 0.05 * random.normal(size=900)
    ours, exact, rough = (
        1 - MatrixKernelRegressor(**settings).fit(x[:400], y[:400]).score(x[400:], y[400:])
        for settings in ({}, {"route": "exact"}, {"rank": 64})
    )
    assert ours < 1.05 * exact < 0.9 * rough


@pytest.mark.parametrize(("noise", "given_rank"), [(0, 400), (0.7, 600)])
def test_the_candidates_take_the_features_that_the_noise_calls_for(noise, given_rank):
    x, errors = np.split(np.random.default_rng(0).normal(size=(1800, 4)), [3], 1)
    y = np.sin(2 * x[:, 0] * x[:, 1]) * bool(not noise) + np.tanh(x[:, 2]) + noise * errors[:, 0]
    models = [MatrixKernelRegressor(rank=rank).fit(x[:1300], y[:1300]) for rank in (None, given_rank)]
    ours, given = (1 - model.score(x[1300:], y[1300:]) for model in models)
    assert ours < (1.01 if noise else 0.9) * given
    if noise:
        assert len(pickle.dumps(models[0])) < len(pickle.dumps(models[1])) / 2


def test_a_smooth_target_without_noise_is_fitted_beyond_float32():
    y = np.sin(X[:, 0] + X[:, 1])
    fit = MatrixKernelRegressor(kernels="linear", average=True).fit(X[:, :2], y)
    assert np.abs(fit.predict(X[:, :2]) - y).mean() < 1e-4


def test_leaving_one_out_on_few_features_is_that_of_ridge_regression():
    fixed = {"kernels": "linear", "output_kernel": "identity", "route": "low_rank", "average": True}
    found = MatrixKernelRegressor(lam=[1.0, 0.01], **fixed).fit(X, Y).path_["mse"]
    peer = RidgeCV([4 * 250, 4 * 2.5], store_cv_results=True).fit(scale(X), scale(Y))
    np.testing.assert_allclose(found, peer.cv_results_.mean((0, 1)), rtol=1e-8)


def test_the_levels_of_a_category_are_predicted_alike_in_bulk_and_alone():
    """In bulk, their distances are a matrix product. The new rows lie between the two values, and beyond."""
    random = np.random.default_rng(0)
    x = np.c_[X[:80], np.eye(40)[random.integers(40, size=80)]]
    model = MatrixKernelRegressor().fit(x, np.sign(X[:80, 0]) + x[:, 4:24].sum(1))
    new = x[:40] + random.normal(size=(40, 44)) / 10
    assert model.shares_.iloc[2, 0] > 0.1
    np.testing.assert_allclose(model.predict(new)[:10], model.predict(new[:10]), atol=1e-10)


@pytest.mark.parametrize("rank", [None, 300])
def test_levels_that_are_looked_up_by_code_give_the_fit_of_their_columns(rank):
    """A third value, a rounding away from another, hides that a column is a level."""
    random = np.random.default_rng(0)
    levels = np.eye(20)[random.integers(20, size=(360, 2))].reshape(360, -1)
    x = np.c_[random.normal(size=(360, 2)), levels, np.zeros(360)]
    y = np.sign(x[:, 0]) * levels[:, :10].sum(1) + np.sin(2 * x[:, 1]) + 0.1 * random.normal(size=360)
    hidden = x + 1e-9 * (np.arange(360) == 0)[:, None] * (np.arange(43) < 42)
    settings = {"kernels": "linear", "average": True, "rank": rank, "cv": 2}
    coded, plain = (MatrixKernelRegressor(**settings).fit(each[:320], y[:320]) for each in (x, hidden))
    assert (coded.shares_.iloc[2:, 0] > 0.05).all()
    np.testing.assert_allclose(coded.predict(x[320:]), plain.predict(x[320:]), atol=1e-3)


def test_many_outputs_take_memory_in_proportion():
    x, y = additive_problem(20, 1500, columns=3)
    with LargestTensor() as largest:
        model = MatrixKernelRegressor(memory_gb=0.05, cv=2).fit(x, y)
    assert largest.size < 1500**2 / 2
    assert np.trace(model.output_kernel_) == pytest.approx(1500)


def test_group_members_forgive_letter_case_where_that_is_no_guess():
    names = ["Temp", "v_1", "V_2", "ab", "AB", "0"]
    assert group_columns("g", ["temp", "AB", 0, "v_*"], names) == [0, 4, 1]
    assert group_columns("g", "t*", names) == [0]
    assert group_columns("g", [0, 1], names, numbers_name=True) == [5, 1]
    for member, message in [
        ("Ab", "could be 'ab' or 'AB'"),
        ("tmp", "Did you mean"),
        (6, "no column at that position"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            group_columns("g", member, names)
