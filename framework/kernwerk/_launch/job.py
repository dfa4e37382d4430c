"""Runs one job. For several devices it starts a process for each, and watches them."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from kernwerk._errors import KernwerkError
from kernwerk._launch.group import devices_of
from kernwerk._ranks import Ranks
from kernwerk._runs.host import execute

#: In the folder through which a job and its workers talk.
CONFIG_FILE, ERRORS_FILE = "config.pickle", "errors"

# Time for the other ranks to fail by themselves and close their logs; and then to obey SIGTERM.
_SECONDS_TO_FOLLOW, _SECONDS_TO_END = 5, 30


def run_job(config: dict[str, Any], ranks: Ranks) -> None:
    """`ranks` are those of an outside launcher, or this process alone."""
    devices = devices_of(config)
    if devices.processes == ranks.count:
        execute(config, ranks)
    elif devices.nodes > 1:
        raise KernwerkError(
            f"trainer.num_nodes={devices.nodes} needs a launcher on each node, as in "
            f"`torchrun --nnodes={devices.nodes} ... -m kernwerk ...`."
        )
    else:
        if config["trainer"]["devices"] == "all":  # A worker has fewer threads, and would count anew.
            config = config | {"trainer": config["trainer"] | {"devices": devices.processes}}
        with TemporaryDirectory(prefix="kernwerk-") as folder:
            _supervise(config, devices.processes, Path(folder))


def _supervise(config: dict[str, Any], count: int, folder: Path) -> None:
    # The workers get the settled config and not the command line, so that none of them can rerun a sweep.
    (folder / CONFIG_FILE).write_bytes(pickle.dumps(config))
    workers: list[subprocess.Popen[bytes]] = []
    sys.stdout.flush()
    try:
        for index in range(count):
            workers.append(_start(folder, index, count))
        _wait(workers, lambda codes: any(codes) or None not in codes)
        _wait(workers, _all_ended, _SECONDS_TO_FOLLOW)
        codes = [worker.poll() for worker in workers]
    finally:
        _stop(workers)
    if any(codes):
        raise KernwerkError(_cause(codes, folder / ERRORS_FILE))


def _start(folder: Path, index: int, count: int) -> subprocess.Popen[bytes]:
    environment = {
        **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        **os.environ,
        "LOCAL_RANK": str(index),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-P", "-m", "kernwerk._launch.worker", str(folder), str(index)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)


def _wait(
    workers: list[subprocess.Popen[bytes]], until: Callable[[list[int | None]], bool], seconds: float = 1e9
) -> None:
    deadline = time.monotonic() + seconds
    while not until([worker.poll() for worker in workers]) and time.monotonic() < deadline:
        time.sleep(0.05)


def _all_ended(codes: list[int | None]) -> bool:
    return None not in codes


def _stop(workers: list[subprocess.Popen[bytes]]) -> None:
    try:
        for worker in workers:
            worker.terminate()
        _wait(workers, _all_ended, _SECONDS_TO_END)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def _cause(codes: list[int | None], errors: Path) -> str:
    """The first failure. The later ones only say that a rank has gone."""
    reports = (
        [line.split(" ", 1) for line in errors.read_text("utf-8").splitlines()] if errors.exists() else []
    )
    for index, code in enumerate(codes):
        if code and str(index) not in dict(reports):
            how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with exit code {code}"
            return f"Rank {index} {how}, so the job was stopped. resume=true goes on from its checkpoint."
    return reports[0][1]
