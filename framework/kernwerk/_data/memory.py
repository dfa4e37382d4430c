"""Refuses to load more rows than memory holds."""

import os

from kernwerk._distributed.memory import total_memory
from kernwerk._errors import KernwerkError

# The rows exist twice while they are standardised, and a solver needs room of its own.
_SHARE_OF_MEMORY = 0.25


def check_fits(rows: int, bytes_per_row: int, way_out: str) -> None:
    needed, allowed = rows * bytes_per_row, _SHARE_OF_MEMORY * total_memory()
    allowed /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each rank of a node holds them.
    if needed > allowed:
        raise KernwerkError(
            f"All {rows:,} rows at once would take {needed / 2**30:.3g} GB, and {allowed / 2**30:.3g} GB of "
            f"memory can be spared. {way_out}"
        )
