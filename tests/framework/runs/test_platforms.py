"""The rules of Windows, macOS and a GPU, imitated."""

import errno
import io
import locale
import os
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from torch import distributed

from kernwerk import KernwerkError, load, write_csv
from kernwerk_plugins.hsic import hsic_test

TINY = "data=table data.path=train.csv data.drop=kind model=linear loss=mse trainer.max_epochs=2"
ATTEMPTS = 7  # At each write, with three seconds of pauses between them.


@pytest.fixture
def in_use(monkeypatch):
    """An open file cannot be replaced. The list has a file's name for each further attempt that fails."""

    def replace(source, target):
        is_open = {os.path.realpath(source), os.path.realpath(target)} & {
            file.path for file in psutil.Process().open_files()
        }
        if is_open or (Path(target).name in refusals and not refusals.remove(Path(target).name)):
            raise PermissionError(errno.EACCES, "Access is denied")
        usual(source, target)

    usual, refusals = os.replace, []
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return refusals


@pytest.fixture
def narrow_encoding():
    usual = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C")
    yield
    locale.setlocale(locale.LC_CTYPE, usual)


def test_a_logged_run_under_the_rules_of_windows(
    kernwerk, table, in_use, narrow_encoding, slow_steps, monkeypatch
):
    table[0].rename(columns={"y": "Δload"}).to_csv("train.csv", index=False)
    in_use += ["model.ckpt"] * (ATTEMPTS + 1) + ["metrics.csv"] * ATTEMPTS
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        finished = kernwerk(TINY, "data.target=[Δload,a] logger=csv")
    assert finished.code == 0, finished.err
    assert rb"\u0394load" in output.buffer.getvalue()
    assert ("checkpoint was skipped" in finished.err, "New rows wait" in finished.err) == (True, True)
    log = pd.read_csv(finished.folder / "csv/metrics.csv")
    assert (log["objective"].count(), log["source/mse/Δload"].count()) == (2, 1)
    assert load(finished.folder).shape.outputs == ("Δload", "a")


def test_a_write_waits_for_a_reader_and_then_names_the_file(in_use):
    in_use.append("t.csv")
    write_csv(pd.DataFrame({"a": [1]}), "t.csv")
    with open("t.csv"), pytest.raises(KernwerkError, match=r"t\.csv: Access is denied\. Close any program"):
        write_csv(pd.DataFrame({"a": [2]}), "t.csv")
    assert (os.listdir(), pd.read_csv("t.csv")["a"].tolist()) == (["t.csv"], [1])


@pytest.mark.parametrize(
    ("platform", "per_node", "nccl", "wanted", "advice"),
    [
        ("darwin", 2, False, ("gloo", "lo0"), "trainer.devices=1"),
        ("win32", 2, False, ("gloo", None), "trainer.devices=1"),
        ("linux", 1, True, ("cpu:gloo,cuda:nccl", None), "GLOO_SOCKET_IFNAME"),
    ],
)
def test_how_two_gpus_connect(platform, per_node, nccl, wanted, advice, job, monkeypatch):
    def failing(backend, *_, **__):
        seen.append((backend, os.environ.get("GLOO_SOCKET_IFNAME")))
        raise RuntimeError("Gloo connectFullMesh failed")

    seen, ones = [], torch.ones
    launcher = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1"}
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: per_node)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "ones", lambda *size, device: ones(*size))
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: nccl)
    monkeypatch.setattr(distributed, "init_process_group", failing)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert advice in job().error
    assert seen == [wanted]


def test_compare_takes_the_cores_beside_a_gpu_and_one_process_if_ranks_cannot_start(kernwerk, monkeypatch):
    command = "compare data.path=absent.csv data.target=y data.group=site"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(distributed, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("It looked for a GPU."))
    alone = kernwerk(command)  # It gets as far as reading its table.
    assert ("falls back to one process" in alone.err, "absent.csv" in alone.error) == (True, True)
    assert "trainer.devices=1" in kernwerk(command, "trainer.devices=2").error


class OnGPU(torch.Tensor):
    """Its data lie on the CPU, and it counts the operations that would each be a launch on a GPU."""

    launches = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        result = super().__torch_function__(function, types, args, kwargs)
        targets = [*args[1:], *(kwargs or {}).values()] if function is torch.Tensor.to else []
        if function is torch.Tensor.cpu or any(isinstance(each, str) and each == "cpu" for each in targets):
            return result.as_subclass(torch.Tensor)
        cls.launches += isinstance(result, torch.Tensor)
        return result


def test_a_small_permutation_test_launches_next_to_nothing_on_a_gpu(monkeypatch):
    monkeypatch.setattr(OnGPU, "launches", 0)
    x, y = torch.randn(2, 80, 2)
    assert hsic_test(x.as_subclass(OnGPU), y.as_subclass(OnGPU)) == hsic_test(x, y)
    assert 0 < OnGPU.launches < 100
