"""Callbacks, optimisers, schedulers and metrics of the user's own, and what early stopping follows."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import (
    BatchSizeFinder,
    EMAWeightAveraging,
    LambdaCallback,
    ModelPruning,
    StochasticWeightAveraging,
)
from sklearn.metrics import r2_score
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from kernwerk import Data, KernwerkError, KernwerkWarning, Loss, Shape, Split, fit, load
from kernwerk_plugins.solvers import Gradient
from reference.circumstances import interrupted

pytestmark = pytest.mark.usefixtures("undrawn")

TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
SHORT = f"{TABLE} model.width=8 trainer.max_epochs=4 data.cv=rows"
SCHEDULER = "solver.scheduler._target_=torch.optim.lr_scheduler"
PLATEAU = f"{SCHEDULER}.ReduceLROnPlateau solver.scheduler.patience=0 solver.scheduler.threshold=1.0"
R2 = "metrics.r2._target_=torchmetrics.R2Score"
COUNTER = """
from pathlib import Path
import pytorch_lightning as pl

class Counter(pl.Callback):
    def __init__(self, file):
        self.file, self.steps = file, 0
    def on_train_batch_end(self, *_):
        self.steps += 1
    def on_train_end(self, *_):
        Path(self.file).write_text(str(self.steps))
    def state_dict(self):
        return {"steps": self.steps}
    def load_state_dict(self, state):
        self.steps = state["steps"]
