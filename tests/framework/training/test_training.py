import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from sklearn.linear_model import LinearRegression

from kernwerk import Data, KernwerkWarning, Shape, Split, build, fit, load
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.losses import SquaredError
from reference.circumstances import interrupted

TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
SHORT = f"{TABLE} model.width=16 trainer.max_epochs=4"
CONFIG = {"_name_": "table", "path": "train.csv", "target": "y", "drop": "kind"}
MLP = {"_name_": "mlp", "width": 16}


def test_the_default_run(kernwerk):
    finished = kernwerk()
    assert finished.metrics["source/accuracy"] > 0.9 > finished.metrics["target/accuracy"] > 0.5
    assert sorted(file.name for file in finished.folder.iterdir()) == [
        ".kernwerk-run.json",
        "config.yaml",
        "metrics.json",
        "model.ckpt",
        "report.html",
    ]
    assert re.search(rf"target +449 +{finished.metrics['target/accuracy']:.3f} ", finished.out)
    assert "━" in finished.err


def test_least_squares_metrics_match_scikit_learn(kernwerk, table):
    train, shifted = table
    metrics = kernwerk(TABLE, "data.holdout=0 model=linear solver=least_squares").metrics
    peer = LinearRegression().fit(train[["a", "b"]], train["y"])
    residuals = shifted["y"] - peer.predict(shifted[["a", "b"]])
    expected = {
        "mse": np.mean(residuals**2),
        "mae": np.mean(abs(residuals)),
        "bias": np.mean(residuals),
        "residual_variance": np.var(residuals),
        "relative_rmse": np.sqrt(np.mean(residuals**2) / np.mean((shifted["y"] - train["y"].mean()) ** 2)),
    }
    assert {key: metrics[f"target/{key}"] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert (metrics["source/held_out"], metrics["source/mse"]) == (0, metrics["train/mse"])


@pytest.mark.parametrize(
    ("loss", "solver", "trainer"),
    [
        ("hsic", {}, {}),
        ("mae", {"schedule": "cosine"}, {}),
        ("mse", {"optimizer": "sgd"}, {"precision": 64}),
        ({"_name_": "sum", "losses": ["hsic", "mse"], "weights": [10, 1]}, {}, {"precision": "bf16-mixed"}),
        (
            {"_name_": "hsic", "input_kernel": "polynomial", "estimator": "unbiased"},
            {},
            {"gradient_clip_val": 1},
        ),
    ],
)
def test_each_loss_learns_the_line(loss, solver, trainer, table):
    solver, trainer = {"_name_": "gradient", "lr": 0.02, **solver}, {"max_epochs": 25, **trainer}
    errors = table[1]["y"] - fit(CONFIG, "linear", loss, solver, trainer=trainer).predict(table[1])
    assert np.mean(errors**2) < 0.25  # The noise is 0.09, and the target's variance 13.


def test_the_offset_is_fitted_only_where_the_loss_leaves_it_free(table):
    assert not fit(CONFIG, MLP, "mae", trainer={"max_epochs": 4}).offset.any()


def test_seed_and_training_rows_alone_decide_a_run_which_is_replaced_only_on_request(kernwerk, table):
    first, before = kernwerk(SHORT, out="kept").metrics, load("kept").predict(table[0])
    assert abs(first["train/bias"]) < 1e-5  # HSIC's offset.
    assert "overwrite=true" in kernwerk(SHORT, "seed=1", out="kept").error
    assert "had seed=0" in kernwerk(SHORT, "seed=1 resume=true", out="kept").error
    assert "no file" in kernwerk(SHORT, "data.path=absent overwrite=true", out="kept").error
    assert kernwerk(SHORT, "resume=true", out="kept").metrics == first
    assert kernwerk(SHORT, "seed=1 overwrite=true", out="kept").metrics["target/mse"] != first["target/mse"]

    table[1].assign(y=0.0, a=9.0).to_csv("shifted.csv", index=False)
    again = kernwerk(SHORT, out="again").metrics
    assert all(again[key] == first[key] for key in first if not key.startswith("target/"))
    table[0][["b", "a", "y", "kind"]].to_csv("train.csv", index=False)
    assert "not those of the run" in kernwerk(SHORT, "resume=true", out="again").error
    np.testing.assert_array_equal(load("again").predict(table[0]), before)


def test_early_stopping_keeps_the_best_epoch(table):
    data, solver = build("data", CONFIG).load(0), {"_name_": "gradient", "lr": 0.05}
    stopped = fit(data, MLP, "mse", solver | {"patience": 3})
    best = stopped.solver_figures["best_epoch"]
    assert stopped.solver_figures["steps"] == (best + 3) * 8
    up_to_best = fit(data, MLP, "mse", solver | {"patience": None}, trainer={"max_epochs": best})
    np.testing.assert_array_equal(stopped.predict(table[1]), up_to_best.predict(table[1]))


@pytest.mark.parametrize(
    ("rows", "loss", "sizes"),
    [
        (65, HSICLoss(), [32, 33]),
        (65, SquaredError(), [32, 32, 1]),
        (50, HSICLoss(), [32, 18]),
        (3, HSICLoss(), [3]),
    ],
)
def test_a_last_batch_that_is_too_small_joins_the_one_before(rows, loss, sizes):
    batches, numbers = [], torch.arange(float(rows))[:, None]
    data = Data(Shape((1,), ("y",)), Split(numbers, torch.randn(rows, 1)), normalised=True, cv="rows")
    watch = LambdaCallback(on_train_batch_start=lambda *call: batches.append(call[2][0][:, 0]))
    solver = {"_name_": "gradient", "batch_size": 32, "validation_fraction": 0}
    fit(data, MLP, loss, solver, trainer={"max_epochs": 1, "callbacks": watch}, intervals=False)
    assert [len(batch) for batch in batches] == sizes
    assert sorted(torch.cat(batches).tolist()) == list(range(rows))


@pytest.mark.parametrize("loss", ["mse", "sum loss.losses=[mse,hsic]"])
def test_divergence_is_an_error(loss, kernwerk, table):
    assert "Lower solver.lr" in kernwerk(SHORT, f"solver.optimizer=sgd solver.lr=1e6 loss={loss}").error


def test_an_interrupted_run_loads_and_resumes_to_the_same_result(kernwerk, table):
    settings = SHORT, "solver.schedule=cosine loss.residual_kernel.learnable=true"
    whole = kernwerk(*settings).metrics
    with interrupted(20):
        assert kernwerk(*settings, out="cut").code == 130
    with pytest.warns(KernwerkWarning, match="had not finished at step 20"):
        assert np.isfinite(load("cut").predict(table[1])).all()
    assert kernwerk(*settings, "resume=true", out="cut").metrics == whole
    first, second = (torch.load(f"{name}/model.ckpt")["training"]["history"] for name in ("run0", "cut"))
    assert first == second


@pytest.mark.slow
def test_a_run_that_ended_inside_an_epoch_can_be_extended(kernwerk, table):
    settings = SHORT, "solver.patience=null"
    assert kernwerk(*settings, "trainer.max_steps=11", out="short").metrics["solver/steps"] == 11
    assert kernwerk(*settings, "resume=true", out="short").metrics == kernwerk(*settings).metrics


def test_the_report_stands_alone_and_keeps_text_as_text(kernwerk, table):
    name = "<script>$x^$</script>"
    table[0].rename(columns={"a": name}).to_csv("train.csv", index=False)
    finished = kernwerk(
        "data=table data.path=train.csv data.drop=kind trainer.max_epochs=2", [f"data.target={name}"]
    )
    tags, links = [], []

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for key, value in attributes if key.endswith(("href", "src")))

    page = (finished.folder / "report.html").read_text()
    Parser().feed(page)
    assert tags.count("svg") == 6
    assert "script" not in tags
    assert "&lt;script&gt;$x^$" in page
    assert all(link.startswith(("#", "data:")) for link in links)


