"""What decides where a job runs and whether it goes on, with no process started."""

import os
import signal
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from pytorch_lightning import Trainer
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loggers.logger import DummyLogger
from torch import distributed

from kernwerk import KernwerkWarning, check_device
from reference.rank_task import VARIABLES

TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"
RIDGE = f"{TABLE} model=linear solver=least_squares solver.validation_fraction=0.2"

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA fails")


@needs_no_gpu
@pytest.mark.parametrize("fault", ["driver too old", "card too old"])
def test_auto_takes_the_cpu_where_the_card_does_not_work(fault, job, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: fault == "card too old")
    with pytest.warns(KernwerkWarning, match=r"GPU 0, but cannot use it \(.+\)\. The CPU is used"):
        assert check_device("auto").type == "cpu"
    for given in ("auto", "[0]"):
        finished = job(f"trainer={{devices:{given}}}", out=None)
        assert (finished.code, finished.err.count("The CPU is used")) == (0, 1)
    assert "). Use trainer.accelerator=cpu" in job("trainer={accelerator:gpu}").error
    assert job("trainer={accelerator:cpu}").err == ""


@needs_no_gpu
def test_a_run_beside_an_unusable_card_warns_once_and_ends_as_on_the_cpu(kernwerk, table, monkeypatch):
    expected = kernwerk(RIDGE).metrics
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # As importing Lightning leaves it.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    finished = kernwerk(RIDGE)
    assert (finished.metrics, finished.err.count("cannot use it")) == (expected, 1)
    monkeypatch.setattr(distributed, "is_available", lambda: False)
    two = kernwerk(RIDGE, "trainer.devices=2")  # It gets as far as starting two CPU ranks.
    assert ("The CPU is used" in two.err, "cannot connect ranks" in two.error) == (True, True)


BATCH = {"JOB_ID": 12, "NTASKS": 4, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
STEP = BATCH | {"STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2, "PROCID": 3, "LOCALID": 1, "NODEID": 1}


@pytest.fixture
def slurm(monkeypatch):
    def export(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return export


@pytest.fixture
def joins(monkeypatch):
    """The variables with which each job tried to join its ranks. None connects."""

    def record(*_, **__):
        seen.append({name: os.environ[name] for name in VARIABLES})
        raise RuntimeError("No network")

    seen = []
    monkeypatch.setattr(distributed, "init_process_group", record)
    return seen


def test_srun_s_variables_become_torchrun_s(slurm, job, joins):
    hosts = {"gpu[07-08]": "gpu07", "a[1],b[2-3]": "a1", "r[1,4]n[02-03]": "r1n02", "one,two": "one"}
    before = dict(os.environ)
    for step, nodes in enumerate(hosts):
        slurm(STEP | {"STEP_NODELIST": nodes, "STEP_ID": step})
        assert "could not connect" in job("trainer={accelerator:cpu}").error
    assert len({found.pop("MASTER_PORT") for found in joins}) == 4
    layout = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "1"}
    assert joins == [layout | {"MASTER_ADDR": first} for first in hosts.values()]
    assert {name: value for name, value in os.environ.items() if name in VARIABLES} == {
        name: value for name, value in before.items() if name in VARIABLES
    }


@pytest.mark.parametrize("variables", [BATCH, BATCH | {"STEP_NUM_TASKS": 1}, STEP | {"PTY_PORT": 1}])
def test_a_batch_script_or_a_shell_under_slurm_waits_for_no_ranks(variables, slurm, job, joins):
    slurm(variables)
    assert (job().code, joins) == (0, [])


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("train", {"STEP_TASKS_PER_NODE": "3,1"}, "--ntasks-per-node"),
        ("train trainer.devices=3", {}, "started 4 processes"),
        ("predict run=a data.path=b", {}, "runs in one process"),
        ("train -m seed=0,1", {}, "every rank would run the whole sweep"),
    ],
)
def test_what_does_not_fit_srun_s_tasks_is_refused(command, more, message, slurm, kernwerk, joins):
    slurm(STEP | {"STEP_NODELIST": "127.0.0.1"} | more)
    assert message in kernwerk(command).error


class TerminatedWhileClosing(DummyLogger):
    def finalize(self, status):
        signal.raise_signal(signal.SIGTERM)
        Path("closed").touch()


