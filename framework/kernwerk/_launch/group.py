"""The process group of one job, whoever started its processes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from kernwerk._config.components import NAME, flatten
from kernwerk._devices import Devices
from kernwerk._errors import KernwerkError
from kernwerk._ranks import Ranks
from kernwerk._registry import lookup

# Ranks may wait long for one that works alone. A dead one shows at once, to gloo or to the launcher.
_PATIENCE = timedelta(hours=24)
# gloo raises a plain RuntimeError when the other end has gone.
_LOST_PEER = re.compile("closed by peer|reset by peer|Broken pipe|Timed out waiting")


def devices_of(config: dict[str, Any]) -> Devices:
    divisible = getattr(lookup("task", config[NAME]).cls, "divisible", False)
    trainer = config.get("trainer")
    return Devices.of(trainer) if divisible and isinstance(trainer, dict) else Devices()


def started_as_rank() -> bool:
    """By torchrun, or by anything else that sets its variables."""
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def launcher_group(config: dict[str, Any]) -> Iterator[Ranks]:
    """The ranks that an outside launcher started, if one did. `config` learns their number."""
    if not started_as_rank():
        yield Ranks()
        return
    count = int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not getattr(lookup("task", config[NAME]).cls, "divisible", False):
        raise KernwerkError(f"{config[NAME]} runs in one process, but {count} were started. Start only one.")
    if devices_of(config).processes == 1 or config["trainer"].get("devices") == "all":
        config["trainer"] = {**(config["trainer"] or {}), "devices": local, "num_nodes": count // local}
    devices = devices_of(config)
    if devices.processes != count:
        raise KernwerkError(
            f"The launcher started {count} processes, but trainer.devices and trainer.num_nodes ask for "
            f"{devices.processes}. Leave those keys out."
        )
    with joined(devices, "env://", int(os.environ["RANK"])) as ranks:
        _check_one_config(config, ranks)
        yield ranks


@contextmanager
def joined(devices: Devices, address: str, index: int) -> Iterator[Ranks]:
    if devices.kind == "cuda":
        torch.cuda.set_device(devices.own)
    backend = "cpu:gloo,cuda:nccl" if devices.kind == "cuda" else "gloo"
    try:
        distributed.init_process_group(backend, address, _PATIENCE, world_size=devices.processes, rank=index)
        yield Ranks.current()
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or _LOST_PEER.search(str(error))):
            raise
        raise KernwerkError(
            f"Rank {index} lost touch with the other ranks. If one has stopped, its output says why; "
            "resume=true goes on from the last checkpoint."
        ) from error
    # Not after an error, when NCCL would wait here for ranks that have gone.
    distributed.destroy_process_group()


def _check_one_config(config: dict[str, Any], ranks: Ranks) -> None:
    """Each rank has composed its own. The folder is left out: its default name holds the time."""
    first, *others = ranks.collect(flatten({**config, "out": None}))
    for index, other in enumerate(others, 1):
        for key in {**first, **other}:
            if first.get(key) != other.get(key):
                raise KernwerkError(
                    f"Rank 0 has {key}={first.get(key)}, but rank {index} has {other.get(key)}. "
                    "Give every launcher the same overrides."
                )
