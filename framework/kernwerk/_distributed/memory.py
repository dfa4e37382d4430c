"""How much memory a process may count on."""

import os
from contextlib import suppress
from pathlib import Path

import torch

# A guess at a typical machine, for Windows, which has no sysconf.
_ASSUMED_BYTES = 16 * 2**30
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    sizes = [_ASSUMED_BYTES]
    with suppress(AttributeError, ValueError):
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # No container, or one without a limit.
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def free_memory(device: torch.device) -> float:
    """The device's free memory in bytes, or half of the total if the system does not report it."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    try:
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        return min(1024 * float(fields["MemAvailable:"]), total_memory())
    except (OSError, KeyError):  # Not Linux.
        return total_memory() / 2
