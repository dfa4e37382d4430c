"""`kernwerk train` on a LightningModule that has its own `training_step`."""

import json
import signal
from contextlib import suppress
from functools import partial

import lightning
import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import KernwerkError, KernwerkWarning, load
from reference import own_steps as project
from reference.processes import output_of, started

pytestmark = [
    pytest.mark.usefixtures("undrawn"),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|Be aware|`val_dataloader`|logging interval)"),
]
NET, ROWS = "train model._target_=reference.own_steps.Net", "data._target_=reference.own_steps.Rows"
ADVERSARIES = "train model._target_=reference.own_steps.Adversaries"
TABLE = "data=table data.path=train.csv data.test_path=shifted.csv"
STOP = "callbacks.stop._target_=reference.own_steps.Stop"

COOLS = "train model._target_=reference.own_steps.Cools data._target_=reference.own_steps.NoisyRows"
OUT_OF_TIME = "callbacks.time._target_=reference.own_steps.OutOfTime"

slow = partial(pytest.param, marks=pytest.mark.slow)


def weights(folder):
    return torch.load(folder / "model.ckpt", weights_only=True)["state_dict"]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def plainly(make, *data, **named):
    """The module and the Trainer after three epochs of Lightning alone."""
    torch.manual_seed(0), np.random.seed(0), project.random.seed(0)
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    module, trainer = make(), lightning.Trainer(accelerator="cpu", max_epochs=3, **off)
    trainer.fit(module, *data, **named)
    return module, trainer


