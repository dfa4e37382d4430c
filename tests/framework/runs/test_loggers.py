"""CSV, TensorBoard, loggers by `_target_`, and several at once. Each log is read back from its files."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import wandb
import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.utilities import rank_zero_only
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from kernwerk import KernwerkError
from reference.processes import room_for
from reference.wandb_log import read_runs

TINY = "data=synthetic data.n=64 data.features=3 data.test_rows=16 model=linear loss=mse trainer.max_epochs=2"
BOTH = "logger=[csv,tensorboard]"
OWN_LOGGER = """
import json
from pytorch_lightning.loggers import Logger

class Lines(Logger):
    name, version = "lines", 0
    def __init__(self, save_dir, file):
        self.path = f"{save_dir}/{file}"
    def write(self, *entry):
        with open(self.path, "a") as file:
            print(json.dumps(entry), file=file)
    def log_hyperparams(self, params): self.write("config", params)
    def log_metrics(self, metrics, step=None): self.write("metrics", metrics)
    def finalize(self, status): self.write("end", status)
"""


def csv_points(folder, name):
    rows = pd.read_csv(folder / "csv/metrics.csv").dropna(subset=name)
    return list(zip(rows["step"], rows[name], strict=True))


def events(folder):
    return EventAccumulator(str(folder / "tensorboard")).Reload()


def tensorboard_points(folder, name):
    return [(event.step, event.value) for event in events(folder).Scalars(name)]


def wandb_points(folder, name):
    return [(row["step"], row[name]) for run in read_runs(folder) for row in run["history"] if name in row]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logging(*rows):
    """The body of a task that logs these pairs of metrics and step."""

    def body(run):
        for metrics, step in rows:
            run.log(metrics, step)

    return body


def refuse(run):
    raise KernwerkError("No data.")


def test_a_trainer_and_the_task_reach_every_logger(job):
    class Counting(BoringModel):
        def on_train_epoch_end(self):
            self.log("count", float(self.current_epoch))

    def train(run):
        limits = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 0, "log_every_n_steps": 1}
        Trainer(logger=run.loggers, accelerator="cpu", enable_checkpointing=False, **limits).fit(Counting())
        run.log({"count": torch.tensor(0.25)}, 9)  # The Trainer has finalised its loggers by now.

    folder = job("logger=[wandb,csv,tensorboard] logger.mode=offline data={b:3}", body=train).folder
    for points in (csv_points, tensorboard_points, wandb_points):
        assert points(folder, "count") == [(2, 0), (5, 1), (9, 0.25)]
        assert points(folder, "epoch") == [(2, 0), (5, 1)]
    for points in (csv_points, tensorboard_points):
        assert points(folder, "validation/mse") == [(9, 1.5)]
    (run,) = read_runs(folder)
    assert (run["summary"]["validation/mse"], run["config"]["data.b"], run["exit_code"]) == (1.5, 3, 0)
    assert yaml.safe_load((folder / "csv/hparams.yaml").read_text())["data.b"] == 3
    session = events(folder).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    assert parse_session_start_info_plugin_data(session).hparams["data.b"].number_value == 3


def test_train_logs_its_epochs_and_its_result_and_a_refused_job_leaves_the_logs(kernwerk, table):
    command = "data=table data.path=train.csv data.target=y model=linear loss=mse trainer.max_epochs=2"
    finished = kernwerk(command, BOTH, out="a")
    for name, points in ("csv", csv_points), ("tensorboard", tensorboard_points):
        assert len(points(finished.folder, "objective")) == 2
        for key, value in finished.metrics.items():
            assert points(finished.folder, key) == [(finished.metrics["solver/steps"], pytest.approx(value))]
        assert yaml.safe_load((finished.folder / name / "hparams.yaml").read_text())["loss"] == "mse"
    before = contents(finished.folder)
    assert "had solver.lr" in kernwerk(command, BOTH, "resume=true solver.lr=1", out="a").error
    assert kernwerk(command, BOTH, "data.path=no.csv overwrite=true", out="a").error
    table[1].to_csv("train.csv", index=False)
    assert "not those of the run" in kernwerk(command, BOTH, "resume=true", out="a").error
    assert contents(finished.folder) == before


def test_a_resumed_log_keeps_its_rows_and_an_overwritten_one_does_not(job):
    folder = job(BOTH, body=logging(({"error": 4, "earlier": 1}, 1))).folder
    job(BOTH, "resume=true", body=logging(({"error": 3}, 2), ({"a_new_column": 7, "error": 2}, 3)))
    for points in (csv_points, tensorboard_points):
        assert points(folder, "error") == [(1, 4), (2, 3), (3, 2)]
        assert (points(folder, "earlier"), points(folder, "a_new_column")) == ([(1, 1)], [(3, 7)])
    job(BOTH, "overwrite=true", body=logging(({"error": 9}, 1)))
    assert csv_points(folder, "error") == tensorboard_points(folder, "error") == [(1, 9)]
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"csv", "tensorboard"}


def test_a_csv_row_is_on_disk_at_once_whichever_task_of_slurm_a_lone_job_is(job, monkeypatch):
    def log_and_read(run):
        run.log({"error": 4}, 1)
        assert csv_points(run.folder, "error") == [(1, 4)]

    monkeypatch.setattr(rank_zero_only, "rank", 3)  # What Lightning reads from SLURM_PROCID on import.
    assert job("logger=csv", body=log_and_read).code == 0


def test_ones_own_logger_gets_the_folder_the_config_the_result_and_the_status(kernwerk, job, monkeypatch):
    def entries(finished):
        return [json.loads(line) for line in (finished.folder / "log.jsonl").read_text().splitlines()]

    Path("own_logger.py").write_text(OWN_LOGGER)
    monkeypatch.syspath_prepend(Path.cwd())
    own = "+logger._target_=own_logger.Lines +logger.file=log.jsonl"
    finished = kernwerk(TINY, own)
    assert entries(finished)[0][1]["loss"] == "mse"
    assert entries(finished)[-2:] == [["metrics", finished.metrics], ["end", "success"]]
    assert entries(job(own, body=refuse))[-1] == ["end", "failed"]


def test_jobs_on_lightnings_own_wandb_logger_do_not_merge(job, request):
    request.addfinalizer(wandb.teardown)
    logger = "+logger._target_=pytorch_lightning.loggers.WandbLogger +logger.mode=offline"
    folders = job(logger, body=refuse, out="a").folder, job(logger, out="b").folder
    (first,), (second,) = map(read_runs, folders)
    assert (first["exit_code"], second["exit_code"]) == (1, 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("logger._name_=cvs", "Did you mean 'csv'"),
        ("logger=csv +logger.prefix=a", "logger=csv has no setting 'prefix'"),
        ("logger=csv +logger._target_=a.B", "cannot be combined"),
        ("+logger._target_=absent.Logger", "cannot be imported"),
        ("+logger._target_=builtins.dict", "must subclass the Logger"),
        ("+logger._target_=pytorch_lightning.loggers.CSVLogger +logger.nme=a", "nme"),
        ("logger=[csv,wandb] logger.mode=of", "logger.mode"),
        ("logger=[csv,wandb] logger.csv._name_=wandb", "lists wandb twice"),
        ("~logger +logger={name:a}", "names no logger"),
        ("logger=wandb logger.checkpoint=x", "logger.checkpoint"),
        ("logger=wandb logger.timeout=0", "logger.timeout"),
        ("logger=wandb logger.project=a/b", "project"),
        ("logger=wandb logger.tags=['']", "tags"),
        ("logger=wandb +logger.nme=a", "nme"),
    ],
)
def test_a_bad_logger_is_refused_before_any_work(words, message, job):
    finished = job(words)
    assert message in finished.error
    assert not finished.folder.exists()


def test_a_missing_tensorboard_is_named(job, monkeypatch):
    for name in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning_fabric.loggers.tensorboard.{name}", False)
    assert "pip install tensorboard" in job("logger=tensorboard").error


def test_a_csv_log_keeps_its_rows_when_a_new_column_finds_no_room(job):
    def fill_the_disk(run):
        run.log({"error": 4}, 1)
        with pytest.raises(KernwerkError, match=r"metrics\.csv"), room_for(5):
            run.log({"new": 3}, 2)
        assert pd.read_csv(run.folder / "csv/metrics.csv")["error"].tolist() == [4]

    assert job("logger=csv", body=fill_the_disk).code == 0
