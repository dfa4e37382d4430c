"""Every kind of array and frame gives what the plain one gives."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import cross_val_score

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.kernels import Columns, Linear
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor, VectorFieldRegressor

DRAW = np.random.default_rng(5)
X = pd.DataFrame(DRAW.normal(size=(40, 2)), [f"r{i}" for i in range(40)], ["east", "north"])
Y = pd.DataFrame({"u": -X["north"], "v": 2 * X["east"]}) + 0.3 * DRAW.normal(size=(40, 2))
WEIGHTS = pd.Series(DRAW.uniform(0.1, 2, 40), X.index)
GROUPS = pd.Series([*"abbc"] * 10, X.index)
QUICK = {"kernels": "linear", "lam": 0.01, "cv": 2}


def regressor(**settings):
    return MatrixKernelRegressor(**QUICK | settings)


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (lambda: regressor(lam=[0.1, 0.01]), Y),
        (lambda: MatrixKernelClassifier(**QUICK), (Y["u"] > 0.2).map({True: "up", False: "down"})),
        (lambda: VectorFieldRegressor("divergence_free", bandwidths=2.0, lam=0.01), Y),
    ],
    ids=["regressor", "classifier", "field"],
)
def test_rows_are_paired_by_label_and_columns_by_name(make, y):
    arrays = [each.to_numpy() for each in (X, y, GROUPS, WEIGHTS)]
    plain = make().fit(*arrays)
    labelled = make().fit(X, y[::-1], GROUPS.sort_values(), WEIGHTS.sort_values())
    swapped = X[["north", "east"]]
    np.testing.assert_array_equal(labelled.predict(pl.from_pandas(swapped)), plain.predict(arrays[0]))
    np.testing.assert_array_equal(labelled.path_["mse"], plain.path_["mse"])
    flipped = y.iloc[::-1, ::-1] if y.ndim == 2 else y[::-1]
    expected = plain.score(arrays[0], arrays[1], arrays[3])
    assert labelled.score(swapped, flipped, WEIGHTS[::-1]) == pytest.approx(expected)


def test_masked_targets_are_missing_and_masked_labels_are_refused():
    gaps = (X > 1).to_numpy()
    masked = np.ma.array(Y.mask(gaps, -999), mask=gaps)
    expected = regressor().fit(X, Y.mask(gaps)).score(X, Y.mask(gaps))
    assert regressor().fit(X, masked).score(X, masked) == pytest.approx(expected)
    labels = np.ma.array(GROUPS, mask=np.arange(40) == 6)
    with pytest.raises(KernwerkError, match=r"y is .*masked in row 6"):
        MatrixKernelClassifier().fit(X, labels)
    with pytest.raises(KernwerkError, match=r"cv_groups is .*masked in row 6"):
        regressor().fit(X, Y, labels)
    with pytest.raises(KernwerkError, match="masked"):
        VectorFieldRegressor().fit(X, masked)


def test_a_score_does_not_fold_targets_of_another_shape():
    with pytest.raises(KernwerkError, match=r"y has shape \(80, 1\)"):
        regressor().fit(X, Y).score(X, Y.to_numpy().ravel())


def test_a_categorical_of_numbers_is_read_as_one_of_text():
    codes = DRAW.choice([10, 20, 30], 40)
    y, text = Y["u"] + 4 * (codes == 20), X.assign(shop=[f"s{code}" for code in codes])
    model = regressor().fit(X.assign(shop=pd.Categorical(codes)), y)
    np.testing.assert_allclose(model.predict(X.assign(shop=codes)), regressor().fit(text, y).predict(text))


@pytest.mark.parametrize(
    ("name", "cells", "why"),
    [
        ("who", [*X.index], "a different text"),
        ("gone", np.nan, "empty in every"),
        ("Unnamed: 0", 0.5, "no header"),
    ],
)
def test_ids_and_empty_columns_are_left_out(name, cells, why):
    wider = pl.from_pandas(X.assign(**{name: cells}))
    with pytest.warns(KernwerkWarning, match=f"'{name}'.*{why}"):
        model = regressor().fit(wider, Y)
    expected = regressor().fit(X, Y).predict(X)
    for rows in (wider, X, X[["north", "east"]]):
        np.testing.assert_allclose(model.predict(rows), expected)
    with pytest.raises(ValueError, match=r"now missing:\s+- north\s*$"):
        model.predict(X[["east"]])
    with pytest.raises(KernwerkError, match="No column"), pytest.warns(KernwerkWarning):
        regressor().fit(wider[[name]], Y)


@pytest.mark.parametrize("dtype", [object, "date32[pyarrow]", "timestamp[ms][pyarrow]"])
def test_dates_of_any_type_are_dates_and_no_ids(dtype):
    days = pd.Series(pd.date_range("2023-05-01", periods=40), X.index)
    plain, other = X.assign(day=days), X.assign(day=days.dt.date.astype(dtype))
    np.testing.assert_allclose(
        regressor().fit(other, Y).predict(other), regressor().fit(plain, Y).predict(plain)
    )


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y %H:%M"])
def test_dates_as_text_are_read_in_the_same_order_by_fit_and_predict(written):
    days = pd.Series(pd.date_range("2023-05-01", periods=40), X.index)
    plain, text, y = X.assign(day=days), X.assign(day=days.dt.strftime(written)), Y.add(np.arange(40), axis=0)
    model, expected = regressor().fit(text, y), regressor().fit(plain, y).predict(plain)
    for rows in (text, plain, X.assign(day=days.astype(str))):
        np.testing.assert_allclose(model.predict(rows), expected)
    # On its own, the second of May could be the fifth of February.
    np.testing.assert_allclose(model.predict(text[1:2]), expected[1:2])
    with pytest.warns(KernwerkWarning, match="'day'"):
        assert np.isfinite(model.predict(text.assign(day=None))).all()


def test_dates_whose_order_nothing_shows_are_refused():
    with pytest.raises(KernwerkError, match="whether the day or the month"):
        regressor().fit(X.assign(day=["01/02/2024", "04/03/2024", "02/01/2024", "03/04/2024"] * 10), Y)


def test_an_unnamed_column_that_was_left_out_is_not_needed_either():
    wider = pd.DataFrame(np.c_[np.full(40, np.nan), X], columns=[2, 0, 1])
    with pytest.warns(KernwerkWarning, match="empty in every"):
        model = regressor().fit(wider, Y.to_numpy())
    for rows in (wider, wider[[1, 0]], X.to_numpy()):
        np.testing.assert_allclose(model.predict(rows), regressor().fit(X, Y).predict(X))


def test_cross_validation_fails_if_only_the_inputs_were_sorted():
    with pytest.raises(ValueError, match="some index labels of X in another order"):
        cross_val_score(regressor(), X.sort_values("east"), Y, cv=3)


def test_an_empty_column_takes_its_group_along_and_shifts_no_positions():
    wider = X.assign(gone=np.nan)[["gone", *X]]
    with pytest.warns(KernwerkWarning, match="'gone'"):
        model = regressor(groups={"lost": ["gone"], "kept": [2]}).fit(wider, Y)
    np.testing.assert_allclose(model.predict(wider), regressor().fit(X[["north"]], Y).predict(X[["north"]]))
    with pytest.raises(KernwerkError, match="Leave it out"):
        regressor(kernels=Columns(Linear(), [1])).fit(wider, Y)