@pytest.fixture
def saving_often(monkeypatch):
    """No setting does this, and a test cannot wait for the next checkpoint."""
    monkeypatch.setattr("kernwerk._training.callbacks._SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr("kernwerk._training.callbacks._SHARE_FOR_CHECKPOINTS", float("inf"))


@pytest.mark.parametrize("name", ["Net", "OtherNet"])
def test_a_run_is_the_fit_that_lightning_makes_and_predicts_as_forward_does(kernwerk, name):
    (data := project.Rows()).setup("fit")
    module, trainer = plainly(project.Net, data.train_dataloader(), data.val_dataloader())
    expected = {key: value.item() for key, value in trainer.callback_metrics.items()}
    expected |= trainer.test(module, data.test_dataloader(), verbose=False)[0]

    run = kernwerk(NET.replace("Net", name), ROWS, "trainer.max_epochs=3 logger=csv callbacks=lr_monitor")
    assert {key: run.metrics[key] for key in expected} == expected
    assert run.metrics["target/mse"] == pytest.approx(expected["test_loss"])
    assert_same(
        getattr(project, name).load_from_checkpoint(run.folder / "model.ckpt").state_dict(),
        module.state_dict(),
    )
    x = project.rows().tensors[0]
    np.testing.assert_allclose(load(run.folder, trust=True).scores(x), module.eval()(x).detach(), rtol=1e-6)
    assert {"val_loss", "lr-Adam", "target/mse"} <= {*pd.read_csv(run.folder / "csv/metrics.csv")}
    assert "Learning curve: val_loss" in (run.folder / "report.html").read_text("utf-8")


def test_manual_optimisation_on_the_modules_own_batches(kernwerk):
    module, _ = plainly(project.Adversaries)
    run = kernwerk(ADVERSARIES, "trainer.max_epochs=3 trainer.reload_dataloaders_every_n_epochs=5")
    assert run.metrics.keys() == {"gap", "solver/steps"}
    assert "lack undefined" in run.err
    assert "lacks hyper_parameters.optimizer" in run.err
    assert_same(
        project.Adversaries.load_from_checkpoint(run.folder / "model.ckpt").state_dict(), module.state_dict()
    )
    assert "Adversaries.load_from_checkpoint" in kernwerk(f"predict run={run.folder} data.path=any.csv").error


def test_floats_of_0_and_1_may_be_labels_so_the_user_must_say(kernwerk):
    command = f"{NET} data._target_=reference.own_steps.signs trainer.max_epochs=1"
    assert "Set data.task=multilabel" in kernwerk(command).out
    assert load(kernwerk(command, "data.task=multilabel").folder, trust=True).shape.multilabel


def test_the_data_module_can_be_pickled_for_a_loaders_workers(kernwerk):
    pickling = "callbacks=lr_monitor callbacks.copy._target_=reference.own_steps.PicklesData"
    run = kernwerk(NET, ROWS, pickling, "logger=[csv,tensorboard,wandb] trainer.max_epochs=1")
    assert run.metrics["copied_parts"] == 3


def test_the_trials_of_a_finder_do_not_count_as_training(kernwerk):
    finder = "callbacks.find._target_=pytorch_lightning.callbacks.BatchSizeFinder callbacks.find.max_trials=2"
    run = kernwerk(NET.replace("Net", "Tunable"), finder, "trainer.max_epochs=2")
    stored = torch.load(run.folder / "model.ckpt")
    assert run.metrics["solver/steps"] == stored["global_step"] == 2 * 96 / 4
    assert stored["callbacks"]["_History"]["curves"]["val_loss"][0] == [24, 48]


def test_a_drawn_split_is_the_same_in_training_testing_and_evaluation(kernwerk):
    metrics = kernwerk(NET, ROWS, "data.seed=null trainer.max_epochs=1").metrics
    assert metrics["validation/mse"] == pytest.approx(metrics["val_loss"])
    assert metrics["target/mse"] == pytest.approx(metrics["test_loss"])


@pytest.mark.parametrize(
    ("data", "steps"),
    [("loader", 6), ("rows", 3), ("rows solver.batch_size=10", 10)],
)
def test_a_loader_keeps_its_batches_and_a_data_set_gets_the_solvers(kernwerk, data, steps):
    metrics = kernwerk(NET, f"data._target_=reference.own_steps.{data} trainer.max_epochs=1").metrics
    assert (metrics["solver/steps"], metrics["train/rows"]) == (steps, 96)


@pytest.mark.parametrize("target", ["y data.drop=kind", "kind data.drop=y"])
def test_a_table_comes_standardised_and_predict_undoes_that(kernwerk, table, target):
    run = kernwerk(NET.replace("Net", "net_for"), TABLE, f"data.target={target} trainer.max_epochs=6")
    assert {"val_loss", "source/test_loss", "target/test_loss"} <= run.metrics.keys()
    predicted = kernwerk(f"predict run={run.folder} data.path=train.csv trust=true interval=0.9")
    assert predicted.metrics["predict/coverage"] > 0.8
    frame = pd.read_csv(predicted.folder / "predictions.csv")
    if "predicted_y" in frame:
        assert (frame.predicted_y - frame.y).abs().mean() < 0.2 * frame.y.std()
    else:
        assert (frame.predicted_class == frame.kind).mean() > 0.95


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (f"{NET.replace('Net', 'Rescales')} {ROWS}", "does not compare the output of forward"),
        (f"{NET} data._target_=reference.own_steps.Stream", "a stream"),
        (f"{NET} model.inputs=64 model.outputs=11", "one output for each class"),
    ],
)
def test_a_forward_that_gives_no_predictions_is_not_taken_for_one(kernwerk, overrides, reason):
    run = kernwerk(overrides, "trainer.max_steps=3")
    assert run.metrics["solver/steps"] == 3
    assert "train/rows" not in run.metrics
    with pytest.raises(KernwerkError, match=f"{reason}.*load_from_checkpoint"):
        load(run.folder, trust=True)


