"""Intervals of trained models: their calibration rows, the task `predict`, and the report."""

import io
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, root_mean_squared_error
from torch.utils.data import TensorDataset

from kernwerk import Data, KernwerkError, KernwerkWarning, LazySplit, Shape, Solver, Split, Step, fit, load
from kernwerk.report import Rounded
from kernwerk_plugins.datasets import Table
from kernwerk_plugins.solvers import LeastSquares

STORED = Path(__file__).parents[2] / "stored"
LINE = "data=table data.path=train.csv model=linear solver=least_squares"
SHAPE = Shape((3,), ("y",))


def rows(count):
    """The noise has a standard deviation of 10."""
    x = torch.randn(count, 3, dtype=torch.float64)
    return Split(50 + 4 * x, 1000 + 20 * x[:, :1] + 10 * torch.randn(count, 1), torch.arange(count) % 3)


def coverage(model, split):
    lower, upper = model.predict_interval(split.inputs)
    assert lower.shape == upper.shape == model.predict(split.inputs).shape
    return np.mean((lower <= split.targets[:, 0].numpy()) & (split.targets[:, 0].numpy() <= upper))


@pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")
@pytest.mark.parametrize(
    ("model", "loss", "solver"),
    [
        ("linear", "mse", "least_squares"),
        ("linear", "mse", "anchor"),
        ("trees", "mse", {"_name_": "boosting", "trees": 10, "lr": 0.8}),
        ("mlp", "hsic", {"_name_": "gradient", "validation_fraction": 0.8}),
        ("matrix_kernel", "mse", {"_name_": "block_descent", "lam": 0.01, "validation_fraction": 0.9}),
    ],
)
def test_every_kind_of_model_covers_new_rows_and_widens_far_away(model, loss, solver):
    predictor = fit(Data(SHAPE, rows(2000)), model, loss, solver, trainer={"max_steps": 20})
    assert coverage(predictor, rows(3000)) == pytest.approx(0.9, abs=0.04)
    near, far = np.diff(predictor.predict_interval([[50, 50, 50], [50, 150, 50]]), axis=0)[0]
    assert far > 3 * near


def test_intervals_ignore_test_rows_follow_the_offset_and_are_saved():
    data, new = Data(SHAPE, rows(60)), rows(5).inputs
    other = replace(rows(500), targets=torch.zeros(500, 1))
    plain, tested = (fit(d, "linear", "mse", "least_squares") for d in (data, replace(data, source=other)))
    before, mean = np.array(plain.predict_interval(new)), plain.predict(new).mean()
    np.testing.assert_array_equal(tested.predict_interval(new), before)
    plain.set_target_mean(mean + 7, new).save("moved")
    np.testing.assert_allclose(load("moved").predict_interval(new), before + 7)


class Given(LeastSquares):
    def __init__(self, found=None, validation_fraction=0.0):
        super().__init__(validation_fraction=validation_fraction)
        self.found = found

    def held_out_residuals(self):
        return self.found


@pytest.mark.parametrize(
    ("residuals", "validation", "from_solver"),
    [(30, 0, True), (30, 20, True), (30, 40, False), (150, 100, False)],
)
def test_the_solvers_residuals_stand_in_for_a_small_validation_set(residuals, validation, from_solver):
    train = rows(200)
    images = [replace(split, inputs=split.inputs[:, None]) for split in (train, rows(max(validation, 1)))]
    data = Data(Shape((1, 3), ("y",)), images[0], validation=images[1] if validation else None)
    predictor = fit(data, "linear", "mse", Given((torch.arange(residuals), torch.full((residuals, 1), -5.0))))
    lower, upper = predictor.predict_interval(torch.tensor([[50.0, 50, 50], [0, 0, 0]]))
    if from_solver:
        expected = 5 * train.targets.std(correction=0).item()
    else:
        sizes = abs(images[1].targets.numpy() - predictor.scores(images[1].inputs))[:, 0]
        expected = np.sort(sizes)[math.ceil(0.9 * (validation + 1)) - 1]
    np.testing.assert_allclose((upper - lower) / 2, [expected] * 2)


def test_training_residuals_warn_and_wrong_ones_are_refused():
    data = Data(SHAPE, rows(900))
    predictor = fit(data, "linear", "mse", Given())
    with pytest.warns(KernwerkWarning, match="calibrated on the training rows"):
        assert coverage(predictor, rows(3000)) == pytest.approx(0.9, abs=0.04)
    for wrong in [(torch.tensor([900]), torch.ones(1, 1)), (torch.arange(3), torch.ones(3))]:
        with pytest.raises(KernwerkError, match=r"Given\.held_out_residuals must return"):
            fit(data, "linear", "mse", Given(wrong))
    with pytest.raises(KernwerkError, match="no calibration for intervals"):
        fit(data, "linear", "mse", Given(wrong), intervals=False).predict_interval([[0, 0, 0]])


def test_a_solver_that_holds_out_nothing_is_fitted_again_by_folds():
    class Interpolating(Solver):
        def epochs(self, steps_per_epoch):
            return 1

        def step(self, batch):
            weights = torch.linalg.pinv(batch.inputs) @ batch.targets
            self.problem.model.module.weight.data = weights.T
            return Step(torch.zeros(()), done=True)

    x = torch.randn(2300, 250)
    split = Split(x, x[:, :1] + torch.randn(2300, 1))
    data = Data(Shape((250,), ("y",)), split[:300], cv="rows")
    predictor = fit(data, torch.nn.Linear(250, 1, bias=False), "mse", Interpolating())
    assert coverage(predictor, split[300:]) > 0.88  # The training residuals would cover a quarter.


