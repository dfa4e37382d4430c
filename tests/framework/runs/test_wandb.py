"""Offline runs are read back from their files. Online runs go to a mock of wandb's server on loopback."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from logging import getLogger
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

from kernwerk import KernwerkError, Result
from kernwerk.report import Bars, Graph, HeatMap, Lines, Note, Table
from reference.processes import wait_until
from reference.wandb_log import read_runs
from reference.wandb_server import Server

SWEEPS = Path(__file__).parents[3] / "scripts/sweeps"
TINY = "data=synthetic data.n=64 data.features=3 data.test_rows=16 model=linear loss=mse trainer.max_epochs=2"
OFFLINE, ONLINE = "logger=wandb logger.mode=offline", "logger=wandb logger.mode=online"


@pytest.fixture
def server(monkeypatch):
    server = Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    yield server
    server.close()


def log_steps(run, *steps):
    for step in steps:
        run.log({"error": 1 / step}, step)


def logging(*steps):
    """The body of a task that logs these steps."""
    return lambda run: log_steps(run, *steps)


def refuse(run):
    raise KernwerkError("Other data.")


def steps(history):
    return [row["step"] for row in history if "error" in row]


def warnings_of(finished):
    assert finished.code == 0, finished.err
    return re.findall("^warning: (.*)", finished.err, re.MULTILINE)


def wandb_command(*words):
    """wandb's command line, in this process."""
    loggers = [(each, each.handlers[:], each.level) for each in (getLogger(), getLogger("wandb"))]
    try:
        from wandb.cli.cli import cli

        assert not cli.main([*map(str, words)], standalone_mode=False)
    finally:
        wandb.teardown()
        for logger, handlers, level in loggers:  # The command sets up logging for a process of its own.
            logger.handlers = handlers
            logger.setLevel(level)


def follow_advice(finished):
    (advice,) = re.findall("`wandb (.*)`", "\n".join(warnings_of(finished)))
    wandb_command(*shlex.split(advice))


def stored_id(folder):
    return (folder / "wandb/run-id.txt").read_text().strip()


def panels(run):
    """The file of each table and figure."""
    paths = {key: path for key, path in run["history"][-1].items() if key.endswith(".path")}
    return {key.removesuffix(".path"): run["folder"] / "files" / path for key, path in paths.items()}


@pytest.mark.slow
def test_a_refused_run_is_failed_and_its_correction_is_a_new_complete_run(kernwerk):
    options = f"{OFFLINE} logger.checkpoint=true"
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


def test_no_refusal_touches_a_finished_run_and_overwriting_deletes_only_its_files(job):
    folder = job(OFFLINE, body=refuse).folder
    job(OFFLINE)
    refused, run = read_runs(folder)
    assert job(OFFLINE, "resume=true", body=refuse).error
    assert job("overwrite=true", body=refuse).error
    assert (len(read_runs(folder)), stored_id(folder)) == (2, run["id"])
    (folder / f"wandb/offline-run-20260101_120000-{run['id']}-1").mkdir()  # As within one second.
    assert job("overwrite=true").metrics
    assert not [*folder.glob(f"wandb/*{run['id']}*"), *folder.glob("wandb/run-id.txt")]
    assert [each["id"] for each in read_runs(folder)] == [refused["id"]]
    assert all(path.exists() for path in (folder / "wandb").iterdir())  # No link dangles.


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


def test_the_project_follows_the_environment_and_logging_survives_a_dropped_setting(job, monkeypatch):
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
    (run,) = read_runs(job("logger=[wandb,csv] logger.mode=offline").folder)
    assert run["project"] == "thesis"


def test_every_kind_of_block_arrives(job):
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

    def report(run):
        run.log({"error": torch.tensor(0.5), "other": np.float32(2)}, 1)
        return Result("t", {}, Table("Results", ["mse"], [[1.5]]), blocks)

    (run,) = read_runs(job(OFFLINE, body=report).folder)
    assert (run["history"][0]["error"], run["history"][0]["other"]) == (0.5, 2)
    files = panels(run)
    images = [path for key, path in files.items() if run["history"][-1][f"{key}._type"] == "image-file"]
    assert [Image.open(path).format for path in images] == ["PNG"] * 4
    assert json.loads(files["report/temp_rature"].read_text()) == {
        "columns": ["a", "a_2", "b.c", "d"],
        "data": [["007", "1.5", 3, "1"], ["<b>=1+1", "n/a", None, "inf"]],
    }
    assert json.loads(files["report/notes"].read_text())["data"] == [["A note."]]