def trained(kernwerk, name, data, settings, epochs=8):
    """The run, and the outputs of its bare network for the training inputs."""
    words = f"{NET.replace('Net', name)} data._target_=reference.own_steps.{data} solver.batch_size=16"
    run = kernwerk(words, *(f"model.{each}" for each in settings.split()), f"trainer.max_epochs={epochs}")
    stored = weights(run.folder)
    return run, project.rows().tensors[0] @ stored["network.weight"].T + stored["network.bias"]


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [
        *(("Transforms", "amounts", f"how={how}") for how in ("log", "scaled", "no_offset")),
        *(
            slow("Transforms", "amounts", f"how={how}")
            for how in ("standardised", "numpy", "softplus", "inputs")
        ),
        ("Validates", "amounts", "how=log"),
        ("Transforms", "classes", "how=reversed outputs=3"),
        slow("Transforms", "classes", "how=class_inputs outputs=3"),
        ("Transforms", "signs data.task=multilabel", "how=flipped"),
        slow("Predicts", "classes", "how=reversed gives=class outputs=3"),
        ("Predicts", "amounts", "how=log gives=with_factor"),
    ],
)
def test_an_output_on_another_scale_is_not_taken_for_the_target(kernwerk, name, data, settings):
    run, _ = trained(kernwerk, name, data, settings, epochs=3)
    assert run.metrics == {"solver/steps": 18}
    with pytest.raises(KernwerkError, match="predict_step"):
        load(run.folder, trust=True)


@pytest.mark.parametrize(("name", "how"), [("Transforms", "plain"), ("Transforms", "manual")])
def test_the_steps_show_the_scale_of_a_model_that_has_learned_nothing(kernwerk, name, how):
    run, outputs = trained(kernwerk, name, "rows", f"how={how}", epochs=1)
    assert run.metrics["train/mse"] == pytest.approx(
        (outputs - project.rows().tensors[1]).square().mean().item()
    )


@pytest.mark.parametrize(
    ("data", "gives"),
    [("amounts", "exp"), ("amounts", "exp_of_bare"), ("amounts data.named=true", "exp_among_others")],
)
def test_metrics_intervals_and_predictions_are_those_of_predict_step(kernwerk, data, gives):
    run, outputs = trained(kernwerk, "Predicts", data, f"how=log gives={gives}", epochs=1)
    (x, y), predictor = project.amounts().tensors, load(run.folder, trust=True)
    np.testing.assert_allclose(predictor.scores(x), outputs.exp(), rtol=1e-5)
    assert run.metrics["train/mse"] == pytest.approx((outputs.exp() - y).square().mean().item(), rel=1e-5)
    with pytest.warns(KernwerkWarning, match="training rows.*val_dataloader"):
        low, high = predictor.predict_interval(x)
    assert 0.85 < np.mean((low <= y[:, 0].numpy()) & (y[:, 0].numpy() <= high)) < 1
    assert b"secret" not in (run.folder / "model.ckpt").read_bytes()
    given = load(run.folder, model=project.Predicts("log", gives))
    np.testing.assert_allclose(given.to_module()(x), outputs.exp(), rtol=1e-5)


def test_a_predict_step_on_another_scale_predicts_but_is_not_measured(kernwerk):
    run, outputs = trained(kernwerk, "Predicts", "amounts", "how=log gives=forward")
    x, predictor = project.rows().tensors[0], load(run.folder, trust=True)
    assert run.metrics == {"solver/steps": 48}
    np.testing.assert_allclose(predictor.scores(x), outputs, atol=1e-6)
    with pytest.raises(KernwerkError, match="has no intervals"):
        predictor.predict_interval(x)


@pytest.mark.parametrize(
    ("name", "first", "settings", "expected"),
    [
        slow("Transforms", 0, "how=by_hand", lambda best: best),
        ("Predicts", 0, "how=classes gives=class", lambda best: best),
        ("Predicts", 0, "how=classes gives=text", lambda best: best),
        slow("Predicts", 0, "how=reversed gives=reversed", lambda best: 2 - best),
        ("Predicts", 1, "how=from_one gives=class_from_one", lambda best: best + 1),
    ],
)
def test_a_classifier_predicts_the_classes_of_the_data(kernwerk, name, first, settings, expected):
    run, outputs = trained(kernwerk, name, f"classes data.first={first}", f"{settings} outputs=3", epochs=3)
    x, predictor = project.rows().tensors[0], load(run.folder, trust=True)
    assert predictor.predict(x).tolist() == expected(outputs.argmax(1)).tolist()
    assert run.metrics["train/accuracy"] > 0.8
    assert ("predicts with Predicts.forward" in run.err) == ("text" in settings)
    if "how=classes" in settings:  # The scores behind the classes are kept.
        np.testing.assert_allclose(predictor.scores(x), outputs, atol=1e-6)