def test_warnings_reach_the_terminal_once_and_the_report(kernwerk):
    finished = kernwerk("data=synthetic model=linear loss.input_kernel.sigma=1 trainer.max_epochs=1")
    assert finished.err.count("warning: The kernel on the inputs is nearly the identity") == 1
    assert "nearly the identity" in (finished.folder / "report.html").read_text()


@pytest.mark.slow
def test_bike_is_near_the_papers_figures(kernwerk, real_data):
    real_data("bike/hour.csv")
    fold = "experiment=bike data.year=2 data.season=3"
    assert kernwerk(fold).metrics["target/residual_variance"] == pytest.approx(40.86, abs=0.6)
    least_squares = kernwerk(fold, "solver=least_squares").metrics
    assert least_squares["target/residual_variance"] == pytest.approx(41.71, abs=0.05)


def test_the_cnn_learns_digits(kernwerk):
    assert kernwerk("model=cnn loss=cross_entropy trainer.max_epochs=4").metrics["source/accuracy"] > 0.9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_training_on_cuda_agrees_with_the_cpu(kernwerk, table):
    cpu, gpu = (kernwerk(SHORT, f"model.dropout=0 trainer.accelerator={a}").metrics for a in ("cpu", "cuda"))
    assert gpu["target/mse"] == pytest.approx(cpu["target/mse"], rel=1e-2)


def test_a_flat_error_rate_does_not_stop_a_rare_class_from_being_learned(kernwerk, table):
    table[0].assign(kind=np.where(table[0]["a"] > 1.2, "None", "ok")).to_csv("rare.csv")
    finished = kernwerk("data=table data.path=rare.csv data.target=kind data.drop=y model=linear loss=mse")
    assert finished.metrics["train/accuracy"] > np.mean(table[0]["a"] <= 1.2)
    assert load(finished.folder).shape == Shape((2,), ("None", "ok"), True, ("a", "b"))
    assert "'Unnamed: 0' has no header" in finished.err
