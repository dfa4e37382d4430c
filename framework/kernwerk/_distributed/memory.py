"""How much more memory a process may take, under the limits of the machine, cgroups, SLURM and ulimit."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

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
    shared = min(psutil.virtual_memory().available, slurm, *_cgroup_headrooms())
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


class _Version(NamedTuple):
    #: As /proc/self/cgroup names it.
    controller: str
    limits: tuple[str, ...]
    usage: str
    #: The keys of memory.stat for what the kernel gives up before it kills: mostly the cache of files.
    reclaimable: tuple[str, ...]


# By the type of the file system. Above memory.high a process is not killed, but all but stopped.
_VERSIONS = {
    "cgroup": _Version(
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Version(
        "",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}


def _cgroup_headrooms() -> Iterator[int]:
    """The bytes left under each limit of the process's own group and of its ancestors."""
    for folder, version in _groups():
        stat = dict(line.split() for line in _lines(folder / "memory.stat"))
        limits = [line for name in version.limits for line in _lines(folder / name)]
        limits.append(stat.get("hierarchical_memory_limit", "max"))  # Of ancestors that a container hides.
        used = sum(map(int, _lines(folder / version.usage)))
        used -= sum(int(stat.get(key, 0)) for key in version.reclaimable)
        yield from (int(limit) - max(used, 0) for limit in limits if limit != "max")


def _groups() -> Iterator[tuple[Path, _Version]]:
    process = Path("/proc/self")
    memberships = (line.split(":", 2) for line in _lines(process / "cgroup"))
    paths = {name: path for _, names, path in memberships for name in names.split(",")}
    for mount in _lines(process / "mountinfo"):
        place, _, system = mount.partition(" - ")
        version = _VERSIONS.get(system.partition(" ")[0])
        if version is None or version.controller not in paths:
            continue
        # A container's mount shows only the part of the hierarchy below `root`.
        (root, point), own = place.split()[3:5], Path(paths[version.controller])
        for group in (own, *own.parents):
            if group.is_relative_to(root):
                yield Path(point) / group.relative_to(root), version


def _lines(file: Path) -> list[str]:
    with suppress(OSError):  # Not Linux, or a group without the memory controller.
        return file.read_text(errors="surrogateescape").splitlines()
    return []
