"""Refuses to load more rows than memory holds."""

import os
from functools import cache
from pathlib import Path

from kernwerk._errors import KernwerkError

# The rows exist twice while they are standardised, and a solver needs room of its own.
_SHARE_OF_MEMORY = 0.25
_ASSUMED_BYTES = 8 * 2**30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(rows: int, bytes_per_row: int, way_out: str) -> None:
    needed, allowed = rows * bytes_per_row, _SHARE_OF_MEMORY * _memory_bytes()
    allowed /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each rank of a node holds them.
    if needed > allowed:
        raise KernwerkError(
            f"All {rows:,} rows at once would take {needed / 2**30:.3g} GB, and {allowed / 2**30:.3g} GB of "
            f"memory can be spared. {way_out}"
        )


@cache
def _memory_bytes() -> int:
    try:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows has no sysconf.
        physical = _ASSUMED_BYTES
    limits = [file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.is_file()]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
