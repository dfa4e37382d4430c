"""How much more memory a process may take."""

import math
import os
import sys

import psutil
import torch

from kernwerk._distributed.cgroups import cgroup_headrooms
from kernwerk._errors import KernwerkError

# Asking for the free memory costs more than work of this size.
_BYTES_THAT_FIT = 2**26
# SLURM sets one of these, in MiB, with the variable that counts its units on this node.
_SLURM_UNITS = {
    "SLURM_MEM_PER_NODE": "",
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def free_memory(device: torch.device, sharers: int = 1) -> float:
    """The bytes that this process can still allocate, if `sharers` like it on this machine all do so."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process()
    slurm = _slurm_allocation() - sharers * process.memory_info().rss
    shared = min(psutil.virtual_memory().available, slurm, *cgroup_headrooms())
    return max(min(shared / sharers, _ulimit_headroom(process)), 0)


def check_memory(needed: float, device: torch.device | str, what: str, way_out: str) -> None:
    """Refuse work that would not fit into the memory that is free for this rank.

    Args:
        needed: The bytes that the work will allocate.
        device: Where it will allocate them. The CPU's memory is shared with the machine's other ranks.
        what: The work, as the subject of a sentence.
        way_out: A sentence that says what to do instead.

    Raises:
        KernwerkError: If less than `needed` is free.
    """
    if needed <= _BYTES_THAT_FIT:
        return
    free = free_memory(torch.device(device), local_ranks())
    if needed > free:
        raise KernwerkError(
            f"{what} needs about {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {way_out}"
        )


def local_ranks() -> int:
    """How many ranks of this job share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _slurm_allocation() -> float:
    """Not every cluster enforces it by a cgroup: some poll the job, and cancel it."""
    for name, units in _SLURM_UNITS.items():
        size, count = os.environ.get(name, ""), os.environ.get(units, "") if units else "1"
        if size.isdecimal() and count.isdecimal():
            return 2**20 * int(size) * int(count) or math.inf  # --mem=0 asks for the whole node.
    return math.inf


def _ulimit_headroom(process: psutil.Process) -> float:
    """`ulimit -v` and `-d` hold for each process alone, and count what is mapped, even if never touched."""
    if sys.platform != "linux":
        return math.inf
    mapped = process.memory_info()
    used = {psutil.RLIMIT_AS: mapped.vms, psutil.RLIMIT_DATA: mapped.data}
    limits = {kind: process.rlimit(kind)[0] for kind in used}
    return min((n - used[kind] for kind, n in limits.items() if n != psutil.RLIM_INFINITY), default=math.inf)
