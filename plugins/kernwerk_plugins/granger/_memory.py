"""How much memory an analysis takes at its peak."""

from dataclasses import dataclass

import numpy as np
import torch

from kernwerk import KernwerkError, Ranks
from kernwerk_plugins.granger._data.design import fold_count
from kernwerk_plugins.granger._data.features import MAX_OUTPUTS, max_features
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._inference.products import product_bytes

# Of the free memory. The rest is for temporaries that the estimate leaves out.
_MEMORY_FRACTION = 0.8
# Arrays the size of the coefficients, as measured: those of conjugate gradients, and the solutions kept.
_COEFFICIENT_ARRAYS = 30


@dataclass(frozen=True)
class MemoryPlan:
    """How much memory an analysis takes at its peak, and how much it may take on each rank."""

    panel: Panel
    kernels: int
    ranks: int
    allowed: float

    def needed(self, lags: int) -> float:
        """The bytes on each rank. Only what belongs to an effect is divided among them."""
        sizes, rows = [len(channels) for channels in self.panel.nodes.values()], len(self.panel.values)
        outputs = int(np.minimum(sizes, MAX_OUTPUTS).sum())
        features = lags * (outputs + (self.kernels - 1) * sum(map(max_features, sizes)))
        own = outputs / self.ranks
        # Each fold has its rows, their covariance, and its coefficients.
        entries = (
            fold_count(rows) * features * (3 * rows + min(features, 2 * rows) + _COEFFICIENT_ARRAYS * own)
        )
        if self.kernels > 1 and 2 * lags * len(sizes) <= rows:  # Shorter series get no tests.
            entries += product_bytes(rows, outputs, lags, own) / 8
        return 8.0 * entries

    def fits(self, lags: int) -> bool:
        return self.needed(lags) <= self.allowed

    def check(self, lags: int) -> None:
        if not self.fits(lags):
            each = f" on each of {self.ranks} ranks" if self.ranks > 1 else ""
            raise KernwerkError(
                f"{len(self.panel.nodes):,} nodes and {len(self.panel.values):,} rows need about "
                f"{self.needed(lags) / 1e9:.3g} GB{each}, but only {self.allowed / 1e9:.3g} are free. "
                "Put the series in groups, or use fewer series, lags or rows."
            )


def plan_memory(panel: Panel, kernels: int, device: torch.device, ranks: Ranks) -> MemoryPlan:
    return MemoryPlan(panel, kernels, ranks.count, _MEMORY_FRACTION * ranks.free_memory(device)[1])
