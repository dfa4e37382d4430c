"""What torchrun, `srun` and submitit tell the processes that they start."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf

from kernwerk._errors import KernwerkError

LOOPBACK = "127.0.0.1"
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


def was_restarted() -> bool:
    """SLURM has requeued this job, or torchrun has started its ranks again."""
    return any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("SLURM", "TORCHELASTIC"))


@contextmanager
def set_environment(variables: Mapping[str, str]) -> Iterator[None]:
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
