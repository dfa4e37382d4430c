import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.svm import SVC

from kernwerk import Data, KernwerkError, KernwerkWarning, Shape, Split, fit
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor
from reference.matrix_kernel import additive_problem, column_grams

X, Y = additive_problem(2000, 2, columns=3)


@pytest.mark.parametrize("settings", [{}, {"route": "low_rank"}, {"lam": 0.01}], ids=str)
def test_intervals_cover_each_output_and_widen_far_from_the_data(settings):
    y = Y * [1, 100]
    model = pickle.loads(pickle.dumps(MatrixKernelRegressor(**settings).fit(X[:250], y[:250])))
    before = model.predict(X[250:])
    lower, upper = model.predict_interval(X[250:], level=0.8)
    np.testing.assert_allclose(((lower < y[250:]) & (y[250:] < upper)).mean(0), 0.8, atol=0.06)
    np.testing.assert_array_equal(model.predict(X[250:]), before)
    assert ((lower < before) & (before < upper)).all()
    assert (
        np.diff(model.predict_interval(X[:5] + 20, level=0.8), axis=0) > 3 * np.median(upper - lower, 0)
    ).all()


def test_precomputed_kernels_give_intervals_if_rows_were_held_out():
    x, y = additive_problem(40, 1)
    model = MatrixKernelRegressor(kernels="precomputed", cv=2).fit(grams := column_grams(x, x), y[:, 0])
    assert [each.shape for each in model.predict_interval(grams)] == [(40,), (40,)]
    with pytest.raises(KernwerkError, match="lam='auto'"):
        model.set_params(lam=0.1).fit(grams, y).predict_interval(grams)


def test_probabilities_are_nearer_the_true_ones_than_a_calibrated_svms():
    truth = softmax(np.c_[2 * X[:, 0], -2 * X[:, 0], X[:, 1] ** 2], axis=1)
    labels = np.array([*"abc"])[(np.random.default_rng(0).uniform(size=(2000, 1)) > truth.cumsum(1)).sum(1)]
    model = MatrixKernelClassifier().fit(X[:300], labels[:300])
    found = model.predict_proba(X[300:])
    peer = CalibratedClassifierCV(SVC()).fit(X[:300], labels[:300]).predict_proba(X[300:])
    assert np.abs(found - truth[300:]).mean() < np.abs(peer - truth[300:]).mean()
    np.testing.assert_array_equal(model.classes_[found.argmax(1)], model.predict(X[300:]))


def table(rows):
    site = np.array(["north", "south", "east"])[np.arange(rows) % 3]
    frame = pd.DataFrame({"site": site, "size": X[:rows, 0], "idle": X[:rows, 1]})
    y = pd.DataFrame({"cost": 2.0 * (site == "south"), "mass": X[:rows, 0] ** 2})
    return frame.assign(idle=frame["idle"].mask(X[:rows, 2] > 1)), y


def test_a_table_with_text_and_gaps_is_encoded_and_its_results_are_labelled():
    frame, y = table(200)
    model = MatrixKernelRegressor(groups={"place": ["site"], "rest": [1, 2]}).fit(frame[:90], y[:90])
    assert model.score(frame[90:], y[90:]) > 0.95
    assert model.column_importances().idxmax().to_dict() == {"cost": "site", "mass": "size"}
    assert model.column_importances().loc["idle"].max() < 0.01
    assert model.feature_names_in_.tolist() == [*frame]
    with pytest.warns(KernwerkWarning, match="west"):
        model.predict(frame[:2].assign(site="west"))


def test_an_empty_cell_that_training_never_had_gets_the_median_and_a_warning():
    frame = pd.DataFrame(X[:50], columns=[*"abc"])
    model = MatrixKernelRegressor(lam=0.1).fit(frame, Y[:50])
    with pytest.warns(KernwerkWarning, match="'b'"):
        found = model.predict(frame.assign(b=np.nan))
    np.testing.assert_allclose(found, model.predict(frame.assign(b=frame["b"].median())))


def test_dtypes_and_unnamed_columns_change_nothing():
    plain = pd.DataFrame({"a": X[:40, 0], "b": np.arange(40) % 4, "c": 60.0 * np.arange(40)})
    plain.loc[3, "a"] = np.nan
    odd = plain.assign(b=plain["b"].astype(object), c=pd.to_timedelta(plain["c"], "s")).set_axis(
        [2, 0, 5], axis=1
    )
    y = pd.DataFrame(Y[:40], dtype="Float64").mask(X[:40, 1:] > 1)
    first, second = (MatrixKernelRegressor(lam=0.1).fit(x, y).score(x, y) for x in (plain, odd))
    assert first == pytest.approx(second)


def test_a_classifier_that_cannot_calibrate_offers_no_probabilities():
    model = MatrixKernelClassifier(kernels="precomputed", lam=0.1)
    assert not hasattr(model, "predict_proba")
    assert not hasattr(model.fit((X[:30] @ X[:30].T)[None], X[:30, 0] > 0), "predict_proba")


@pytest.mark.parametrize("lam", ["auto", 0.1])
def test_outputs_of_pure_noise_are_not_the_same_function(lam):
    draw = np.random.default_rng(11)
    x = draw.normal(size=(150, 3))
    y = np.tanh(x[:, :1]) * [2, -1, 0, 0, 0] + draw.normal(size=(150, 5)) * [0.5, 0.7, 1, 1, 1]
    data = Data(Shape((3,), tuple("abcde")), Split(torch.tensor(x), torch.tensor(y)))
    run = fit(data, "matrix_kernel", "mse", {"_name_": "block_descent", "lam": lam}, intervals=False)
    estimator = MatrixKernelRegressor(lam=lam).fit(x, y)
    for found in estimator.output_correlation_.to_numpy(), np.array(run.model.report()[-1].values):
        assert found[0, 1] < -0.9
        np.testing.assert_array_equal(found[2:], np.eye(5)[2:])