def test_calibration_keeps_the_labels_that_predict_step_has_picked(kernwerk):
    data = "signs data.above=-1 data.task=multilabel"
    run, outputs = trained(kernwerk, "Predicts", data, "how=labels gives=sure", epochs=3)
    found = load(run.folder, trust=True).predict(project.rows().tensors[0])
    assert found.tolist() == (outputs[:, 0] > 2).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss=hsic", "loss=hsic has no effect"),
        ("loss=mse", "loss=mse has no effect"),
        ("solver.lr=0.1", "solver.lr=0.1 has no effect"),
        ("solver.batch_size=8", "solver.batch_size=8 has no effect"),
        ("model.own_steps=often", "model.own_steps"),
        ("model.own_steps=false trainer.limit_test_batches=2", "limit_test_batches is refused"),
        ("model._target_=reference.own_steps.StoresConfig", "stores 'config'"),
        (
            "model._target_=torch.nn.Flatten model.own_steps=true",
            "not a LightningModule with a training_step",
        ),
        ("model.lr=1e30", "diverged"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(kernwerk, overrides, message):
    assert message in kernwerk(NET, ROWS, "trainer.max_epochs=1", overrides).error


def test_the_stored_config_reruns_the_run_and_is_checked_too(kernwerk):
    first = kernwerk(NET, ROWS, "trainer.max_epochs=1")
    config = first.folder / "config.yaml"
    again = f"train --config-dir {first.folder} --config-name config"
    assert kernwerk(again).metrics == first.metrics
    config.write_text(config.read_text().replace("momentum: 0.9", "momentum: 0.5"))
    assert "solver.momentum=0.5 has no effect" in kernwerk(again).error


def test_own_steps_false_trains_forward_and_a_run_without_the_key_resumes_so(kernwerk):
    command = f"{NET} {ROWS} loss=mse solver.schedule=constant"
    whole = kernwerk(command, "model.own_steps=false trainer.max_epochs=2")
    assert "val_loss" not in whole.metrics
    folder = kernwerk(command, "model.own_steps=false trainer.max_epochs=1", out="earlier").folder
    stored = torch.load(folder / "model.ckpt")
    del stored["config"]["model"]["own_steps"]  # As earlier releases stored it.
    torch.save(stored, folder / "model.ckpt")
    assert kernwerk(command, "trainer.max_epochs=2 resume=true", out="earlier").metrics == whole.metrics


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{NET} {ROWS}", "SIGTERM"),
        (f"{NET} data._target_=reference.own_steps.loader trainer.max_steps=99", "SIGINT"),
        (f"{NET} model.inputs=2 {TABLE} data.target=y data.drop=kind callbacks=weight_averaging", "SIGTERM"),
        (ADVERSARIES, "SIGTERM"),
    ],
)
def test_a_stopped_run_resumes_exactly(kernwerk, table, tmp_path, saving_often, command, name):
    whole = kernwerk(command, "trainer.max_epochs=4")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        code = kernwerk(command, STOP, f"callbacks.stop.name={name} trainer.max_epochs=4", out="cut").code
    except SystemExit as stop:
        code = stop.code
    finally:
        signal.signal(signal.SIGINT, usual)
    assert code == 128 + getattr(signal, name)
    assert torch.load(tmp_path / "cut/model.ckpt")["epoch"] == 2
    with pytest.raises(KernwerkError, match="unfinished"):
        load(tmp_path / "cut", trust=True)
    for _ in range(2):  # The second time there is nothing left to do.
        resumed = kernwerk(command, "trainer.max_epochs=4 resume=true", out="cut")
        assert resumed.metrics == whole.metrics
        assert_same(weights(resumed.folder), weights(whole.folder))


