"""Starts the ranks of one job, or joins those that torchrun, `srun` or submitit has started.

Whichever starts them, a task begins in an initialised default process group, on its own GPU, and with
torchrun's variables set. NCCL may not notice that a rank has gone, so the ranks of an external launcher also
exchange a heartbeat through gloo. Ctrl-Z pauses the command, but not the ranks that it has started.
"""

import gc
import logging
import os
import pickle
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import distributed

from kernwerk._distributed.devices import Devices
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._registry.configs import NAME, flatten
from kernwerk._runs.same_run import task_class
from kernwerk._runs.stopping import INTERRUPTED, TERMINATED
from kernwerk._storage.writing import atomic_write

#: In the folder that a job shares with its workers.
CONFIG_FILE, ERRORS_FILE = "config.pickle", "errors"
#: The exit code of a worker that lost its connection to another: EX_TEMPFAIL of sysexits.h.
PEER_LOST = 75
#: That of one whose process group did not start: EX_UNAVAILABLE.
NO_GROUP = 69
LOOPBACK = "127.0.0.1"

# Long, since ranks may wait for one that works alone. A launcher or the heartbeat detects a dead rank.
_TIMEOUT = timedelta(hours=24)
# A node that vanishes closes no connection, so only its silence shows.
_HEARTBEAT_SECONDS, _MAX_SILENCE = 1, timedelta(minutes=30)
# How long a rank may take to end by itself, and to close its loggers, once another has failed.
_GRACE_SECONDS = 60
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
# gloo raises a plain RuntimeError when the other end has gone.
_LOST_PEER = re.compile("closed by peer|reset by peer|Broken pipe|Timed out waiting")

_RANK_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
)
# Below Linux's ephemeral ports, which start at 32768.
_FIRST_PORT, _PORTS = 20_000, 10_000
# Jobs, and the steps of one job, may share a node. This stride is coprime to _PORTS, to avoid repeats.
_PORTS_PER_JOB = 101


class PeerLostError(KernwerkError):
    """The connection to another rank was lost, so the job's real error is elsewhere."""


class GroupStartError(KernwerkError):
    """The ranks could not connect to each other, so none has begun its work."""


def requested_devices(config: dict[str, Any]) -> Devices:
    task, trainer = task_class(config), config.get("trainer")
    if task.divisible and isinstance(trainer, dict):
        return Devices.parse(task.place(trainer))
    return Devices()


def forgoes_gpu(config: dict[str, Any]) -> bool:
    """Whether there is a GPU, and the task's `place` has chosen the CPU where the user did not."""
    trainer = config.get("trainer")
    if not isinstance(trainer, dict) or trainer.get("accelerator") == "cpu":
        return False
    return task_class(config).place(trainer).get("accelerator") == "cpu" and torch.cuda.device_count() > 0


def was_restarted() -> bool:
    """SLURM has requeued this job, or torchrun has started its ranks again."""
    return any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))


def run_on_ranks(config: dict[str, Any], devices: Devices) -> None:
    """Start a worker for each device with torch's elastic launcher, and wait for them all."""
    if not distributed.is_available():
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
        _set_environment(variables),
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
                worker = "-P", "-m", "kernwerk._runs.worker", str(folder), str(port)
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
    return KernwerkError(f"Rank {rank} {how}, so the job was stopped. Add resume=true to continue it.")


@contextmanager
def launcher_group(config: dict[str, Any]) -> Iterator[Ranks]:
    """Join the ranks of an external launcher, if any, and write their number into `config`."""
    variables = rank_variables()
    if not variables:
        yield Ranks()
        return
    with _set_environment(variables):
        devices = _follow_launcher(config)
        node, local_rank = divmod(int(variables["RANK"]), len(devices.indices))
        implied = {"GROUP_RANK": node, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(devices.indices)}
        os.environ.update({name: str(value) for name, value in implied.items() if name not in variables})
        with process_group(devices, "env://") as ranks, _heartbeat(ranks):
            # With accelerator=auto, a node whose GPUs do not work would use its CPU.
            _check_same_config(config | {"trainer": config["trainer"] | {"accelerator": devices.kind}}, ranks)
            yield ranks


