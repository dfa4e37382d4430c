"""How ranks start and stop under each launcher, with a task that trains nothing."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from reference import rank_task
from reference.processes import is_running, output_of, started, wait_until

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc"),
    pytest.mark.usefixtures("tasks"),
]

TWO = "attend trainer={devices:2,accelerator:cpu}"


def seen_by(rank):
    return json.loads(Path(f"rank{rank}.json").read_text())


def layout_of(rank):
    return [int(seen_by(rank)[name]) for name in rank_task.VARIABLES[:5]]


def all_have_ended():
    return not any(is_running(pid) for rank in (0, 1) for pid in seen_by(rank)["pids"])


@pytest.mark.slow
def test_ranks_have_their_variables_and_the_caller_keeps_its_own_state(kernwerk):
    def state():
        return dict(os.environ), [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]

    before = state()
    assert kernwerk(TWO).metrics == {"validation/error": 3}
    assert state() == before
    assert [layout_of(0), layout_of(1)] == [[0, 2, 0, 2, 0], [1, 2, 1, 2, 0]]
    assert seen_by(1)["MASTER_ADDR"] == "127.0.0.1"
    assert seen_by(0)["MASTER_PORT"] == seen_by(1)["MASTER_PORT"] is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "code", "output"),
    [
        (signal.SIGTERM, 143, ""),
        pytest.param(signal.SIGINT, 130, "interrupted\n", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -signal.SIGKILL, "", marks=pytest.mark.slow),
    ],
    ids=["term", "int", "kill"],
)
def test_a_signal_to_the_command_ends_its_ranks_and_their_workers(number, code, output):
    with started(f"kernwerk {TWO} then=wait") as job:
        wait_until(Path("ready").exists)
        job.send_signal(number)
        assert output_of(job, code) == output
    wait_until(all_have_ended)


@pytest.mark.slow
def test_a_job_under_nohup_outlives_its_terminal():
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with started(f"kernwerk {TWO} then=wait") as job:
            wait_until(Path("ready").exists)
            job.send_signal(signal.SIGHUP)
            os.kill(seen_by(1)["pids"][0], signal.SIGTERM)
            assert output_of(job, code=1).startswith("error: Rank 1 was killed (Terminated)")
    finally:
        signal.signal(signal.SIGHUP, usual)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "code", "output"),
    [("then=interrupt", 130, "interrupted\n"), ("then=refuse who=1", 1, "error: 1 refuses.\n")],
    ids=["interrupt", "refuse"],
)
def test_one_rank_ends_them_all_with_its_own_reason(how, code, output):
    with started(f"kernwerk {TWO} {how}") as job:
        assert output_of(job, code) == output
    wait_until(all_have_ended)


@pytest.mark.slow
def test_a_killed_run_leaves_no_lock_with_the_workers_of_its_loader(kernwerk):
    with started("kernwerk attend then=wait out=cut"):
        wait_until(Path("ready").exists)
        worker = seen_by(0)["pids"][1]
        os.kill(worker, signal.SIGSTOP)
    try:
        assert kernwerk("attend resume=true", out="cut").code == 0
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.slow
def test_joblib_runs_jobs_of_several_ranks():
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    with started(f"kernwerk {TWO} -m hydra/launcher=joblib hydra.launcher.n_jobs=2 out=s") as job:
        assert "validation/error is 3" in output_of(job)


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "code"), [("joblib hydra.launcher.n_jobs=2", 143), ("slurm_local", 1)])
def test_sigterm_ends_a_job_that_has_its_own_process(launcher, code):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    with started(f"kernwerk attend -m then=wait hydra/launcher={launcher} out=s") as job:
        wait_until(Path("ready").exists)
        os.kill(seen_by(0)["pids"][0], signal.SIGTERM)
        output_of(job, code)
    record = json.loads(Path("s/0/job.json").read_text())
    assert ("SIGTERM" in record["error"], record["done"]) == (True, False)


@pytest.mark.slow
def test_submitit_requeues_a_training_which_goes_on_in_spite_of_overwrite(table):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    data = "data=table data.path=train.csv data.target=y data.drop=kind model.width=8 solver.patience=null"
    command = f"kernwerk -m {data} trainer.max_steps=1000000 overwrite=true hydra/launcher=slurm_local out=s"

    def task_of_submitit():
        (controller,) = Path("s/.submitit").glob("[0-9]*/")
        return int(Path(f"/proc/{controller.name}/task/{controller.name}/children").read_text())

    with started(command) as job:
        wait_until(Path("s/0/model.ckpt").exists)
        try:
            os.kill(task_of_submitit(), signal.SIGUSR2)
            wait_until(lambda: torch.load("s/0/model.ckpt")["config"]["resume"])
        finally:
            os.kill(task_of_submitit(), signal.SIGTERM)
        assert "stopped by SIGTERM" in output_of(job, code=1)


@contextmanager
def srun(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    step = {
        "JOB_ID": 7,
        "STEP_NUM_TASKS": 2,
        "STEP_NUM_NODES": 2,
        "STEP_NODELIST": "127.0.0.[1-2]",
        "LOCALID": 0,
    }
    with ExitStack() as stack:
        jobs = []
        for rank in (0, 1):
            own = {f"SLURM_{k}": str(v) for k, v in (step | {"PROCID": rank, "NODEID": rank}).items()}
            jobs.append(stack.enter_context(started(command, MASTER_PORT=port, **own)))
        yield jobs


@pytest.mark.slow
def test_a_task_of_srun_ends_when_another_dies_even_if_its_collective_does_not_notice():
    with srun("kernwerk attend then=block") as (first, second):
        wait_until(lambda: Path("blocked0").exists() and Path("blocked1").exists())
        second.kill()
        assert output_of(first, code=1).startswith("error: Rank 0 lost touch")


@pytest.mark.slow
def test_all_devices_become_one_process_where_gloo_cannot_start(kernwerk, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    finished = kernwerk("attend trainer={devices:all,accelerator:cpu}")
    assert finished.metrics == {"validation/error": 1}
    assert "falls back to one process. The ranks could not connect" in finished.err


@pytest.mark.slow
def test_the_tasks_of_srun_share_one_job():
    with srun("kernwerk attend") as jobs:
        assert [output_of(job).count("Run folder") for job in jobs] == [1, 0]
    assert [layout_of(0), layout_of(1)] == [[0, 2, 0, 1, 0], [1, 2, 0, 1, 1]]
    (metrics,) = Path("runs").glob("*/metrics.json")
    assert json.loads(metrics.read_text()) == {"validation/error": 3}
