import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import is_classifier
from sklearn.datasets import make_regression
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.kernels import RBF, Laplacian
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor, VectorFieldRegressor
from reference.matrix_kernel import additive_problem, column_grams

X, Y = additive_problem(60, 3, columns=4)
FRAME = pd.DataFrame(X, columns=["a1", "a2", "b", "c[0]"])
QUICK = {"lam": [0.1, 0.01], "cv": 2}


@parametrize_with_checks(
    [
        cls(**QUICK, by="input", bandwidths=[1], tol=0.05)
        for cls in (MatrixKernelRegressor, MatrixKernelClassifier)
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Median bandwidths and calibration count rows."
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_importing_an_estimator_loads_nothing_heavy():
    script = (
        "import sys; from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor;"
        "assert not {'hydra', 'pytorch_lightning', 'wandb'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_defaults_come_near_the_noise_on_a_narrow_table_in_any_units():
    x, y = additive_problem(1200, 5, columns=6)
    x, y = 1e5 + x * np.logspace(-2, 3, 6), 1e3 + y
    model = MatrixKernelRegressor().fit(x[:200], y[:200])
    assert np.mean((model.predict(x[200:]) - y[200:]) ** 2) < 0.62  # The noise is 0.49, the variance 1.1.
    largest = model.kernel_names_[np.argsort(-model.kernel_weights_)[:3]]
    assert {name.split(":")[0] for name in largest} <= {"x0", "x1", "x2"}


def test_the_defaults_match_ridge_on_a_wide_table_where_every_column_counts():
    x, y = make_regression(
        400, 70, n_informative=70, n_targets=2, effective_rank=8, noise=0.3, random_state=0
    )
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-4, 4, 17)))
    ours, peer = (m.fit(x[:60], y[:60]).score(x[60:], y[60:]) for m in (MatrixKernelRegressor(), ridge))
    assert ours > peer - 0.02


@pytest.mark.parametrize("cv", [TimeSeriesSplit(3), GroupKFold(3)])
def test_the_path_holds_the_errors_of_any_splitter(cv):
    groups = np.arange(60) % 6 if isinstance(cv, GroupKFold) else None
    splits = list(cv.split(X, groups=groups))
    settings = {"kernels": RBF(2.0), "output_kernel": "identity", "standardize": False}
    model = MatrixKernelRegressor(lam=[0.001, 0.1], cv=cv, **settings).fit(X, Y, cv_groups=groups)
    for lam, error in zip(model.path_["lam"], model.path_["mse"], strict=True):
        peer = KernelRidge(kernel="rbf", gamma=1 / 8)
        scores = [
            cross_val_score(
                peer.set_params(alpha=lam * len(a)), X, Y, cv=[(a, b)], scoring="neg_mean_squared_error"
            )
            for a, b in splits
        ]
        assert error == pytest.approx(-np.mean(scores), rel=1e-6)
    assert model.lam_ == model.path_["lam"][model.path_["mse"].argmin()]


@pytest.mark.parametrize(
    ("dtype", "gaps", "standardize"),
    [("float32", False, True), ("float32", True, False), ("float64", False, False), ("float64", True, True)],
)
def test_the_low_rank_route_agrees_with_the_exact_one(dtype, gaps, standardize):
    x, y = additive_problem(200, 3, columns=4)
    y[:40, 0] = np.nan if gaps else y[:40, 0]
    settings = {
        "kernels": "rbf",
        "by": "column",
        "lam": [0.1, 0.01],
        "standardize": standardize,
        "dtype": dtype,
    }
    exact, low = (
        MatrixKernelRegressor(route=r, ridge_step="eigen", **settings).fit(x, y + 2)
        for r in ("exact", "low_rank")
    )
    assert low.route_ == "low_rank"
    assert low.objective_ == pytest.approx(exact.objective_, rel=1e-3)
    np.testing.assert_allclose(low.path_["mse"], exact.path_["mse"], rtol=3e-3)
    np.testing.assert_allclose(low.predict(x), exact.predict(x), atol=0.03)