def _follow_launcher(config: dict[str, Any]) -> Devices:
    """Set `trainer.devices` and `trainer.num_nodes` to what the launcher has started."""
    count, local = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not task_class(config).divisible:
        raise KernwerkError(f"{config[NAME]} runs in one process, but {count} were started. Start only one.")
    trainer = config["trainer"] or {}
    given = trainer.get("devices", 1)
    if given in (1, "all") or (given in ("auto", -1) and "LOCAL_WORLD_SIZE" in os.environ):
        given = local
    if (len(given) if isinstance(given, list) else given) == local and trainer.get("num_nodes", 1) == 1:
        trainer = trainer | {"num_nodes": count // local}
    config["trainer"] = trainer | {"devices": given}
    devices = requested_devices(config)
    if devices.processes != count:
        raise KernwerkError(
            f"The launcher started {count} processes, but trainer.devices and trainer.num_nodes ask for "
            f"{devices.processes}. Leave those keys out."
        )
    return devices


def _check_same_config(config: dict[str, Any], ranks: Ranks) -> None:
    """Check that all ranks composed the same config. `out` is ignored, as its default holds the time."""
    first, *others = ranks.collect(flatten({**config, "out": None}))
    for index, other in enumerate(others, 1):
        for key in {**first, **other}:
            if first.get(key) != other.get(key):
                raise KernwerkError(
                    f"Rank 0 has {key}={first.get(key)}, but rank {index} has {other.get(key)}. "
                    "Give all the same overrides, or start each as a job of its own."
                )


@contextmanager
def _heartbeat(ranks: Ranks) -> Iterator[None]:
    """End this process if another rank fails. NCCL would wait for it, and `srun` stops no other task."""
    group: Any = distributed.new_group(backend="gloo", timeout=_MAX_SILENCE)
    ended, failed = threading.Event(), threading.Event()

    def beat() -> None:
        working, failures = ranks.count, 0
        with suppress(RuntimeError):  # A rank has died.
            while not failures:
                if not working:
                    return
                counts = torch.tensor([not ended.wait(_HEARTBEAT_SECONDS), failed.is_set()], dtype=torch.int)
                distributed.all_reduce(counts, group=group)
                working, failures = counts.tolist()
        if not ended.wait(_GRACE_SECONDS):
            print(f"error: {_peer_lost_error(ranks.index)}", file=sys.stderr, flush=True)
            os._exit(1)  # No exception reaches a thread that waits in NCCL.

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        failed.set()
        raise
    finally:
        ended.set()
        thread.join(_GRACE_SECONDS if failed.is_set() else None)


@contextmanager
def process_group(devices: Devices, address: str) -> Iterator[Ranks]:
    """Initialise the default process group, with the rank from the variable RANK."""
    index = int(os.environ["RANK"])
    devices.set_current()
    _connect(devices, address, index)
    try:
        yield Ranks.current()
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or _LOST_PEER.search(str(error))):
            raise
        raise _peer_lost_error(index) from error
    # Not after an error, when NCCL would wait here for ranks that have gone.
    distributed.destroy_process_group()
    gc.collect()  # A Trainer's cycles hold the group, whose threads must end before Python does.


def _connect(devices: Devices, address: str, index: int) -> None:
    # gloo would listen where the host's name resolves, which may be nowhere, or on the open network.
    if devices.nodes == 1 and sys.platform in _LOOPBACK_INTERFACES:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK_INTERFACES[sys.platform])
    # Windows has no NCCL, and gloo takes CUDA tensors too.
    backend = "cpu:gloo,cuda:nccl" if devices.kind == "cuda" and distributed.is_nccl_available() else "gloo"
    try:
        distributed.init_process_group(backend, address, _TIMEOUT, world_size=devices.processes, rank=index)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        advice = (
            "Use one process, with trainer.devices=1."
            if devices.nodes == 1
            else "Check MASTER_ADDR, and set GLOO_SOCKET_IFNAME to the nodes' shared interface, such as eth0."
        )
        raise GroupStartError(f"The ranks could not connect ({reason}). {advice}") from error


def _peer_lost_error(index: int) -> PeerLostError:
    return PeerLostError(
        f"Rank {index} lost its connection. If one has stopped, its output says why; "
        "add resume=true to continue the run."
    )


def rank_variables() -> dict[str, str]:
    """This process's RANK, WORLD_SIZE and so on, from any launcher. Empty for a single process."""
    if {"RANK", "MASTER_ADDR"} <= os.environ.keys():  # First, because the others may have started torchrun.
        found = _from_torchrun()
    elif "SUBMITIT_EXECUTOR" in os.environ:
        found = _from_submitit()
    else:
        found = _from_srun()
    return {name: str(value) for name, value in found.items()} if found.get("WORLD_SIZE", 1) > 1 else {}


def _from_torchrun() -> dict[str, Any]:
    """Other launchers that use its variables may set only some."""
    found = {name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ}
    return {**found, "WORLD_SIZE": int(found.get("WORLD_SIZE", 1))}


def _from_submitit() -> dict[str, Any]:
    from submitit import JobEnvironment
    from submitit.helpers import TorchDistributedEnvironment

    job, place = JobEnvironment(), TorchDistributedEnvironment()
    return {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_world_size,
        "GROUP_RANK": job.node,
        "MASTER_ADDR": place.master_addr if job.num_nodes > 1 else LOOPBACK,
        "MASTER_PORT": place.master_port,
    }


def _from_srun() -> dict[str, Any]:
    # Not SLURM_NTASKS, which a batch script has too. Under --pty, only one task has the user's shell.
    tasks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1)) for name in ("TASKS", "NODES"))
    if tasks == 1 or "SLURM_PTY_PORT" in os.environ:
        return {}
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if "," in layout:
        raise KernwerkError(f"srun has spread its tasks unevenly ({layout}). Give it --ntasks-per-node.")
    first_host = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    number = _PORTS_PER_JOB * int(os.environ["SLURM_JOB_ID"]) + int(os.environ.get("SLURM_STEP_ID", 0))
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks // nodes,
        "GROUP_RANK": os.environ["SLURM_NODEID"],
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first_host if nodes > 1 else LOOPBACK),
        "MASTER_PORT": os.environ.get("MASTER_PORT", _FIRST_PORT + number % _PORTS),
    }


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables. When the block ends, all variables are as they were before it."""
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


def _tasks_per_node(devices: Any, gpus_per_node: int | None) -> int:
    """For submitit. The machine that submits a job cannot count the devices of the one that runs it."""
    if OmegaConf.is_list(devices):
        return len(devices) or 1
    if type(devices) is int and devices > 0:
        return devices
    return gpus_per_node or 1  # A single task starts a rank for each device that it finds.


OmegaConf.register_new_resolver("kernwerk.tasks_per_node", _tasks_per_node, replace=True)
