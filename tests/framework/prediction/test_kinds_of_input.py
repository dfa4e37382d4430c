"""Every kind of array and frame gives what the plain one gives."""

from copy import deepcopy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from kernwerk import (
    Calibration,
    Correction,
    Data,
    Dependence,
    Encoding,
    IntervalCalibration,
    KernwerkError,
    KernwerkWarning,
    KnownRows,
    Offset,
    Shape,
    Split,
    Trend,
    centroids,
    clip_mistyped,
    fit,
)

DRAW = np.random.default_rng(2)
X = pd.DataFrame(DRAW.normal(size=(60, 2)), [f"r{i}" for i in range(60)], ["heat", "wind"])
Y = pd.DataFrame({"ice": -3 * X["heat"], "waves": 5 + X["wind"]})
SHAPE = Shape((2,), ("ice", "waves"), columns=("heat", "wind"))
NOISE = DRAW.normal(size=(60, 2)) * [0.1, 1]


def linear(data):
    return fit(data, "linear", "mse", "least_squares")


@pytest.fixture(scope="module")
def model():
    return linear(Data(SHAPE, Split(X.to_numpy(), Y.to_numpy())))


@pytest.mark.parametrize("make", [pl.from_pandas, pa.table, lambda frame: pl.from_pandas(frame).lazy()])
def test_columns_of_any_frame_are_matched_by_name(model, make):
    rows = make(X[["wind", "heat"]].assign(note="calm"))
    np.testing.assert_allclose(model.predict(rows), Y, atol=0.01)
    assert not model.outside_range(rows).any(axis=None)
    moved = deepcopy(model).adapt(make((Y + 2).join(X)))
    np.testing.assert_allclose(moved.predict(rows), Y + 2, atol=0.05)


def test_masked_inputs_are_refused_and_masked_targets_are_missing(model):
    gaps = np.arange(120).reshape(60, 2) % 7 == 0
    with pytest.raises(KernwerkError, match="masked"):
        model.predict(np.ma.array(X, mask=gaps))
    targets = np.ma.array(np.where(gaps, 1e4, Y + 2), mask=gaps)
    np.testing.assert_allclose(deepcopy(model).adapt(X, targets).predict(X), Y + 2, atol=0.05)


