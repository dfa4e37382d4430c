"""A plugin whose tasks train nothing: they say where they run, or call a function of the test."""

import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kernwerk import KernwerkError, Loss, Result, Task, hookimpl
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
    """Write rankN.json to the working folder. Then the rank `who` does what `then` says.

    It sends the signal that `parent` names to the process that started it, and that of `itself` to itself.
    """

    divisible = True
    objectives = ("validation/error",)

    def __init__(
        self,
        trainer: dict[str, Any] | None = None,
        then: str = "end",
        who: int = 0,
        parent: str | None = None,
        itself: str | None = None,
    ):
        self.then, self.who, self.parent, self.itself = then, who, parent, itself

    def run(self, run):
        batches = iter(torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True))
        next(batches)
        found = {name: os.environ.get(name) for name in VARIABLES}
        found["pids"] = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        Path(f"rank{run.ranks.index}.json").write_text(json.dumps(found))
        total = run.ranks.sum(torch.tensor(1.0 + run.ranks.index)).item()
        if self.then != "end" and not run.resume:
            self.go_wrong(run)
        return result_with({"validation/error": total})

    def go_wrong(self, run):
        if run.ranks.index == self.who:
            if self.then in ("interrupt", "refuse"):
                raise KeyboardInterrupt if self.then == "interrupt" else KernwerkError(f"{self.who} refuses.")
            if self.then == "save":
                torch.save({"format_version": 4, "config": run.config}, run.folder / "model.ckpt")
            for pid, name in (os.getppid(), self.parent), (os.getpid(), self.itself):
                if name:
                    os.kill(pid, signal.Signals[name])
        Path("ready").touch()
        if self.then == "block":  # As in NCCL, which does not notice that a rank has gone.
            wait = threading.Event.wait
            threading.Event.wait = lambda event, timeout: wait(event, 1)  # For the minute of grace.
            Path(f"blocked{run.ranks.index}").touch()
            time.sleep(1000)
        while True:
            run.ranks.sum(torch.zeros(1))
            time.sleep(0.05)


class Careless(Task):
    """Write rows.parquet, and leave it for the garbage collector to close."""

    def run(self, run):
        import pyarrow.parquet

        rows = pyarrow.table({"a": [1]})
        self.cycle, self.writer = self, pyarrow.parquet.ParquetWriter("rows.parquet", rows.schema)
        self.writer.write_table(rows)
        return result_with({"rows": 1})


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
    return {"attend": Attend, "careless": Careless, "script": Script, "listed": Listed}
