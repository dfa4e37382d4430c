import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from kernwerk import KernwerkWarning, Shape, load
from kernwerk._training.callbacks import checkpoint
from kernwerk.lightning._batches import BatchIndices
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.losses import SquaredError
from kernwerk_plugins.solvers import Gradient

TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
SHORT = f"{TABLE} model.width=16 trainer.max_epochs=4"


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
    assert re.search(rf"target +449 +{finished.metrics['target/accuracy']:.4g}", finished.out)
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
    "overrides",
    [
        "loss=hsic",
        "loss=mae solver.schedule=cosine",
        "loss=mse solver.optimizer=sgd trainer.precision=64",
        "loss=sum loss.losses=[hsic,mse] loss.weights=[10,1] trainer.precision=bf16-mixed",
        "loss.input_kernel=polynomial loss.estimator=unbiased trainer.gradient_clip_val=1",
    ],
)
def test_each_loss_learns_the_line(overrides, kernwerk, table):
    metrics = kernwerk(TABLE, "model=linear solver.lr=0.02 trainer.max_epochs=25", overrides).metrics
    assert metrics["target/mse"] < 0.25  # The noise is 0.09, and the target's variance 13.


def test_the_offset_removes_the_training_bias_only_where_the_loss_leaves_it_free(kernwerk, table):
    assert abs(kernwerk(SHORT, "loss=hsic").metrics["train/bias"]) < 1e-5
    assert not load(kernwerk(SHORT, "loss=mae").folder).offset.any()


def test_one_seed_gives_one_result(kernwerk, table):
    first, again, other = (kernwerk(SHORT, f"seed={seed}").metrics for seed in (1, 1, 2))
    assert first == again
    assert first["target/mse"] != other["target/mse"]


def test_target_rows_have_no_part_in_training(kernwerk, table):
    before = load(kernwerk(SHORT).folder).predict(table[0])
    table[1].assign(y=0.0, a=9.0).to_csv("shifted.csv", index=False)
    np.testing.assert_array_equal(load(kernwerk(SHORT).folder).predict(table[0]), before)


def test_early_stopping_keeps_the_best_epoch(kernwerk, table):
    settings = TABLE, "model.width=16 solver.lr=0.05 loss=mse"
    stopped = kernwerk(*settings, "solver.patience=3").metrics
    best = stopped["solver/best_epoch"]
    assert stopped["solver/steps"] == (best + 3) * 8
    up_to_best = kernwerk(*settings, f"solver.patience=null trainer.max_epochs={best}").metrics
    assert stopped["validation/mse"] == up_to_best["validation/mse"]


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
    batches = BatchIndices(rows, 32, loss, seed=0).of_epoch(0)
    assert [len(batch) for batch in batches] == sizes
    assert sorted(torch.cat(batches).tolist()) == list(range(rows))


def test_training_survives_a_last_batch_of_one(kernwerk, table):
    metrics = kernwerk(SHORT, "solver.batch_size=121").metrics
    assert (metrics["train/rows"], metrics["solver/steps"]) == (2 * 121 + 1, 2 * 4)


@pytest.mark.parametrize("loss", ["mse", "sum loss.losses=[mse,hsic]"])
def test_divergence_is_an_error(loss, kernwerk, table):
    assert "Lower solver.lr" in kernwerk(SHORT, f"solver.optimizer=sgd solver.lr=1e6 loss={loss}").error


def test_a_run_is_replaced_only_on_request(kernwerk, table):
    first = kernwerk(SHORT, out="kept").metrics
    assert "overwrite=true" in kernwerk(SHORT, "seed=1", out="kept").error
    assert "had seed=0" in kernwerk(SHORT, "seed=1 resume=true", out="kept").error
    assert "no file" in kernwerk(SHORT, "data.path=absent overwrite=true", out="kept").error
    assert kernwerk(SHORT, "resume=true", out="kept").metrics == first
    assert kernwerk(SHORT, "seed=1 overwrite=true", out="kept").metrics != first


def test_an_interrupted_run_loads_and_resumes_to_the_same_result(kernwerk, table, monkeypatch):
    settings = SHORT, "solver.schedule=cosine loss.residual_kernel.learnable=true"
    whole = kernwerk(*settings).metrics
    steps, step = iter(range(20)), Gradient.step

    def interrupted(self, batch):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(checkpoint, "_SHARE_FOR_CHECKPOINTS", 1e9)
        patch.setattr(Gradient, "step", interrupted)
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


def test_a_run_is_not_resumed_on_other_data(kernwerk, table):
    before = load(kernwerk(SHORT, out="kept").folder).predict(table[1])
    table[0][["b", "a", "y", "kind"]].to_csv("train.csv", index=False)
    assert "not those of the run" in kernwerk(SHORT, "resume=true", out="kept").error
    np.testing.assert_array_equal(load("kept").predict(table[1]), before)


def test_a_flat_error_rate_does_not_stop_a_rare_class_from_being_learned(kernwerk, table):
    table[0].assign(kind=np.where(table[0]["a"] > 1.2, "None", "ok")).to_csv("rare.csv")
    finished = kernwerk("data=table data.path=rare.csv data.target=kind data.drop=y model=linear loss=mse")
    assert finished.metrics["train/accuracy"] > np.mean(table[0]["a"] <= 1.2)
    assert load(finished.folder).shape == Shape((2,), ("None", "ok"), True, ("a", "b"))
    assert "'Unnamed: 0' has no header" in finished.err
