"""CSV, TensorBoard, loggers by `_target_`, and several at once. Each log is read back from its files."""

import json
import subprocess
import sys
from contextlib import contextmanager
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

from kernwerk import KernwerkError, Result
from kernwerk._runs.replacing import working_folder
from kernwerk._runs.tracking import tracking
from kernwerk.report import Table
from reference.wandb_log import read_runs

TINY = "data=synthetic data.n=64 data.features=3 data.test_rows=16 model=linear loss=mse trainer.max_epochs=2"
RESULT = Result("A title", {"validation/mse": 1.5}, Table("Results", ["mse"], [[1.5]]))
CSV, TENSORBOARD, WANDB = {"_name_": "csv"}, {"_name_": "tensorboard"}, {"_name_": "wandb", "mode": "offline"}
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


@contextmanager
def job(folder, logger, resume=False, overwrite=False):
    folder.mkdir(exist_ok=True)
    config = {"_name_": "mine", "resume": resume, "overwrite": overwrite, "logger": logger, "a": {"b": 3}}
    with working_folder(folder, config) as place, tracking(config, place) as tracker:
        yield tracker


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


def test_a_trainer_and_the_task_reach_every_logger(tmp_path):
    class Counting(BoringModel):
        def on_train_epoch_end(self):
            self.log("count", float(self.current_epoch))

    with job(tmp_path, [WANDB, CSV, TENSORBOARD]) as tracker:
        limits = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 0, "log_every_n_steps": 1}
        Trainer(logger=tracker.loggers, accelerator="cpu", enable_checkpointing=False, **limits).fit(
            Counting()
        )
        tracker.log({"count": torch.tensor(0.25)}, 9)  # The Trainer has finalised its loggers by now.
        tracker.summarise(RESULT)
    for points in (csv_points, tensorboard_points, wandb_points):
        assert points(tmp_path, "count") == [(2, 0), (5, 1), (9, 0.25)]
        assert points(tmp_path, "epoch") == [(2, 0), (5, 1)]
    for points in (csv_points, tensorboard_points):
        assert points(tmp_path, "validation/mse") == [(9, 1.5)]
    (run,) = read_runs(tmp_path)
    assert (run["summary"]["validation/mse"], run["config"]["a.b"], run["exit_code"]) == (1.5, 3, 0)
    assert yaml.safe_load((tmp_path / "csv/hparams.yaml").read_text())["a.b"] == 3
    session = events(tmp_path).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    assert parse_session_start_info_plugin_data(session).hparams["a.b"].number_value == 3


@pytest.mark.parametrize(("name", "points"), [("csv", csv_points), ("tensorboard", tensorboard_points)])
def test_train_logs_its_epochs_and_its_result(kernwerk, name, points):
    finished = kernwerk(TINY, f"logger={name}")
    assert len(points(finished.folder, "objective")) == 2
    for key, value in finished.metrics.items():
        assert points(finished.folder, key) == [(finished.metrics["solver/steps"], pytest.approx(value))]
    assert yaml.safe_load((finished.folder / name / "hparams.yaml").read_text())["loss"] == "mse"


@pytest.mark.parametrize(("logger", "points"), [(CSV, csv_points), (TENSORBOARD, tensorboard_points)])
def test_a_resumed_log_keeps_its_rows_and_an_overwritten_one_does_not(tmp_path, logger, points):
    with job(tmp_path, logger) as tracker:
        tracker.log({"error": 4, "earlier": 1}, 1)
    with job(tmp_path, logger, resume=True) as tracker:
        tracker.log({"error": 3}, 2)
        tracker.log({"a_new_column": 7, "error": 2}, 3)
    assert points(tmp_path, "error") == [(1, 4), (2, 3), (3, 2)]
    assert (points(tmp_path, "earlier"), points(tmp_path, "a_new_column")) == ([(1, 1)], [(3, 7)])
    with job(tmp_path, logger, overwrite=True) as tracker:
        tracker.log({"error": 9}, 1)
    assert points(tmp_path, "error") == [(1, 9)]
    assert {path.name for path in tmp_path.iterdir()} == {logger["_name_"], ".kernwerk-run.json"}


