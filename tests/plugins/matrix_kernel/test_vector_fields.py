import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.optimize import minimize, minimize_scalar
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, PredefinedSplit, TimeSeriesSplit

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.matrix_kernel import (
    CurlFree,
    DivergenceFree,
    MatrixKernelRegressor,
    MatrixValuedKernel,
    VectorFieldRegressor,
)
from reference.fields import (
    dense_ridge,
    eddies,
    helmholtz_gram,
    jacobians,
    observed,
    relative_curl,
    relative_divergence,
    sources,
)

FIXED = {"weights": [0.3, 0.7], "bandwidths": [1.5, 1.0]}
GRAM = partial(helmholtz_gram, **FIXED)
NEW = observed(eddies, 300, seed=9)[0]


def error(found, expected):
    return np.mean((found - expected) ** 2)


def mixed(x):
    return eddies(x) + sources(x) / 2 + [3, -1]


@given(st.integers(2, 5), st.integers(0, 1000))
def test_the_kernels_are_second_differences_of_a_gaussian(d, seed):
    random = np.random.default_rng(seed)
    x, z, coefficients = (random.normal(size=(rows, d)) for rows in (3, 4, 4))

    def gaussian(r):
        return np.exp(-(r**2).sum(1) / 2)

    differences = (x[:, None] - z).reshape(-1, d)
    hessians = jacobians(partial(jacobians, gaussian), differences).reshape(3, 4, d, d)
    laplacians = np.trace(hessians, axis1=2, axis2=3)[..., None, None] * np.eye(d)
    # Far from the origin, where an expansion of the distances would cancel.
    x, z, c = torch.tensor(x + 1e6), torch.tensor(z + 1e6), torch.tensor(coefficients)
    for kernel, expected in ((CurlFree(), -hessians), (DivergenceFree(), hessians - laplacians)):
        np.testing.assert_allclose(kernel.block(x, z), expected, atol=1e-6)
        products = np.einsum("abij,bj->ai", expected, coefficients)
        np.testing.assert_allclose(kernel.product(x, z, c), products, atol=1e-5)


@pytest.mark.parametrize("route", ["exact", "low_rank"])
@pytest.mark.parametrize("d", [2, 3])
def test_each_part_keeps_its_constraint_on_data_that_has_none(route, d):
    x, y = observed(np.sin, 40, noise=0.5, dimensions=d)
    stretch = np.array([1, 0.3, 2][:d])  # Scaling each column apart would break the constraints.
    x, y = 50 + x * stretch, y / stretch
    settings = {"lam": 1e-3, "route": route, "rank": 30, "bandwidths": 1.2}
    both = VectorFieldRegressor(weights=[1, 1], **settings).fit(x, y)
    for kind, kept, broken in (
        ("divergence_free", relative_divergence, relative_curl),
        ("curl_free", relative_curl, relative_divergence),
    ):
        alone = VectorFieldRegressor(kind, **settings).fit(x, y)
        for field in (alone.predict, lambda points, kind=kind: both.predict_parts(points)[kind]):
            found = jacobians(field, x + 0.1)
            assert kept(found) < 1e-6
            assert broken(found) > 0.1


@pytest.mark.parametrize(("rows", "d", "lam"), [(60, 2, 1e-2), (600, 2, 1e-9), (50, 3, 1e-6)])
def test_the_exact_route_equals_a_dense_solve_in_few_steps(rows, d, lam):
    x, y = observed(np.sin, rows, dimensions=d)
    weights = np.random.default_rng(1).uniform(0.1, 5, rows)
    model = VectorFieldRegressor(**FIXED, lam=lam, max_iter=15).fit(x, y, sample_weight=weights)
    expected = dense_ridge(GRAM, x, y, lam * weights.sum(), weights)
    assert (model.route_, model.converged_) == ("exact", True)
    np.testing.assert_allclose(model.predict(0.9 * x), expected(0.9 * x), atol=1e-6)


