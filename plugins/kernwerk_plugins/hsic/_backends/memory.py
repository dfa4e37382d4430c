"""Refuses work that would not fit into the free memory."""

import torch

from kernwerk import KernwerkError, Ranks

# Asking for the free memory costs more than work of this size.
_BYTES_THAT_FIT = 2**26


def check_memory(needed: float, device: torch.device, what: str, way_out: str) -> None:
    if needed > _BYTES_THAT_FIT and needed > (free := Ranks().free_memory(device)[0]):
        raise KernwerkError(
            f"{what} needs about {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. {way_out}"
        )