def test_sigterm_gives_143_even_if_the_code_that_it_stops_makes_something_else_of_it(job):
    def swallow(run):
        with pytest.raises(SystemExit):
            signal.raise_signal(signal.SIGTERM)

    def fail(run):
        raise RuntimeError

    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGCHLD)}
    for body, words in (swallow, ""), (fail, f"+logger._target_={__name__}.TerminatedWhileClosing"):
        with pytest.raises(SystemExit, match="143"):
            job(words, body=body, out=None)
    signal.signal(signal.SIGCHLD, usual[signal.SIGCHLD])
    assert (Path("closed").exists(), signal.getsignal(signal.SIGTERM)) == (True, usual[signal.SIGTERM])


def test_ctrl_c_in_a_task_s_own_trainer_stays_an_interrupt(job):
    class Stopped(BoringModel):
        def on_train_start(self):
            raise KeyboardInterrupt

    trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    assert job(body=lambda run: trainer.fit(Stopped())).code == 130


@pytest.mark.parametrize(
    ("variable", "finished", "changed", "goes_on"),
    [
        ("SLURM_RESTART_COUNT", False, "", True),
        ("TORCHELASTIC_RESTART_COUNT", False, "", True),
        ("UNRELATED", False, "", False),
        ("SLURM_RESTART_COUNT", True, "", False),
        ("SLURM_RESTART_COUNT", False, "seed=1", False),
    ],
)
def test_a_requeued_job_goes_on_from_its_own_checkpoint_only(
    variable, finished, changed, goes_on, job, monkeypatch
):
    def save(run):
        resumed.append(run.resume)
        torch.save({"format_version": 4, "config": run.config}, run.folder / "model.ckpt")

    resumed = []
    job(body=save)
    if not finished:
        Path("a/metrics.json").unlink()
        Path("a/config.yaml").unlink()
    monkeypatch.setenv(variable, "1")
    assert job(changed, "overwrite=true", body=save).code == 0
    assert resumed == [False, goes_on]


def test_a_requeued_sweep_skips_what_it_has_already_overwritten(job, slurm):
    command = "-m overwrite=true"
    slurm({"JOB_ID": 1})
    job(command, "seed=0,1")
    slurm({"JOB_ID": 2})
    assert [job(command, "seed=0").out.count("; skipped") for _ in range(2)] == [0, 0]
    slurm({"RESTART_COUNT": 1})
    lines = [line for line in job(command, "seed=0,1").out.splitlines() if line[:4] == "Job "]
    assert ["; skipped" in line for line in lines] == [True, False]


def test_the_jobs_of_a_sweep_share_a_wandb_group_whatever_form_the_logger_has(job):
    def loggers_of(words):
        seen = []
        job("-m", words, body=lambda run: seen.append(run.config["logger"]), out=None)
        return seen

    first, second = loggers_of("seed=0,1 logger=[csv,wandb] logger.mode=disabled")
    assert (first, first[0], first[1]["group"][:5]) == (second, {"_name_": "csv"}, "run0-")
    assert loggers_of("logger=wandb logger.mode=disabled logger.group=mine")[0]["group"] == "mine"
    assert "group" not in loggers_of("+logger._target_=pytorch_lightning.loggers.CSVLogger")[0]


def test_a_run_is_resumed_unless_a_setting_has_changed_even_if_it_lacks_today_s_keys(job):
    hsic = "{_name_:hsic,input_kernel:{_name_:rbf,sigma:1}}"
    job(f"losses=[{hsic}]")
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    del config["losses"][0]["estimator"], config["losses"][0]["input_kernel"]["learnable"], config["size"]
    Path("a/config.yaml").write_text(yaml.safe_dump(config))
    differences = {
        f"[{hsic.replace(':1', ':2')}]": "losses.0.input_kernel.sigma=1, not 2",
        f"[{hsic.replace(':1', ':1,learnable:true')}]": "losses.0.input_kernel.learnable=False, not True",
        "[{_target_:torch.nn.L1Loss}]": "losses.0=hsic, not torch.nn.L1Loss",
        f"[{hsic},mse]": "losses=['hsic'], not ['hsic', 'mse']",
        "null": "losses=['hsic'], not None",
    }
    for losses, difference in differences.items():
        assert f"had {difference}." in job(f"losses={losses} resume=true").error
    assert job(f"losses=[{hsic}] size=4 resume=true").code == 0


def test_any_text_in_a_stored_config_is_read_back_as_it_was(job):
    data = {"names": ["".join(parts) for parts in product(["", "\\", "${", "$", "a}", "\x0b"], repeat=3)]}
    job(body=lambda run: run.config.update(data=data))
    assert OmegaConf.to_container(OmegaConf.load("a/config.yaml").data, resolve=True) == data
    assert job(f"-cp {Path('a').resolve()} resume=true").code == 0  # It finds no difference.
