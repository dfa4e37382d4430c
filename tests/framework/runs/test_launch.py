"""Whole jobs as real processes: Kernwerk's own launcher, torchrun, and deaths."""

import json
import os
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from kernwerk import KernwerkWarning, load
from reference.processes import is_running, output_of, started, wait_until, workers_of
from reference.wandb_log import read_run

TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
SHORT = f"{TABLE} model.width=16 model.dropout=0 trainer.max_epochs=4"
# Nothing here depends on the planned length, so a run can be cut at any step and given a new limit.
LONG = f"{TABLE} model.width=16 solver.patience=null solver.schedule=constant solver.warm_start=false"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


def wandb_runs(folder):
    return [read_run(log) for log in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))]


def steps_in(folder):
    return torch.load(f"{folder}/model.ckpt")["training"]["steps"]


@pytest.mark.slow
def test_a_sweep_of_two_device_jobs_leaves_a_folder_and_a_wandb_run_for_each(kernwerk, table):
    with started(f"kernwerk -m {SHORT} loss=hsic,mse trainer.devices=2 logger=wandb out=s") as job:
        output = output_of(job)
    assert (output.count("Run folder"), output.count("Warning")) == (2, 0), output
    assert sorted(path.name for path in Path("s").iterdir() if path.is_dir()) == ["0", "1"]
    groups = set()
    for number, loss in enumerate(["hsic", "mse"]):
        (run,) = wandb_runs(f"s/{number}")
        assert (run["config"]["loss"], run["config"]["trainer.devices"], run["exit_code"]) == (loss, 2, 0)
        assert [row["epoch"] for row in run["history"] if "objective" in row] == [0, 1, 2, 3]
        alone = kernwerk(SHORT, f"loss={loss}").metrics["target/mse"]
        assert run["summary"]["target/mse"] == pytest.approx(alone, rel=1e-3)
        groups.add(run["group"])
    (group,) = groups
    assert group.startswith("s-")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result_in_the_same_wandb_run(kernwerk, table):
    with started(f"kernwerk {LONG} trainer.max_steps=1000000 logger=wandb out=cut") as job:
        wait_until(Path("cut/model.ckpt").exists)
        assert "Another run is writing" in kernwerk(LONG, "resume=true", out="cut").error
        job.kill()
    with pytest.warns(KernwerkWarning, match="had not finished"):
        assert np.isfinite(load("cut").predict(table[1])).all()
    limit = f"trainer.max_steps={steps_in('cut') + 50}"
    with started(f"kernwerk {LONG} {limit} logger=wandb out=cut resume=true") as job:
        whole = kernwerk(LONG, limit).metrics
        output_of(job)
    assert json.loads(Path("cut/metrics.json").read_text()) == whole
    first, second = (log.name for log in Path("cut").glob("wandb/offline-run-*/*.wandb"))
    assert first == second  # The name holds the run's id.


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_which_then_resumes_on_one_device(kernwerk, table):
    settings = f"{LONG} model.dropout=0 trainer.precision=64"
    with started(f"kernwerk {settings} trainer.max_steps=1000000 trainer.devices=2 out=cut") as job:
        wait_until(Path("cut/model.ckpt").exists)
        workers = workers_of(job)
        os.kill(workers[1], signal.SIGKILL)
        output = output_of(job, code=1)
    assert "error: Rank 1 was killed" in output
    assert "Traceback" not in output
    assert not any(map(is_running, workers))
    limit = f"trainer.max_steps={steps_in('cut') + 20}"
    resumed = kernwerk(settings, limit, "resume=true", out="cut").metrics
    assert resumed == pytest.approx(kernwerk(settings, limit).metrics, rel=1e-5, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_sigterm_in_training_gives_143_and_the_requeued_job_goes_on(devices, kernwerk, table, monkeypatch):
    settings = f"{LONG} model.dropout=0 trainer.precision=64 overwrite=true"
    command = f"kernwerk {settings} trainer.max_steps=1000000 trainer.devices={devices} logger=wandb out=cut"
    with started(command) as job:
        wait_until(Path("cut/model.ckpt").exists)
        job.terminate()
        assert "Traceback" not in output_of(job, code=143)
    assert [run["exit_code"] for run in wandb_runs("cut")] == [143]
    limit = f"trainer.max_steps={steps_in('cut') + 20}"
    whole = kernwerk(settings, limit).metrics
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert kernwerk(settings, limit, out="cut").metrics == pytest.approx(whole, rel=1e-5, abs=1e-8)
    assert torch.load("cut/model.ckpt")["config"]["resume"]


@pytest.mark.slow
def test_a_refusal_by_the_first_rank_is_one_line(kernwerk, table):
    Path("taken").mkdir()
    Path("taken/metrics.json").write_text("{}")
    assert "metrics.json, which no run wrote" in kernwerk(SHORT, "trainer.devices=2", out="taken").error


@contextmanager
def two_nodes(first, second):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port}"
    with (
        started(f"{launcher} --node-rank=0 -m kernwerk {first}") as one,
        started(f"{launcher} --node-rank=1 -m kernwerk {second}") as other,
    ):
        yield one, other