def test_jobs_of_a_multirun_keep_apart_and_have_true_exit_codes(job, tmp_path, monkeypatch, request):
    def end_with(error):
        def body(run):
            raise error

        return body

    def fail_in_cleaning_up(run):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise RuntimeError

    request.addfinalizer(partial(signal.signal, signal.SIGCHLD, signal.getsignal(signal.SIGCHLD)))
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    (tmp_path / "multirun.yaml").touch()
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "swept.yaml")
    Path("swept.yaml").write_text("swept: {value: 1}")
    run_job = partial(job, OFFLINE, "logger.group=g")
    assert run_job(body=end_with(KeyboardInterrupt), out="0").code == 130
    with pytest.raises(SystemExit, match="143"):
        run_job(body=fail_in_cleaning_up, out="1")
    for number, error in ("2", SIGTERMException), ("3", ZeroDivisionError):
        with pytest.raises(error):
            run_job(body=end_with(error), out=number)
    runs = [run for number in "0123" for run in read_runs(tmp_path / number)]
    assert [run["exit_code"] for run in runs] == [130, 143, 143, 1]
    assert {run["group"] for run in runs} == {"g"}
    assert len({run["id"] for run in runs} - {"shared"}) == 4
    assert not any(run["sweep"] or "swept" in run["config"] for run in runs)


def test_a_killed_job_keeps_its_metrics_and_sync_joins_them_to_the_resumed_ones(job, server):
    def copy_what_a_kill_would_leave(run):
        log_steps(run, 1, 2, 3)
        wait_until(lambda: [steps(each["history"]) for each in read_runs(run.folder)] == [[1, 2, 3]])
        shutil.copytree(run.folder, "killed", symlinks=True)

    job(OFFLINE, body=copy_what_a_kill_would_leave)
    finished = job(OFFLINE, "resume=true", body=logging(2, 3, 4), out="killed")
    killed, resumed = read_runs(finished.folder)
    assert (killed["exit_code"], resumed["id"], resumed["axes"]["*"]) == (None, killed["id"], "step")
    wandb_command("sync", *finished.folder.glob("wandb/offline-run-*"))
    (run,) = server.runs.values()
    assert (steps(run["history"].values()), run["exit_code"]) == ([1, 2, 3, 2, 3, 4], 0)
    assert warnings_of(finished) == []


def test_online_a_resumed_run_goes_on_a_refusal_leaves_it_finished_and_an_overwritten_one_is_new(job, server):
    def run_job(words, *logged):
        def body(run):
            (run.folder / "result.csv").write_text("1.5")
            log_steps(run, *logged)

        assert warnings_of(job("logger=wandb logger.checkpoint=true", words, body=body)) == []

    run_job("", 1, 2, 3)
    assert job("logger=wandb resume=true size=5", body=refuse).error
    (first,) = server.runs.values()
    assert (first["exit_code"], first["config"]["size"]) == (0, 3)
    run_job("resume=true size=4", 2, 3, 4)
    run_job("overwrite=true", 1)
    first, second = server.runs.values()
    assert (steps(first["history"].values()), steps(second["history"].values())) == ([1, 2, 3, 2, 3, 4], [1])
    assert (first["summary"]["validation/mse"], first["config"]["size"], first["exit_code"]) == (1.5, 4, 0)
    assert any(path.endswith(".table.json") for path in server.uploads)


@pytest.mark.parametrize("fault", ["silent", 401, 500, "absent"])
def test_a_server_that_fails_from_the_start_leaves_an_offline_run_and_one_warning(job, server, fault):
    if fault == "absent":
        server.close()
    server.fault = fault
    finished = job(ONLINE, "logger.timeout=0.5", body=logging(1))
    (run,) = read_runs(finished.folder)
    assert (steps(run["history"]), run["exit_code"]) == ([1], 0)
    assert finished.metrics.items() <= run["summary"].items()
    assert list(finished.folder.glob("wandb/*run-[0-9]*")) == [run["folder"]]
    (line,) = [line for line in finished.err.splitlines() if "wandb" in line]
    assert line.startswith("warning: wandb failed")
    assert f"wandb sync {run['folder']}" in line


@pytest.mark.parametrize(
    ("fault", "at_the_end"),
    [(401, False), *(pytest.param(f, True, marks=pytest.mark.slow) for f in (401, "silent"))],
)
def test_after_a_server_fails_later_the_advice_recovers_metrics(job, server, monkeypatch, fault, at_the_end):
    def uploaded(suffix):  # On a busy machine the short limit may pass first, which the advice mends too.
        paths = [*server.uploads, *map(str, Path("a").glob("wandb/offline-run-*"))]
        return any(path.endswith(suffix) or "offline-run-" in path for path in paths)

    def body(run):
        def finalize(status):  # It is called once the result is logged, and before wandb's run is finished.
            wait_until(lambda: not at_the_end or uploaded(".table.json"))
            server.fault = fault

        monkeypatch.setattr(run.loggers[0], "finalize", finalize)
        log_steps(run, 1)
        wait_until(lambda: uploaded("requirements.txt"))
        server.fault = None if at_the_end else fault
        log_steps(run, 2)

    finished = job(ONLINE, "logger.timeout=3", body=body)
    server.fault = None
    follow_advice(finished)
    (run,) = server.runs.values()
    assert (steps(run["history"].values()), run["summary"]["validation/mse"]) == ([1, 2], 1.5)