@pytest.mark.filterwarnings("ignore:The intervals were calibrated on the training rows")
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_lazy_data_gets_the_intervals_of_data_in_memory(fraction):
    train, new = (TensorDataset(split.inputs, split.targets) for split in (rows(200), rows(9)))
    lazy, loaded = (
        fit(Data(SHAPE, split), "linear", "mse", Given(None, fraction))
        for split in (LazySplit(train), Split(*train.tensors))
    )
    np.testing.assert_allclose(lazy.predict_interval(new), loaded.predict_interval(new.tensors[0]))


def test_predict_writes_bounds_before_predictions_and_counts_the_known_targets(kernwerk, table):
    model = fit(Table("train.csv", ["y", "a"], drop="kind", missing=-200), "linear", "mse", "least_squares")
    model.save("run")
    new = table[1].round({"y": 0}).astype({"y": int})
    new.loc[:9, "y"], new.loc[10:14, "a"] = -200, np.nan
    new.rename(columns={"y": "Y"}).to_csv("new.csv", index=False, sep=";", decimal=",")
    finished = kernwerk("predict run=run data.path=new.csv interval=0.8")
    found = pd.read_csv(finished.folder / "predictions.csv")
    assert [*found.columns[-6:]] == ["lower_y", "upper_y", "lower_a", "upper_a", "predicted_y", "predicted_a"]
    lower, upper = model.predict_interval(new, 0.8)
    np.testing.assert_allclose(found[["lower_y", "lower_a", "upper_y", "upper_a"]], np.c_[lower, upper])
    np.testing.assert_allclose(found.iloc[:, -2:], model.predict(new))
    y = new["y"].between(lower[:, 0], upper[:, 0])[10:].mean()
    a = new["a"].between(lower[:, 1], upper[:, 1]).sum() / 95
    shares = [finished.metrics[f"predict/coverage{key}"] for key in ("/y", "/a", "")]
    assert shares == pytest.approx([y, a, (y + a) / 2])
    assert f"80% intervals cover {(y + a) / 2:.1%}" in finished.out

    new[["b"]].assign(y="to come").to_csv("new.csv", index=False)
    finished = kernwerk("predict run=run data.path=new.csv interval=0.8")
    assert "predict/coverage" not in finished.metrics
    assert "coverage of 'y' is not known" in finished.err


@pytest.mark.parametrize(
    ("run", "level", "message"),
    [
        ("classes", 0.9, "resume=true"),
        ("hsic", 0.9, "resume=true"),
        ("hsic", 90, "interval is 90, but must be less than 1"),
    ],
)
def test_predict_says_why_there_are_no_intervals(kernwerk, run, level, message):
    words = [f"run={STORED}/format_2/{run}", f"data.path={STORED}/format_2/table.csv", f"interval={level}"]
    assert message in kernwerk("predict", words).error


def output_table(page):
    rows = re.findall("<tr>(.*)</tr>", page.partition("Each output")[2].partition("</table>")[0])
    text = "\n".join("|".join(re.findall("<t[hd][^>]*>([^<]*)", row)) for row in rows)
    return pd.read_csv(io.StringIO(text), sep="|", index_col=0)


def test_the_report_has_each_outputs_error_and_coverage(kernwerk):
    random, names = np.random.default_rng(0), [f"y{index}" for index in range(14)]
    x = random.normal(size=(160, 1))
    frame = pd.DataFrame(x + random.normal(size=(160, 14)) * 2.0 ** np.arange(-10, 4), columns=names)
    frame.assign(x=x)[:60].to_csv("train.csv", index=False)
    test = frame.assign(x=x, y3=0.1, y4=frame["y4"].mask(x[:, 0] > 0))[60:]
    test.to_csv("test.csv", index=False)
    finished = kernwerk(LINE, f"data.test_path=test.csv data.target=[{','.join(names)}]")
    page, model = (finished.folder / "report.html").read_text("utf-8"), load(finished.folder)
    found = output_table(page)
    assert found.index.tolist() == names
    assert found["target R²"].isna().tolist() == [name == "y3" for name in names]
    for index in (0, 4, 11):
        known, row = test.dropna(subset=names[index]), found.iloc[index]
        truth, predicted = known[names[index]], model.predict(known)[:, index]
        lower, upper = (bound[:, index] for bound in model.predict_interval(known))
        assert row["target RMSE"] == float(
            str(Rounded(root_mean_squared_error(truth, predicted), row["target ±"]))
        )
        assert row["target R²"] == pytest.approx(r2_score(truth, predicted), abs=1e-3)
        assert row["target coverage"] == pytest.approx(truth.between(lower, upper).mean(), abs=1e-3)
    panels = re.findall(r">(y\d+)</text>", page.partition("<h2>Residuals")[0])
    assert (len(panels), panels[0], panels[-1]) == (12, "y0", "y3")


def test_a_doubtful_calibration_is_noted_in_the_report_and_resuming_adds_a_missing_one(kernwerk, table):
    table[0][:8].to_csv("train.csv", index=False)
    words = LINE, "data.target=y data.drop=kind data.test_path=shifted.csv"
    finished = kernwerk(*words, out="old")
    assert "intervals need 9 held-out rows" in (finished.folder / "report.html").read_text("utf-8")
    assert "intervals" not in finished.err

    before = load("old").predict_interval(table[1], 0.8)
    content = torch.load("old/model.ckpt")
    del content["intervals"]
    torch.save(content, "old/model.ckpt")
    assert kernwerk(*words, "resume=true", out="old").code == 0
    np.testing.assert_array_equal(load("old").predict_interval(table[1], 0.8), before)
