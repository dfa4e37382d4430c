import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_predict

from kernwerk import Data, KernwerkError, Problem, Shape, Split, build, fit, load
from kernwerk_plugins.losses import GroupDRO, SquaredError
from kernwerk_plugins.shift import AnchorRegression, Boosting

DOUBLE = {"precision": 64}


def confounded(rows=300):
    random = np.random.default_rng(0)
    groups = random.choice(4, rows, p=[0.1, 0.2, 0.3, 0.4])
    hidden = random.normal(size=rows) + groups
    x = random.normal(size=(rows, 3)) + hidden[:, None] * [1, 0.5, 0] + 5
    return x, x @ [1.0, -2.0, 0.5] + 2 * hidden + np.sin(3 * x[:, 2]), groups


def data_of(x, y, groups=None):
    split = Split(torch.tensor(x), torch.tensor(y.reshape(len(x), -1)), groups)
    return Data(Shape(x.shape[1:], tuple("yz"[: split.targets.shape[1]])), split)


@pytest.mark.parametrize("gamma", [0.01, 1, 4, 100])
def test_anchor_regression_matches_ivmodels(gamma):
    peer = pytest.importorskip("ivmodels.models.anchor_regression")
    x, y, groups = confounded()
    solver = {"_name_": "anchor", "gamma": gamma}
    ours = fit(data_of(x, y, torch.tensor(groups)), "linear", "mse", solver, trainer=DOUBLE)
    theirs = peer.AnchorRegression(gamma=gamma).fit(x, y, Z=np.eye(4)[groups][:, 1:])
    np.testing.assert_allclose(ours.predict(x + 1), theirs.predict(x + 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("solver", "key", "value"),
    [
        (AnchorRegression, "gamma", -1),
        (AnchorRegression, "gamma", np.inf),
        (Boosting, "leaves", 1),
        (Boosting, "lr", np.nan),
    ],
)
def test_bad_settings(solver, key, value):
    with pytest.raises(KernwerkError, match=f"{key} is {value}, but must be"):
        solver(**{key: value})


def test_a_baselines_held_out_residuals_are_those_of_five_folds():
    x, y, groups = confounded(40)
    data, solver = data_of(x, y, torch.tensor(groups)), build("solver", {"_name_": "anchor", "gamma": 1})
    solver.start(Problem(build("model", "linear")(data.shape).double(), SquaredError(), data.train, seed=0))
    rows, residuals = solver.held_out_residuals()
    assert sorted(rows.tolist()) == [*range(40)]
    expected = y[rows] - cross_val_predict(LinearRegression(), x[rows], y[rows], cv=5)
    np.testing.assert_allclose(residuals[:, 0], expected, atol=1e-8)


def test_stored_trees_predict_as_scikit_learn_does():
    x, y, _ = confounded()
    targets = np.c_[y, x[:, 0] ** 2]
    fit(data_of(x, targets), "trees", "mse", "boosting", trainer=DOUBLE).save("trees")
    for ours, values in zip(load("trees").predict(x + 0.01).T, targets.T, strict=True):
        theirs = HistGradientBoostingRegressor().fit(x, values).predict(x + 0.01)
        assert np.median(np.abs(ours - theirs)) < 1e-4 * values.std()


@pytest.mark.parametrize("present", [[0, 1, 2], [0, 2]])
def test_boosted_classes_match_scikit_learn_and_an_absent_one_is_never_chosen(present):
    x, y, _ = confounded()
    labels = np.array(present)[np.argsort(np.argsort(y)) * len(present) // len(y)]
    data = Data(Shape((3,), (0, 1, 2), True), Split(torch.tensor(x), torch.tensor(labels)))
    ours = fit(data, "trees", "cross_entropy", "boosting", trainer=DOUBLE).predict(x + 0.3)
    np.testing.assert_array_equal(ours, HistGradientBoostingClassifier().fit(x, labels).predict(x + 0.3))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.floats(0, 2))
def test_group_dro_follows_the_exponentiated_gradient_rule(groups, step_size):
    groups, loss = torch.tensor(groups), GroupDRO(SquaredError(), step_size).double()
    weights = np.ones(len(groups.unique()))
    for seed in range(3):
        errors = torch.randn(len(groups), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        each = np.array([errors[groups == group].square().mean() for group in groups.unique()])
        weights *= np.exp(step_size * each)
        value = loss(errors, torch.zeros_like(errors), errors, groups)
        assert value.item() == pytest.approx(weights @ each / weights.sum())


def test_group_dro_lowers_the_worst_groups_error():
    x = np.random.default_rng(0).normal(size=(1000, 1))
    small = np.arange(1000) < 150
    y = np.where(small, -1, 1) * x[:, 0]
    data = data_of(x, y, torch.tensor(small).long())
    plain, robust = (
        np.mean((fit(data, "linear", loss).predict(x) - y)[small] ** 2) for loss in ("mse", "group_dro")
    )
    assert robust < 0.55 * plain  # The slopes should be 0.7 and 0, which gives a third.
    with pytest.raises(KernwerkError, match=r"data\.group"):
        fit(data_of(x, y), "linear", "group_dro")