def test_a_finished_run_goes_on_exactly_unless_it_stopped_early(kernwerk):
    whole = kernwerk(NET, ROWS, "trainer.max_epochs=4")
    kernwerk(NET, ROWS, "trainer.max_epochs=2", out="longer")
    assert kernwerk(NET, ROWS, "trainer.max_epochs=4 resume=true", out="longer").metrics == whole.metrics
    early = (
        "callbacks=early_stopping callbacks.early_stopping.monitor=epochs callbacks.early_stopping.patience=1"
    )
    for resume in "false", "true":
        assert (
            kernwerk(NET, ROWS, early, f"trainer.max_epochs=9 resume={resume}", out="early").metrics["epochs"]
            == 2
        )


@pytest.mark.parametrize(
    ("command", "epoch"),
    [
        (f"{NET} model.inputs=64 model.outputs=10 solver.batch_size=300", 1),
        (f"{COOLS} trainer.val_check_interval=1", 1),
        slow(f"{NET} data._target_=reference.own_steps.loader", 0),
        slow(f"{COOLS} data.workers=1", 0),
        slow(f"{COOLS} data.workers=1", 1),
    ],
)
def test_a_long_epoch_is_saved_on_its_way_and_resumes_exactly(
    kernwerk, tmp_path, saving_often, monkeypatch, command, epoch
):
    monkeypatch.setattr("kernwerk._training.own_loop._LONG_EPOCH_SECONDS", 0)
    whole = kernwerk(command := f"{command} trainer.max_epochs=2")
    with suppress(SystemExit):
        kernwerk(command, STOP, f"callbacks.stop.epoch={epoch}", out="cut")
    assert torch.load(tmp_path / "cut/model.ckpt")["training"]["position"] == (epoch, 1)
    resumed = kernwerk(command, "resume=true", out="cut")
    assert resumed.metrics == whole.metrics
    assert_same(weights(resumed.folder), weights(whole.folder))


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        (COOLS, "trainer.max_steps=8"),
        slow(f"{COOLS} trainer.accumulate_grad_batches=2", f"{OUT_OF_TIME} callbacks.time.batches=9"),
        slow(ADVERSARIES, "trainer.max_steps=2"),
    ],
)
def test_an_epoch_that_a_limit_has_cut_short_goes_on_exactly(kernwerk, command, limit):
    whole = kernwerk(command := f"{command} trainer.max_epochs=2")
    first = kernwerk(command, limit, out="cut").metrics
    if "max_steps" in limit:
        assert kernwerk(command, limit, "resume=true", out="cut").metrics == first
    resumed = kernwerk(command, "resume=true", out="cut")
    assert resumed.metrics == whole.metrics != first
    assert_same(weights(resumed.folder), weights(whole.folder))


def test_a_sweep_ranks_by_what_the_module_logs(kernwerk):
    sweep = f"{NET.replace('Net', 'Rescales')} -m {ROWS} trainer.max_epochs=1 model.lr=0.001,0.1"
    run = kernwerk(sweep)
    table, best = pd.read_csv(run.folder / "sweep.csv"), json.loads((run.folder / "best.json").read_text())
    assert table.val_loss[1] < table.val_loss[0]
    assert (best["objective"], best["value"]) == ("val_loss", pytest.approx(table.val_loss[1]))
    assert "sweep.goal" in kernwerk(sweep, "sweep.objective=val_score").error


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [f"{NET} {ROWS}", f"{ADVERSARIES} trainer.strategy=ddp_find_unused_parameters_true"]
)
def test_two_ranks_share_the_batches_and_resume_exactly(forked, tmp_path, monkeypatch, command):
    monkeypatch.setenv("PYTHONPATH", str(project.__file__.rpartition("/reference/")[0]), prepend=":")
    for overrides in "max_epochs=3 out=whole", "max_steps=3 out=cut", "max_epochs=3 out=cut resume=true":
        with started(f"kernwerk {command} trainer.devices=2 trainer.{overrides}") as job:
            output_of(job)
    assert_same(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert json.loads((tmp_path / "cut/metrics.json").read_text())["solver/steps"] == (
        6 if ROWS in command else 12
    )
