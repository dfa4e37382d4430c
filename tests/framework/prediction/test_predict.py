import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from kernwerk import Data, KernwerkWarning, Shape, Split, fit, load
from kernwerk_plugins.datasets import Table

LINE = "data=table data.path=train.csv model=linear solver=least_squares"


def stored_line(target, **settings):
    """The folder of a linear model of train.csv."""
    fit(Table("train.csv", target, **settings), "linear", "mse", "least_squares").save("line")
    return "line"


def predictions(finished):
    assert finished.code == 0, finished.err
    return pd.read_csv(finished.folder / "predictions.csv")


def test_columns_go_by_name_and_rows_keep_their_order(kernwerk, table):
    run = stored_line("y", missing=-200)
    new = table[0][::-1][["kind", "b", "a"]].rename(columns={"a": " A"}).reset_index(drop=True)
    expected = load(run).predict(table[0])[::-1]
    assert np.abs(expected - table[0]["y"][::-1]).max() < 1.5
    np.testing.assert_allclose(load(run).predict(table[0][["a", "b", "kind"]].to_numpy())[::-1], expected)

    new.loc[3, " A"], new.loc[4, " A"], new.loc[5, "kind"] = 50, -200, "=other"
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    finished = kernwerk(f"predict run={run} data.path=new.csv")
    found = predictions(finished)
    np.testing.assert_allclose(found["predicted_y"][6:], expected[6:])
    assert found.index[found["outside_training_range"]].tolist() == [3]
    assert (found["kind"][5], found["predicted_y"].notna().sum()) == ("'=other", 300)
    for caution in (
        "1 of 300 rows lie outside",
        "'a' is empty in 1 rows",
        "unseen categories, such as '=other'",
    ):
        assert finished.err.count(caution) == 1


def test_a_classifier_gives_probabilities_and_then_its_label(kernwerk, table):
    run = stored_line("kind")
    found = predictions(kernwerk(f"predict run={run} data.path=shifted.csv"))
    assert found.columns[-3:].tolist() == ["probability_down", "probability_up", "predicted_class"]
    np.testing.assert_allclose(found["probability_down"] + found["probability_up"], 1)
    assert (found["predicted_class"] == np.where(found["probability_up"] > 0.5, "up", "down")).all()
    assert np.mean(found["predicted_class"] == found["kind"]) > 0.9


def test_mistakes(kernwerk, table):
    run = kernwerk(LINE, "data.target=y").folder
    table[1].rename(columns={"kind": "kinds"}).to_csv("new.csv", index=False)
    for overrides, message in [
        ("data.path=new.csv", "needs run="),
        (f"run={run}", "needs data.path"),
        ("run=absent data.path=new.csv", "no checkpoint at absent"),
        (f"run={run} data.path=new.csv", "no column 'kind'. Did you mean 'kinds'"),
    ]:
        assert message in kernwerk("predict", overrides).error
    assert "holds a model" in kernwerk(f"predict run={run} data.path=train.csv overwrite=true", out=run).error


def test_a_run_of_format_1_predicts(kernwerk):
    stored = Path(__file__).parents[2] / "stored/format_1"
    shutil.copy(stored / "table.csv", "table.csv")
    found = predictions(kernwerk(["predict", f"run={stored / 'exact'}", "data.path=table.csv"]))
    expected = np.loadtxt(stored / "exact/scores.txt", ndmin=2)
    np.testing.assert_allclose(found.iloc[:, -expected.shape[1] :], expected, atol=1e-4)


def classes(rows, intercepts, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3))
    truth = softmax(1.5 * x[:, : len(intercepts)] + intercepts, axis=1)
    return torch.tensor(x), torch.tensor((random.random((rows, 1)) > truth.cumsum(1)).sum(1)), truth


@pytest.mark.parametrize(
    ("loss", "intercepts"), [("hsic", [0, 0, 1]), ("mse", [0, -3.5]), ("cross_entropy", [0, 1])]
)
def test_probabilities_are_near_the_true_ones(loss, intercepts):
    (x, y, _), (new, _, truth) = classes(4000, intercepts, 0), classes(2000, intercepts, 1)
    model = fit(Data(Shape((3,), tuple(range(len(intercepts))), True), Split(x, y)), "linear", loss)
    assert np.abs(model.probabilities(new) - truth).mean() < 0.03
    if loss != "cross_entropy":
        assert np.abs(softmax(model.scores(new), axis=1) - truth).mean() > 0.1


def test_without_held_out_rows_probabilities_come_from_folds_or_with_a_warning():
    x, new = torch.randn(2, 200, 3)
    data = Data(Shape((3,), (0, 1), True), Split(x, torch.arange(200) % 2), cv="rows")  # Labels of chance.
    settings = (
        "mlp",
        "cross_entropy",
        {"_name_": "gradient", "validation_fraction": 0, "lr": 0.01, "batch_size": 200},
    )
    folds, training = (fit(data, *settings, trainer={"max_steps": 200}, intervals=i) for i in (True, False))
    with pytest.warns(KernwerkWarning, match="calibrated on the training rows"):
        assert np.abs(training.probabilities(new) - 0.5).mean() > 0.15
    assert np.abs(folds.probabilities(new) - 0.5).mean() < 0.05


@pytest.mark.slow
def test_the_air_quality_file_goes_from_raw_to_predictions(kernwerk, real_data):
    path = f"data.path={real_data('wild/AirQualityUCI.csv')}"
    words = "train data=table data.target=CO(GT) data.missing=-200 model=linear trainer.max_epochs=3"
    trained = kernwerk(words, [path])
    # A series: the stored model has also learned from the latest rows, which gave the `source/` figures.
    assert trained.metrics["train/rows"] + trained.metrics["validation/rows"] == 7674
    assert trained.metrics["source/relative_rmse"] < 0.4
    found = predictions(kernwerk(f"predict run={trained.folder}", [path]))
    assert len(found) == 9357
    assert found["predicted_CO(GT)"][found["CO(GT)"].notna()].mean() == pytest.approx(2.1527, abs=0.02)


def test_a_short_file_is_read_like_the_training_file_and_its_ids_stay_whole(kernwerk):
    days = pd.date_range("2020-01-01", periods=700)
    y = np.sin(2 * np.pi * days.day_of_year / 365.25)
    pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "y": y}).to_csv("train.csv", index=False)
    Path("new.csv").write_text(
        "id,day,y\n01234,04/10/2021,-1\n,05/10/2021,-1\n9007199254740993,06/10/2021,-1\n"
    )
    trained = kernwerk(LINE, "data.target=y data.test_path=new.csv")
    assert trained.metrics["target/mse"] < 0.01
    folder = kernwerk(f"predict run={trained.folder} data.path=new.csv").folder
    found = pd.read_csv(folder / "predictions.csv", dtype={"id": str}, keep_default_na=False)
    assert found["id"].tolist() == ["01234", "", "9007199254740993"]
    np.testing.assert_allclose(found["predicted_y"], -1, atol=0.05)