def test_the_route_follows_the_memory_estimate():
    x, y = additive_problem(700, 2, columns=3)
    settings = {"kernels": "rbf", "lam": 0.01}
    assert MatrixKernelRegressor(**settings).fit(x, y).route_ == "exact"
    assert MatrixKernelRegressor(**settings, memory_gb=0.02).fit(x, y).route_ == "low_rank"
    assert MatrixKernelRegressor(**settings, rank=5).fit(x, y).route_ == "low_rank"
    with pytest.raises(KernwerkError, match=r"needs at least .* GB.*route='low_rank'"):
        MatrixKernelRegressor(route="exact", cv=2, lam=1).fit(*additive_problem(200_000, 1, columns=3))


def test_an_automatic_rank_is_lowered_to_fit_and_a_given_one_is_refused():
    x, y = additive_problem(1000, 1, columns=8)
    settings = {"kernels": "rbf", "by": "input", "bandwidths": [0.5, 1], "lam": 0.01, "tol": 0.01}
    with pytest.warns(UserWarning, match="To fit in memory") as caught:
        lowered = MatrixKernelRegressor(**settings, memory_gb=0.05).fit(x, y)
    rank = int(str(caught[0].message).partition("rank=")[2].split()[0])
    same = MatrixKernelRegressor(**settings, rank=rank).fit(x, y)
    np.testing.assert_allclose(lowered.predict(x), same.predict(x), atol=1e-8)
    with pytest.raises(KernwerkError, match="Use a lower rank"):
        MatrixKernelRegressor(**settings, rank=512, memory_gb=0.05).fit(x, y)


def test_masked_targets_are_filled_from_related_outputs():
    x = additive_problem(300, 1, columns=3)[0]
    truth = np.sin(2 * x[:, :1]) + x[:, 1:2] ** 2 + np.zeros(4)
    seen = np.where((np.arange(300) >= 12)[:, None] & (np.arange(4) == 0), np.nan, truth)
    shared, alone = (
        MatrixKernelRegressor(lam=1e-3, output_kernel=o).fit(x, seen) for o in ("learn", "identity")
    )
    errors = [np.mean((model.predict(x)[:, 0] - truth[:, 0]) ** 2) for model in (shared, alone)]
    assert errors[0] < errors[1] / 2


def test_a_dictionary_by_group_and_bandwidth_is_the_precomputed_one():
    groups = {"A": "a*", "rest": [2, "c[0]"]}
    settings = {"lam": 0.05, "standardize": False, "tol": 1e-6}
    model = MatrixKernelRegressor(kernels=Laplacian(2.0), groups=groups, bandwidths=[1, 3], **settings)
    model.fit(FRAME, Y)
    assert list(model.kernel_names_) == [f"{g}: laplacian ×{b}" for g in groups for b in (1, 3)]
    grams = [np.exp(-abs(x[:, None] - x).sum(2) / sigma) for x in (X[:, :2], X[:, 2:]) for sigma in (2, 6)]
    peer = MatrixKernelRegressor(kernels="precomputed", **settings).fit(grams, Y)
    np.testing.assert_allclose(model.predict(FRAME), peer.predict(grams), atol=1e-8)


@pytest.mark.parametrize("route", ["exact", "low_rank"])
def test_a_third_party_kernel_needs_only_forward_and_must_be_a_kernel(route):
    class Cauchy(Kernel):
        def forward(self, x, z):
            return 1 / (1 + torch.cdist(x, z) ** 2)

    class Distance(Kernel):
        def forward(self, x, z):
            return 1 + torch.cdist(x, z)

    settings = {"by": "column", "lam": 0.01, "route": route}
    assert MatrixKernelRegressor(kernels=Cauchy(), **settings).fit(X, Y).score(X, Y) > 0.4
    with pytest.raises(KernwerkError, match="not positive semi-definite"):
        MatrixKernelRegressor(kernels=Distance(), **settings).fit(X, Y)


