"""The process group of one job, whoever started its processes."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from torch import distributed

from kernwerk._distributed.devices import Devices
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._registry.components import NAME, flatten
from kernwerk._registry.discovery import lookup
from kernwerk._runs.launch.environment import rank_variables

# Long, since ranks may wait for one that works alone. Gloo or the launcher detects a dead rank at once.
_TIMEOUT = timedelta(hours=24)
# gloo raises a plain RuntimeError when the other end has gone.
_LOST_PEER = re.compile("closed by peer|reset by peer|Broken pipe|Timed out waiting")


class PeerLostError(KernwerkError):
    """The connection to another rank was lost, so the job's real error is elsewhere."""


def devices_of(config: dict[str, Any]) -> Devices:
    divisible = getattr(lookup("task", config[NAME]).cls, "divisible", False)
    trainer = config.get("trainer")
    return Devices.of(trainer) if divisible and isinstance(trainer, dict) else Devices()


def started_as_rank() -> bool:
    """Whether torchrun, `srun` or submitit started this process as one of several."""
    return bool(rank_variables())


@contextmanager
def launcher_group(config: dict[str, Any]) -> Iterator[Ranks]:
    """Join the ranks of an external launcher, if any, and write their number into `config`."""
    if not (variables := rank_variables()):
        yield Ranks()
        return
    with patch.dict(os.environ, variables):
        devices = _follow_launcher(config)
        node, local_rank = divmod(int(variables["RANK"]), len(devices.indices))
        implied = {"GROUP_RANK": node, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(devices.indices)}
        os.environ.update({name: str(value) for name, value in implied.items() if name not in variables})
        with process_group(devices, "env://") as ranks:
            # With accelerator=auto, a node whose GPUs do not work would use its CPU.
            _check_same_config(config | {"trainer": config["trainer"] | {"accelerator": devices.kind}}, ranks)
            yield ranks


def _follow_launcher(config: dict[str, Any]) -> Devices:
    count, local = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not getattr(lookup("task", config[NAME]).cls, "divisible", False):
        raise KernwerkError(f"{config[NAME]} runs in one process, but {count} were started. Start only one.")
    trainer = config["trainer"] or {}
    given = trainer.get("devices", 1)
    if given in (1, "all") or (given in ("auto", -1) and "LOCAL_WORLD_SIZE" in os.environ):
        given = local
    if (len(given) if isinstance(given, list) else given) == local and trainer.get("num_nodes", 1) == 1:
        trainer = trainer | {"num_nodes": count // local}
    config["trainer"] = trainer | {"devices": given}
    devices = devices_of(config)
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
    backend = "cpu:gloo,cuda:nccl" if devices.kind == "cuda" else "gloo"
    try:
        distributed.init_process_group(backend, address, _TIMEOUT, world_size=devices.processes, rank=index)
        yield Ranks.current()
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or _LOST_PEER.search(str(error))):
            raise
        raise PeerLostError(
            f"Rank {index} lost touch with the other ranks. If one has stopped, its output says why; "
            "resume=true goes on from the last checkpoint."
        ) from error
    # Not after an error, when NCCL would wait here for ranks that have gone.
    distributed.destroy_process_group()
    gc.collect()  # A Trainer's cycles hold the group, whose threads must end before Python does.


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