def test_targets_and_held_out_predictions_are_paired_by_their_labels(model):
    def flipped(frame):
        return frame.iloc[::-1, ::-1]

    np.testing.assert_allclose(deepcopy(model).adapt(X, flipped(Y + 2)).predict(X), Y + 2, atol=0.05)
    groups = pd.Series(np.arange(60) // 7, X.index, "category")
    plain = deepcopy(model).calibrate(X, Y.to_numpy(), (Y + NOISE).to_numpy(), np.arange(60) // 7)
    labelled = deepcopy(model).calibrate(X, flipped(Y), flipped(Y + NOISE), groups[::-1])
    np.testing.assert_array_equal(labelled.predict_interval(X), plain.predict_interval(X))


@pytest.mark.filterwarnings("ignore:The probabilities were calibrated")
def test_known_means_and_shares_are_read_by_their_labels(model):
    moved = deepcopy(model).set_target_mean(pd.Series({"waves": 7, "ice": 1}), X)
    np.testing.assert_allclose(moved.predict(X).mean(0), [1, 7])
    classes = Split(X.to_numpy(), pd.Series(np.arange(60) % 3, dtype="int32"))
    classifier = linear(Data(Shape((2,), (*"abc",), True), classes))
    classifier.set_target_mean(pd.Series([*"bbbccaccbb"]).value_counts(normalize=True), X)
    np.testing.assert_allclose(classifier.probabilities(X).mean(0), [0.1, 0.5, 0.4], atol=1e-4)


def test_a_split_takes_views_masks_series_and_tensors_with_gradients():
    ice = np.ma.masked_greater(Y["ice"].mask(X["wind"] > 1, 999).to_numpy(), 900)
    with pytest.warns(match=f"Dropped {ice.mask.sum()} of 60"):
        found = linear(Data(Shape((2,), ("ice",)), Split(X.to_numpy()[::-1], ice[::-1])))
    np.testing.assert_allclose(found.predict(X), Y["ice"], atol=0.01)
    x = torch.tensor(X.to_numpy(), requires_grad=True)
    found = linear(Data(Shape((2,), ("ice",)), Split(x, -3 * x[:, :1]))).adapt(x, 1 - 3 * x[:, 0])
    np.testing.assert_allclose(found.predict(x), Y["ice"] + 1, atol=0.05)
    assert Split(X[["heat"]], X["heat"][::-1]).targets[:, 0].tolist() == X["heat"].tolist()


def test_what_keeps_no_names_refuses_named_columns():
    with pytest.raises(KernwerkError, match=r"inputs is a frame.*to_numpy"):
        Split(X, Y["ice"])
    with pytest.raises(KernwerkError, match="residuals is a frame"):
        IntervalCalibration.of(Y)
    with pytest.raises(KernwerkError, match="groups must be whole numbers"):
        Split(NOISE, NOISE, np.ma.masked_equal(np.arange(60), 3))
    with pytest.raises(KernwerkError, match="The data is a DataFrame"):
        linear(pl.from_pandas(X))


def test_a_calibration_does_not_see_masked_residuals_and_an_offset_pairs_by_label():
    residuals = np.ma.masked_equal(np.r_[1:20, 999][:, None], 999)[::-1]
    assert [*map(float, IntervalCalibration.of(residuals).bounds([[100.0]], None))] == [82, 118]
    assert Offset().fit(X["heat"], X["heat"][::-1] + 4).value.item() == pytest.approx(4)


def test_an_encoding_reads_polars_as_it_reads_pandas():
    frame = pd.DataFrame({"day": pd.date_range("2023", periods=9), "town": [*"abc"] * 3, "n": range(9)})
    other = pl.from_pandas(frame).with_columns(pl.col("day").dt.date())
    assert torch.equal(Encoding.of(other).apply(other[:, ::-1]), Encoding.of(frame).apply(frame))
    with pytest.raises(KernwerkError, match="Give a DataFrame"):
        Encoding.of(NOISE)


KINDS_OF_FRAME = [lambda frame: frame, pl.from_pandas, lambda frame: frame.to_numpy()[::-1].copy()[::-1]]


@pytest.mark.parametrize("make", KINDS_OF_FRAME, ids=["pandas", "polars", "view"])
def test_centroids_and_mistyped_targets_are_found_in_any_frame(make):
    x, typed = torch.tensor(X.to_numpy()), Y + 50 + NOISE
    assert torch.equal(centroids(make(X), 6), centroids(x, 6))
    typed.iloc[7, 1] *= 100
    with pytest.warns(KernwerkWarning, match="typing mistake"):
        expected = clip_mistyped(x, torch.tensor(typed.to_numpy()), [*Y])
    with pytest.warns(KernwerkWarning, match="in 'waves'"):
        assert torch.equal(clip_mistyped(make(X), make(typed), [*Y]), expected)
    assert expected[7, 1] == pytest.approx(typed.iloc[7, 1] / 100, abs=3)


def test_centroids_and_mistyped_targets_pair_by_label_and_keep_the_targets_order():
    groups = pd.Series(np.arange(60) // 20, X.index, "category")
    expected = X.groupby(groups, observed=True).mean()
    np.testing.assert_allclose(centroids(X, 3, groups=groups.sample(frac=1, random_state=0)), expected)
    clean = (Y + 50 + NOISE).iloc[::-1, ::-1]
    typed = clean.copy()
    typed.loc["r7", "ice"] *= 100
    for columns, names in [(["waves", "ice"], ["ice", "waves"]), ("ice", ["ice"])]:
        with pytest.warns(KernwerkWarning, match="typing mistake: .* in 'ice'"):
            np.testing.assert_allclose(clip_mistyped(X, typed[columns], names), clean[columns], atol=0.5)


def test_calibrations_and_corrections_take_arrays_and_series():
    scores, labels = X.to_numpy(), (X["wind"] + NOISE[:, 1] > X["heat"]).astype("int32")
    found = Calibration.of(scores, labels, False).adapted(scores, labels).with_shares(scores, [0.3, 0.7])
    x, y = torch.tensor(scores), torch.tensor(labels.to_numpy()).long()
    expected = Calibration.of(x, y, False).adapted(x, y).with_shares(x, x.new_tensor([0.3, 0.7]))
    assert torch.equal(
        Calibration(found.slopes.numpy(), found.shift.numpy()).logits(scores), expected.logits(x)
    )
    correction, _ = Correction.of(scores, NOISE + 2, scores)
    assert torch.equal(correction(scores, scores), correction(x, x))
    assert Offset().match_mean([0, 1], 1)(np.array([2])).item() == 2.5


def test_trends_and_known_rows_take_arrays_and_series():
    days = np.arange(60)[:, None]
    trend = Trend.of(days, 0.5 * days + NOISE[:, :1], [0], remove=True)
    assert trend(lambda rows: 0 * rows, [[59], [159]]).diff(dim=0).item() == pytest.approx(50, abs=0.5)
    assert trend.inside([[0], [1]]).diff(dim=0).item() == pytest.approx(0.5, abs=0.005)
    subjects = Dependence("groups", pd.Series(np.arange(60) // 5, dtype="category"))
    assert subjects.optimism(NOISE).shape == (2,)
    recogniser = KnownRows.of(NOISE[:12].repeat(5, 0), subjects)
    assert recogniser(NOISE[10:14]).tolist() == [2, 2, 0, 0]


def test_missing_cells_and_wrong_shapes_are_refused_by_name():
    masked = np.ma.masked_greater(NOISE, 1)
    for call, message in [
        (lambda: centroids(masked, 3), "points holds NaN"),
        (lambda: centroids(X["heat"], 3), r"points has shape \(60,\)"),
        (lambda: centroids(X, 0), "most is 0"),
        (lambda: centroids(X, 3, groups=NOISE[:, 0]), "groups must be whole numbers"),
        (lambda: clip_mistyped(masked, Y, [*Y]), "inputs holds NaN"),
        (lambda: clip_mistyped(X.assign(note="calm"), Y, [*Y]), "inputs must be real numbers"),
        (lambda: clip_mistyped(NOISE[:50], Y, [*Y]), r"must have \(60, k\)"),
        (lambda: clip_mistyped(X, Y, ["ice"]), r"must have \(n, 1\)"),
        (lambda: Calibration.of(NOISE, np.arange(60), False), "a class from 0 to 1"),
        (lambda: Calibration([1.0, 0], [0.0, 0]).logits(X), "scores is a frame"),
        (lambda: Calibration([1.0, 0], [0.0, 0]).with_shares(NOISE, [1]), "each of the 2 classes"),
        (lambda: Trend.of(masked, NOISE, [0]), "inputs holds NaN"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            call()
