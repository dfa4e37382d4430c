import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from kernwerk import Encoding, KernwerkError, KernwerkWarning, fit, id_columns, load
from kernwerk_plugins.datasets import Table
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor

CELLS = st.tuples(st.none() | st.floats(-1e6, 1e6), st.sampled_from(["a", "A", "b c", "01", "1", "="]))


@given(st.lists(CELLS, max_size=30))
def test_it_agrees_with_scikit_learn(cells):
    frame = pd.DataFrame([(1.5, "a"), *cells], columns=["number", "text"])
    numbers = SimpleImputer(strategy="median", add_indicator=True).fit_transform(frame[["number"]])
    expected = np.c_[numbers, OneHotEncoder(sparse_output=False).fit_transform(frame[["text"]])]
    np.testing.assert_allclose(Encoding.of(frame).apply(frame[["text", "number"]]), expected)


def test_a_category_is_recognised_in_another_spelling_and_an_unseen_one_is_average():
    encoding = Encoding.of(pd.DataFrame({"site": ["North", "North", "North", "07"]}))
    assert encoding.apply(pd.DataFrame({" SITE": [" north", 7.0]})).tolist() == [[0, 1], [1, 0]]
    with pytest.warns(KernwerkWarning, match="unseen categories, such as 'East', in 2 rows"):
        assert encoding.apply(pd.DataFrame({"site": ["East", None]})).tolist() == [[0.25, 0.75]] * 2


def test_a_date_gives_only_the_cycles_that_training_covered():
    def names(periods, step):
        frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=periods, freq=step)})
        return [name.split()[1] for name in Encoding.of(frame).names[:-1:2]]

    assert (names(48, "h"), names(90, "D"), names(60, "W"), names(9, "YS")) == (
        ["hour"],
        ["weekday"],
        ["season"],
        [],
    )


def test_only_training_rows_shape_the_encoding(table):
    frame = table[0].assign(a=table[0]["a"].mask(table[0].index % 7 == 0), step=range(300))
    frame.to_csv("train.csv", index=False)
    before = Table("train.csv", "y").load(0)
    held_out = frame["step"].isin(before.source.inputs[:, -1].tolist())
    frame.loc[held_out, ["a", "kind"]] = [1e9, "sideways"]
    frame.to_csv("train.csv", index=False)
    after = Table("train.csv", "y").load(0)
    assert after.encoding == before.encoding
    assert torch.equal(after.train.inputs, before.train.inputs)


def test_rows_without_a_target_are_dropped_and_counted(kernwerk, table):
    frame = table[0].assign(
        y=table[0]["y"].mask(table[0].index >= 260, -200), id=[f"n{i}" for i in range(300)]
    )
    frame.to_csv("train.csv", index=False)
    fit = "data=table data.path=train.csv data.missing=-200 data.holdout=0 model=linear solver=least_squares"
    finished = kernwerk(fit, "data.target=y")
    assert finished.metrics["train/rows"] == 260
    told = "Dropped 40 of 300 rows in which the target"
    assert told in finished.err
    assert told in (finished.folder / "report.html").read_text()
    assert "'id' has a different text in most rows" in finished.err
    several = kernwerk(fit, "data.target=[y,a]")
    assert several.metrics["train/rows"] == 260
    assert "Dropped 40 of 300 training rows" in several.err


@pytest.mark.parametrize(
    ("cells", "task", "outputs"),
    [
        (["01", "02", "10"], "classification", ("01", "02", "10")),
        (["2", "10", ""], "classification", (2, 10)),
        (["True", "false", ""], "auto", (False, True)),
        (["None", "some", "some"], "auto", ("None", "some")),
        (["0", "1", "1"], "auto", ("y",)),
    ],
)
def test_the_task_and_its_labels(cells, task, outputs):
    pd.DataFrame({"x": range(30), "rooms": ["1", "2", "4+"] * 10, "y": cells * 10}).to_csv(
        "t.csv", index=False
    )
    shape = Table("t.csv", "y", task=task).load(0).shape
    assert (shape.outputs, [*map(type, shape.outputs)]) == (outputs, [*map(type, outputs)])
    assert shape.columns[:3] == ("x", "rooms=1", "rooms=2")


def test_truth_values_survive_a_test_file_and_a_constant_input_stays_ignored(kernwerk, table):
    frame = table[0].assign(kind=table[0]["a"] > 0, a=1013.0)
    frame.to_csv("train.csv", index=False)
    frame.assign(a=990.0).to_csv("shifted.csv", index=False)
    settings = "data.holdout=0 solver.validation_fraction=0 model.width=8 trainer.max_steps=2"
    metrics = kernwerk(
        "data=table data.path=train.csv data.test_path=shifted.csv data.target=y", settings
    ).metrics
    assert metrics["target/mse"] == metrics["train/mse"]


def linear_fit(frame, **settings):
    frame.to_csv("t.csv", index=False)
    return fit(Table("t.csv", "y", **settings).load(0), "linear", "mse", "least_squares", intervals=False)


