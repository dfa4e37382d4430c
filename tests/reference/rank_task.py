"""A plugin whose tasks train nothing: they say where they run, or call a function of the test."""

import json
import multiprocessing
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kernwerk import KernwerkError, Loss, Result, Task, hookimpl
from kernwerk._runs.launch import group
from kernwerk.report import Table

VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)


def result_with(metrics):
    return Result("A title", metrics, Table("Results", list(metrics), [list(metrics.values())]))


class Attend(Task):
    """Write rankN.json to the working folder."""

    divisible = True
    objectives = ("validation/error",)

    def __init__(self, trainer: dict[str, Any] | None = None, then: str = "end", who: int = 0):
        self.then, self.who = then, who

    def run(self, run):
        batches = iter(torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True))
        next(batches)
        found = {name: os.environ.get(name) for name in VARIABLES}
        found["pids"] = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        Path(f"rank{run.ranks.index}.json").write_text(json.dumps(found))
        total = run.ranks.sum(torch.tensor(1.0 + run.ranks.index)).item()
        if run.ranks.index == self.who and self.then in ("interrupt", "refuse"):
            raise KeyboardInterrupt if self.then == "interrupt" else KernwerkError(f"{self.who} refuses.")
        Path("ready").touch()
        if self.then == "block":  # As in NCCL, which does not notice that a rank has gone.
            group._GRACE_SECONDS = 0
            Path(f"blocked{run.ranks.index}").touch()
            time.sleep(1000)
        while self.then != "end":
            run.ranks.sum(torch.zeros(1))
            time.sleep(0.01)
        return result_with({"validation/error": total})


class Script(Task):
    """Call `body(run)`. Of its files, only CSV files are declared."""

    divisible = True
    written_files = ("*.csv",)
    identity_keys = ("data", "losses")
    body = staticmethod(lambda run: None)

    def __init__(
        self,
        data: dict[str, Any] | None = None,
        trainer: dict[str, Any] | None = None,
        losses: Sequence[Loss] | None = None,
        size: float = 3,
    ):
        pass

    def run(self, run):
        return self.body(run) or result_with({"validation/mse": 1.5})


class Listed(Script):
    """It promises to write nothing but CSV files."""

    lists_all_files = True


@hookimpl
def register_tasks():
    return {"attend": Attend, "script": Script, "listed": Listed}
