"""Offline runs are read back from their files. Online runs go to a mock of wandb's server on loopback."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
import yaml
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loggers import WandbLogger
from pytorch_lightning.utilities.exceptions import SIGTERMException
from wandb.sdk.lib.run_stopping import RunStopChecker

from kernwerk import KernwerkError, KernwerkWarning, Result
from kernwerk._runs.tracking import tracking
from kernwerk.report import Bars, Graph, HeatMap, Lines, Note, Table
from reference.wandb_log import read_runs
from reference.wandb_server import Server

SWEEPS = Path(__file__).parents[3] / "scripts/sweeps"
TINY = "data=synthetic data.n=64 data.features=3 data.test_rows=16 model=linear loss=mse trainer.max_epochs=2"
RESULT = Result("A title", {"validation/mse": 1.5}, Table("Results", ["mse"], [[1.5]]))


@pytest.fixture
def server(monkeypatch):
    server = Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.close()


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", KernwerkWarning)
        yield caught


@contextmanager
def job(folder, resume=False, **logger):
    folder.mkdir(parents=True, exist_ok=True)
    logger = {"_name_": "wandb", "project": "kernwerk", "mode": "offline", **logger}
    with tracking(
        {"_name_": "mine", "resume": resume, "overwrite": not resume, "logger": logger}, folder
    ) as tracker:
        yield tracker


def finish(tracker, *steps):
    for step in steps:
        tracker.log({"error": 1 / step}, step)
    tracker.summarise(RESULT)


def steps(history):
    return [row["step"] for row in history if "error" in row]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wandb_command(*words):
    command = [sys.executable, "-m", "wandb", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stderr


def stored_id(folder):
    return (folder / "wandb/run-id.txt").read_text().strip()


def panels(run):
    """The file of each table and figure."""
    paths = {key: path for key, path in run["history"][-1].items() if key.endswith(".path")}
    return {key.removesuffix(".path"): run["folder"] / "files" / path for key, path in paths.items()}


@pytest.mark.slow
def test_a_refused_run_is_failed_and_its_correction_is_a_new_complete_run(kernwerk):
    options = "logger=wandb logger.mode=offline logger.checkpoint=true"
    assert "absent.csv" in kernwerk("data=table data.path=absent.csv data.target=y", options, out="a").error
    finished = kernwerk(TINY, options, out="a")
    refused, run = read_runs(finished.folder)
    assert (refused["exit_code"], run["exit_code"]) == (1, 0)
    assert refused["id"] != run["id"] == stored_id(finished.folder)
    assert (run["name"], run["job_type"]) == ("synthetic-linear-mse a", "train")
    assert (run["config"]["loss"], run["config"]["solver.lr"]) == ("mse", "auto")
    assert finished.metrics.items() <= run["summary"].items()
    assert {"report/results", "report/learning_curve_objective"} <= panels(run).keys()
    files = run["artifacts"][f"model-{run['id']}"]["files"]
    assert Path(files["model.ckpt"]).read_bytes() == (finished.folder / "model.ckpt").read_bytes()

    # Neither refusal may touch the finished run.
    assert "had solver.lr" in kernwerk(TINY, options, "resume=true solver.lr=1", out="a").error
    assert kernwerk("data=table data.path=absent.csv data.target=y overwrite=true", out="a").error
    assert (len(read_runs(finished.folder)), stored_id(finished.folder)) == (2, run["id"])
    assert kernwerk(TINY, "overwrite=true", out="a").metrics
    assert not (finished.folder / "wandb/run-id.txt").exists()
    assert [each["id"] for each in read_runs(finished.folder)] == [refused["id"]]
    assert all(path.exists() for path in (finished.folder / "wandb").iterdir())  # No link dangles.


def test_granger_uploads_its_own_files(kernwerk, tmp_path):
    series = np.random.default_rng(0).normal(size=(80, 2))
    np.savetxt(tmp_path / "s.csv", series, delimiter=",", header="a,b", comments="")
    (tmp_path / "g").mkdir()
    (tmp_path / "g/private.txt").touch()
    finished = kernwerk("granger data.path=s.csv lags=1 logger=wandb logger.checkpoint=true", out="g")
    (run,) = read_runs(finished.folder)
    assert finished.err.count("no wandb login") == 1
    assert (run["job_type"], run["config"]["lags"], run["exit_code"]) == ("granger", 1, 0)
    assert finished.metrics.items() <= run["summary"].items()
    files = run["artifacts"][f"result-{run['id']}"]["files"]
    assert files.keys() & {"edges.csv", "graph.svg", "private.txt"} == {"edges.csv", "graph.svg"}


def test_the_project_follows_the_environment_and_logging_survives_a_dropped_setting(kernwerk, monkeypatch):
    def refusing(settings, name, value):
        if name == dropped:
            raise ValueError(f"Settings has no field {name}")
        assign(settings, name, value)

    dropped, assign, set_up = "x_transaction_log_flush_interval", wandb.Settings.__setattr__, wandb.setup

    def newer(*arguments):
        """The field goes once the settings are made, since wandb's own code still uses it."""
        made = set_up(*arguments)
        fields = {name: field for name, field in wandb.Settings.model_fields.items() if name != dropped}
        monkeypatch.setattr(wandb.Settings, "model_fields", fields)
        monkeypatch.setattr(wandb.Settings, "__setattr__", refusing)
        return made

    monkeypatch.setattr(wandb, "setup", newer)
    monkeypatch.setenv("WANDB_PROJECT", "thesis")
    (run,) = read_runs(kernwerk(TINY, "logger=[wandb,csv] logger.mode=offline").folder)
    assert run["project"] == "thesis"


