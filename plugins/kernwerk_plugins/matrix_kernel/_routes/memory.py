"""How much a fit may allocate."""

import torch

from kernwerk import KernwerkError, Ranks

GB = 1e9
USE_LOW_RANK = "Use route='low_rank' (on the command line, solver.route=low_rank)."
# Of the free memory. The rest is an allowance for temporaries that the estimates leave out.
_MEMORY_FRACTION = 0.8
# Up to so many outputs, the kernels decide how much memory a fit needs.
_FEW_OUTPUTS, _COPIES = 100, 4


class MemoryLimitError(KernwerkError):
    """A route would need more memory than it may take."""


def memory_budgets(memory_gb: float | None, device: torch.device, ranks: Ranks) -> tuple[float, float]:
    """The bytes that one rank may use alone, and those that each may use when all allocate together."""
    if memory_gb is not None:
        return memory_gb * GB, memory_gb * GB
    alone, each = ranks.free_memory(device)
    return _MEMORY_FRACTION * alone, _MEMORY_FRACTION * each


def require_memory_for_outputs(rows: int, outputs: int, allowed: float) -> None:
    """Whatever the route, a fit holds a few copies of the targets and of the output kernel."""
    if outputs > _FEW_OUTPUTS:
        advice = "Fit fewer at a time, or predict their principal components."
        require_memory(
            8 * _COPIES * outputs * (rows + outputs), allowed, f"A fit of {outputs:,} outputs", advice
        )


def require_memory(needed: float, allowed: float, what: str, advice: str) -> None:
    if needed > allowed:
        raise MemoryLimitError(
            f"{what} needs at least {needed / GB:.3g} GB, but may take only {allowed / GB:.3g} (memory_gb). "
            f"{advice}"
        )
