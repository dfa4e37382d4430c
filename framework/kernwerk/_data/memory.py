"""Refuses to load more samples than fit in memory."""

import os

from kernwerk._distributed.memory import total_memory
from kernwerk._errors import KernwerkError

# The samples exist twice while they are standardised, and a solver needs memory too.
_MAX_MEMORY_FRACTION = 0.25


def check_fits(n_samples: int, bytes_per_sample: int, advice: str) -> None:
    needed, allowed = n_samples * bytes_per_sample, _MAX_MEMORY_FRACTION * total_memory()
    allowed /= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Each rank of a node holds them.
    if needed > allowed:
        raise KernwerkError(
            f"All {n_samples:,} rows at once would take {needed / 2**30:.3g} GB, and {allowed / 2**30:.3g} "
            f"GB of memory can be spared. {advice}"
        )
