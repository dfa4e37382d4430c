"""How much a fit may allocate."""

import os
import socket
from pathlib import Path

import torch

from kernwerk import KernwerkError, Ranks

GB = 1e9
_SHARE = 0.8
_WHEN_UNKNOWN = 8 * GB


class TooLarge(KernwerkError):
    """A route would need more memory than it may take."""


def budget(memory_gb: float | None, device: torch.device) -> float:
    if memory_gb is not None:
        return memory_gb * GB
    return _SHARE * (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_host_bytes())


def agreed_budgets(memory_gb: float | None, device: torch.device, ranks: Ranks) -> tuple[float, float]:
    """What any one rank may take, and what each may if all do: CPU ranks share their machine's memory."""
    hosts, budgets = zip(*ranks.collect((socket.gethostname(), budget(memory_gb, device))), strict=True)
    shared = memory_gb is None and device.type == "cpu"
    each = [free / (hosts.count(host) if shared else 1) for host, free in zip(hosts, budgets, strict=True)]
    return min(budgets), min(each)


def require_memory(needed: float, allowed: float, what: str, advice: str) -> None:
    if needed > allowed:
        raise TooLarge(
            f"{what} needs at least {needed / GB:.3g} GB, but may take only {allowed / GB:.3g} (memory_gb). "
            f"{advice}"
        )


def _free_host_bytes() -> float:
    try:
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        free = 1024 * float(fields["MemAvailable:"])
    except (OSError, KeyError):  # Not Linux.
        known = hasattr(os, "sysconf")
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 if known else _WHEN_UNKNOWN
    try:
        return min(free, float(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No container, or one without a limit.
        return free
