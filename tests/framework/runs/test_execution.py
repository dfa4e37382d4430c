"""What decides where a job runs and whether it goes on, with no process started."""

import signal
import warnings
from pathlib import Path

import pytest
import torch
import yaml

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk._distributed.devices import Devices
from kernwerk._registry.differences import first_difference
from kernwerk._runs import continuing
from kernwerk._runs.launch import job
from kernwerk._runs.launch.environment import rank_variables
from kernwerk._runs.signals import unwinding_on_sigterm
from kernwerk._runs.sweeps import sweep
from kernwerk._storage.checkpoint import read_checkpoint

TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"
RIDGE = f"{TABLE} model=linear solver=least_squares solver.validation_fraction=0.2"

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA fails")


@pytest.fixture(params=["driver too old", "card too old"])
def unusable_card(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param == "card too old")


@needs_no_gpu
@pytest.mark.parametrize("given", [1, "auto", [0]])
def test_auto_takes_the_cpu_where_the_card_does_not_work(given, unusable_card):
    with pytest.warns(KernwerkWarning, match=r"GPU 0, but cannot use it \(.+\)\. The CPU is used"):
        assert Devices.of({"devices": given}) == Devices("cpu")
    with pytest.raises(KernwerkError, match=r"cannot use it .* trainer\.accelerator=cpu"):
        Devices.of({"accelerator": "gpu", "devices": given})
    with warnings.catch_warnings(action="error"):
        assert Devices.of({"accelerator": "cpu"}) == Devices("cpu")


@needs_no_gpu
def test_a_run_beside_an_unusable_card_warns_once_and_ends_as_on_the_cpu(kernwerk, table, monkeypatch):
    expected = kernwerk(RIDGE).metrics
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # As importing Lightning leaves it.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    finished = kernwerk(RIDGE)
    assert (finished.metrics, finished.err.count("cannot use it")) == (expected, 1)
    with pytest.warns(KernwerkWarning):
        assert Devices.of({"devices": 2}) == Devices("cpu", (0, 1))


BATCH = {"JOB_ID": 12, "NTASKS": 4, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
STEP = BATCH | {"STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2, "PROCID": 3, "LOCALID": 1, "NODEID": 1}


@pytest.fixture
def slurm(monkeypatch):
    def export(variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return export


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-08]", "gpu07"), ("a[1],b[2-3]", "a1"), ("r[1,4]n[02-03]", "r1n02"), ("one,two", "one")],
)
def test_srun_s_variables_become_torchrun_s(nodes, first, slurm):
    slurm(STEP | {"STEP_NODELIST": nodes})
    found = rank_variables()
    port = found.pop("MASTER_PORT")
    assert found == {
        **{"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "1"},
        "MASTER_ADDR": first,
    }
    slurm({"STEP_ID": 1})
    assert rank_variables()["MASTER_PORT"] != port


@pytest.mark.parametrize("variables", [BATCH, BATCH | {"STEP_NUM_TASKS": 1}, STEP | {"PTY_PORT": 1}])
def test_a_batch_script_or_a_shell_under_slurm_waits_for_no_ranks(variables, slurm):
    slurm(variables)
    assert rank_variables() == {}


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("train", {"STEP_TASKS_PER_NODE": "3,1"}, "--ntasks-per-node"),
        ("train trainer.devices=3", {}, "started 4 processes"),
        ("predict run=a data.path=b", {}, "runs in one process"),
        ("train -m seed=0,1", {}, "every rank would run the whole sweep"),
    ],
)
def test_what_does_not_fit_srun_s_tasks_is_refused(command, more, message, slurm, kernwerk):
    slurm(STEP | {"STEP_NODELIST": "127.0.0.1"} | more)
    assert message in kernwerk(command).error


def test_sigterm_gives_143_even_if_the_code_that_it_stops_makes_something_else_of_it():
    def swallow():
        with pytest.raises(SystemExit):
            signal.raise_signal(signal.SIGTERM)

    def close_after_error(sigterm):
        try:
            with sigterm.deferred_after_error():
                raise RuntimeError
        finally:
            signal.raise_signal(signal.SIGTERM)
            closed.append(True)

    def fail_in_cleaning_up():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise RuntimeError

    def tell_the_loggers(sigterm):
        with pytest.raises(SystemExit, match="143"), sigterm.deferred_after_error():
            fail_in_cleaning_up()
        closed.append(True)

    closed, usual = [], {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGCHLD)}
    for block in (lambda _: swallow(), close_after_error, tell_the_loggers):
        with pytest.raises(SystemExit, match="143"), unwinding_on_sigterm() as sigterm:
            block(sigterm)
    signal.signal(signal.SIGCHLD, usual[signal.SIGCHLD])
    assert (closed, signal.getsignal(signal.SIGTERM)) == ([True, True], usual[signal.SIGTERM])


