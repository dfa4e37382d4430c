"""Refuses to load more samples than fit in memory."""

import torch

from kernwerk._distributed.memory import free_memory, local_ranks
from kernwerk._errors import KernwerkError

# The samples exist twice while they are standardised, and a solver needs memory too.
_MAX_MEMORY_FRACTION = 0.25


def check_fits(n_samples: int, bytes_per_sample: int, advice: str, held: int = 0) -> None:
    free = free_memory(torch.device("cpu"), local_ranks())  # Each rank of a node holds them.
    needed = n_samples * bytes_per_sample
    # What is `held` of them is no longer free, and must not count twice.
    allowed = _MAX_MEMORY_FRACTION * (free + held * bytes_per_sample)
    if needed > allowed:
        raise KernwerkError(
            f"All {n_samples:,} rows at once would take {needed / 1e9:.3g} GB, and {allowed / 1e9:.3g} "
            f"GB of memory can be spared. {advice}"
        )
