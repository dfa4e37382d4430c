"""Starts a job's ranks on this machine with torch's elastic launcher, and reports why they failed."""

import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from kernwerk._distributed.devices import Devices
from kernwerk._errors import KernwerkError
from kernwerk._runs.launch.environment import LOOPBACK, set_environment
from kernwerk._runs.launch.group import GroupStartError
from kernwerk._runs.signals import INTERRUPTED, TERMINATED
from kernwerk._storage.writing import atomic_write

#: In the folder that a job shares with its workers.
CONFIG_FILE, ERRORS_FILE = "config.pickle", "errors"
#: The exit code of a worker that lost its connection to another: EX_TEMPFAIL of sysexits.h.
PEER_LOST = 75
#: That of one whose process group did not start: EX_UNAVAILABLE.
NO_GROUP = 69


def run_on_ranks(config: dict[str, Any], devices: Devices) -> None:
    """Start a worker for each device with torch's elastic launcher, and wait for them all."""
    if not torch.distributed.is_available():
        raise GroupStartError(
            "This build of torch cannot connect ranks. Use one process, with trainer.devices=1."
        )
    trainer, count = config["trainer"], devices.processes
    variables = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        "PYTHONPATH": os.pathsep.join(sys.path),
        # torch's TCP store listens on every interface. On one machine, files do its job.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    if devices.kind == "cpu" and trainer.get("accelerator") != "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = "-1"  # This process has warned of a card that does not work.
    # A worker has fewer threads, and would count fewer devices.
    if devices.kind == "cpu" or trainer["devices"] == "all":
        config = config | {"trainer": trainer | {"devices": count}}
    with (
        TemporaryDirectory(prefix="kernwerk-") as name,
        socket.create_server((LOOPBACK, 0)) as parent_socket,
        set_environment(variables),
    ):
        folder = Path(name)
        # The workers get the resolved config, not the command line, so that none of them reruns a sweep.
        with atomic_write(folder / CONFIG_FILE) as partial:
            partial.write_bytes(pickle.dumps(config))
        codes = _launch(folder, count, parent_socket.getsockname()[1])
        if codes:
            raise _root_cause(codes, folder / ERRORS_FILE)


def _launch(folder: Path, count: int, port: int) -> dict[int, int]:
    """The exit codes of the ranks that failed, in the order in which they ended."""
    with _silence_launcher():
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        options = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            max_restarts=0,
            run_id="kernwerk",
            rdzv_backend="c10d",
            rdzv_endpoint=str(folder / "rendezvous"),
            rdzv_configs={"store_type": "file"},
            local_addr=LOOPBACK,
            logs_specs=DefaultLogsSpecs(str(folder)),
        )
        options.signals_to_handle = "SIGTERM"  # By default it takes SIGHUP too, which would undo nohup.
        sys.stdout.flush()
        try:
            with _restore_signal_handlers():
                # A command, not a function: multiprocessing would import the caller's main module again, and
                # cannot spawn from a process of joblib's.
                worker = "-P", "-m", "kernwerk._runs.launch.worker", str(folder), str(port)
                elastic_launch(options, sys.executable)(*worker)
        except ChildFailedError as error:
            return {rank: failure.exitcode for rank, failure in error.failures.items()}
        except SignalException as error:
            sys.exit(128 + error.sigval)
    return {}


@contextmanager
def _silence_launcher() -> Iterator[None]:
    """Silence the launcher's log of stopped ranks, so that the error stays one line."""
    previous = logging.root.manager.disable
    logging.disable(previous if os.environ.get("HYDRA_FULL_ERROR") == "1" else logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous)


@contextmanager
def _restore_signal_handlers() -> Iterator[None]:
    """Restore the signal handlers, which the launcher replaces and leaves installed."""
    previous = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _root_cause(codes: Mapping[int, int], errors: Path) -> BaseException:
    """The error of the rank that failed first. The others lose their connection, or are terminated."""
    if errors.exists():
        kind = GroupStartError if NO_GROUP in codes.values() else KernwerkError
        return kind(errors.read_text("utf-8").partition("\n")[0])
    if INTERRUPTED in codes.values():
        return KeyboardInterrupt()
    rank = min(codes, key=lambda r: (codes[r] == PEER_LOST, codes[r] in (TERMINATED, -signal.SIGTERM)))
    code = -signal.SIGTERM if codes[rank] == TERMINATED else codes[rank]
    if code == PEER_LOST:
        how = "lost its connection"
    elif code < 0:
        how = f"was killed ({signal.strsignal(-code)})"
    else:
        how = f"ended with exit code {code}"
    return KernwerkError(
        f"Rank {rank} {how}, so the job was stopped. resume=true goes on from its checkpoint."
    )
