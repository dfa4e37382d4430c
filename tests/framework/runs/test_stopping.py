"""How ranks start and stop under each launcher, with a task that trains nothing.

The command runs in this process, unless the claim is about its own death or its place among the ranks.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from reference.processes import children_output, free_port, is_running, output_of, started, wait_until
from reference.rank_task import VARIABLES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc"),
    pytest.mark.usefixtures("tasks", "forked"),
]

TWO = "attend trainer={devices:2,accelerator:cpu}"
SUBMITIT = "-m hydra/launcher=slurm_local"


def seen_by(rank):
    return json.loads(Path(f"rank{rank}.json").read_text())


def layout_of(rank):
    return [int(seen_by(rank)[name]) for name in VARIABLES[:5]]


def all_have_ended():
    return not any(is_running(pid) for rank in (0, 1) for pid in seen_by(rank)["pids"])


@pytest.fixture
def submitit(monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    # It would wait 15 seconds for the result of a job that has died, in case the file system is slow.
    monkeypatch.setattr("submitit.Job._results_timeout_s", 1)


def test_each_job_has_its_own_ranks_and_the_caller_keeps_its_own_state(kernwerk):
    def state():
        return dict(os.environ), [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]

    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # The one variable that the command sets.
    before = state()
    with children_output() as output:
        finished = kernwerk(TWO, "-m then=refuse,end who=1", out="s")
    assert state() == before
    assert finished.err.splitlines() == ["Job 0 failed: 1 refuses.", finished.error]
    assert (output.read_text().count("Run folder"), "Traceback" in output.read_text()) == (1, False)
    assert json.loads(Path("s/1/metrics.json").read_text()) == {"validation/error": 3}
    assert [layout_of(0), layout_of(1)] == [[0, 2, 0, 2, 0], [1, 2, 1, 2, 0]]
    assert seen_by(1)["MASTER_ADDR"] == "127.0.0.1"
    assert seen_by(0)["MASTER_PORT"] == seen_by(1)["MASTER_PORT"] is not None


@pytest.mark.parametrize(
    ("how", "code", "message"),
    [
        ("then=wait parent=SIGTERM", 143, ""),
        ("then=wait parent=SIGINT", 130, "interrupted"),
        ("then=interrupt", 130, "interrupted"),
        # Under nohup, the job outlives its terminal.
        ("then=wait parent=SIGHUP itself=SIGTERM who=1", 1, "error: Rank 1 was killed (Terminated)"),
    ],
    ids=["term", "int", "rank interrupted", "rank terminated"],
)
def test_a_signal_ends_all_ranks_and_their_workers_with_one_reason(
    how, code, message, kernwerk, request, capsys
):
    for number, handler in (signal.SIGHUP, signal.SIG_IGN), (signal.SIGINT, signal.default_int_handler):
        request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))
    with children_output() as output:
        try:
            finished = kernwerk(TWO, how)
            ended = finished.code, finished.err
        except SystemExit as error:
            ended = error.code, capsys.readouterr().err
    assert (ended[0], ended[1].partition(",")[0].strip(), output.read_text()) == (code, message, "")
    wait_until(all_have_ended)


def test_ranks_and_their_workers_end_when_the_command_is_killed():
    with started(f"kernwerk {TWO} then=wait parent=SIGKILL") as job:
        assert output_of(job, -signal.SIGKILL) == ""
    wait_until(all_have_ended)


def test_a_refusal_by_the_first_rank_before_the_task_is_one_line(kernwerk, job):
    job()
    with children_output() as output:
        assert "already holds a run" in kernwerk(TWO, out="a").error
    assert output.read_text() == ""


def test_a_file_that_a_task_leaves_open_is_whole_when_the_command_has_ended():
    with started("kernwerk careless") as job:
        output_of(job)
    assert pd.read_parquet("rows.parquet")["a"].tolist() == [1]


def test_a_killed_run_leaves_no_lock_with_the_workers_of_its_loader(kernwerk):
    with started("kernwerk attend then=wait out=cut"):
        wait_until(Path("ready").exists)
        assert "Another run is writing" in kernwerk("attend -m overwrite=true", out="cut").error
        worker = seen_by(0)["pids"][1]
        os.kill(worker, signal.SIGSTOP)
    try:
        assert kernwerk("attend resume=true", out="cut").code == 0
    finally:
        os.kill(worker, signal.SIGKILL)


def test_all_devices_become_one_process_where_gloo_cannot_start(kernwerk, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    finished = kernwerk("attend trainer={devices:all,accelerator:cpu}")
    assert finished.metrics == {"validation/error": 1}
    assert "falls back to one process. The ranks could not connect" in finished.err


def assert_stopped_by_sigterm(folder):
    record = json.loads(Path(folder, "job.json").read_text())
    assert ("SIGTERM" in record["error"], record["done"]) == (True, False)


def test_sigterm_to_a_job_of_joblib_ends_the_sweep():
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    joblib = "-m hydra/launcher=joblib hydra.launcher.n_jobs=2"
    with started(f"kernwerk attend then=wait itself=SIGTERM {joblib} out=s") as job:
        output_of(job, 143)
    assert_stopped_by_sigterm("s/0")


def test_submitit_fails_a_job_at_sigterm_and_requeues_one_which_goes_on_in_spite_of_overwrite(
    kernwerk, submitit
):
    finished = kernwerk("attend then=save itself=SIGTERM,SIGUSR2 overwrite=true", SUBMITIT, out="s")
    assert "1 of 2 jobs failed" in finished.error
    assert_stopped_by_sigterm("s/0")
    assert yaml.safe_load(Path("s/1/config.yaml").read_text())["resume"]


def test_submitit_starts_a_task_for_each_device_and_a_failure_stops_no_other_job(kernwerk, submitit):
    assert "1 of 2 jobs failed" in kernwerk(TWO, "seed=-1,0", SUBMITIT, out="s").error
    assert pd.read_csv("s/sweep.csv")["validation/error"][1] == 3
    assert [layout_of(0), layout_of(1)] == [[0, 2, 0, 2, 0], [1, 2, 1, 2, 0]]


def test_a_lone_task_of_submitit_starts_a_rank_for_each_of_all_devices(kernwerk, submitit, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert "validation/error is 3" in kernwerk("attend trainer={devices:all,accelerator:cpu}", SUBMITIT).out


@contextmanager
def srun(*commands):
    step = {
        "JOB_ID": 7,
        "STEP_NUM_TASKS": 2,
        "STEP_NUM_NODES": 2,
        "STEP_NODELIST": "127.0.0.[1-2]",
        "LOCALID": 0,
    }
    with ExitStack() as stack:
        jobs, port = [], str(free_port())
        for rank, command in enumerate(commands):
            own = {f"SLURM_{k}": str(v) for k, v in (step | {"PROCID": rank, "NODEID": rank}).items()}
            jobs.append(stack.enter_context(started(command, MASTER_PORT=port, **own)))
        yield jobs


def test_the_tasks_of_srun_share_one_job_which_ends_when_one_dies_even_if_no_collective_notices():
    with srun(*["kernwerk attend then=block"] * 2) as (first, second):
        wait_until(lambda: Path("blocked0").exists() and Path("blocked1").exists())
        second.kill()
        assert output_of(first, code=1).startswith("error: Rank 0 lost its connection")
    assert [layout_of(0), layout_of(1)] == [[0, 2, 0, 1, 0], [1, 2, 0, 1, 1]]
    assert len(list(Path("runs").iterdir())) == 1


def test_ranks_with_different_overrides_are_refused():
    with srun("kernwerk attend seed=1", "kernwerk attend seed=2") as jobs:
        assert all("Rank 0 has seed=1, but rank 1 has 2" in output_of(job, code=1) for job in jobs)
    assert not Path("runs").exists()
