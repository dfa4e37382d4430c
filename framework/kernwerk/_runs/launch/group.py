"""The process group of one job, whoever started its processes."""

import gc
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from kernwerk._distributed.devices import Devices
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._registry.components import NAME, flatten
from kernwerk._runs.launch.environment import rank_variables, set_environment
from kernwerk._runs.same_run import task_class

# Long, since ranks may wait for one that works alone. A launcher or the heartbeat detects a dead rank.
_TIMEOUT = timedelta(hours=24)
# A node that vanishes closes no connection, so only its silence shows.
_HEARTBEAT_SECONDS, _MAX_SILENCE = 1, timedelta(minutes=30)
# How long a rank may take to end by itself, and to close its loggers, once another has failed.
_GRACE_SECONDS = 60
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
# gloo raises a plain RuntimeError when the other end has gone.
_LOST_PEER = re.compile("closed by peer|reset by peer|Broken pipe|Timed out waiting")


class PeerLostError(KernwerkError):
    """The connection to another rank was lost, so the job's real error is elsewhere."""


class GroupStartError(KernwerkError):
    """The ranks could not connect to each other, so none has begun its work."""


def requested_devices(config: dict[str, Any]) -> Devices:
    task, trainer = task_class(config), config.get("trainer")
    if task.divisible and isinstance(trainer, dict):
        return Devices.of(task.place(trainer))
    return Devices()


def started_as_rank() -> bool:
    """Whether torchrun, `srun` or submitit started this process as one of several."""
    return bool(rank_variables())


@contextmanager
def launcher_group(config: dict[str, Any]) -> Iterator[Ranks]:
    """Join the ranks of an external launcher, if any, and write their number into `config`."""
    variables = rank_variables()
    if not variables:
        yield Ranks()
        return
    with set_environment(variables):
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
        "resume=true goes on from the last checkpoint."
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