def test_a_stored_encoding_gives_the_same_inputs():
    times = pd.date_range("2031-05-05", periods=40, freq="7h", tz="Asia/Tokyo")
    kinds = ["01", "1", "=", "b c"] * 9 + [*"wxyz"]
    frame = pd.DataFrame({"at": times, "x": [1.5, None, 7, 2] * 10, "kind": kinds, "y": np.arange(40) % 7})
    model = linear_fit(frame, holdout=0, cv="rows", categorical="kind")
    model.save("run")
    stored = load("run").encoding
    assert (stored.columns, stored.names) == (("at", "x", "kind"), model.encoding.names)
    assert torch.equal(stored.apply(frame, warn=False), model.encoding.apply(frame, warn=False))


def test_a_date_gives_a_trend_and_only_a_distant_forecast_is_outside_the_range():
    frame = pd.DataFrame({"when": pd.date_range("1990", periods=60, freq="YS"), "y": 3.0 * np.arange(60)})
    model = linear_fit(frame[:20], holdout=0)
    np.testing.assert_allclose(model.predict(frame), frame["y"], atol=0.1)
    assert model.outside_range(frame.iloc[[0, 20, 56, 58]])["when"].tolist() == [False, False, False, True]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_elapsed_time_keeps_milliseconds_in_float32_and_an_empty_date_is_average(zone):
    frame = pd.DataFrame({"v": 1.0, "at": pd.date_range("2031-05-05", periods=101, freq="ms", tz=zone)})
    encoding = Encoding.of(frame)
    assert encoding.times == (1,)
    np.testing.assert_allclose(encoding.apply(frame).float()[:, 1] * 86_400_000, range(-50, 51), atol=0.01)
    assert encoding.apply(frame.assign(at=pd.NaT), warn=False)[0, 1] == 0


DRAW = np.random.default_rng(5)


@pytest.mark.parametrize(
    ("name", "values", "is_row_number"),
    [
        *((name, np.arange(1, 201), True) for name in ["row", "", "X", "level_0", "Kunde", "v7"]),
        ("ticket", DRAW.permutation(200) + 70_000.0, True),
        ("ticket", DRAW.choice(1000, 200, replace=False), True),
        ("OrderID", DRAW.choice(10**7, 200, replace=False), True),
        ("X", np.sort(DRAW.choice(10**7, 200, replace=False)), True),
        ("index", np.r_[:120, :80], True),
        *((name, np.arange(200), False) for name in ["t", "Year", "day_no", "timeStep", "age (years)", "x"]),
        ("vintage", np.arange(1821, 2021), False),
        ("X", DRAW.choice(10**7, 200, replace=False), False),
        ("income", np.sort(DRAW.choice(10**6, 200, replace=False)), False),
        ("index", DRAW.integers(80, 140, 200), False),
        ("patient_id", np.arange(200) // 4, False),
    ],
)
def test_row_numbers_are_told_from_times_and_measurements(name, values, is_row_number):
    expected = {name: "only numbers the rows"} if is_row_number else {}
    assert id_columns(pd.DataFrame({name: values, "other": 0.5})) == expected
    assert id_columns(pd.DataFrame({name: values})) == {}


def test_no_whole_numbered_measurement_is_taken_for_a_row_number():
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(draw.normal(size=(100, 1000)) * np.geomspace(10, 10_000, 1000)).round()
    assert id_columns(frame.add_prefix("v")) == {}


def test_a_table_sorted_by_its_target_does_not_leak_through_its_row_numbers():
    draw = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"entry": range(1, 81), "a": draw.normal(size=80), "y": np.sort(draw.normal(size=80))}
    )
    X = frame[["entry", "a"]]
    with pytest.warns(KernwerkWarning, match="'entry' only numbers the rows"):
        assert linear_fit(frame).columns == ("a",)
    assert linear_fit(frame, features=["entry", "a"]).columns == ("entry", "a")
    with pytest.warns(KernwerkWarning, match="'entry' only numbers the rows"):
        model = MatrixKernelRegressor(lam=0.01).fit(X, frame["y"])
    assert (model.predict(X) == model.predict(X.assign(entry=0))).all()
    for rows, groups in (X.to_numpy(), None), (X, {"both": ["entry", "a"]}):
        assert (
            MatrixKernelRegressor(lam=0.01, groups=groups).fit(rows, frame["y"]).score(rows, frame["y"]) > 0.9
        )


def test_rare_categories_share_an_input_and_lose_their_labels():
    wards = ["east"] * 40 + ["west"] * 5 + ["attic"] * 4 + ["cellar"] * 2 + ["EAST"]
    frame = pd.DataFrame({"ward": wards, "y": [0.0] * 40 + [1] * 5 + [7] * 6 + [0]})
    model = linear_fit(frame, holdout=0)
    assert model.shape.columns == ("ward=east", "ward=west", "ward is rare")
    with pytest.warns(KernwerkWarning, match="'attic', in 6 rows. They count as one of the rare ones"):
        np.testing.assert_allclose(model.predict(frame), frame["y"], atol=0.05)
    assert linear_fit(frame[:49], holdout=0).shape.columns == ("ward=east", "ward=west")
    assert linear_fit(frame[40:49], holdout=0).shape.columns == ("ward=west", "ward is rare")
    with pytest.raises(KernwerkError, match="fewer than 5 rows each"):
        linear_fit(frame[45:], holdout=0)