def test_little_memory_costs_steps_but_not_the_solution():
    x, y = observed(mixed, 200)
    settings = {**FIXED, "lam": 1e-4, "route": "exact", "memory_gb": 0.0012}
    with pytest.warns(KernwerkWarning, match="To fit in memory"):
        model = VectorFieldRegressor(**settings).fit(x, y)
    np.testing.assert_allclose(model.predict(NEW), dense_ridge(GRAM, x, y, 0.02)(NEW), atol=1e-6)
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        assert not VectorFieldRegressor(**settings, rank=20, max_iter=3).fit(x, y).converged_


@pytest.mark.parametrize("cv", [None, "groups", TimeSeriesSplit(3)], ids=str)
def test_the_held_out_error_is_that_of_refitting(cv):
    x, y = observed(mixed, 24)
    weights, groups, lams = np.linspace(0.2, 1.8, 24), np.arange(24) // 6, [1e-2, 1e-4]
    if cv is None:
        folds = [(np.arange(24) != row, [row]) for row in range(24)]
    else:
        folds = list(GroupKFold(4).split(x, y, groups) if cv == "groups" else cv.split(x))
    model = VectorFieldRegressor(**FIXED, lam=lams, cv=None if cv == "groups" else cv)
    model.fit(x, y, groups if cv == "groups" else None, weights)
    expected = []
    for lam in lams:
        squares = [
            ((dense_ridge(GRAM, x[a], y[a], 24 * lam, weights[a])(x[b]) - y[b]) ** 2).mean(1)
            for a, b in folds
        ]
        held_out = np.concatenate([b for _, b in folds])
        expected.append(np.average(np.concatenate(squares), weights=weights[held_out]))
    np.testing.assert_allclose(model.path_["mse"], expected, rtol=1e-3)
    assert model.lam_ == lams[np.argmin(expected)]


def test_a_weight_counts_a_row_so_many_times():
    x, y = observed(mixed, 40)
    counts = np.arange(40) % 3
    y[counts == 0] = 1e6
    weighted = VectorFieldRegressor(**FIXED, lam=1e-3).fit(x, y, sample_weight=counts)
    repeated = VectorFieldRegressor(**FIXED, lam=1e-3).fit(x.repeat(counts, 0), y.repeat(counts, 0))
    np.testing.assert_allclose(weighted.predict(NEW), repeated.predict(NEW), atol=1e-6)


def test_duplicate_rows_do_not_reward_interpolation():
    x, y = observed(eddies, 60, noise=0.3)
    model = VectorFieldRegressor("divergence_free").fit(x.repeat(2, 0), y.repeat(2, 0))
    assert model.path_["mse"].min() > 0.3**2 / 2


def test_it_halves_the_error_of_the_separable_fit():
    x, y = observed(eddies, 80)
    ours, separable = (model.fit(x, y) for model in (VectorFieldRegressor(), MatrixKernelRegressor()))
    assert ours.kind_ == "divergence_free"
    assert not ours.predict_parts(NEW)["curl_free"].any()
    assert error(ours.predict(NEW), eddies(NEW)) < error(separable.predict(NEW), eddies(NEW)) / 2


@pytest.mark.parametrize(("share", "kind"), [(1, "curl_free"), (0.3, "helmholtz")])
def test_the_mix_is_recovered(share, kind):
    # Parts that fade before the edge of the data, since within a region only those are identified.
    def bump(x, centre):
        return (x - centre) * np.exp(-((x - centre) ** 2).sum(1, keepdims=True) / 1.5)

    def parts(x):
        curl_free, rotated = 2 * share * bump(x, [0.5, 0]), 2 * (1 - share) * bump(x, [-0.5, 0.3])
        return {"curl_free": curl_free, "divergence_free": rotated[:, ::-1] * [1, -1], "constant": [3, -1]}

    model = VectorFieldRegressor().fit(*observed(lambda x: sum(parts(x).values()), 120, noise=0.02))
    found = model.predict_parts(NEW)
    assert model.kind_ == kind
    assert (
        model.kernel_names_[model.kernel_weights_.argmax()] == ("divergence_free", "curl_free")[share > 0.5]
    )
    for name, expected in parts(NEW).items():
        assert error(found[name], expected) < 0.02**2, name
    np.testing.assert_allclose(sum(found.values()), model.predict(NEW))


