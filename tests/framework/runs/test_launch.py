"""Training in real processes: Kernwerk's own launcher, torchrun, joblib, and deaths."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Callback

from kernwerk import KernwerkWarning, load
from reference.processes import free_port, is_running, output_of, started, wait_until, workers_of
from reference.wandb_log import read_runs

TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
SHORT = f"{TABLE} model.width=16 model.dropout=0 trainer.max_epochs=4"
# Nothing here depends on the planned length, so a run can be cut at any step and given a new limit.
LONG = f"{TABLE} model.width=16 solver.patience=null solver.schedule=constant solver.warm_start=false"
# Its first checkpoint comes after two seconds, which this spends asleep.
ENDLESS = "trainer.max_steps=1000000 +callbacks.slow._target_=reference.slow_steps.SlowSteps"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@pytest.fixture(autouse=True)
def importable_references(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def steps_in(folder):
    return torch.load(f"{folder}/model.ckpt")["training"]["steps"]


def assert_same_model(first, second, rows):
    one, two = (load(folder).predict(rows) for folder in (first, second))
    assert np.abs(one - two).max() < 1e-3 * one.std()


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_joblib_runs_a_job_on_two_devices_with_one_wandb_run_and_a_failure_stops_no_other(kernwerk, table):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    # Joblib's processes are no forks, so these ranks begin in a new interpreter, as a user's do.
    joblib = "-m hydra/launcher=joblib hydra.launcher.n_jobs=2"
    with started(f"kernwerk {joblib} {SHORT} trainer.devices=0,2 logger=wandb out=s") as job:
        alone = kernwerk(SHORT)
        output = output_of(job, code=1)
    assert [output.count(text) for text in ("1 of 2 jobs failed", "Run folder", "Warning")] == [1, 1, 0], (
        output
    )
    assert sorted(path.name for path in Path("s").iterdir() if path.is_dir()) == ["0", "1"]
    (run,) = read_runs(Path("s/1"))
    assert (run["config"]["loss"], run["config"]["trainer.devices"], run["exit_code"]) == ("hsic", 2, 0)
    assert [row["epoch"] for row in run["history"] if "objective" in row] == [0, 1, 2, 3]
    assert run["summary"]["target/mse"] == pytest.approx(alone.metrics["target/mse"], rel=1e-3)
    assert run["group"].startswith("s-")
    assert_same_model(alone.folder, "s/1", table[1])


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_killed_run_resumes_to_the_same_result_in_the_same_wandb_run(kernwerk, table):
    with started(f"kernwerk {LONG} {ENDLESS} logger=wandb out=cut") as job:
        wait_until(Path("cut/model.ckpt").exists)
        assert "Another run is writing" in kernwerk(LONG, "resume=true", out="cut").error
        job.kill()
    with pytest.warns(KernwerkWarning, match="had not finished"):
        assert np.isfinite(load("cut").predict(table[1])).all()
    limit = f"trainer.max_steps={steps_in('cut') + 50}"
    assert (
        kernwerk(LONG, limit, "logger=wandb resume=true", out="cut").metrics == kernwerk(LONG, limit).metrics
    )
    first, second = (log.name for log in Path("cut").glob("wandb/offline-run-*/*.wandb"))
    assert first == second  # The name holds the run's id.


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_dead_rank_ends_the_job_and_leaves_a_checkpoint(table):
    with started(f"kernwerk {LONG} {ENDLESS} loss=mse trainer.devices=2 out=cut") as job:
        wait_until(Path("cut/model.ckpt").exists)
        workers = workers_of(job)
        os.kill(workers[1], signal.SIGKILL)
        output = output_of(job, code=1)
    assert "error: Rank 1 was killed" in output
    assert "Traceback" not in output
    assert not any(map(is_running, workers))
    assert steps_in("cut") > 0


class Terminate(Callback):
    def on_train_batch_end(self, *_):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_sigterm_in_training_gives_143_and_the_requeued_job_goes_on_on_one_device(
    kernwerk, table, monkeypatch
):
    settings = f"{LONG} model.dropout=0 trainer.precision=64 overwrite=true"
    with started(f"kernwerk {settings} {ENDLESS} trainer.devices=2 logger=wandb out=cut") as job:
        wait_until(Path("cut/model.ckpt").exists)
        job.terminate()
        assert "Traceback" not in output_of(job, code=143)
    limit = f"trainer.max_steps={steps_in('cut') + 20}"
    whole = kernwerk(settings, limit).metrics
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    usual = signal.getsignal(signal.SIGCHLD)
    with pytest.raises(SystemExit, match="143"):
        kernwerk(settings, limit, f"logger=wandb +callbacks.stop._target_={__name__}.Terminate", out="cut")
    signal.signal(signal.SIGCHLD, usual)
    assert [run["exit_code"] for run in read_runs(Path("cut"))] == [143, 143]
    assert kernwerk(settings, limit, out="cut").metrics == pytest.approx(whole, rel=1e-5, abs=1e-8)
    assert torch.load("cut/model.ckpt")["config"]["resume"]


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_two_torchrun_launchers_replace_a_run_and_share_one_wandb_run(kernwerk, table):
    alone = kernwerk(SHORT, "loss=mse logger=csv", out="a")
    Path("alone.ckpt").write_bytes((alone.folder / "model.ckpt").read_bytes())
    launcher = f"torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    command = f"-m kernwerk {SHORT} loss=mse logger=wandb callbacks=[checkpoint] overwrite=true out=a"
    with (
        started(f"{launcher} --node-rank=0 {command}") as one,
        started(f"{launcher} --node-rank=1 {command}") as other,
    ):
        assert [output_of(node).count("Run folder") for node in (one, other)] == [1, 0]
    (run,) = read_runs(alone.folder)
    assert run["config"]["trainer.num_nodes"] == 2
    assert_same_model("alone.ckpt", "a", table[1])
    files = {".kernwerk-run.json", "config.yaml", "metrics.json", "model.ckpt", "report.html"}
    assert set(os.listdir("a")) == files | {"checkpoints", "wandb"}
    assert [name[:6] for name in os.listdir("a/checkpoints")] == ["epoch="]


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
    shown = kernwerk("--cfg hydra --package hydra.launcher --resolve hydra/launcher=slurm", overrides)
    launcher = yaml.safe_load(shown.out)
    assert (launcher["nodes"], launcher["tasks_per_node"]) == layout