def test_a_csv_row_is_on_disk_at_once(tmp_path):
    with job(tmp_path, CSV) as tracker:
        tracker.log({"error": 4}, 1)
        assert csv_points(tmp_path, "error") == [(1, 4)]


@pytest.mark.parametrize("name", ["csv", "tensorboard"])
def test_a_refused_job_leaves_the_earlier_logs(kernwerk, name):
    folder = kernwerk(TINY, f"logger={name}", out="a").folder
    before = contents(folder)
    assert "had solver.lr" in kernwerk(TINY, f"logger={name} resume=true solver.lr=1", out="a").error
    assert kernwerk(f"data=table data.path=no.csv data.target=y logger={name} overwrite=true", out="a").error
    assert contents(folder) == before


def test_without_overwrite_no_file_of_the_user_goes(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / "tensorboard/events.out.tfevents.mine").write_text("mine")
    with job(tmp_path, TENSORBOARD) as tracker:
        tracker.log({"error": 4}, 1)
    assert (tmp_path / "tensorboard/events.out.tfevents.mine").read_text() == "mine"


def test_a_logger_of_ones_own_gets_the_folder_the_config_the_result_and_the_status(kernwerk, monkeypatch):
    def entries(finished):
        return [json.loads(line) for line in (finished.folder / "log.jsonl").read_text().splitlines()]

    Path("own_logger.py").write_text(OWN_LOGGER)
    monkeypatch.syspath_prepend(Path.cwd())
    own = "+logger._target_=own_logger.Lines +logger.file=log.jsonl"
    finished = kernwerk(TINY, own)
    assert entries(finished)[0][1]["loss"] == "mse"
    assert entries(finished)[-2:] == [["metrics", finished.metrics], ["end", "success"]]
    assert entries(kernwerk("data=table data.path=no.csv data.target=y", own))[-1] == ["end", "failed"]


def test_jobs_on_lightnings_own_wandb_logger_do_not_merge(tmp_path, request):
    request.addfinalizer(wandb.teardown)
    logger = {"_target_": "pytorch_lightning.loggers.WandbLogger", "mode": "offline"}
    with pytest.raises(ZeroDivisionError), job(tmp_path / "a", logger):
        raise ZeroDivisionError
    with job(tmp_path / "b", logger):
        pass
    (first,), (second,) = read_runs(tmp_path / "a"), read_runs(tmp_path / "b")
    assert (first["exit_code"], second["exit_code"]) == (1, 0)


def test_a_lone_job_logs_whichever_task_of_slurm_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 3)  # What Lightning reads from SLURM_PROCID on import.
    with job(tmp_path, CSV) as tracker:
        tracker.log({"error": 4}, 1)
    assert csv_points(tmp_path, "error") == [(1, 4)]


@pytest.mark.parametrize(
    ("logger", "message"),
    [
        ({"_name_": "cvs"}, "Did you mean 'csv'"),
        ({**CSV, "prefix": "a"}, "logger=csv has no setting 'prefix'"),
        ({**CSV, "_target_": "a.B"}, "both csv and a _target_"),
        ({"_target_": "absent.Logger"}, "cannot be imported"),
        ({"_target_": "builtins.dict"}, "is no logger"),
        ({"_target_": "pytorch_lightning.loggers.CSVLogger", "nme": "a"}, "cannot be built.*nme"),
        ([CSV, {**WANDB, "mode": "of"}], "logger.mode"),
        ([WANDB, WANDB], "lists wandb twice"),
        ([CSV, {"name": "a"}], "needs a name"),
    ],
)
def test_a_bad_logger_is_refused_before_any_work(tmp_path, logger, message):
    with pytest.raises(KernwerkError, match=message), job(tmp_path, logger):
        pass
    assert not list(tmp_path.iterdir())


def test_a_missing_tensorboard_is_named(tmp_path, monkeypatch):
    for name in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning_fabric.loggers.tensorboard.{name}", False)
    with pytest.raises(KernwerkError, match="pip install tensorboard"), job(tmp_path, TENSORBOARD):
        pass


@pytest.mark.slow
def test_only_logger_wandb_imports_wandb():
    script = f"""
import sys
from kernwerk._cli import main
for name in ("none", "csv"):
    assert main([*{TINY.split()}, f"logger={{name}}", f"out={{name}}"]) == 0
assert "wandb" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
