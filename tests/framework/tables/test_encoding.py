import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from kernwerk import Encoding, KernwerkWarning
from kernwerk._tables.encoding import encoding_from_dict, encoding_to_dict
from kernwerk_plugins.datasets import Table

CELLS = st.tuples(st.none() | st.floats(-1e6, 1e6), st.sampled_from(["a", "A", "b c", "01", "1", "="]))


@given(st.lists(CELLS, max_size=30))
def test_it_agrees_with_scikit_learn_also_after_storing(cells):
    frame = pd.DataFrame([(1.5, "a"), *cells], columns=["number", "text"])
    numbers = SimpleImputer(strategy="median", add_indicator=True).fit_transform(frame[["number"]])
    expected = np.c_[numbers, OneHotEncoder(sparse_output=False).fit_transform(frame[["text"]])]
    encoding = encoding_from_dict(encoding_to_dict(Encoding.of(frame)))
    np.testing.assert_allclose(encoding.apply(frame[["text", "number"]]), expected)


def test_a_category_is_recognised_in_another_spelling_and_an_unseen_one_is_average():
    encoding = Encoding.of(pd.DataFrame({"site": ["North", "North", "North", "07"]}))
    assert encoding.apply(pd.DataFrame({" SITE": [" north", 7.0]})).tolist() == [[0, 1], [1, 0]]
    with pytest.warns(KernwerkWarning, match="unseen categories, such as 'East', in 2 rows"):
        assert encoding.apply(pd.DataFrame({"site": ["East", None]})).tolist() == [[0.25, 0.75]] * 2


def test_a_date_gives_only_the_cycles_that_training_covered():
    def names(periods, step):
        frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=periods, freq=step)})
        return [name.split()[1] for name in Encoding.of(frame).names[::2]]

    assert (names(48, "h"), names(90, "D"), names(60, "W"), names(9, "YS")) == (
        ["hour"],
        ["weekday"],
        ["season"],
        [],
    )


def test_only_training_rows_shape_the_encoding(table):
    frame = table[0].assign(a=table[0]["a"].mask(table[0].index % 7 == 0), row=range(300))
    frame.to_csv("train.csv", index=False)
    before = Table("train.csv", "y").load(0)
    held_out = frame["row"].isin(before.source.inputs[:, -1].tolist())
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
    assert "'id' has another text in most rows" in finished.err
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
    settings = "data.holdout=0 solver.validation_fraction=0 model.width=8 trainer.max_steps=20"
    metrics = kernwerk(
        "data=table data.path=train.csv data.test_path=shifted.csv data.target=y", settings
    ).metrics
    assert metrics["target/mse"] == metrics["train/mse"]