def test_a_small_field_gets_the_likeliest_weights_and_bandwidths():
    x, y = observed(mixed, 40)
    weights = np.random.default_rng(1).uniform(0.2, 5, 40)
    contrasts = null_space(np.tile(np.eye(2), 40)).T
    values = contrasts @ y.ravel()

    def deviance(logs):
        gram = helmholtz_gram(x, x, weights=np.exp(logs[:2]), bandwidths=np.exp(logs[2:]))
        covariance = contrasts @ (gram + np.diag(1 / weights.repeat(2))) @ contrasts.T
        return 78 * np.log(values @ np.linalg.solve(covariance, values)) + np.linalg.slogdet(covariance)[1]

    model = VectorFieldRegressor("helmholtz").fit(x, y, sample_weight=weights)
    logs, signal = np.log([*model.kernel_weights_, *model.bandwidths_]), np.array([1, 1, 0, 0])
    found = minimize_scalar(lambda size: deviance(logs + size * signal), bounds=(0, 10))
    assert found.fun < minimize(deviance, logs + found.x * signal).fun + 0.3


def test_eddies_far_smaller_than_the_region_are_not_taken_for_noise():
    x, y = observed(lambda x: eddies(5 * x), 200)
    expected = eddies(5 * NEW)
    assert error(VectorFieldRegressor().fit(x, y).predict(NEW), expected) < expected.var() / 4


def test_units_do_not_matter():
    x, y = observed(eddies, 50)
    plain = VectorFieldRegressor("divergence_free").fit(x, y)
    other = VectorFieldRegressor("divergence_free").fit(1e3 * x + 4e6, 1e-4 * y + 7)
    np.testing.assert_allclose(1e4 * (other.predict(1e3 * NEW + 4e6) - 7), plain.predict(NEW), atol=1e-5)


def test_many_rows_take_the_low_rank_route_and_all_count():
    x, y = observed(eddies, 6000, noise=0.5)
    model = VectorFieldRegressor("divergence_free").fit(x, y)
    assert model.route_ == "low_rank"
    # Some 40 effective parameters cost this much of the noise. The subsample alone would have four times it.
    assert error(model.predict(NEW), eddies(NEW)) < 2 * 0.5**2 * 40 / y.size


def test_a_small_fold_survives_the_subsample():
    x, y = observed(eddies, 20_000)
    cv = PredefinedSplit(np.where(np.arange(20_000) == 7, 0, -1))
    model = VectorFieldRegressor("divergence_free", bandwidths=2, lam=1e-3, rank=8, cv=cv).fit(x, y)
    assert model.path_["mse"][0] == pytest.approx(error(model.predict(x[[7]]), y[7]), rel=0.01)


def test_the_low_rank_route_is_near_the_dense_solve():
    x, y = observed(mixed, 200)
    model = VectorFieldRegressor(**FIXED, lam=1e-4, route="low_rank").fit(x, y)
    assert error(model.predict(NEW), dense_ridge(GRAM, x, y, 0.02)(NEW)) < 1e-3**2


def test_intervals_cover_and_widen_away_from_the_data():
    model = VectorFieldRegressor("divergence_free").fit(*observed(eddies, 300))
    x, y = observed(eddies, 2000, seed=1)
    lower, upper = model.predict_interval(x)
    assert 0.87 < np.mean((lower < y) & (y < upper)) < 0.94
    far_lower, far_upper = model.predict_interval([[9, 9]])
    assert (far_upper - far_lower).min() > 3 * np.median(upper - lower)


class Delayed(MatrixValuedKernel):
    """Three outputs that see one function of one column, each with its own delay. It is not separable."""

    def block(self, x, z):
        delays = x.new_tensor([0, 0.5, 1])
        return (-((x - z.T)[:, :, None, None] + delays[:, None] - delays).square() / 2).exp()