def test_when_wandbs_service_dies_the_job_goes_on_and_the_next_is_logged(job):
    def kill_the_service(run):
        log_steps(run, 1)
        service = wandb.setup().assert_service()._proc._process
        service.kill()
        service.wait()
        log_steps(run, 2, 3)

    warned = warnings_of(job(OFFLINE, body=kill_the_service))
    assert [text.partition(" (")[0] for text in warned] == ["wandb failed", "wandb could not finish this run"]
    (run,) = read_runs(job(OFFLINE, body=logging(1), out="second").folder)
    assert (steps(run["history"]), run["exit_code"]) == ([1], 0)


def test_a_broken_wandb_costs_only_its_log(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    finished = job("logger=wandb")
    assert finished.err.count("warning: This run is not logged to wandb, which failed (import of") == 1
    assert "validation/mse" in finished.metrics


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_plugin_has_wandb_run_until_the_job_ends(job, mode):
    def body(run):
        (logger,) = run.loggers
        assert isinstance(logger, WandbLogger)
        assert wandb.run is logger.experiment
        logger.finalize("success")  # As a Trainer does.
        wandb.run.log({"mine": 7})

    finished = job(f"logger=wandb logger.mode={mode}", body=body)
    assert (wandb.run, warnings_of(finished)) == (None, [])
    if mode == "disabled":
        assert not (finished.folder / "wandb").exists()
    else:
        assert read_runs(finished.folder)[0]["history"][0]["mine"] == 7


def test_the_stop_button_interrupts_a_trainer(job, server, monkeypatch, request):
    class Stopped(BoringModel):
        def on_train_batch_end(self, *_):
            server.stop_runs = True
            self.logger.log_metrics({"error": 1.0}, 1)  # The server's answer to this says to stop.
            wait_until(lambda: False)

    def train(run):
        Trainer(logger=run.loggers, accelerator="cpu", enable_checkpointing=False).fit(Stopped())

    monkeypatch.setitem(RunStopChecker.__init__.__kwdefaults__, "poll_interval", 0.1)  # Usually 15 seconds.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, usual))
    assert job(ONLINE, body=train).code == 130
    (run,) = server.runs.values()
    assert run["exit_code"] == 130


def test_the_advice_without_a_login_uploads_the_run(job, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("WANDB_API_KEY")
        finished = job("logger=wandb", body=logging(1, 2), out="my runs")
    (warning,) = warnings_of(finished)
    assert ("no wandb login" in warning, len(server.runs)) == (True, 0)
    follow_advice(finished)
    (run,) = server.runs.values()
    assert (steps(run["history"].values()), run["exit_code"]) == ([1, 2], 0)


@pytest.mark.slow
def test_the_agent_runs_a_job_in_the_folder_and_the_run_of_its_id(tmp_path, server, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    wandb_command("sweep", SWEEPS / "grid.yaml")
    short = {"trainer.max_epochs": 1, "data.test_rows": 16, "logger.tags": ["a", "b c"]}
    values = {"loss": "hsic", "solver.lr": 1e-5, "kernel@loss.input_kernel": "laplacian", **short}
    server.jobs = [("one", values)]
    # The real command, but for its five seconds between looks at a job.
    script = (
        "import wandb.wandb_agent as a; a.Agent.POLL_INTERVAL = 0.2; from wandb.cli.cli import cli; cli()"
    )
    command = [sys.executable, "-c", script, "agent", "--count", "1", "team/kernwerk/sweep1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert list(server.runs) == ["one"], done.stderr
    assert "wandb sweep" not in done.stderr
    run, metrics = server.runs["one"], (tmp_path / "runs/sweep1/one/metrics.json").read_text()
    assert (run["sweep"], run["groupName"], run["exit_code"]) == ("sweep1", "sweep1", 0)
    assert values.items() <= run["config"].items()
    assert run["summary"]["validation/mse"] == json.loads(metrics)["validation/mse"]
    assert run["config"]["loss.estimator"] == "biased"


@pytest.mark.parametrize("name", ["grid.yaml", "bayes.yaml"])
def test_a_shipped_sweep_optimises_a_validation_metric_that_its_jobs_report(kernwerk, name):
    sweep = yaml.safe_load((SWEEPS / name).read_text())
    fixed = [word for word in sweep["command"] if "${" not in word and word != "logger=wandb"]
    swept = [f"{key}={spec.get('min') or spec['values'][-1]}" for key, spec in sweep["parameters"].items()]
    assert sweep["metric"]["name"].startswith("validation/")
    assert sweep["metric"]["name"] in kernwerk(fixed, swept, "trainer.max_steps=2").metrics


def test_a_sweep_on_a_test_metric_gets_a_warning(job, server, monkeypatch):
    server.sweep = "metric: {name: target/mse}"
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    chosen_on_test_rows, missing = warnings_of(job(ONLINE))
    assert "optimises target/mse, so its best run is chosen on test rows" in chosen_on_test_rows
    assert "which this run lacks" in missing