def test_every_kind_of_block_arrives(tmp_path):
    rows = [["007", 1.5, np.int64(3), 1.0], ["<b>=1+1", "n/a", None, float("inf")]]
    blocks = [
        Table("../température", ["a", "a", "b.c", "d"], rows),
        Table("Empty", ["a"], []),
        Lines("Same", "x", "$ per $", {"a": ([1, 2], [3, 4])}),
        Bars("Same", "x", {"a": 1.0}),
        HeatMap("温度", ["a"], ["b"], [[1.0]]),
        Graph("Graph " * 40, ["a", "b"], [("a", "b", 1.0)]),
        Note("A note."),
    ]
    with job(tmp_path) as tracker:
        tracker.log({"error": torch.tensor(0.5), "other": np.float32(2)}, 1)
        tracker.summarise(Result("t", {}, RESULT.summary, blocks))
    (run,) = read_runs(tmp_path)
    assert (run["history"][0]["error"], run["history"][0]["other"]) == (0.5, 2)
    files = panels(run)
    images = [path for key, path in files.items() if run["history"][-1][f"{key}._type"] == "image-file"]
    assert [Image.open(path).format for path in images] == ["PNG"] * 4
    assert json.loads(files["report/temp_rature"].read_text()) == {
        "columns": ["a", "a_2", "b.c", "d"],
        "data": [["007", "1.5", 3, "1"], ["<b>=1+1", "n/a", None, "inf"]],
    }
    assert json.loads(files["report/notes"].read_text())["data"] == [["A note."]]


def test_jobs_of_a_multirun_keep_apart_and_have_true_exit_codes(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    (tmp_path / "multirun.yaml").touch()
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "swept.yaml")
    Path("swept.yaml").write_text("swept: {value: 1}")
    errors = [KeyboardInterrupt(), SystemExit(143), SIGTERMException(), ZeroDivisionError()]
    for number, error in enumerate(errors):
        with pytest.raises(type(error)), job(tmp_path / str(number), group="g"):
            raise error
    runs = [run for number in "0123" for run in read_runs(tmp_path / number)]
    assert [(run["exit_code"], run["group"]) for run in runs] == [
        (130, "g"),
        (143, "g"),
        (143, "g"),
        (1, "g"),
    ]
    assert len({run["id"] for run in runs} - {"shared"}) == 4
    assert not any(run["sweep"] or "swept" in run["config"] for run in runs)