"""


def logged(finished, key):
    assert finished.code == 0, finished.err
    (file,) = finished.folder.rglob("metrics.csv")
    return pd.read_csv(file).dropna(subset=key)


def history(folder):
    return torch.load(Path(folder, "model.ckpt"))["training"]["history"]


def regression(rows=200):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0))
    return Data(Shape((2,), ("y",)), Split(x, 10 * x[:, :1] + x[:, 1:].square()))


def test_the_rate_monitor_shows_a_scheduler_and_an_optimiser_by_target(kernwerk, table):
    optimizer = "solver.optimizer._target_=torch.optim.RMSprop solver.optimizer.lr=0.008"
    scheduler = f"{SCHEDULER}.StepLR solver.scheduler.step_size=1 solver.scheduler.gamma=0.5"
    finished = kernwerk(
        SHORT, "callbacks=lr_monitor logger=csv trainer.log_every_n_steps=4", optimizer, scheduler
    )
    assert logged(finished, "lr-RMSprop")["lr-RMSprop"].tolist() == pytest.approx(
        [0.008, 0.004, 0.002, 0.001]
    )
    assert logged(finished, "objective_step")["step"].tolist() == list(range(3, 32, 4))
    errors = [epoch["validation_error"] for epoch in history(finished.folder)]
    assert logged(finished, "validation_error")["validation_error"].tolist() == pytest.approx(errors)


def test_a_plateau_lowers_the_rate():
    rates = []
    watch = LambdaCallback(
        on_train_epoch_start=lambda t, _: rates.append(t.optimizers[0].param_groups[0]["lr"])
    )
    solver = Gradient(lr=0.01, scheduler=partial(ReduceLROnPlateau, patience=0, threshold=1.0))
    fit(regression(), "mlp", "hsic", solver, trainer={"max_epochs": 4, "callbacks": watch})
    assert rates == pytest.approx([1e-2, 1e-3, 1e-4, 1e-5])


def test_one_cycle_spans_the_run():
    rates = []
    watch = LambdaCallback(
        on_train_batch_start=lambda t, *_: rates.append(t.optimizers[0].param_groups[0]["lr"])
    )
    solver = Gradient(torch.optim.SGD, scheduler=partial(OneCycleLR, max_lr=0.1))
    fit(regression(), "mlp", "mse", solver, trainer={"max_steps": 20, "callbacks": watch})
    assert (len(rates), max(rates), rates[-1]) == (20, pytest.approx(0.1), pytest.approx(0.1 / 25 / 1e4))


def test_an_optimiser_that_calls_the_loss_again_and_again():
    data, solver = regression(), {"_name_": "gradient", "batch_size": 200, "validation_fraction": 0}
    lbfgs = solver | {"optimizer": partial(torch.optim.LBFGS, lr=1), "warm_start": False}
    found = fit(data, "linear", "mse", lbfgs, trainer={"max_steps": 2, "precision": 64})
    expected = fit(data, "linear", "mse", {"_name_": "least_squares", "alpha": 0})
    np.testing.assert_allclose(found.predict(np.eye(2)), expected.predict(np.eye(2)), atol=1e-3)


def test_the_best_checkpoints_open_like_a_run_and_go_when_it_is_replaced(kernwerk, table, monkeypatch):
    Path("odd.py").write_text(COUNTER.replace('{"steps": self.steps}', '{"steps": Path()}'))
    monkeypatch.syspath_prepend(".")
    odd = "+callbacks.mine._target_=odd.Counter +callbacks.mine.file=count"
    keys = SHORT, "callbacks=checkpoint callbacks.checkpoint.save_top_k=2"
    finished = kernwerk(*keys, odd, out="run")
    assert "so it lacks callbacks.Counter" in finished.err  # It would keep them shut.
    errors = [epoch["validation_error"] for epoch in history(finished.folder)]
    best = [f"epoch={epoch}-step={8 * epoch + 8}.ckpt" for epoch in np.argsort(errors)[:2]]
    assert {file.name for file in finished.folder.glob("checkpoints/*")} == set(best)
    first, second = (load(finished.folder / "checkpoints" / name).predict(table[1]) for name in best)
    np.testing.assert_allclose(first, load(finished.folder).predict(table[1]), rtol=1e-6)
    assert abs(first - second).max() > 1e-3
    kernwerk(*keys, "trainer.max_epochs=1 overwrite=true", out="run")
    assert [file.name for file in Path("run/checkpoints").iterdir()] == ["epoch=0-step=8.ckpt"]


@pytest.mark.parametrize("patience", [None, 10])
def test_weight_averaging_gives_the_moving_average(patience):
    def flat(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()

    steps = []
    watch = LambdaCallback(on_train_batch_end=lambda _, module, *rest: steps.append(flat(module.model)))
    keys = {"max_epochs": 3, "callbacks": [watch, EMAWeightAveraging(decay=0.8)]}
    model = fit(regression(), "mlp", "hsic", Gradient(patience=patience), trainer=keys)
    average, *later = steps[: 6 * model.solver_figures.get("best_epoch", 3)]
    for weights in later:
        average = 0.8 * average + 0.2 * weights
    torch.testing.assert_close(flat(model.model), average)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "step"),
    [
        (f"{PLATEAU} callbacks=[weight_averaging,checkpoint,early_stopping]", 16),
        (f"{PLATEAU} callbacks=weight_averaging", 21),
        (f"{SCHEDULER}.ExponentialLR solver.scheduler.gamma=0.7 trainer.val_check_interval=2", 20),
        ("trainer.accumulate_grad_batches=3 loss=mae", 20),
        ("trainer.limit_train_batches=5 trainer.check_val_every_n_epoch=2", 13),
    ],
)
def test_a_run_with_callbacks_resumes_to_the_same_result(keys, step, kernwerk, table, monkeypatch):
    Path("counting.py").write_text(COUNTER)
    monkeypatch.syspath_prepend(".")
    settings = SHORT, keys, "+callbacks.mine._target_=counting.Counter +callbacks.mine.file=count"
    whole, count = kernwerk(*settings), Path("count").read_text()
    with interrupted(step):
        assert kernwerk(*settings, out="cut").code == 130
    Path("count").unlink()
    assert kernwerk(*settings, "resume=true", out="cut").metrics == whole.metrics
    assert (history("cut"), Path("count").read_text()) == (history(whole.folder), count)


def test_a_stop_during_the_warm_start_is_pointed_out():
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    with pytest.warns(KernwerkWarning, match="stopped during the warm start"):
        fit(regression(), "mlp", "hsic", trainer={"callbacks": stop})


@pytest.mark.filterwarnings("ignore:.*(SWA|Swapping scheduler)")
def test_weights_that_a_callback_sets_at_the_end_are_kept():
    network, averaging = torch.nn.LazyLinear(1), StochasticWeightAveraging(0.05, 2, annealing_epochs=1)
    fit(regression(), network, "mse", trainer={"max_epochs": 5, "callbacks": averaging})
    assert torch.equal(network.weight, averaging._average_model.model.module.weight)
    pruning = ModelPruning("l1_unstructured", amount=0.3, parameter_names=["weight"])
    pruned = fit(regression(), "mlp", "mse", trainer={"max_epochs": 2, "callbacks": pruning}).model
    weights = torch.cat([p.flatten() for p in pruned.parameters() if p.ndim > 1])
    assert (weights == 0).float().mean() == pytest.approx(1 - 0.7**2, abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{R2} callbacks.checkpoint.monitor=validation_r2", "Give it mode=max"),
        ("solver.validation_fraction=0", "this run does not validate"),
    ],
)
def test_a_checkpoint_that_would_mislead_is_refused(kernwerk, table, overrides, message):
    assert message in kernwerk(SHORT, "callbacks=[checkpoint]", overrides).error


def test_what_a_run_cannot_use_is_named():
    class Own(LightningModule):
        def forward(self, x):
            return self.layer(x)

    module = Own()
    module.layer = torch.nn.LazyLinear(1)
    with pytest.warns(KernwerkWarning, match="uses only forward"):
        fit(regression(), module, "mse", trainer={"max_epochs": 1})
    with pytest.raises(KernwerkError, match=r"BatchSizeFinder does not work .* solver\.batch_size"):
        fit(regression(), "linear", "mse", trainer={"callbacks": BatchSizeFinder()})
    with pytest.raises(KernwerkError, match="must make an optimiser"):
        Gradient(torch.optim.SGD(module.parameters()))


class Pinball(Loss):
    def forward(self, prediction, target, inputs):
        return torch.maximum(0.9 * (target - prediction), 0.1 * (prediction - target)).mean()


def test_a_pointwise_loss_stops_on_itself():
    x = torch.randn(6000, 2, generator=torch.Generator().manual_seed(0))
    y = x[:, :1] + torch.randn(6000, 1, generator=torch.Generator().manual_seed(1))
    data, model = Data(Shape((2,), ("y",)), Split(x[:2000], y[:2000])), {"_name_": "mlp", "width": 16}

    def coverage(monitor):
        solver = Gradient(monitor=monitor, lr=1e-3, patience=3)
        quantile = fit(data, model, Pinball(), solver, trainer={"max_epochs": 25}).predict(x[2000:])
        return np.mean(y[2000:, 0].numpy() < quantile)

    assert coverage("auto") == pytest.approx(0.9, abs=0.03)
    assert coverage("validation_error") < 0.8


def test_a_metric_is_logged_followed_and_reported_in_the_targets_units(kernwerk, table):
    finished = kernwerk(SHORT, R2, "solver.monitor=validation_r2 solver.lr=0.2 solver.schedule=constant")
    metrics, curve = finished.metrics, [epoch["validation_r2"] for epoch in history(finished.folder)]
    assert metrics["solver/best_epoch"] == np.argmax(curve) + 1 != np.argmin(curve) + 1
    assert metrics["validation/r2"] == pytest.approx(max(curve), abs=1e-3)
    expected = r2_score(table[1]["y"], load(finished.folder).predict(table[1]))
    assert metrics["target/r2"] == pytest.approx(expected, abs=1e-3)


def test_a_function_as_a_metric_needs_a_mode():
    worst = {"worst": lambda predictions, targets: (predictions - targets).abs().max()}
    with pytest.raises(KernwerkError, match=r"solver.mode=min or max"):
        fit(regression(), "mlp", "mse", Gradient(monitor="validation_worst"), metrics=worst)
    epochs = [
        fit(
            regression(),
            "mlp",
            "mse",
            Gradient(monitor="validation_worst", mode=mode),
            metrics=worst,
            trainer={"max_epochs": 6},
        ).solver_figures["best_epoch"]
        for mode in ("max", "min")
    ]
    assert epochs[0] < epochs[1]


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ("callbacks=lr_monitor", "Add logger=csv"),
        ("+callbacks.mine._target_=pathlib.Path", "callbacks.mine must be a Lightning Callback"),
        ("+callbacks.mine._target_=absent.Callback", "cannot be imported"),
        ("solver.monitor=validation_eror", "validation_error"),
        ("metrics.loss._target_=torchmetrics.R2Score", "another name"),
        (
            "metrics.f1._target_=torchmetrics.classification.BinaryF1Score",
            "The metric 'f1' must return one number",
        ),
        (f"{R2} solver.monitor=validation_r2 {PLATEAU}", "solver.scheduler.mode=max"),
        (f"{PLATEAU} solver.interval=step", "Leave out solver.interval"),
        (f"{PLATEAU} solver.schedule=cosine", "Leave one of them out"),
        (f"{SCHEDULER}.StepLR", "step_size"),
        (
            "solver.optimizer._target_=torch.optim.SGD solver.optimizer.lr=1 solver.lr=2",
            "Leave one of them out",
        ),
        ("callbacks=early_stopping solver.validation_fraction=0", "validation_error"),
    ],
)
def test_mistakes_are_named(keys, advice, kernwerk, table):
    assert advice in kernwerk(SHORT, keys).error