@pytest.mark.parametrize("route", ["exact", "low_rank"])
def test_a_kernel_needs_only_a_block(route):
    x = np.random.default_rng(0).uniform(-3, 3, (40, 1))
    y = np.sin(x + np.arange(3))

    def gram(x, z):
        left, right = ((each / 2 + [0, 0.5, 1]).ravel() for each in (x, z))
        return np.exp(-((left[:, None] - right) ** 2) / 2)

    model = VectorFieldRegressor(kernels=Delayed(), bandwidths=2, lam=1e-6, route=route).fit(x, y)
    np.testing.assert_allclose(model.predict(x / 2), dense_ridge(gram, x, y, 40e-6)(x / 2), atol=1e-5)
    learned = VectorFieldRegressor(kernels=Delayed(), route=route).fit(x, y)
    assert (learned.kind_, learned.bandwidths_[0]) == ("Delayed", pytest.approx(2, rel=0.2))


def test_a_subclass_with_another_block_loses_the_fast_product():
    class Doubled(CurlFree):
        def block(self, x, z):
            return 2 * super().block(x, z)

    x = torch.randn(5, 2)
    torch.testing.assert_close(Doubled().product(x, x, x), 2 * CurlFree().product(x, x, x))


def faulty(**methods):
    return {"kernels": type("Faulty", (CurlFree,), methods)()}


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"kind": "div_free"}, {}, "Did you mean"),
        ({"kind": "curl_free", "kernels": "curl_free"}, {}, "Give one"),
        ({"kind": "curl_free", "weights": [1, 1]}, {}, "takes no weights"),
        ({"kernels": "rbf"}, {}, "scalar kernel"),
        ({"kernels": []}, {}, "empty"),
        ({"weights": [1]}, {}, "there are 2 kernels"),
        ({"weights": [0, 0]}, {}, "all 0"),
        ({"bandwidths": 0}, {}, "greater than 0"),
        ({"bandwidths": "auto"}, {}, "a valid number"),
        ({"weights": [1, np.nan]}, {}, "a finite number"),
        ({"lam": -1}, {}, "lam is -1"),
        ({"rank": 0}, {}, "rank is 0"),
        ({"route": "exact", "memory_gb": 1e-6}, {}, "route=low_rank"),
        ({"rank": 40, "memory_gb": 1e-6}, {}, "Lower rank"),
        ({}, {"y": np.zeros((20, 3))}, "has 2 and 3"),
        ({}, {"X": np.zeros((20, 1)), "y": np.zeros(20)}, "at least 2 input columns"),
        ({}, {"y": np.zeros((19, 2))}, "y has 19"),
        ({}, {"y": np.full((20, 2), np.nan)}, "y holds NaN"),
        ({}, {"X": np.full((20, 2), np.inf)}, "X holds NaN or infinity"),
        ({"cv": 2}, {"X": 1e200 * NEW[:20]}, "overflow"),
        ({}, {"X": np.zeros((1, 2)), "y": np.zeros((1, 2))}, "1 sample"),
        ({}, {"sample_weight": -np.ones(20)}, "not be negative"),
        ({}, {"sample_weight": np.ones(3)}, "the 20 rows"),
        ({}, {"cv_groups": np.zeros(20)}, "one group"),
        ({}, {"cv_groups": np.arange(3)}, "there are 20 rows"),
        ({"cv": [([0, 1], [2])]}, {"sample_weight": np.arange(20) != 2}, "No fold"),
        (faulty(block=lambda _, x, z: x @ z.T), {}, "gave a block of shape"),
        (faulty(block=lambda _, x, z: -CurlFree().block(x, z)), {}, "positive semi-definite"),
        (faulty(block=lambda _, x, z: CurlFree().block(x, z).log()), {}, "gave NaN"),
        (faulty(product=DivergenceFree.product), {}, "differs from that of its block"),
    ],
)
def test_refusals(settings, arguments, message):
    x, y = observed(eddies, 20)
    with pytest.raises(KernwerkError, match=message) as caught:
        VectorFieldRegressor(**settings).fit(**{"X": x, "y": y, **arguments})
    assert len(str(caught.value)) < 160