@pytest.mark.slow
def test_a_killed_job_keeps_its_metrics_and_sync_joins_them_to_the_resumed_ones(tmp_path, server, warned):
    script = """
import pathlib, time
from kernwerk._runs.tracking import tracking
logger = {"_name_": "wandb", "project": "kernwerk", "mode": "offline"}
config = {"_name_": "mine", "resume": False, "overwrite": False, "logger": logger}
with tracking(config, pathlib.Path()) as tracker:
    for step in (1, 2, 3):
        tracker.log({"error": 1 / step}, step)
    time.sleep(200)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            wait_until(lambda: [steps(run["history"]) for run in read_runs(tmp_path)] == [[1, 2, 3]])
        finally:
            process.kill()
        process.communicate()  # The pipe closes once wandb's service has ended too.
    with job(tmp_path, resume=True) as tracker:
        finish(tracker, 2, 3, 4)
    killed, resumed = read_runs(tmp_path)
    assert (killed["exit_code"], resumed["id"], resumed["axes"]["*"]) == (None, killed["id"], "step")
    wandb_command("sync", *tmp_path.glob("wandb/offline-run-*"))
    (run,) = server.runs.values()
    assert (steps(run["history"].values()), run["exit_code"]) == ([1, 2, 3, 2, 3, 4], 0)
    assert not warned


def test_online_a_resumed_run_goes_on_and_an_overwritten_one_is_new(tmp_path, server, warned):
    for resume, logged in [(False, (1, 2, 3)), (True, (2, 3, 4)), (False, (1,))]:
        with job(tmp_path / "run", resume, mode="auto", checkpoint=True) as tracker:
            (tmp_path / "run/result.txt").write_text("1.5")
            finish(tracker, *logged)
    first, second = server.runs.values()
    assert (steps(first["history"].values()), steps(second["history"].values())) == ([1, 2, 3, 2, 3, 4], [1])
    assert (first["summary"]["validation/mse"], first["exit_code"]) == (1.5, 0)
    assert any(path.endswith(".table.json") for path in server.uploads)
    assert not warned


@pytest.mark.parametrize("fault", ["silent", 401, 500])
def test_a_server_that_fails_from_the_start_leaves_an_offline_run(tmp_path, server, warned, fault):
    server.fault = fault
    with job(tmp_path, mode="online", timeout=0.5) as tracker:
        finish(tracker, 1)
    (run,) = read_runs(tmp_path)
    assert (steps(run["history"]), run["exit_code"], len(warned)) == ([1], 0, 1)
    assert list(tmp_path.glob("wandb/*run-[0-9]*")) == [run["folder"]]


def test_without_a_server_the_command_succeeds_with_one_warning(kernwerk, server):
    server.close()
    finished = kernwerk(TINY, "logger=wandb logger.timeout=1")
    (run,) = read_runs(finished.folder)
    assert finished.metrics.items() <= run["summary"].items()
    (line,) = [line for line in finished.err.splitlines() if "wandb" in line]
    assert line.startswith("warning: wandb failed")
    assert f"wandb sync {run['folder']}" in line


@pytest.mark.parametrize(
    ("fault", "at_the_end"),
    [(401, False), *(pytest.param(f, True, marks=pytest.mark.slow) for f in (401, "silent"))],
)
def test_after_a_server_fails_later_the_advice_recovers_metrics(tmp_path, server, warned, fault, at_the_end):
    def uploaded(suffix):  # On a busy machine the short limit may pass first, which the advice mends too.
        paths = [*server.uploads, *map(str, tmp_path.glob("wandb/offline-run-*"))]
        return any(path.endswith(suffix) or "offline-run-" in path for path in paths)

    with job(tmp_path, mode="online", timeout=3) as tracker:
        tracker.log({"error": 1.0}, 1)
        wait_until(lambda: uploaded("requirements.txt"))
        server.fault = None if at_the_end else fault
        finish(tracker, 2)
        wait_until(lambda: not at_the_end or uploaded(".table.json"))
        server.fault = fault
    server.fault = None
    (advice,) = re.findall("`wandb (.*)`", "\n".join(str(warning.message) for warning in warned))
    wandb_command(*shlex.split(advice))
    (run,) = server.runs.values()
    assert (steps(run["history"].values()), run["summary"]["validation/mse"]) == ([1, 2], 1.5)


def test_when_wandbs_service_dies_the_job_goes_on_and_the_next_is_logged(tmp_path, warned):
    with job(tmp_path / "first") as tracker:
        tracker.log({"error": 1.0}, 1)
        service = wandb.setup().assert_service()._proc._process
        service.kill()
        service.wait()
        finish(tracker, 2, 3)
    assert [str(warning.message).partition(" (")[0] for warning in warned] == [
        "wandb failed",
        "wandb could not finish this run",
    ]
    with job(tmp_path / "second") as tracker:
        finish(tracker, 1)
    (run,) = read_runs(tmp_path / "second")
    assert (steps(run["history"]), run["exit_code"]) == ([1], 0)


def test_a_broken_wandb_costs_only_its_log(kernwerk, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    finished = kernwerk(TINY, "logger=wandb")
    assert finished.err.count("warning: This run is not logged to wandb, which failed (import of") == 1
    assert "validation/mse" in finished.metrics


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_plugin_has_wandb_run_until_the_job_ends(tmp_path, mode, warned):
    with job(tmp_path, mode=mode) as tracker:
        (logger,) = tracker.loggers
        assert isinstance(logger, WandbLogger)
        assert wandb.run is logger.experiment
        logger.finalize("success")  # As a Trainer does.
        wandb.run.log({"mine": 7})
        finish(tracker, 1)
    assert (wandb.run, warned) == (None, [])
    if mode == "disabled":
        assert not list(tmp_path.iterdir())
    else:
        assert read_runs(tmp_path)[0]["history"][0]["mine"] == 7


@pytest.mark.slow
def test_a_refused_resume_leaves_the_online_run_finished_and_its_config(kernwerk, server):
    assert kernwerk(TINY, "logger=wandb", out="a").metrics
    assert "had solver.lr" in kernwerk(TINY, "logger=wandb resume=true solver.lr=1", out="a").error
    (run,) = server.runs.values()
    assert (run["exit_code"], run["config"]["solver.lr"]) == (0, "auto")
    assert kernwerk(TINY, "logger=wandb resume=true trainer.max_epochs=3", out="a").metrics
    assert (len(server.runs), run["exit_code"], run["config"]["trainer.max_epochs"]) == (1, 0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN])
def test_the_stop_button_interrupts_a_trainer(tmp_path, server, monkeypatch, request, handler):
    class Stopped(BoringModel):
        def on_train_batch_end(self, *_):
            server.stop_runs = True
            self.logger.log_metrics({"error": 1.0}, 1)  # The server's answer to this says to stop.
            wait_until(lambda: False)

    def train():
        with job(tmp_path, mode="online") as tracker:
            Trainer(logger=tracker.loggers, accelerator="cpu", enable_checkpointing=False).fit(Stopped())

    monkeypatch.setitem(RunStopChecker.__init__.__kwdefaults__, "poll_interval", 0.1)  # Usually 15 seconds.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    with pytest.raises(KeyboardInterrupt):
        train()
    (run,) = server.runs.values()
    assert run["exit_code"] == 130


def test_the_advice_without_a_login_uploads_the_run(tmp_path, server, monkeypatch, warned):
    with monkeypatch.context() as patch:
        patch.delenv("WANDB_API_KEY")
        with job(tmp_path / "my runs", mode="auto") as tracker:
            finish(tracker, 1, 2)
    (warning,) = warned
    assert not server.runs
    wandb_command(*shlex.split(re.search("no wandb login.*`wandb (.*)`", str(warning.message))[1]))
    (run,) = server.runs.values()
    assert (steps(run["history"].values()), run["exit_code"]) == ([1, 2], 0)


@pytest.mark.parametrize(
    "setting",
    [{"mode": "of"}, {"checkpoint": "x"}, {"timeout": 0}, {"project": "a/b"}, {"tags": [""]}, {"nme": "a"}],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, setting):
    with pytest.raises(KernwerkError, match=next(iter(setting))), job(tmp_path, **setting):
        pass
    assert not (tmp_path / "wandb").exists()


@pytest.mark.slow
def test_the_agent_runs_each_job_in_its_own_folder_and_run(tmp_path, server, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    wandb_command("sweep", SWEEPS / "grid.yaml")
    short = {"trainer.max_epochs": 1, "data.test_rows": 16, "logger.tags": ["a", "b c"]}
    jobs = {
        "one": {"loss": "hsic", "solver.lr": 1e-5, "kernel@loss.input_kernel": "laplacian", **short},
        "two": {"loss": "mse", "solver.lr": 0.01, **short},
    }
    server.jobs = list(jobs.items())
    # The real command, but for its five seconds between looks at a job.
    script = (
        "import wandb.wandb_agent as a; a.Agent.POLL_INTERVAL = 0.2; from wandb.cli.cli import cli; cli()"
    )
    command = [sys.executable, "-c", script, "agent", "--count", "2", "team/kernwerk/sweep1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert server.runs.keys() == jobs.keys(), done.stderr
    assert "wandb sweep" not in done.stderr
    for name, values in jobs.items():
        run, metrics = server.runs[name], (tmp_path / f"runs/sweep1/{name}/metrics.json").read_text()
        assert (run["sweep"], run["groupName"], run["exit_code"]) == ("sweep1", "sweep1", 0)
        assert values.items() <= run["config"].items()
        assert run["summary"]["validation/mse"] == json.loads(metrics)["validation/mse"]
    assert server.runs["one"]["config"]["loss.estimator"] == "biased"


@pytest.mark.parametrize("name", ["grid.yaml", "bayes.yaml"])
def test_a_shipped_sweep_optimises_a_validation_metric_that_its_jobs_report(kernwerk, name):
    sweep = yaml.safe_load((SWEEPS / name).read_text())
    fixed = [word for word in sweep["command"] if "${" not in word and word != "logger=wandb"]
    swept = [f"{key}={spec.get('min') or spec['values'][-1]}" for key, spec in sweep["parameters"].items()]
    assert sweep["metric"]["name"].startswith("validation/")
    assert sweep["metric"]["name"] in kernwerk(fixed, swept, "trainer.max_steps=2").metrics


def test_a_sweep_on_a_test_metric_gets_a_warning(tmp_path, server, monkeypatch, warned):
    server.sweep = "metric: {name: target/mse}"
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    with job(tmp_path, mode="online") as tracker:
        finish(tracker, 1)
    chosen_on_test_rows, missing = (str(warning.message) for warning in warned)
    assert "optimises target/mse, so its best run is chosen on test rows" in chosen_on_test_rows
    assert "which this run lacks" in missing