AWKWARD = {
    "constant column": (np.c_[X, np.full(60, 0.1)], Y),
    "all columns constant": (np.ones((20, 2)), Y[:20]),
    "constant target": (X, np.full((60, 2), 3.0)),
    "duplicate rows": (np.r_[X[:15], X[:15]], np.r_[Y[:15], Y[:15]]),
    "one output": (X, Y[:, 0]),
    "two samples": (X[:2], Y[:2]),
    "three samples": (X[:3], Y[:3]),
    "more outputs than samples": additive_problem(6, 40, columns=3),
    "a target seen once": (X[:20], np.c_[Y[:20], [1.0] + [np.nan] * 19]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings", [{}, {"route": "low_rank"}, {"elastic_net": 0.5, "dtype": "float32"}], ids=str
)
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_fits_at_least_as_well_as_its_mean(case, settings):
    x, y = AWKWARD[case]
    model = MatrixKernelRegressor(cv=2, **settings).fit(x, y)
    predictions = model.predict(x)
    assert predictions.shape == y.shape
    assert np.isfinite(predictions).all()
    assert np.nanmean((predictions - y) ** 2) <= np.nanmean((np.nanmean(y, 0) - y) ** 2) + 1e-6
    if case == "constant column":
        assert not model.kernel_weights_[[name.startswith("x4") for name in model.kernel_names_]].any()


@pytest.mark.parametrize("rows", [30, 400])
def test_bad_precomputed_kernels(rows):
    x, y = additive_problem(rows, 2)
    good = column_grams(x, x)
    hidden = good[1].copy()
    hidden[3, 7] = hidden[7, 3] = 5  # Its diagonal, and nearly all its rows, are those of a kernel.
    for bad, message in [
        (1 - good[1], "kernel 1 is not positive semi-definite"),
        (-good[1], "kernel 1 is not positive semi-definite"),
        (hidden, "kernel 1 is not positive semi-definite"),
        (np.triu(good[1]), "not symmetric"),
        (good[1] * np.nan, "NaN"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            MatrixKernelRegressor(kernels="precomputed").fit([good[0], bad, *good[2:]], y)
    model = MatrixKernelRegressor(kernels="precomputed", lam=0.1).fit(good.astype(np.float32), y)
    with pytest.raises(KernwerkError, match=rf"\(30, rows, {rows}\)"):
        model.predict(good[:, :, :5])
    with pytest.raises(KernwerkError, match=r"\(kernels, rows, rows\)"):
        model.fit(good[0], y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"p": 3}, "p is 3, but must be less than or equal to 2"),
        ({"p": np.nan}, "p is nan"),
        ({"tol": np.inf}, "a finite number"),
        ({"rank": 2.5}, "a valid integer"),
        ({"max_iter": True}, "a valid integer"),
        ({"robust": "no"}, "True or False"),
        ({"output_kernel": "lean"}, "Did you mean 'learn'"),
        ({"cv": object}, "a scikit-learn splitter"),
        ({"cv": GroupKFold(2)}, "groups"),
        ({"lam": 0}, "greater than 0"),
        ({"lam": []}, "at least 1 item"),
        ({"lam": "atuo"}, "Did you mean 'auto'"),
        ({"cv": 1}, "from 2 up"),
        ({"cv": [([0], [99])]}, "row numbers"),
        ({"kernels": "rfb"}, "Did you mean 'rbf'"),
        ({"by": "colum"}, "Did you mean 'column'"),
        ({"by": "group"}, "need groups"),
        ({"groups": {"g": ["a11"]}}, "Did you mean 'a1'"),
        ({"bandwidths": [-1]}, "greater than 0"),
        ({"output_kernel": -np.eye(3)}, "positive semi-definite"),
        ({"output_kernel": np.eye(2)}, "3×3"),
        ({"output_graph": -np.ones((3, 3))}, "negative weight"),
        ({"device": "tpu"}, "cannot be used"),
    ],
    ids=str,
)
def test_bad_settings(settings, message):
    with pytest.raises(KernwerkError, match=message):
        MatrixKernelRegressor(**settings).fit(FRAME, Y)


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, pd.Series])
def test_settings_may_be_of_any_numeric_type(convert):
    plain = MatrixKernelRegressor(lam=[0.5, 0.25], kernels="rbf", bandwidths=[2.0], cv=2, rank=3, robust=True)
    expected = plain.fit(X, Y).predict(X)
    other = {"bandwidths": np.float32(2), "cv": np.int8(2), "rank": np.int64(3), "robust": 1, "average": 0}
    np.testing.assert_array_equal(
        plain.set_params(lam=convert([0.5, 0.25]), **other).fit(X, Y).predict(X), expected
    )