def test_ctrl_c_in_a_task_s_own_trainer_stays_an_interrupt():
    from pytorch_lightning import Trainer
    from pytorch_lightning.demos.boring_classes import BoringModel

    class Stopped(BoringModel):
        def on_train_start(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), unwinding_on_sigterm():
        Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Stopped())


@pytest.mark.slow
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
    variable, finished, changed, goes_on, kernwerk, table, monkeypatch
):
    kernwerk(RIDGE, out="a")
    if not finished:
        Path("a/metrics.json").unlink()
    monkeypatch.setenv(variable, "1")
    assert kernwerk(RIDGE, changed, "overwrite=true", out="a").code == 0
    assert read_checkpoint(Path("a"))["config"]["resume"] == goes_on


@pytest.mark.slow
def test_a_requeued_sweep_skips_what_it_has_already_overwritten(kernwerk, table, slurm):
    command = f"-m {RIDGE} overwrite=true"
    slurm({"JOB_ID": 1})
    kernwerk(command, "seed=0,1", out="s")
    slurm({"JOB_ID": 2})
    assert [kernwerk(command, "seed=0", out="s").out.count("; skipped") for _ in range(2)] == [0, 0]
    slurm({"RESTART_COUNT": 1})
    lines = [line for line in kernwerk(command, "seed=0,1", out="s").out.splitlines() if line[:4] == "Job "]
    assert ["; skipped" in line for line in lines] == [True, False]


@pytest.mark.parametrize("several", [False, True])
def test_the_jobs_of_a_sweep_share_a_wandb_group_whatever_form_the_logger_has(several, kernwerk, monkeypatch):
    own, named = {"_target_": "my.Logger"}, {"_name_": "wandb", "group": "mine"}
    resolve_config, seen = sweep.resolve_config, []

    def with_loggers(*arguments):
        loggers = [dict(own), dict(named), {"_name_": "wandb", "group": None}]
        return resolve_config(*arguments) | {"logger": loggers if several else loggers[0]}

    monkeypatch.setattr(sweep, "resolve_config", with_loggers)
    monkeypatch.setattr(job, "execute", lambda config, _: seen.append(config["logger"]))
    kernwerk("-m seed=0,1", out="s")
    assert seen[0] == seen[1]
    if several:
        assert (seen[0][:2], seen[0][2]["group"][:2]) == ([own, named], "s-")
    else:
        assert seen[0] == own


HSIC = {"_name_": "hsic", "kernel": {"_name_": "rbf", "sigma": 1}}


@pytest.mark.parametrize(
    ("now", "difference"),
    [
        ([HSIC | {"new": 1, "kernel": HSIC["kernel"] | {"new": {}}}], None),
        ([HSIC | {"kernel": {"_name_": "rbf", "sigma": 2}}], ("losses.0.kernel.sigma", 1, 2)),
        ([{"_target_": "my.Loss"}], ("losses.0", "hsic", "my.Loss")),
        ([HSIC, {"_name_": "mse"}], ("losses", ["hsic"], ["hsic", "mse"])),
        (None, ("losses", ["hsic"], None)),
    ],
)
def test_configs_differ_by_changed_settings_and_not_by_gained_ones(now, difference):
    before = {"_name_": "compare", "losses": [HSIC], "out": "a"}
    assert (
        first_difference(before, before | {"losses": now, "out": "b"}, continuing._IDENTITY_KEYS)
        == difference
    )


@pytest.mark.slow
def test_a_folder_whose_config_lacks_today_s_keys_can_be_resumed(kernwerk, table):
    command = f"{TABLE} model=linear loss=sum loss.losses=[hsic,mse] trainer.max_steps=2 resume=true"
    folder = kernwerk(command, out="a").folder
    config = yaml.safe_load((folder / "config.yaml").read_text())
    del config["loss"]["losses"][0]["estimator"], config["solver"]["patience"]
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "model.ckpt").unlink()
    assert "had loss.losses.1=mse, not mae" in kernwerk(command.replace("mse", "mae"), out="a").error
    assert kernwerk(command, out="a").code == 0