def test_a_constant_flow_is_the_constant_part():
    model = VectorFieldRegressor().fit(NEW[:20], np.tile([2.0, -1.0], (20, 1)))
    np.testing.assert_allclose(model.predict_parts(NEW + 100)["constant"], model.predict(NEW), atol=1e-12)
    np.testing.assert_allclose(model.intercept_, [2, -1])


def test_scikit_learns_conventions():
    x, y = observed(eddies, 40)
    frame, kernel = pd.DataFrame(x, columns=["east", "north"]), DivergenceFree()
    model = VectorFieldRegressor(kernels=[kernel], bandwidths=2)
    with pytest.raises(NotFittedError):
        model.predict(frame)
    before = model.get_params()
    expected = model.fit(frame, y).predict_interval(frame)
    assert (model.get_params(), bool(kernel.fitted)) == (before, False)
    for copy in (clone(model).fit(frame, y), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_interval(frame), expected)
    np.testing.assert_array_equal(model.predict_interval(frame[["north", "east"]]), expected)
    grid = GridSearchCV(VectorFieldRegressor(bandwidths=2), {"kind": ["curl_free", "divergence_free"]}, cv=2)
    assert grid.fit(x, y).best_params_ == {"kind": "divergence_free"}


def test_new_drifters_are_predicted_better_than_by_the_mean(real_data):
    frame = pd.read_csv(real_data("fields/drifters.csv"))
    x, y, new = frame[["x", "y"]], frame[["u", "v"]], frame.track % 2 == 1
    model = VectorFieldRegressor("divergence_free").fit(x[~new], y[~new], frame.track[~new])
    assert error(model.predict(x[new]), y[new].to_numpy()) < 0.8 * error(y[~new].mean(), y[new]).mean()


def drifters(count, seed, steps=10):
    """Shuffled rows of tracks through the eddies. Each drifter also has a slip of its own."""
    random = np.random.default_rng(seed)
    x, slip, rows = random.uniform(-2, 2, (count, 2)), 0.3 * random.normal(size=(count, 2)), []
    for _ in range(steps):
        y = eddies(x) + slip + 0.02 * random.normal(size=x.shape)
        rows.append(np.c_[x, y])
        x = x + 0.05 * y / np.linalg.norm(y, axis=1, keepdims=True)
    return np.hsplit(random.permutation(np.vstack(rows)), 2)


@pytest.mark.slow
def test_shuffled_tracks_get_intervals_that_cover_new_tracks():
    (x, y), (new, expected) = drifters(30, 0), drifters(300, 1, steps=1)
    with pytest.warns(KernwerkWarning, match="held out"):
        model = VectorFieldRegressor().fit(x, y)
    control = VectorFieldRegressor(cv=5).fit(x, y)
    found, shuffled = (
        np.mean((lower <= expected) & (expected <= upper))
        for lower, upper in (each.predict_interval(new) for each in (model, control))
    )
    assert found > 0.8 > 0.6 > shuffled


@pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("layout", ["grid", "clumps"])
def test_points_that_are_no_tracks_are_left_out_one_by_one(layout):
    random = np.random.default_rng(0)
    x = random.permutation(np.mgrid[-2:2:30j, -2:2:4j].reshape(2, -1).T)
    if layout == "clumps":
        x = random.uniform(-2, 2, (4, 2)).repeat(30, 0)[random.permutation(120)] + 0.2 * random.normal(
            size=x.shape
        )
    VectorFieldRegressor(**FIXED).fit(x, 0.2 * eddies(x) + [1, 0] + 0.1 * random.normal(size=x.shape))


def test_shuffled_tracks_are_recognised():
    with pytest.warns(KernwerkWarning, match="patches of space"):
        VectorFieldRegressor(**FIXED).fit(*drifters(15, 0))