@pytest.mark.slow
def test_two_torchrun_launchers_share_one_folder_and_one_wandb_run(kernwerk, table):
    with two_nodes(*[f"{SHORT} logger=wandb"] * 2) as nodes:
        assert [output_of(node).count("Run folder") for node in nodes] == [1, 0]
    (folder,) = Path("runs").iterdir()
    (run,) = wandb_runs(folder)
    assert run["config"]["trainer.num_nodes"] == 2
    one, two = (load(each).predict(table[1]) for each in (kernwerk(SHORT).folder, folder))
    assert np.abs(one - two).max() < 1e-3 * one.std()


@pytest.mark.slow
def test_launchers_with_different_overrides_are_refused(table):
    with two_nodes(f"{SHORT} seed=1", f"{SHORT} seed=2") as nodes:
        assert all("Rank 0 has seed=1, but rank 1 has 2" in output_of(node, code=1) for node in nodes)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    ["joblib hydra.launcher.n_jobs=2", "slurm_local trainer.devices=2"],
    ids=["joblib", "submitit"],
)
def test_a_launcher_runs_the_jobs_and_a_failure_stops_no_other(launcher, kernwerk, table):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    with started(f"kernwerk -m {SHORT} solver.lr=-1,0.003 hydra/launcher={launcher} out=s") as job:
        alone = kernwerk(SHORT, "solver.lr=0.003")
        assert "1 of 2 jobs failed" in output_of(job, code=1)
    one, two = (load(folder).predict(table[1]) for folder in (alone.folder, "s/1"))
    assert np.abs(one - two).max() < 1e-3 * one.std()


@pytest.mark.slow
def test_a_comparison_runs_under_submitit_on_all_devices(table):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    few = "data.test_path=shifted.csv model=linear trainer.max_steps=3 seeds=1 losses=[mae] baselines=[ridge]"
    command = f"kernwerk compare -m data.path=train.csv data.target=y {few} hydra/launcher=slurm_local out=s"
    with started(command, OMP_NUM_THREADS="2") as job:
        output_of(job)
    assert yaml.safe_load(Path("s/0/config.yaml").read_text())["trainer"]["devices"] == 2
    assert Path("s/0/comparison.csv").exists()


@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        ("trainer.devices=4 trainer.num_nodes=2", (2, 4)),
        ("trainer.devices=[0,2,3]", (1, 3)),
        ("trainer.devices=all", (1, 1)),
        ("trainer.devices=auto trainer.num_nodes=2 hydra.launcher.gpus_per_node=8", (2, 8)),
    ],
)
def test_the_slurm_config_follows_the_trainer_keys(overrides, layout, kernwerk):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    from kernwerk._config.composition import compose

    kernwerk("--cfg job")
    launcher = compose("task_train", ["hydra/launcher=slurm", *overrides.split()], True).hydra.launcher
    assert (launcher.nodes, launcher.tasks_per_node) == layout