def test_settings_that_are_tensors_count_as_their_numbers():
    numbers = {"p": 1.25, "cv": 2, "tau": 0.5}
    plain = MatrixKernelRegressor(lam=[0.5, 0.25], **numbers).fit(X, Y)
    tensors = {name: torch.tensor(value) for name, value in numbers.items()}
    model = MatrixKernelRegressor(lam=list(torch.tensor([0.5, 0.25])), **tensors).fit(X, Y)
    np.testing.assert_array_equal(model.predict(X), plain.predict(X))
    assert model.p is tensors["p"]


@pytest.mark.parametrize("estimator", [MatrixKernelRegressor, MatrixKernelClassifier, VectorFieldRegressor])
def test_help_describes_every_setting_and_fitted_attribute(estimator):
    model = estimator(lam=0.1).fit(X[:20, :2], X[:20, 0] > 0 if is_classifier(estimator()) else Y[:20, :2])
    described = re.findall(r"^ +(\w+): ", estimator.__doc__, re.MULTILINE)
    assert {name for name in vars(model) if not name.startswith("_")} <= set(described)


def test_copies_of_a_row_do_not_fool_the_choice_of_the_penalty():
    once, thrice = (MatrixKernelRegressor().fit(np.tile(X, (k, 1)), np.tile(Y, (k, 1))) for k in (1, 3))
    assert thrice.lam_ == pytest.approx(once.lam_, rel=0.5)


def test_a_labelled_output_graph_is_read_by_label_and_gaps_are_left_out_of_the_score():
    y = pd.DataFrame(Y, columns=[*"uvw"]).mask(X[:, :3] > 1)
    graph = pd.DataFrame([[0, 5, 0], [5, 0, 0], [0, 0, 0]], [*"wuv"], [*"wuv"])
    model = MatrixKernelRegressor(output_graph=graph, lam=0.1).fit(X, y)
    assert model.output_kernel_[0, 2] > model.output_kernel_[0, 1] == 0
    assert model.score(X, y) == pytest.approx(
        np.mean(1 - ((y - model.predict(X)) ** 2).mean() / y.var(ddof=0))
    )


def test_nan_inputs_are_named():
    with pytest.raises(KernwerkError, match="row 0, column 2"):
        MatrixKernelRegressor().fit(FRAME.assign(b=np.nan).to_numpy(), Y)
    with pytest.raises(KernwerkError, match="masked cell, in row 0, column 1"):
        MatrixKernelRegressor().fit(np.ma.masked_equal(X, X[0, 1]), Y)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("route", ["exact", "low_rank"])
def test_cuda_agrees_with_the_cpu(route):
    x, y = additive_problem(600, 5)
    cpu, gpu = (MatrixKernelRegressor(route=route, device=d, **QUICK).fit(x, y) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.predict(x), cpu.predict(x), atol=0.05)
